"""Failures that need a setting of their own. test_fault_sweeps.py has every step in turn."""

import asyncio

import pytest

import devbuf
from support import MIB, PATIENCE, noise, output_of, tuned, zeros
from support.driver import Gate


def test_staging_that_cannot_be_pinned_is_out_of_memory(driver, gpu):
    buffer = zeros(MIB, gpu)
    gpu.trim()
    # Staging is registered, and only if that fails does the driver allocate it.
    driver.fail("cuMemHostRegister_v2", code=2)
    with driver.capacity(MIB), pytest.raises(devbuf.OutOfMemoryError):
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


def test_failed_await_leaves_no_stalled_stream_for_other_transfers(driver, gpu):
    stalled, buffer = devbuf.Stream(gpu), zeros(MIB, gpu)

    async def main():
        driver.fail("cuStreamAddCallback")
        with pytest.raises(devbuf.CudaError):
            await stalled.record()
        await asyncio.wait_for(devbuf.aio.Writer(buffer).write(noise(MIB)), PATIENCE)

    with Gate(stalled):
        asyncio.run(main())
    assert buffer.tobytes() == noise(MIB)


def test_transfer_whose_wait_fails_is_over_when_its_future_is(driver, gpu):
    dst, stream = zeros(64, gpu, "pinned"), devbuf.Stream(gpu)
    src, landed = zeros(128, gpu), memoryview(dst)
    src.fill(7)

    async def main():
        reader = devbuf.aio.Reader(src, stream=stream)
        await reader.read(bytearray(64))
        gpu.trim()  # now no other event is due
        driver.fail("cuEventRecord")
        try:
            await reader.read(dst)
        except devbuf.CudaError:
            return bytes(landed)
        dst.fill(0)
        return None

    # Now and then the reaper records an event first, and the fault goes to that.
    with tuned(loop_backlog_max=0):
        results = (asyncio.run(main()) for _ in range(10))
        assert next(filter(None, results), None) == b"\7" * 64
