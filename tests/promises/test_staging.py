"""Promise 3, and the ring of pinned chunks behind it."""

import concurrent.futures
import contextlib
import mmap
import os

import numpy as np
import pytest

import devbuf
from support import KIB, MIB, eventually, holding, is_exported, noise, output_of, tuned, zeros
from support.driver import Gate


@pytest.mark.parametrize(
    "size", [32 * KIB + 1, 256 * KIB, 256 * KIB + 1, 4 * MIB - 1, 70 * MIB + 5]
)
def test_round_trip(device, size):
    data, back = noise(size), bytearray(size + 2)
    buffer = devbuf.Buffer(size + 1, device)[1:]
    buffer.copy_from(data)
    buffer.copy_to(memoryview(back)[1:-1])
    assert back == b"\0" + data + b"\0"


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("backing", ["private", "shared", "file"])
def test_new_pages_get_their_bytes_and_no_others(device, tmp_path, backing, huge):
    data, size, gap = noise(23 * MIB + 1), 30 * MIB, 5 * MIB + 3
    with open(tmp_path / "new", "w+b") as file:
        file.truncate(size)
        flags = mmap.MAP_PRIVATE if backing == "private" else mmap.MAP_SHARED
        mapping = mmap.mmap(file.fileno() if backing == "file" else -1, size, flags)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    whole, cut = memoryview(mapping), 9 * MIB
    with tuned(fault_in_min=MIB, fault_in_window=7 * MIB):
        devbuf.scatter(
            [whole[7 : 7 + cut], whole[7 + cut + gap :][: len(data) - cut]], holding(data, device)
        )
    assert mapping[:] == (bytes(7) + data[:cut] + bytes(gap) + data[cut:]).ljust(size, b"\0")


def test_long_and_short_uploads_keep_their_places(gpu):
    pieces = [noise(size, size) for size in (384, 3 * MIB, 1, 2 * MIB + 1, 5 * MIB, 77)]
    buffers = [zeros(len(it), gpu) for it in pieces]
    devbuf.copy_batch(buffers, pieces)
    assert [it.tobytes() for it in buffers] == pieces


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_ring_wraps_many_times(gpu, slots):
    with tuned(
        chunk_min=4 * KIB,
        chunk_max=4 * KIB,
        ring_bytes=slots * 4 * KIB,
        grain_min=KIB,
        grain_max=KIB,
    ):
        assert holding(noise(MIB + 1), gpu).tobytes() == noise(MIB + 1)


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
@pytest.mark.parametrize("size", [100, 48 * KIB, MIB, 20 * MIB])
def test_source_is_done_with_although_the_stream_is_stalled(gpu, any_stream, kind, size):
    source, buffer = bytearray(noise(size)), zeros(size, gpu, kind)
    with Gate(any_stream):
        buffer.copy_from(source, stream=any_stream)
        assert not is_exported(source)
        source[:] = bytes(size)
    assert buffer.tobytes() == noise(size)


@pytest.mark.parametrize("size", [100, 48 * KIB])
@pytest.mark.parametrize("count", [1, 8])
def test_temporary_bytes_may_be_freed_and_reused_at_once(gpu, any_stream, size, count):
    buffer = zeros(size * count, gpu)
    with Gate(any_stream):
        devbuf.gather(buffer, (noise(size, i) for i in range(count)), stream=any_stream)
        successors = [bytes([i]) * size for i in range(50)]
    assert buffer.tobytes() == b"".join(noise(size, i) for i in range(count))
    del successors


def test_long_run_of_large_uploads_keeps_staging_bounded(gpu):
    data, buffer, stream = bytes(30 * MIB), devbuf.Buffer(30 * MIB, gpu), devbuf.Stream(gpu)
    gpu.trim()
    for _ in range(12):
        buffer.copy_from(data, stream=stream)
    assert 0 < gpu._report()["staging_bytes"] <= 112 * MIB
    stream.synchronize()


def test_mapping_can_be_closed_at_once(gpu):
    mapping, buffer, stream = mmap.mmap(-1, MIB), zeros(MIB, gpu), devbuf.Stream(gpu)
    mapping.write(noise(MIB))
    with Gate(stream):
        buffer.copy_from(mapping, stream=stream)
        mapping.close()
    assert buffer.tobytes() == noise(MIB)


@pytest.mark.parametrize("kind", ["device", "pinned"])
@pytest.mark.parametrize("size", [100, 9 * MIB])
def test_destination_waits_for_the_stream(gpu, any_stream, kind, size):
    buffer, back = zeros(size, gpu, kind), bytearray(size)
    with Gate(any_stream) as gate:
        buffer.fill(7, stream=any_stream)
        gate.open_soon()
        buffer.copy_to(back, stream=any_stream)
        assert back == b"\7" * size and not is_exported(back)


def test_upload_waits_once_staging_is_full(gpu):
    data, stream = noise(40 * MIB), devbuf.Stream(gpu)
    buffer = devbuf.Buffer(len(data), gpu)
    with Gate(stream) as gate:
        gate.open_soon()
        buffer.copy_from(data, stream=stream)
        assert gate.is_open
    assert buffer.tobytes() == data


def test_stalled_streams_leave_staging_for_a_running_one_within_the_cap(gpu):
    data = noise(40 * MIB)
    running, stalled = devbuf.Stream(gpu), [devbuf.Stream(gpu) for _ in range(5)]
    buffers = [devbuf.Buffer(len(data), gpu) for _ in range(6)]
    gpu.trim()
    with concurrent.futures.ThreadPoolExecutor(5) as pool, Gate(*stalled):
        for buffer, stream in zip(buffers, stalled):
            pool.submit(buffer.copy_from, data, stream=stream)
        assert eventually(lambda: gpu._report()["staging_bytes"] >= 84 * MIB)
        back = bytearray(len(data))
        buffers[5].copy_from(data, stream=running)
        buffers[5].copy_to(back, stream=running)
        assert back == data
    assert all(buffer.tobytes() == data for buffer in buffers)
    assert gpu._report()["staging_bytes"] <= 128 * MIB


def test_later_call_does_not_overtake_a_staged_transfer(gpu, any_stream):
    data = noise(40 * MIB)
    buffer = zeros(len(data), gpu)
    gpu.trim()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, Gate(any_stream) as gate:
        pool.submit(buffer.copy_from, data, stream=any_stream)
        assert eventually(lambda: gpu._report()["staging_bytes"] > 0)
        gate.open_soon()
        buffer[-4:].fill(7, stream=any_stream)
        any_stream.synchronize()
        assert buffer.tobytes() == data[:-4] + b"\7" * 4


def test_strided_source_needs_no_temporary(driver, gpu):
    values = np.arange(4 * MIB, dtype=np.int32).reshape(-1, 64)[:, :48]
    buffer = devbuf.Buffer(values.nbytes, gpu)
    with driver.counting("cuMemAlloc") as counts:
        buffer.copy_from(values)
    assert counts["cuMemAlloc"] == 0 and buffer.tobytes() == values.tobytes()


def test_nothing_is_staged_until_needed(gpu):
    code = """
        import devbuf
        devbuf.Buffer(1 << 20).copy_from(devbuf.Buffer(1 << 20, kind="pinned"))
        print(devbuf.default_device()._report()["staging_bytes"])
    """
    assert output_of(code) == "0"


THREADS = """
    import os, devbuf
    {}
    count = lambda: len(os.listdir("/proc/self/task"))
    before = count()
    devbuf.copy(bytearray(1000), bytes(1000))
    small = count() - before
    try:
        devbuf.copy(bytearray(1 << 24), bytes(1 << 24))
    except ValueError as error:
        print(error)
    print(small, count() - before)
"""


@pytest.mark.skip_under("tsan", reason="the sanitizer starts a thread of its own")
def test_workers_start_on_first_need():
    assert output_of(THREADS.format(""), DEVBUF_THREADS="5") == "0 4"


def test_workers_follow_the_affinity():
    one_cpu = f"os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    assert output_of(THREADS.format(one_cpu), DEVBUF_THREADS="") == "0 0"


@pytest.mark.parametrize("setting", ["0", "many", "2.5", "-1", "100000"])
def test_bad_thread_count_is_refused(setting):
    assert f"DEVBUF_THREADS is '{setting}'" in output_of(THREADS.format(""), DEVBUF_THREADS=setting)
