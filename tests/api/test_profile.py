"""profile(), and NVTX ranges."""

import asyncio
import mmap
import threading

import numpy as np
import pytest

import devbuf
from devbuf import Buffer
from support import KIB, MIB, holding, noise, output_of, zeros
from support import c_api as c
from support.driver import Gate, registered
from support.producers import CudaArray


def only_record(call):
    with devbuf.profile() as seen:
        call()
    (record,) = seen.records
    assert 0 < record.seconds < 100
    return record


def test_each_operation_gives_one_record(device):
    dst, src, stream = zeros(64, device), zeros(64, device, "pinned"), devbuf.Stream(device)
    rows, batch = (
        [it.view("u1", (8, 8)) for it in (dst, src)],
        devbuf.Batch(dst[:8], src[:8], fills=[(dst[8:12], 1)]),
    )
    calls = [
        ("fill", 64, 1, lambda: dst.fill(1, stream=stream)),
        ("copy", 64, 1, lambda: dst.copy_from(src, stream=stream)),
        ("copy", 64, 1, lambda: dst.copy_from(src)),
        ("gather", 9, 2, lambda: devbuf.gather(dst, [src[:4], src[:5]])),
        ("scatter", 9, 2, lambda: devbuf.scatter([dst[:4], dst[8:13]], src)),
        ("copy_batch", 16, 2, lambda: devbuf.copy_batch([dst[:8], dst[-8:]], [src[:8]] * 2)),
        ("copy_blocks", 24, 3, lambda: devbuf.copy_blocks(rows[0], [1, 5, 2], rows[1], range(3))),
        ("Batch.run", 12, 2, lambda: batch.run(stream=stream)),
        ("copy", 64, 1, lambda: c.call("copy", c.raw(dst), c.raw(src), None)),
    ]
    for operation, nbytes, pieces, call in calls:
        it = only_record(call)
        assert (it.operation, it.nbytes, it.pieces, it.reason) == (operation, nbytes, pieces, "")
        assert it.dst_kind == dst.kind and it.route
        assert (src.kind in it.src_kind) == (operation != "fill")


def test_every_path_names_its_route(gpu):
    dst, host, stream = zeros(MIB, gpu), zeros(8, "cpu"), devbuf.Stream(gpu)
    calls = {
        ("host", "", "host"): lambda: host.fill(1),
        ("host", "host", "host"): lambda: host.copy_from(bytearray(8), stream=devbuf.Stream("cpu")),
        ("memset", "", "device"): lambda: dst.fill(1, stream=stream),
        ("memcpy", "host", "device"): lambda: dst[:8].copy_from(bytearray(8), stream=stream),
        ("kernel", "", "device"): lambda: dst[:6].fill(b"abc", stream=stream),
        ("memcpy, staged", "host", "device"): lambda: dst.copy_from(bytearray(MIB), stream=stream),
    }
    assert [only_record(it)[1:4] for it in calls.values()] == list(calls)


def test_watching_changes_no_route(gpu, driver):
    dst, src, stream = zeros(64, gpu), zeros(64, gpu, "pinned"), devbuf.Stream(gpu)

    def calls():
        with driver.counting("cu") as counts:
            dst.fill(1, stream=stream)
            dst.copy_from(src, stream=stream)
            dst.copy_from(bytearray(64), stream=stream)
        return counts

    unwatched = calls() and calls()
    with devbuf.profile():
        assert calls() == unwatched


def test_pageable_and_strided_memory_are_blamed(gpu):
    dst, pinned = zeros(KIB, gpu), zeros(2 * KIB, gpu, "pinned").view("u1")
    cases = [
        (np.zeros(KIB, "u1"), "pageable"),
        (np.zeros(2 * KIB, "u1")[::2], "pageable, strided on the host"),
        (pinned[::2], "strided on the host"),
        (pinned[:KIB].reshape(32, 32).T, ""),
        (Buffer(2 * KIB, gpu).view("u1")[::2], ""),
    ]
    for src, reason in cases:
        assert only_record(lambda src=src: devbuf.copy(dst, src)).reason == reason


def test_a_partial_pin_is_blamed(gpu):
    size = 2 * mmap.PAGESIZE
    host, dst = np.frombuffer(mmap.mmap(-1, size), "u1"), zeros(size, gpu)
    for pin in (
        lambda: registered(host.ctypes.data, size // 2),
        lambda: Buffer.pin(host[size // 2 :]),
    ):
        with pin():
            assert only_record(lambda: dst.copy_from(host)).reason == "only partly pinned"


def test_a_wait_for_a_producer_is_blamed(gpu, foreign):
    src, dst = zeros(8, gpu), zeros(8, gpu)
    theirs = CudaArray(src, **{**src.__cuda_array_interface__, "stream": foreign.handle})
    with Gate(foreign) as gate:
        gate.open_soon()
        assert only_record(lambda: dst.copy_from(theirs)).reason == "waited for a producer"
    stream = devbuf.Stream(gpu)
    with Gate(foreign):
        assert only_record(lambda: dst.copy_from(theirs, stream=stream)).reason == ""


def test_a_wait_for_staging_is_blamed(gpu):
    dst, host, stream = zeros(4 * MIB, gpu), bytearray(4 * MIB), devbuf.Stream(gpu)
    for _ in range(8):
        dst.copy_from(host)
    for seconds in (0.5, 2, 8):  # a slow machine needs longer to fill the staging
        with Gate(stream) as gate, devbuf.profile() as seen:
            threading.Timer(seconds, gate.open).start()
            for _ in range(9):
                dst.copy_from(host, stream=stream)
        stream.synchronize()
        reasons = [it.reason for it in seen.records]
        if "pageable, waited for staging" in reasons:
            break
    assert reasons[0] == "pageable" and "pageable, waited for staging" in reasons


def test_absent_kernels_are_blamed_only_where_they_would_serve(gpu):
    code = """
        import devbuf
        buffer = devbuf.Buffer(60)
        with devbuf.profile() as seen:
            buffer.fill(1)
            buffer.fill(b"abc")
            devbuf.copy(buffer[:10], buffer[20:].view("u1")[::4])
        print([it.reason for it in seen.records])
    """
    assert output_of(code, DEVBUF_KERNELS="0") == str(["", *["kernels not loaded"] * 2])


def test_other_threads_and_background_transfers_are_recorded_once(device):
    dst = zeros(MIB, device)

    async def write():
        await devbuf.aio.Writer(dst).write(noise(MIB))

    with devbuf.profile() as seen:
        (thread := threading.Thread(target=dst[:8].fill, args=(1,))).start()
        thread.join()
        asyncio.run(write())
    assert [(it.operation, it.nbytes) for it in seen.records] == [("fill", 8), ("write", MIB)]


def test_profiles_nest_and_record_only_meanwhile():
    buffer = holding(b"ab", "cpu")
    with devbuf.profile() as outer:
        buffer.fill(1)
        with devbuf.profile() as inner, pytest.raises(OverflowError):
            buffer.tobytes()
            buffer.fill(999)
        with pytest.raises(RuntimeError, match="running already"):
            outer.__enter__()
    buffer.fill(2)
    devbuf.profile().__enter__()  # dropping one ends it
    buffer.fill(3)
    assert [[it.operation for it in each.records] for each in (outer, inner)] == [
        ["fill", "copy"],
        ["copy"],
    ]


def test_records_are_bounded_and_say_what_was_dropped():
    buffer = Buffer(1, "cpu")
    with devbuf.profile() as seen:
        for _ in range(100_007):
            buffer.fill(0)
    assert seen.dropped == 7
    table = str(seen).splitlines()
    assert table[1].split()[:6] == ["fill", "host", "host", "100,000", "100,000", "100,000"]
    assert table[2:] == ["7 later calls were not recorded"]


def test_the_table_gives_a_remedy_for_each_reason(gpu):
    dst = zeros(8, gpu)
    with devbuf.profile() as seen:
        devbuf.copy(dst, np.zeros(16, "u1")[::2])
    header, row, *remedies = str(seen).splitlines()
    assert header.index("reason") == row.index("pageable, strided on the host")
    assert [it.partition(":")[0] for it in remedies] == ["pageable", "strided on the host"]


def test_a_profiler_sees_a_range_for_each_operation(device, build):
    code = """
        import devbuf
        print("imported", flush=True)
        buffer, stream = devbuf.Buffer(8), devbuf.Stream()
        buffer.fill(1, stream=stream)
        devbuf.gather(buffer, [b"a"])
        try:
            buffer.copy_from(b"short")
        except ValueError:
            devbuf.Batch(fills=[(buffer, 0)]).run()
    """
    tool = str(build / "preload/libnvtx_tool.so")
    lines = output_of(code, DEVBUF_DEVICE=str(device), NVTX_INJECTION64_PATH=tool).splitlines()
    ranges = [(f"push devbuf {it}", "pop devbuf") for it in ("fill", "gather", "copy", "Batch.run")]
    assert lines == ["imported", *(line for pair in ranges for line in pair)]
