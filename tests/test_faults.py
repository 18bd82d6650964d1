"""Every driver call is failed in turn, and a dead context hangs nothing."""

import itertools

import numpy as np
import pytest

import devbuf
from support import KIB, MIB, eventually, holding, is_exported, noise, output_of, tuned, zeros
from support.producers import CudaArray

SIZE = 12 * KIB
DATA = noise(SIZE)


def slices(buffer, size=64):
    return [buffer[i : i + size] for i in range(0, SIZE, size)]


def upload_strided(dst, host, stream):
    devbuf.copy(
        dst.view("u1", (2, -1))[::-1], np.frombuffer(host, "u1").reshape(2, -1)[::-1], stream=stream
    )


def through_a_download(dst, host, stream):
    source = holding(host, 0)
    host[:] = bytes(SIZE)
    source.copy_to(host, stream=stream)
    dst.copy_from(host)


def overlapped(dst, host, stream):
    dst.copy_from(host[::-1])
    devbuf.copy(dst, dst.view("u1")[::-1], stream=stream)


OPERATIONS = {
    "staged": lambda dst, host, stream: dst.copy_from(host, stream=stream),
    "strided": upload_strided,
    "download": through_a_download,
    "overlap": overlapped,
    "pin": lambda dst, host, stream: dst.copy_from(devbuf.Buffer.pin(host), stream=stream),
    "managed": lambda dst, host, stream: dst.copy_from(holding(host, 0, "managed"), stream=stream),
    "table": lambda dst, host, stream: devbuf.copy_batch(
        slices(dst)[::-1], slices(holding(host, 0, "pinned"))[::-1], stream=stream
    ),
    "blocks": lambda dst, host, stream: devbuf.copy_blocks(
        dst.view("V64"), range(192), holding(host, 0).view("V64"), range(192), stream=stream
    ),
    "producer": lambda dst, host, stream: dst.copy_from(
        CudaArray(holding(host, 0), stream=2), stream=stream
    ),
    "peer": lambda dst, host, stream: dst.copy_from(holding(host, 1), stream=stream),
    "bounce": lambda dst, host, stream: devbuf.copy(
        dst, holding(host[::-1], 1).view("u1")[::-1], stream=stream
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("stream_kind", ["none", "private", "foreign"])
def test_each_driver_call_fails_in_turn(driver, gpu, second_gpu, foreign, name, stream_kind):
    stream = {"none": None, "private": devbuf.Stream(gpu), "foreign": devbuf.Stream.wrap(foreign)}[
        stream_kind
    ]
    dst = zeros(SIZE, gpu)

    def in_use():
        for device in (gpu, second_gpu):
            device.trim()
        return [driver.bytes_in_use(i, pinned=pinned) for i in (0, 1) for pinned in (False, True)]

    before = in_use()
    with tuned(direct_upload_max=0, chunk_min=4 * KIB, chunk_max=4 * KIB, ring_bytes=8 * KIB):
        for step in itertools.count():
            host, raised = bytearray(DATA), False
            dst.fill(0)
            driver.fail(after=step)
            try:
                OPERATIONS[name](dst, host, stream)
                if stream:
                    stream.synchronize()
            except devbuf.CudaError as error:
                raised = error.name == "CUDA_ERROR_UNKNOWN"
            if not driver.stop_failing():
                break
            assert raised or dst.tobytes() == DATA, step
            assert eventually(lambda: all(a <= b for a, b in zip(in_use(), before))), step
            assert eventually(lambda host=host: not is_exported(host)), step
    assert step > 10 and dst.tobytes() == DATA


def test_staging_that_cannot_be_pinned_is_out_of_memory(driver, gpu):
    buffer = zeros(MIB, gpu)
    gpu.trim()
    driver.fail("cuMemHostAlloc", code=2)
    with pytest.raises(devbuf.OutOfMemoryError):
        buffer.copy_from(noise(MIB))
    assert buffer.tobytes() == bytes(MIB)


def test_after_a_device_fault_every_wait_raises_and_holds_go(driver):
    code = """
        import weakref, devbuf
        from support.driver import Controls, Gate
        from support.producers import CudaArray
        stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 20)
        array, gate = CudaArray(buffer), Gate(stream)
        alive = weakref.ref(array)
        devbuf.fill(array, 1, stream=stream)
        event = stream.record()
        del array
        Controls().fault(719)
        for wait in (stream.synchronize, event.synchronize, lambda: stream.done, buffer.tobytes):
            try:
                wait()
            except devbuf.CudaError as error:
                print(error.name, "restart" in str(error), alive())
    """
    assert output_of(code).splitlines() == ["CUDA_ERROR_LAUNCH_FAILED True None"] * 4
