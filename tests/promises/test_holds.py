"""Promise 2: nothing is freed under queued work, and nothing is held for long after it."""

import mmap
import operator
import sys
import threading
import weakref

import numpy as np
import pytest

import devbuf
from support import MIB, PATIENCE, eventually, holding, is_exported, noise, output_of, tuned, zeros
from support.driver import ForeignStream, Gate, registered
from support.producers import CudaArray, DLPackArray, ExchangeArray

GPU_KINDS = ["device", "pinned", "managed"]


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_dropped_source_is_not_reused(gpu, any_stream, kind):
    source, target, spare = holding(noise(999), gpu, kind), zeros(999, gpu), zeros(999, gpu, kind)
    del spare
    with Gate(any_stream):
        target.copy_from(source, stream=any_stream)
        source.close()
        zeros(999, gpu, kind)
    assert target.tobytes() == noise(999)


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_dropped_destination_is_not_reused(gpu, any_stream, kind):
    target, spare = zeros(999, gpu, kind), zeros(999, gpu, kind)
    del spare
    with Gate(any_stream):
        target.fill(7, stream=any_stream)
        del target
        successor = zeros(999, gpu, kind)
    any_stream.synchronize()
    assert successor.tobytes() == bytes(999)


@pytest.mark.parametrize("through", ["the pin", "the array"])
def test_pin_and_export_outlive_close(gpu, any_stream, through):
    data, target = bytearray(noise(MIB)), zeros(MIB, gpu)
    pinned = devbuf.Buffer.pin(data)
    with Gate(any_stream):
        target.copy_from(pinned if through == "the pin" else data, stream=any_stream)
        pinned.close()
        assert is_exported(data) and devbuf.Buffer.wrap(data).kind == "pinned"
    any_stream.synchronize()
    assert target.tobytes() == data
    assert eventually(lambda: not is_exported(data))


@pytest.mark.parametrize("make", [DLPackArray, ExchangeArray])
@pytest.mark.parametrize(("kind", "device_type"), [("device", 2), ("pinned", 1), ("pinned", 3)])
def test_export_that_is_the_only_owner_outlasts_the_work(gpu, any_stream, make, kind, device_type):
    source, target, own = holding(noise(64), gpu, kind), zeros(64, gpu), devbuf.Stream(gpu)

    class Poisons(make):
        def delete(self, tensor):
            source.fill(0xDD, stream=own)
            own.synchronize()
            super().delete(tensor)

    producer = Poisons(source.ptr, [64], device_type=device_type)
    with Gate(any_stream):
        target.copy_from(producer, stream=any_stream)
        assert producer.deleted == 0
    any_stream.synchronize()
    assert eventually(lambda: producer.deleted == 1) and target.tobytes() == noise(64)


def test_memory_can_be_pinned_again_at_once(gpu):
    data, target, stream = bytearray(noise(MIB)), zeros(MIB, gpu), devbuf.Stream(gpu)
    for _ in range(20):
        target.copy_from(devbuf.Buffer.pin(data), stream=stream)
        stream.synchronize()
    assert target.tobytes() == data


def test_export_pinned_elsewhere_is_held(gpu, any_stream):
    mapping, target = mmap.mmap(-1, 4096), zeros(4096, gpu)
    with registered(np.frombuffer(mapping).ctypes.data, 4096):
        with Gate(any_stream):
            target.copy_from(mapping, stream=any_stream)
            with pytest.raises(BufferError):
                mapping.close()
        any_stream.synchronize()
    mapping.close()


@pytest.mark.parametrize("wait", ["stream", "event", "done", "nobody", "another library"])
def test_holds_go_once_the_work_is_over(gpu, any_stream, wait):
    buffer = zeros(64, gpu)
    array = (
        DLPackArray(buffer.ptr, [64], device_type=2)
        if wait == "another library"
        else CudaArray(buffer)
    )
    alive = weakref.ref(array)
    with Gate(any_stream):
        devbuf.fill(array, 7, stream=any_stream)
        del array
        assert alive() is not None
    if wait == "another library":
        ForeignStream(any_stream.handle).synchronize()
        assert eventually(lambda: alive().deleted == 1)
    elif wait == "nobody":
        assert eventually(lambda: alive() is None)
    else:
        if wait == "done":
            assert eventually(lambda: any_stream.done)
        else:
            (any_stream if wait == "stream" else any_stream.record()).synchronize()
        assert alive() is None


def test_release_that_stalls_on_another_thread_holds_up_no_other(gpu):
    stalled, resume = threading.Event(), threading.Event()

    class Stalls(DLPackArray):
        def delete(self, tensor):
            if not stalled.is_set():
                stalled.set()
                resume.wait(2 * PATIENCE)
            super().delete(tensor)

    buffer, stream = zeros(64, gpu), devbuf.Stream(gpu)
    arrays = [Stalls(buffer.ptr, [64], device_type=2) for _ in range(3)]
    waiter = threading.Thread(target=stream.synchronize)
    with Gate(stream):
        for array in arrays:
            devbuf.fill(array, 7, stream=stream)
        waiter.start()
    assert stalled.wait(PATIENCE)
    stream.synchronize()
    others_released = eventually(lambda: sum(it.deleted for it in arrays) == 2)
    resume.set()
    waiter.join()
    assert others_released and eventually(lambda: all(it.deleted == 1 for it in arrays))


def test_dropped_stream_keeps_its_holds(gpu):
    buffer, stream = zeros(64, gpu), devbuf.Stream(gpu)
    array = CudaArray(buffer)
    alive = weakref.ref(array)
    with Gate(stream):
        devbuf.fill(array, 7, stream=stream)
        del array, stream
        assert alive() is not None
    assert eventually(lambda: alive() is None)
    assert buffer.tobytes() == b"\7" * 64


@pytest.mark.one_case
def test_holds_are_bounded_when_nobody_waits(gpu, any_stream):
    array = CudaArray(zeros(4, gpu))
    most = 0
    for _ in range(20_000):
        devbuf.fill(array, 7, stream=any_stream)
        most = max(most, sys.getrefcount(array))
    assert most < 5000


@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize("covered_by", ["the legacy stream", "close"])
def test_other_libraries_work_is_covered(gpu, foreign, kind, covered_by):
    other = foreign if covered_by == "close" else ForeignStream(1)
    buffer, spare, own = zeros(999, gpu, kind), zeros(999, gpu, kind), devbuf.Stream(gpu)
    del spare
    with Gate(other):
        other.memset(buffer.ptr, 7, 999)
        buffer.close(other if covered_by == "close" else None)
        successor = devbuf.Buffer(999, gpu, kind=kind)
        successor.fill(0, stream=own)
        own.synchronize()
    other.synchronize()
    assert successor.tobytes() == bytes(999)


@pytest.mark.parametrize("registered_min", [0, 1024 * MIB])
def test_wait_never_unpins(driver, gpu, registered_min):
    data, stream = bytearray(MIB), devbuf.Stream(gpu)
    with Gate(stream), tuned(registered_min=registered_min):
        devbuf.Buffer.pin(data).fill(7, stream=stream)
        devbuf.Buffer(300 * MIB, gpu, kind="pinned")[:4].fill(7, stream=stream)
        held = driver.bytes_in_use(pinned=True)  # once the gate is open, the reaper may free them
    with driver.counting("cuMemHostUnregister", "cuMemFreeHost") as counts:
        stream.synchronize()
    assert not any(counts.values())
    assert eventually(lambda: not is_exported(data))
    assert eventually(lambda: driver.bytes_in_use(pinned=True) <= held - 301 * MIB)


@pytest.mark.parametrize("keep", [lambda it: it, lambda it: it[:], devbuf.Buffer.wrap])
def test_queued_work_does_not_hold_an_unheld_array(gpu, any_stream, keep):
    source, target = holding(noise(64), gpu), zeros(64, gpu)
    producer = CudaArray(source)
    gone = weakref.ref(producer)
    with Gate(any_stream):
        target.copy_from(keep(devbuf.Array(producer, hold=False)), stream=any_stream)
        del producer
        assert gone() is None
    assert target.tobytes() == noise(64)


@pytest.mark.parametrize(
    "link",
    [
        "devbuf.Buffer.wrap(memoryview(last)[1:])",
        "devbuf.Array(memoryview(last))",
        "numpy.from_dlpack(devbuf.Array(last))",
    ],
)
@pytest.mark.long
def test_long_chain_is_dropped_without_recursion(link):
    if "dlpack" in link and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy cannot take its own imports back by DLPack")
    code = f"""
        import devbuf, numpy
        last = first = bytearray(200_000)
        for _ in range(100_000):
            last = {link}
        del last
        first.append(0)
        print("ok")
    """
    assert output_of(code) == "ok"


def test_wrapped_stream_does_not_keep_the_wrapper_before_it(gpu):
    first = devbuf.Stream.wrap(2, gpu)
    gone, second = weakref.ref(first), devbuf.Stream.wrap(first, gpu)
    del first
    assert gone() is None and second.done


def test_consumers_del_releases_the_export_at_once():
    mapping = mmap.mmap(-1, 4096)
    # Python runs pending calls between bytecodes, so these two steps are taken within one.
    consumers = [np.from_dlpack(devbuf.Array(mapping))]
    list(map(operator.methodcaller("__call__"), [consumers.clear, mapping.close]))
    assert mapping.closed
