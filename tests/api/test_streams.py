import asyncio
import threading
import types

import pytest

import devbuf
from support import eventually, holding, noise, zeros
from support.driver import ForeignStream, Gate, call, make


def test_new_stream_is_idle(device):
    stream = devbuf.Stream(device)
    assert stream.device == device and str(device) in repr(stream)
    stream.synchronize()
    assert stream.done


def test_stream_and_event_are_done_only_after_their_work(gpu, any_stream):
    with Gate(any_stream) as gate:
        event = any_stream.record()
        assert not any_stream.done and not event.done
        gate.open_soon()
        event.synchronize()
        assert gate.is_open and event.done
    any_stream.synchronize()
    assert any_stream.done


@pytest.mark.parametrize("through", ["event", "stream"])
def test_wait_orders_two_streams(gpu, any_stream, through):
    first, middle, last = devbuf.Stream(gpu), zeros(64, gpu), zeros(64, gpu)
    with Gate(first):
        middle.fill(7, stream=first)
        any_stream.wait(first.record() if through == "event" else first)
        last.copy_from(middle, stream=any_stream)
        assert not any_stream.done
    assert last.tobytes() == b"\7" * 64


def test_cpu_stream_can_wait_for_a_gpu_event(gpu):
    stream, on_cpu = devbuf.Stream(gpu), devbuf.Stream("cpu")
    pinned, copied = zeros(4, gpu, "pinned"), bytearray(4)
    with Gate(stream) as gate:
        pinned.fill(7, stream=stream)
        on_cpu.wait(stream)
        gate.open_soon()
        devbuf.copy(copied, pinned, stream=on_cpu)
    assert copied == b"\7" * 4


def test_elapsed_is_signed_seconds(device):
    stream = devbuf.Stream(device)
    start = stream.record(timing=True)
    devbuf.Buffer(1 << 20, device).fill(1, stream=stream)
    end = stream.record(timing=True)
    assert start.elapsed(end) > 0 and start.elapsed(start) == 0
    with pytest.raises(ValueError, match="timing=True"):
        start.elapsed(stream.record())
    with pytest.raises(TypeError, match="must be an Event"):
        start.elapsed(stream)


def test_events_come_only_from_streams():
    with pytest.raises(TypeError, match="cannot be made directly"):
        devbuf.Event()


class OlderCupyStream:
    def __init__(self, handle):
        self.ptr = handle


@pytest.mark.parametrize(
    "spell",
    [
        lambda stream: stream,
        lambda stream: stream.handle,
        lambda stream: types.SimpleNamespace(cuda_stream=stream.handle),
        lambda stream: types.SimpleNamespace(__cuda_stream__=(0, stream.handle)),
        lambda stream: OlderCupyStream(stream.handle),
    ],
)
def test_foreign_streams_in_every_spelling(gpu, foreign, spell):
    wrapped = devbuf.Stream.wrap(spell(foreign))
    assert (wrapped.handle, wrapped.device) == (foreign.handle, gpu)
    assert wrapped.__cuda_stream__() == (0, foreign.handle)
    buffer, seen = zeros(4, gpu), zeros(4, gpu)
    with Gate(foreign):
        foreign.memset(buffer.ptr, 9, 4)
        seen.copy_from(buffer, stream=spell(foreign))
    assert seen.tobytes() == b"\t" * 4


@pytest.mark.parametrize("handle", [0, 1, 2, "created"])
def test_default_and_created_streams_take_batches_on_any_thread(gpu, foreign, handle):
    handle = foreign.handle if handle == "created" else handle
    data = noise(64)
    source, buffer = holding(data, gpu, "pinned"), zeros(64, gpu)
    stream = devbuf.Stream.wrap(handle)
    assert stream.handle == handle
    pieces = [source[i : i + 8] for i in reversed(range(0, 64, 8))]
    thread = threading.Thread(target=lambda: devbuf.gather(buffer, pieces, stream=stream))
    thread.start()
    thread.join()
    assert buffer.tobytes() == b"".join(data[i : i + 8] for i in reversed(range(0, 64, 8)))


def test_default_stream_takes_its_device_from_the_call(driver, second_gpu):
    buffer = zeros(4, second_gpu)
    with driver.counting("cuStreamWaitEvent") as counts:
        buffer.fill(3, stream=0)
    assert counts["cuStreamWaitEvent"] == 0
    assert buffer.tobytes() == b"\3" * 4
    assert devbuf.Stream.wrap(0, second_gpu).device == second_gpu
    assert (
        devbuf.Stream.wrap(types.SimpleNamespace(cuda_stream=0, device_index=1)).device
        == second_gpu
    )


def test_wrap_refuses_the_wrong_device(gpu, second_gpu, foreign):
    with pytest.raises(ValueError, match="belongs to cuda:0, not cuda:1"):
        devbuf.Stream.wrap(foreign, second_gpu)
    with pytest.raises(ValueError, match="cannot be on cpu"):
        devbuf.Stream.wrap(0, "cpu")


def test_stream_of_another_context_is_refused(gpu):
    from ctypes import c_void_p

    other = make("cuCtxCreate_v2", 0, 0)
    try:
        with pytest.raises(ValueError, match="primary context"):
            devbuf.Stream.wrap(make("cuStreamCreate", 1))
    finally:
        call("cuCtxDestroy_v2", c_void_p(other))


def test_foreign_stream_may_be_destroyed_with_work_queued(gpu):
    stream, buffer = ForeignStream(), zeros(4, gpu)
    with Gate(stream):
        buffer.fill(5, stream=stream)
        stream.destroy()
    assert buffer.tobytes() == b"\5" * 4


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        ("0", TypeError),
        (1.0, TypeError),
        (True, TypeError),
        (devbuf.Buffer(8, "cpu"), TypeError),
        (-1, ValueError),
        (7, ValueError),
        (types.SimpleNamespace(__cuda_stream__=lambda: (1, 0)), ValueError),
        (types.SimpleNamespace(__cuda_stream__=lambda: 0), TypeError),
    ],
)
def test_what_is_no_stream_is_refused(stream, error):
    target = bytearray(4)
    with pytest.raises(error, match="stream"):
        devbuf.fill(target, 1, stream=stream)
    assert target == bytes(4)


def test_cpu_stream_refuses_gpu_memory(gpu):
    buffer = zeros(4, gpu)
    with pytest.raises(ValueError, match="cpu stream cannot move memory of cuda:0"):
        buffer.fill(1, stream=devbuf.Stream("cpu"))
    assert buffer.tobytes() == bytes(4)


def test_one_event_covers_many_calls_on_a_private_stream(driver, gpu, foreign):
    buffer = zeros(4, gpu)
    for stream, expected in [(devbuf.Stream(gpu), range(2)), (devbuf.Stream.wrap(foreign), [100])]:
        with driver.counting("cuEventRecord") as counts:
            for _ in range(100):
                buffer.fill(1, stream=stream)
        assert counts["cuEventRecord"] in expected


def test_dropped_stream_is_destroyed(driver, gpu):
    gpu.trim()  # so that no earlier stream is still to be destroyed
    before = driver.calls("cuStreamDestroy")
    devbuf.Stream(gpu)
    assert eventually(lambda: driver.calls("cuStreamDestroy") > before)


@pytest.mark.parametrize("handle", [0, 2])
@pytest.mark.parametrize("wait", ["synchronize", "record", "wait", "await"])
def test_default_stream_without_a_device_is_waited_for_on_every_gpu(
    driver, second_gpu, handle, wait
):
    stream, src = devbuf.Stream.wrap(handle), holding(b"data", second_gpu)
    seen = memoryview(zeros(4, second_gpu, "pinned"))
    devbuf.copy(seen, src, stream=stream)
    if wait == "wait":
        stream, earlier = devbuf.Stream(0), stream
        stream.wait(earlier)
    if wait == "await":
        asyncio.run(asyncio.wait_for(stream, None))
    else:
        (stream.record() if wait == "record" else stream).synchronize()
    assert seen == b"data"
