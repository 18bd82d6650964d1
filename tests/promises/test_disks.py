"""Files on a disk that is slow, fails or lacks features."""

import asyncio
import errno
import itertools
import mmap
import os
import signal
import tempfile
import threading

import numpy as np
import pytest

import devbuf
from devbuf import Buffer
from support import (
    KIB,
    MIB,
    SANITIZER,
    eventually,
    holding,
    is_exported,
    noise,
    output_of,
    python,
    tuned,
    zeros,
)
from support.disk import (
    QUIRKS,
    SMALL_CHUNKS,
    evict,
    file_of,
    has_direct_io,
    on_faulty_disk,
    preloaded,
)

DATA = noise(25 * mmap.PAGESIZE + 3)  # several of the smallest chunks, which are four pages
# On cpu, a plain call has finished with its file on return.
in_background = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def large(mib):
    return np.random.default_rng(0).bytes(mib * MIB)


@on_faulty_disk
def test_plain_calls_serve_where_a_feature_is_missing(disk, device):
    for number, quirks in enumerate([*([it] for it in QUIRKS), QUIRKS]):
        for name in QUIRKS:
            setattr(disk, name, name in quirks)
        path = disk / str(number)
        with tuned(**SMALL_CHUNKS), Buffer.open(path, "x", nbytes=len(DATA) + 1) as file:
            file[1:].copy_from(holding(DATA, device))
            evict(path)
            assert file[1:].copy_to(zeros(len(DATA), device)).tobytes() == DATA
        assert path.read_bytes() == b"\0" + DATA


@on_faulty_disk
def test_w_replaces_a_file_that_can_be_neither_reserved_nor_resized(disk, device):
    disk.no_reserving = disk.no_resizing = True
    for size in (2 * len(DATA), 5, 0):
        (disk / "a").write_bytes(DATA)
        with Buffer.open(disk / "a", "w", nbytes=size) as file:
            assert file.tobytes() == bytes(size)
        assert (disk / "a").read_bytes() == bytes(size)


@on_faulty_disk
def test_w_leaves_the_old_file_alone_on_a_full_disk(disk, device):
    (disk / "a").write_bytes(DATA)
    os.utime(disk / "a", ns=(7, 7))
    disk.reset(3, errno.ENOSPC)
    with pytest.raises(OSError, match="No space"):
        Buffer.open(disk / "a", "w", nbytes=2 * len(DATA))
    assert disk.log == b"cca"  # two attempts to open it, and the reservation
    assert ((disk / "a").read_bytes(), (disk / "a").stat().st_mtime_ns) == (DATA, 7)


@on_faulty_disk
def test_files_that_report_one_inode_number_are_still_copied(disk, device):
    def rows(file):
        return file[:-3].view("u1", (25, -1))

    async def awaited(dst, src):
        await devbuf.aio.Writer(dst).write(src)

    ways = [
        devbuf.copy,
        lambda dst, src: devbuf.copy(dst, src, stream=devbuf.Stream(device)),
        lambda dst, src: devbuf.copy(rows(dst).T, rows(src).T),
        lambda dst, src: devbuf.gather(dst, [src[:9], src[9:]]),
        lambda dst, src: devbuf.scatter([dst[:9], dst[9:]], src),
        lambda dst, src: devbuf.copy_blocks(rows(dst), range(25), rows(src), range(25)),
        lambda dst, src: devbuf.Batch([dst], [src]).run(),
        lambda dst, src: asyncio.run(awaited(dst, src)),
    ]
    disk.one_inode = True
    for way in ways:
        with file_of(disk / "a", bytes(len(DATA))) as dst, tuned(**SMALL_CHUNKS):
            way(dst, file_of(disk / "b", DATA, "r"))
        assert (disk / "a").read_bytes()[:-3] == DATA[:-3]


@on_faulty_disk
def test_a_transfer_asks_only_for_the_files_size(disk, device):
    file, memory = file_of(disk / "a", DATA), zeros(len(DATA), device)
    assert disk.status_calls != 0
    disk.reset()
    file.copy_from(file.copy_to(memory))
    assert disk.status_calls == 0


@on_faulty_disk
def test_a_profile_names_the_route_that_ran_where_direct_io_is_refused(disk, device):
    memory = holding(large(2), device)
    for quirk in ("no_direct_calls", "no_direct_open"):
        setattr(disk, quirk, True)
        file = Buffer.open(disk / quirk, "x", nbytes=len(memory))
        with tuned(direct_write_min=0), devbuf.profile() as seen:
            file.copy_from(memory)
        (record,) = seen.records
        assert disk.direct_bytes == 0 and "file" in record.route and "direct" not in record.route


@on_faulty_disk
def test_direct_is_an_error_where_it_is_refused(disk, device):
    for quirk in ("no_direct_calls", "no_direct_open"):
        setattr(disk, quirk, True)
        with pytest.raises(OSError, match="refuses direct I/O") as caught:
            file_of(disk / "a", DATA, direct=True).copy_to(zeros(len(DATA), device))
        assert caught.value.errno == errno.EINVAL


@on_faulty_disk
@pytest.mark.skip_under("old qemu", reason="it refuses mincore on pages with no access")
def test_what_is_cached_decides_the_route(disk, device):
    data, path = large(8), disk / "a"
    memory = zeros(len(data), device)

    def share_direct(direct):
        disk.reset()
        assert Buffer.open(path, direct=direct).copy_to(memory).tobytes() == data
        return round(disk.direct_bytes / len(data), 1)

    path.write_bytes(data)
    assert (share_direct(None), share_direct(False)) == (0, 0)
    if has_direct_io(path.parent):
        assert share_direct(True) == 1
        evict(path)
        with open(path, "rb") as file:  # where the cache is the disk, nothing can be evicted
            on_disk = os.major(os.fstat(file.fileno()).st_dev) != 0
        assert not on_disk or (share_direct(None), share_direct(None)) == (1, 1)


@on_faulty_disk
def test_neighbours_merge_and_a_sparse_selection_stays_sparse(disk, device):
    data = large(16)
    file, model = file_of(disk / "a", data), np.frombuffer(data, "u1")
    memory, starts = zeros(MIB, device), range(0, MIB, 256)
    disk.reset()
    devbuf.copy_batch(*([whole[i : i + 256] for i in starts[::-1]] for whole in (memory, file)))
    assert memory.tobytes() == data[:MIB] and disk.reads <= 16 and disk.bytes_read == MIB
    disk.reset()
    devbuf.copy(memory[: 16 * KIB], file.view("u1", (16, -1))[:, 5 : 5 + KIB])
    assert memory[: 16 * KIB].tobytes() == model.reshape(16, -1)[:, 5 : 5 + KIB].tobytes()
    assert disk.bytes_read == 16 * KIB


@on_faulty_disk
def test_a_transposed_file_is_passed_over_once_whatever_the_other_rows(disk, device):
    model = np.frombuffer(noise(4 * 200 * 201), "u4").reshape(200, 201)
    turned = file_of(disk / "a", model.tobytes()).view("u4", model.shape).T
    rows = zeros(200 * 808, device).view("u1", (200, 808))[:, :804]
    disk.reset()
    devbuf.copy(rows, turned)
    devbuf.copy(dense := bytearray(model.nbytes), rows)
    assert dense == model.T.tobytes() and disk.bytes_read == model.nbytes
    (disk / "a").write_bytes(bytes(model.nbytes))
    disk.reset()
    devbuf.copy(turned, rows)
    assert disk.writes <= 4 and (disk / "a").read_bytes() == model.tobytes()


@on_faulty_disk
def test_a_stalled_disk_holds_up_nothing_else(disk, device):
    data = large(40)
    file = file_of(disk / "a", data)
    dsts = [Buffer(len(data), device) for _ in range(6)]
    with tempfile.TemporaryFile() as healthy:
        elsewhere = Buffer.open(healthy, "w", nbytes=len(data))

    async def main():
        with disk.stalling():
            reads = [devbuf.aio.Reader(file).read(dst) for dst in dsts]
            assert eventually(lambda: disk.in_flight >= 2 * len(dsts))
            other, memory = devbuf.Stream(device), Buffer(len(data), device)
            await devbuf.aio.Writer(memory, stream=other).write(data)
            await devbuf.aio.Writer(elsewhere, stream=other).write(memory)
            assert elsewhere.copy_to(memory).copy_to(bytearray(len(data))) == data
            assert not any(read.done() for read in reads)
        await asyncio.gather(*reads)

    asyncio.run(main())
    assert all(dst.tobytes() == data for dst in dsts)


@in_background
@on_faulty_disk
def test_work_on_a_private_stream_runs_behind_the_call_and_in_order(disk, device):
    first, second = file_of(disk / "a", DATA, "r"), file_of(disk / "b", bytes(len(DATA)))
    memory, stream = zeros(len(DATA), device), devbuf.Stream(device)
    with disk.stalling():
        memory.copy_from(first, stream=stream)
        memory[:3].fill(7, stream=stream)
        second.copy_from(memory, stream=stream)
        first.close()
        memory.close()
        assert not stream.done
    assert Buffer.open(disk / "b").tobytes() == b"\7\7\7" + DATA[3:]


@in_background
@on_faulty_disk
def test_each_kind_of_wait_raises_a_background_failure(disk, device):
    memory = holding(DATA, device)
    waits = [
        lambda file, stream: stream.synchronize(),
        lambda file, stream: file.flush(),
        lambda file, stream: file.close(),
        lambda file, stream: file.tobytes(),
    ]
    for wait in waits:
        file, stream = file_of(disk / "a", DATA), devbuf.Stream(device)
        disk.reset(1, errno.ENOSPC)
        file.copy_from(memory, stream=stream)
        with pytest.raises(OSError, match="No space") as caught:
            wait(file, stream)
        assert caught.value.filename == str(disk / "a")

    file = file_of(disk / "b", DATA)
    disk.reset(1, errno.ENOSPC)
    file.copy_from(memory, stream=devbuf.Stream(device))
    assert eventually(lambda: disk.calls)
    with pytest.raises(OSError, match="No space"):
        file.close()
    assert file.closed


@in_background
@on_faulty_disk
def test_a_call_that_waited_for_a_failed_write_is_the_only_one_to_raise(disk, device):
    memory, streams = holding(DATA, device), []
    for use in (Buffer.flush, Buffer.close, Buffer.tobytes):
        file, stream = file_of(disk / "a", DATA), devbuf.Stream(device)
        streams.append(stream)
        disk.reset(1, errno.ENOSPC)
        disk.stalled = True
        file.copy_from(memory, stream=stream)
        disk.resume_after(0.1)
        with pytest.raises(OSError, match="No space"):
            use(file)
        assert len(Buffer.open(disk / "a").tobytes()) == len(DATA)
    with pytest.raises(OSError, match="No space"):
        streams[0].synchronize()


@on_faulty_disk
def test_each_read_and_write_fails_in_turn(disk, device):
    async def awaited(dst, src):
        await devbuf.aio.Writer(dst).write(src)

    def queued(dst, src):
        stream = devbuf.Stream(device)
        devbuf.copy(dst, src, stream=stream)
        stream.synchronize()

    def make(place, data):
        if place in ("file", "other file"):
            return file_of(disk / place, data)
        return bytearray(data) if place == "pageable" else holding(data, device)

    pairs = [
        *itertools.permutations(["file", "device"]),
        *itertools.permutations(["file", "pageable"]),
    ]
    ways = [devbuf.copy, queued, lambda dst, src: asyncio.run(awaited(dst, src))]
    for (to, source), way in itertools.product([*pairs, ("file", "other file")], ways):
        for step in itertools.count(1):
            dst, src = make(to, bytes(len(DATA))), make(source, DATA)
            disk.reset(step, errno.EIO)
            with tuned(**SMALL_CHUNKS):
                try:
                    way(dst, src)
                except OSError as error:
                    assert error.errno == errno.EIO and error.filename.endswith("file")
                else:
                    assert disk.calls < step and step > 5
                    disk.reset()
                    break
                disk.reset()
                assert not any(is_exported(it) for it in (dst, src) if type(it) is bytearray)
                way(dst, src)
            assert Buffer.wrap(dst).tobytes() == DATA


@on_faulty_disk
def test_flush_syncs_and_raises_its_failure(disk, device):
    with file_of(disk / "a", DATA) as file:
        disk.reset()
        file[:1].flush()
        assert disk.log == b"s"
        disk.reset(1, errno.EIO)
        with pytest.raises(OSError, match="Input/output"):
            file.flush()


@on_faulty_disk
def test_ctrl_c_ends_a_transfer(disk, device):
    data = large(64)
    file, memory = (
        file_of(disk / "a", data, direct=has_direct_io(disk / "")),
        zeros(len(data), device),
    )

    def interrupt(*_):
        disk.resume_after(0.05)
        raise KeyboardInterrupt

    def send():
        assert eventually(lambda: disk.in_flight)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    for dst, src in [(memory, file), (file, memory)]:
        disk.reset()
        disk.stalled = True
        threading.Thread(target=send).start()
        with pytest.raises(KeyboardInterrupt):
            devbuf.copy(dst, src)
        assert disk.in_flight == 0 and disk.bytes_read + disk.bytes_written < len(data)
        devbuf.copy(dst, src)
        assert dst.tobytes() == data


@on_faulty_disk
def test_cancelling_does_not_wait_for_the_disk(disk, device):
    data = large(8)
    file, dst = file_of(disk / "a", data), bytearray(len(data))

    async def main():
        reader = devbuf.aio.Reader(file)
        with disk.stalling():
            reading = reader.read(dst)
            assert eventually(lambda: disk.in_flight)
            reading.cancel()
            assert not is_exported(dst)
        reader.seek(0)
        await reader.read(again := bytearray(len(data)))
        assert again == data and dst == bytes(len(data))

    asyncio.run(main())


def test_queued_writes_land_before_the_process_ends(gpu, build, tmp_path):
    code = f"""
        import devbuf
        from support import holding
        from support.disk import Disk
        disk, stream = Disk.under({str(tmp_path)!r}), devbuf.Stream()
        file = devbuf.Buffer.open(disk / "a", "x", nbytes=6)
        disk.stalled = True
        disk.resume_after(0.3)
        for i in range(3):
            file[2 * i : 2 * i + 2].copy_from(holding(b"%d." % i, "cuda:0"), stream=stream)
    """
    output_of(code, **preloaded(build))
    assert (tmp_path / "a").read_bytes() == b"0.1.2."


def test_a_write_that_its_stream_never_reaches_is_reported_at_exit(driver, tmp_path):
    code = f"""if True:
        import devbuf
        from support.driver import Gate
        stream, memory = devbuf.Stream(), devbuf.Buffer(6)
        file = devbuf.Buffer.open({str(tmp_path / "a")!r}, "x", nbytes=6)
        Gate(stream)
        file.copy_from(memory, stream=stream)
    """
    result = python("-c", code)
    assert result.returncode == 0 and "exiting with writes to files" in result.stderr


@pytest.mark.skipif(bool(SANITIZER), reason="the sanitizer keeps freed memory")
def test_memory_does_not_grow_with_the_file(device, tmp_path):
    code = f"""
        import devbuf, re
        def peak():  # getrusage would start from the parent's peak
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        memory = devbuf.Buffer(256 << 20, {str(device)!r})
        memory.fill(1)
        before = peak()
        with open({str(tmp_path / "a")!r}, "w+b") as theirs:
            theirs.truncate(1 << 30)
            file = devbuf.Buffer.open(theirs, "r+")
        for size in range(18, 257, 34):
            memory[: size << 20].copy_from(file[size << 20 :][: size << 20])
        devbuf.copy(memory, file.view("u1", (-1, 4096))[:, :1024])
        file[1:][: 200 << 20].copy_from(file[512 << 20 :][: 200 << 20])
        print(peak() - before)
    """
    assert int(output_of(code)) <= 128


@pytest.mark.skipif(bool(SANITIZER), reason="its locks do not survive a fork among threads")
@pytest.mark.forks_among_threads
def test_a_forked_child_reads_its_parents_file(tmp_path):
    (tmp_path / "a").write_bytes(large(8))
    code = f"""
        import devbuf, os
        file = devbuf.Buffer.open({str(tmp_path / "a")!r})
        data = file.tobytes()
        if os.fork() == 0:
            os._exit(file.tobytes() != data)
        print(os.wait()[1])
    """
    assert output_of(code) == "0"
