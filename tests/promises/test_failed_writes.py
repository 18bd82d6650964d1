"""A failure in the background belongs to the file or the memory that it leaves unwritten."""

import asyncio
import contextlib
import errno
import functools
import gc
import itertools
import mmap
import os
import re
import resource
import sys
from ctypes import byref, c_ssize_t

import pytest

import devbuf
from devbuf import Buffer
from support import KIB, ON_TEST_DRIVER, SANITIZER, endings, eventually, holding, python, zeros
from support import c_api as c
from support.disk import file_of, on_faulty_disk, preloaded

SIZE = 4 * KIB
DATA = b"\7" * SIZE
in_background = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def raises_for(name):
    return pytest.raises(OSError, match=f"failed in the background.*/{name}'")


def over(stream):
    """Waits without hearing of any failure: a pageable source only takes its turn."""
    Buffer(1, stream.device).copy_from(b"\0", stream=stream)


@contextlib.contextmanager
def second_halves_failing():
    sys.dont_write_bytecode = True  # which the limit would cut short
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def flush_in_c(file):
    made = c.Handles()
    try:
        c.call("flush", made.describe(file, flags=c.ALLOW_FILES | c.UNORDERED), 0)
    finally:
        made.close()


@in_background
@on_faulty_disk
def test_each_file_on_a_stream_raises_its_own_failure(disk, device):
    memory = holding(DATA, device)
    for failing, end, fate in itertools.product(
        ["a", "b", "ac", "abc"],
        [Buffer.close, Buffer.flush, flush_in_c],
        ["pending", "over", "dropped", "waited for"],
    ):
        files = {name: file_of(disk / name, bytes(2 * SIZE)) for name in "abc"}
        stream = devbuf.Stream(device)
        with second_halves_failing():
            disk.stalled = True
            for name, file in files.items():
                file[SIZE * (name in failing) :][:SIZE].copy_from(memory, stream=stream)
            disk.resume_after(0.02 * (fate == "pending"))
            if fate == "waited for":
                with raises_for(failing[-1]):
                    stream.synchronize()
            elif fate != "pending":
                over(stream)
            if fate == "dropped":
                del stream
            for name, file in files.items():
                with raises_for(name) if name in failing else contextlib.nullcontext():
                    end(file)
                file.close()
                assert (disk / name).read_bytes().count(7) == SIZE * (name not in failing)


@in_background
@on_faulty_disk
def test_a_write_that_is_repeated_after_its_failure_was_raised_closes_cleanly(disk, device):
    memory, stream = holding(DATA, device), devbuf.Stream(device)
    with file_of(disk / "a", bytes(SIZE)) as file:
        disk.reset(1, errno.ENOSPC)
        file.copy_from(memory, stream=stream)
        with raises_for("a"):
            stream.synchronize()
        file.copy_from(memory, stream=stream)
    assert (disk / "a").read_bytes() == DATA


@in_background
@on_faulty_disk
def test_each_destination_of_a_failed_read_raises_its_own(disk, device):
    stream, dsts = devbuf.Stream(device), {name: zeros(SIZE, device) for name in "abcd"}
    beside, copy = zeros(SIZE, device), file_of(disk / "copy", DATA)
    for name, dst in dsts.items():
        file = file_of(disk / name, DATA, "r")
        os.truncate(disk / name, SIZE * (name == "d"))
        targets = [dst, beside] if name == "b" else [dst]
        devbuf.copy_batch(targets, [file] * len(targets), stream=stream)
    copy.copy_from(dsts["a"], stream=stream)
    with raises_for("a"):
        copy.close()
    assert (disk / "copy").read_bytes() == dsts.pop("d").tobytes() == DATA
    for name, dst in [*dsts.items(), ("b", beside)]:
        with raises_for(name):
            dst.tobytes()
        assert dst.tobytes() == bytes(SIZE)
    with raises_for("a"):  # which stopped the last call
        stream.synchronize()


@on_faulty_disk
def test_a_failure_that_no_future_took_stays_with_its_destination(disk, device):
    async def start(transfer, fate):
        disk.reset(1, errno.EIO)
        disk.stalled = True
        future = transfer()
        if fate == "loop ends":
            return future
        assert eventually(lambda: disk.in_flight)
        disk.stalled = False
        if fate == "taken":
            with pytest.raises(OSError, match="Input/output"):
                await future
        else:
            stream.synchronize()
            future.cancel()
            await asyncio.sleep(0.01)
        return None

    memory, stream = holding(DATA, device), devbuf.Stream(device)
    for fate, end in itertools.product(
        ["loop ends", "cancelled", "taken"], [Buffer.close, Buffer.flush, Buffer.tobytes]
    ):
        file = file_of(disk / "a", bytes(SIZE))
        write = functools.partial(devbuf.aio.Writer(file, stream=stream).write, memory)
        asyncio.run(start(write, fate))
        gc.collect()
        disk.stalled = False
        with contextlib.nullcontext() if fate == "taken" else raises_for("a"):
            end(file)
        file.close()

    read = functools.partial(devbuf.aio.Reader(Buffer.open(disk / "a")).read, memory)
    kept = asyncio.run(start(read, "loop ends"))
    disk.stalled = False
    with raises_for("a"):
        memory.tobytes()
    assert memory.tobytes() == DATA and not kept.done()


@on_faulty_disk
def test_a_callback_in_c_takes_the_failure_from_its_file(disk, device):
    made, noted = c.Handles(), c.Recorder()
    file = made.memory("open_file", bytes(disk / "a"), -1, c.CREATE, SIZE, 0)
    disk.reset(1, errno.ENOSPC)
    arguments = byref(c_ssize_t()), c.raw(DATA), 1, made.stream(c.ordinal_of(device))
    c.call("start_write", c.whole(file), *arguments, noted.callback, None)
    assert noted.wait() == [(None, 0, errno.ENOSPC)]
    c.call("flush", file, 0)
    made.close()


def test_a_failure_does_not_pass_to_the_next_file_or_buffer(gpu, tmp_path, capfd):
    stream, memory, file = devbuf.Stream(gpu), zeros(SIZE, gpu), file_of(tmp_path / "a", DATA)
    os.truncate(tmp_path / "a", 0)
    file.copy_from(memory, stream=stream)
    memory.copy_from(file[:], stream=stream)
    over(stream)
    del file, memory
    for name in "bcde" * 2:
        with file_of(tmp_path / name, DATA) as other:
            assert other.copy_to(Buffer(SIZE, gpu)).tobytes() == DATA
        gpu.trim()
    with raises_for("a"):
        stream.synchronize()
    (printed,) = [it for it in capfd.readouterr().err.splitlines() if str(tmp_path) in it]
    assert re.fullmatch(r"devbuf: while dropping a file: .*shrunk.*incomplete: '.*/a'", printed)


def test_closing_a_file_raises_the_device_fault_that_kept_it_from_being_written(driver, tmp_path):
    code = f"""if True:
        import contextlib, devbuf
        from support.driver import Controls, Gate
        stream, memory = devbuf.Stream(), devbuf.Buffer(6)
        file = devbuf.Buffer.open({str(tmp_path / "a")!r}, "x", nbytes=6)
        Gate(stream)
        file.copy_from(memory, stream=stream)
        Controls().fault(719)
        with contextlib.suppress(devbuf.CudaError):
            stream.synchronize()
        file.close()
    """
    assert "CudaError: Buffer.close: an earlier copy failed" in python("-c", code).stderr


@pytest.mark.parametrize("way", endings.WAYS)
@pytest.mark.sweep
def test_however_the_process_ends_writes_finish_and_failures_are_printed(
    build, tmp_path, device, way
):
    if "fork" in way and SANITIZER:
        pytest.skip("the sanitizers' own locks do not survive a fork")
    if device.is_cuda and not ON_TEST_DRIVER and way not in ("return", "fork"):
        pytest.skip("each process takes seconds to open a real GPU")
    result = python(endings.__file__, way, device, tmp_path, **preloaded(build))
    assert result.returncode == endings.WAYS[way][1], result.stderr
    assert (tmp_path / "good").read_bytes() == endings.DATA
    lines = re.findall(r"^devbuf: .*", result.stderr, re.M)
    names = [re.fullmatch(r".*File too large; incomplete: '.*/(\w+)'", it) for it in lines]
    assert sorted(it[1] if it else "" for it in names) == ["bad1", "bad2"], result.stderr


@in_background
@pytest.mark.parametrize("dropped_early", [False, True])
@pytest.mark.parametrize("option", ["shareable", "suspendable"])
def test_a_failure_does_not_pass_to_new_memory_at_its_address(
    tmp_path, device, option, dropped_early
):
    file = file_of(tmp_path / "a", DATA)
    os.truncate(tmp_path / "a", 0)
    stream = devbuf.Stream(device)
    for _ in range(4):
        memory = Buffer(SIZE, device, **{option: True})
        memory.fill(1)
        assert memory.tobytes() == b"\1" * SIZE
        memory.copy_from(file, stream=stream)
        if not dropped_early:
            over(stream)
        memory.close()
        over(stream)
        stream.device.trim()
    with raises_for("a"):
        stream.synchronize()


def test_a_failure_does_not_pass_to_whoever_maps_a_dropped_destination(gpu, driver, tmp_path):
    size = 1024 * KIB
    file, stream = file_of(tmp_path / "a", bytes(size)), devbuf.Stream(gpu)
    os.truncate(tmp_path / "a", 0)
    over(stream)
    with driver.stalled():
        Buffer(1, gpu).fill(0, stream=stream)
        Buffer(size, gpu, kind="pinned").copy_from(file, stream=stream)
    over(stream)
    gpu.trim()
    for pages in [mmap.mmap(-1, size // 16) for _ in range(512)]:
        devbuf.fill(pages, 1)
        assert pages[-1] == 1
    with raises_for("a"):
        stream.synchronize()
