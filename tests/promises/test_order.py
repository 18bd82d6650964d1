"""Promises 1 and 4: what a call comes after."""

import asyncio

import pytest

import devbuf
from support import KIB, holding, tuned, zeros
from support.disk import SMALL_CHUNKS
from support.driver import ForeignStream, Gate
from support.producers import CudaArray, DLPackArray, ExchangeArray, Legacy, gpus_asked
from support.signals import interrupting

SEVENS = b"\7" * 64
GPU_KINDS = ["device", "pinned", "managed"]


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_call_without_a_stream_is_finished_on_return(gpu, foreign, kind):
    buffer, seen = zeros(64, gpu, kind), zeros(64, gpu)
    addresses = seen.ptr, buffer.ptr
    buffer.fill(7)
    foreign.memcpy(*addresses, 64)
    foreign.synchronize()
    assert seen.tobytes() == SEVENS


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_call_without_a_stream_follows_the_legacy_stream(gpu, kind):
    buffer, legacy = zeros(64, gpu, kind), ForeignStream(1)
    with Gate(legacy) as gate:
        legacy.memset(buffer.ptr, 7, 64)
        gate.open_soon()
        assert buffer.tobytes() == SEVENS


@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize(
    "alias",
    [lambda it: it, lambda it: it[:][:64], lambda it: it.view("int64")[::-1], devbuf.Buffer.wrap],
)
def test_call_without_a_stream_follows_queued_work_on_its_bytes(gpu, any_stream, kind, alias):
    buffer, back = zeros(64, gpu, kind), bytearray(64)
    other = alias(buffer)
    with Gate(any_stream) as gate:
        buffer[:32].fill(7, stream=any_stream)
        buffer[32:].fill(7, stream=any_stream)
        gate.open_soon()
        devbuf.copy(back, other)
        assert back == SEVENS


def test_write_without_a_stream_follows_a_queued_read(gpu, any_stream):
    source, target = holding(SEVENS, gpu, "pinned"), zeros(64, gpu)
    with Gate(any_stream) as gate:
        target.copy_from(source, stream=any_stream)
        gate.open_soon()
        source.fill(0)
    assert target.tobytes() == SEVENS


def test_long_batch_is_tracked_piece_by_piece(gpu, any_stream):
    buffer, source = zeros(4000, gpu), holding(SEVENS, gpu, "pinned")
    with Gate(any_stream) as gate:
        pieces = [buffer[i : i + 8] for i in range(0, 4000, 16)]
        devbuf.copy_batch(pieces, [source[:8]] * len(pieces), stream=any_stream)
        assert buffer[8:16].tobytes() == bytes(8)
        gate.open_soon()
        assert pieces[100].tobytes() == SEVENS[:8]


def test_other_slices_are_not_waited_for(gpu, any_stream):
    buffer = zeros(128, gpu, "pinned")
    buffer[:64].fill(7, stream=any_stream)
    with Gate(any_stream):
        buffer[64:].fill(9, stream=any_stream)
        assert buffer[:64].tobytes() == bytes(memoryview(buffer[:64])) == SEVENS
        assert buffer[:64].__cuda_array_interface__["stream"] is None


def make_producer(protocol, buffer, monkeypatch):
    """An array, and a function that sets its library's current stream."""
    if protocol == "interface":
        array = CudaArray(buffer)
        return array, lambda stream: array.keys.update(stream=stream.handle)
    if protocol == "table":
        array = ExchangeArray(buffer.ptr, [64], device_type=2)
        return array, lambda stream: monkeypatch.setattr(ExchangeArray, "current", stream)
    array = DLPackArray(
        buffer.ptr, [64], device_type=2, **({"form": Legacy} if protocol == "legacy" else {})
    )
    return array, lambda stream: setattr(array, "current", stream)


@pytest.mark.parametrize("protocol", ["interface", "table", "dlpack", "legacy"])
@pytest.mark.parametrize("producer", [None, 1, 2], ids=["side", "default", "per-thread"])
@pytest.mark.parametrize("consumer", ["none", "own", "foreign", 0, 2])
@pytest.mark.parametrize("described_before", [False, True])
@pytest.mark.sweep
def test_operand_is_used_after_its_producer(
    gpu, foreign, monkeypatch, protocol, producer, consumer, described_before
):
    buffer, seen, current = zeros(64, gpu), zeros(64, gpu), ForeignStream(producer)
    array, set_current = make_producer(protocol, buffer, monkeypatch)
    operand = devbuf.Array(array)[:] if described_before else array
    stream = {"none": None, "own": devbuf.Stream(gpu), "foreign": foreign}.get(consumer, consumer)
    set_current(current)
    with Gate(current) as gate:
        current.memset(buffer.ptr, 7, 64)
        if stream is None:
            gate.open_soon()
        seen.copy_from(operand, stream=stream)
        gate.open_soon()
        assert seen.tobytes() == SEVENS
    current.destroy()


def test_each_batch_asks_anew_for_the_current_stream(gpu, monkeypatch):
    buffer, seen, stream = zeros(64, gpu), zeros(128, gpu), devbuf.Stream(gpu)
    array, set_current = make_producer("table", buffer, monkeypatch)
    pieces = [array, devbuf.Array(array)]
    for value, current in enumerate([ForeignStream(), ForeignStream()], 1):
        set_current(current)
        with Gate(current) as gate:
            current.memset(buffer.ptr, value, 64)
            devbuf.gather(seen, pieces, stream=stream)
            gate.open_soon()
            assert seen.tobytes() == bytes([value]) * 128
        current.destroy()


def test_batch_asks_for_the_current_stream_of_each_gpu(gpu, second_gpu):
    near, far, seen = holding(SEVENS, gpu), zeros(64, second_gpu), zeros(192, gpu)
    pieces = [
        ExchangeArray(it.ptr, [64], device_type=2, device_id=int(it is far))
        for it in (near, near, far)
    ]
    gpus_asked.clear()
    devbuf.gather(seen, pieces)
    assert list(gpus_asked) == [0, 1] and seen.tobytes() == SEVENS * 2 + bytes(64)


@pytest.mark.parametrize("protocol", ["interface", "table", "dlpack"])
def test_unordered_array_opts_out_and_wrap_waits_once(gpu, foreign, monkeypatch, protocol):
    buffer = zeros(64, gpu)
    array, set_current = make_producer(protocol, buffer, monkeypatch)
    set_current(foreign)
    with Gate(foreign) as gate:
        foreign.memset(buffer.ptr, 7, 64)
        early = bytearray(b"?" * 64)
        devbuf.copy(early, devbuf.Array(array, ordered=False))
        assert early == bytes(64)
        gate.open_soon()
        wrapped = devbuf.Buffer.wrap(array)
        assert gate.is_open
    with Gate(foreign):
        assert wrapped.tobytes() == SEVENS


@pytest.mark.parametrize("entry", [..., None], ids=["absent", "None"])
def test_interface_that_names_no_stream_is_not_waited_for(gpu, foreign, entry):
    buffer, stream, back = holding(SEVENS, gpu), devbuf.Stream(gpu), zeros(64, gpu)
    with Gate(foreign, ForeignStream(1)):
        devbuf.copy(back, CudaArray(buffer, stream=entry), stream=stream)
        stream.synchronize()
    assert back.tobytes() == SEVENS


def test_producer_is_never_held_back(gpu, foreign):
    buffer, stream = zeros(64, gpu), devbuf.Stream(gpu)
    with Gate(stream):
        devbuf.fill(CudaArray(buffer, stream=foreign.handle), 7, stream=stream)
        foreign.synchronize()
        assert not stream.done


def test_batch_orders_once_for_each_producer_stream(driver, gpu, foreign):
    buffer, stream = zeros(40, gpu), devbuf.Stream(gpu)
    pieces = [CudaArray(buffer[i : i + 1], stream=(foreign.handle, 1)[i % 2]) for i in range(20)]
    with driver.counting("cuStreamWaitEvent") as counts:
        devbuf.gather(buffer[20:], pieces, stream=stream)
    assert counts["cuStreamWaitEvent"] == 2


def test_protocol_that_leaves_the_stream_unsaid_comes_last(gpu, foreign):
    buffer = zeros(64, gpu)

    class Both(DLPackArray):
        __cuda_array_interface__ = CudaArray(buffer, version=2, data=(buffer.ptr, True)).keys

    array, back = Both(buffer.ptr, [64], device_type=2, form=Legacy), bytearray(64)
    array.current = foreign
    with Gate(foreign) as gate:
        foreign.memset(buffer.ptr, 7, 64)
        gate.open_soon()
        devbuf.copy(back, array)
    assert back == SEVENS
    assert devbuf.Array(array).readonly


@pytest.mark.parametrize("asked", ["interface", "a handle", None, 1, 2])
def test_export_is_ordered_without_blocking(gpu, any_stream, asked):
    buffer, seen = zeros(64, gpu), zeros(64, gpu)
    consumer = ForeignStream(None if asked == "a handle" else 2 if asked == 2 else 1)
    consumer.synchronize()
    with Gate(any_stream) as gate:
        buffer.fill(7, stream=any_stream)
        if asked == "interface":
            assert buffer.__cuda_array_interface__["stream"] == consumer.handle
        else:
            buffer.__dlpack__(stream=asked and consumer.handle)
        consumer.memcpy(seen.ptr, buffer.ptr, 64)
        gate.open_soon()
        consumer.synchronize()
    assert seen.tobytes() == SEVENS
    consumer.destroy()


def test_export_for_stream_minus_one_orders_nothing(gpu, any_stream):
    buffer, legacy = zeros(64, gpu), ForeignStream(1)
    with Gate(any_stream):
        buffer.fill(7, stream=any_stream)
        buffer.__dlpack__(stream=-1)
        legacy.synchronize()
        assert not any_stream.done


def test_export_passes_on_the_producers_pending_work(gpu, foreign):
    buffer, seen, consumer = zeros(64, gpu), zeros(64, gpu), ForeignStream()
    array = devbuf.Array(CudaArray(buffer, stream=foreign.handle))
    with Gate(foreign) as gate:
        foreign.memset(buffer.ptr, 7, 64)
        array.__dlpack__(stream=consumer.handle)
        consumer.memcpy(seen.ptr, buffer.ptr, 64)
        gate.open_soon()
        consumer.synchronize()
    assert seen.tobytes() == SEVENS


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_host_export_waits(gpu, any_stream, kind):
    buffer = zeros(64, gpu, kind)
    with Gate(any_stream) as gate:
        buffer.fill(7, stream=any_stream)
        buffer.__dlpack__(stream=-1)
        gate.open_soon()
        assert bytes(memoryview(buffer)) == SEVENS


@pytest.mark.parametrize("pending", ["calls", "one batch", "jobs"])
def test_work_on_given_bytes_is_found_among_much_other_work(gpu, pending):
    """Enough of it, and enough searches, that they go through the index."""
    count, stream = 300, devbuf.Stream(gpu)
    whole, source = zeros(16 * count, gpu, "pinned"), holding(b"x" * 8, gpu)
    pieces = [whole[i : i + 8] for i in range(0, len(whole), 16)]
    devbuf.copy_batch(pieces, [zeros(8, gpu)] * count, stream=stream)

    async def main():
        with Gate(stream) as gate:
            if pending == "jobs":
                devbuf.aio.Reader(source, stream=stream).read(bytearray(8))
            if pending == "one batch":
                devbuf.copy_batch(pieces, [source] * count, stream=stream)
            for piece in pieces * (pending != "one batch"):
                piece.copy_from(source, stream=stream)
            for i in range(8, len(whole), 160):  # the gaps are nobody's
                assert bytes(whole[i : i + 8]) == bytes(8)
            gate.open_soon()
            assert bytes(whole[167:169]) == b"x\0"
        await stream

    stream.synchronize()
    asyncio.run(main())


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


def test_a_load_that_progress_stops_leaves_nothing_to_overtake_later_work(gpu, foreign, tmp_path):
    size = 256 * KIB
    devbuf.safetensors.save({"w": zeros(size, "cpu")}, tmp_path / "a.safetensors")
    buffer = zeros(size, gpu)
    address = buffer.ptr
    with tuned(**SMALL_CHUNKS), pytest.raises(Stop):
        devbuf.safetensors.load_into(
            {"w": buffer}, tmp_path / "a.safetensors", progress=lambda done, _: done and stop()
        )
    foreign.memset(address, 9, size)
    foreign.synchronize()
    assert buffer.tobytes() == b"\t" * size


@pytest.mark.parametrize(
    ("call", "later"),
    [
        *(("copy", it) for it in ("its producer", "fill", "gather", "Batch", "aio")),
        ("Batch", "its producer"),
    ],
)
def test_ctrl_c_on_a_stalled_gpu_leaves_nothing_to_overtake_later_work(
    driver, gpu, foreign, call, later
):
    buffer, spare, stream = zeros(64, gpu), zeros(64, gpu), devbuf.Stream(gpu)
    sevens, nines = holding(SEVENS, gpu), holding(b"\t" * 64, gpu)
    address, theirs = buffer.ptr, CudaArray(buffer, stream=foreign.handle)
    first, second = devbuf.Batch([theirs], [sevens]), devbuf.Batch([buffer], [nines])
    calls = {"copy": lambda: devbuf.copy(theirs, sevens), "Batch": first.run}

    async def written():
        with tuned(loop_backlog_max=0):  # which makes a job of it
            await devbuf.aio.Writer(buffer, stream=stream).write(nines)

    works = {
        "its producer": lambda: foreign.memset(address, 9, 64),
        "fill": lambda: buffer.fill(9, stream=stream),
        "gather": lambda: devbuf.gather(buffer, [nines[:8], nines[8:]], stream=stream),
        "Batch": lambda: second.run(stream=stream),
        "aio": lambda: asyncio.run(written()),
    }
    with Gate(ForeignStream(1)) as gate:
        with pytest.raises(Stop), interrupting(stop, 0.05):
            calls[call]()
        spare.fill(1, stream=stream)  # other bytes are not held up
        stream.synchronize()
        gate.open_soon()
        works[later]()
        (foreign if later == "its producer" else stream).synchronize()
    assert buffer.tobytes() == b"\t" * 64
