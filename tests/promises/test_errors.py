"""A failure in the background has one owner, and is never dropped."""

import asyncio
import contextlib
import gc
from ctypes import byref, c_int

import pytest

import devbuf
from support import MIB, eventually, python, zeros
from support import c_api as c
from support.driver import Gate


def fails():
    return pytest.raises(devbuf.CudaError, match="an earlier fill failed in the background")


class Scene:
    """A stream on which a fill is queued behind a job, and is going to fail."""

    def __init__(self, gpu, driver):
        self.gpu, self.driver = gpu, driver
        self.stream, self.other = devbuf.Stream(gpu), devbuf.Stream(gpu)
        self.target, self.spare = zeros(64, gpu), zeros(2 * MIB, gpu)
        self.writer = devbuf.aio.Writer(self.spare, stream=self.stream)

    @contextlib.asynccontextmanager
    async def queued(self):
        with Gate(self.stream):
            written = self.writer.write(bytes(MIB))
            self.driver.fail("cuMemsetD8Async")
            self.target.fill(7, stream=self.stream)
            yield
        await written

    async def failed(self):
        async with self.queued():
            last = self.stream.record()
        with fails():
            last.synchronize()


@pytest.fixture
def scene(gpu, driver):
    return Scene(gpu, driver)


def poll(waitable):
    assert eventually(lambda: waitable.done)


def in_c(name, stream):
    made = c.Handles()
    try:
        c.call(name, made.stream(stream), *[byref(c_int())] * (name == "stream_done"))
    finally:
        made.close()


async def awaited(waitable):
    await waitable


STREAM_WAITS = {
    "synchronize": lambda it: it.stream.synchronize(),
    "done": lambda it: poll(it.stream),
    "await": lambda it: awaited(it.stream),
    "download": lambda it: it.spare[:8].copy_to(bytearray(8), stream=it.stream),
    "crc32": lambda it: devbuf.crc32(it.spare[:8], stream=it.stream),
    "C": lambda it: in_c("stream_synchronize", it.stream),
}
OTHER_WAITS = {
    "event": lambda it: it.stream.record().synchronize(),
    "timing event": lambda it: it.stream.record(timing=True).synchronize(),
    "event done": lambda it: poll(it.stream.record()),
    "await event": lambda it: awaited(it.stream.record()),
    "later transfer": lambda it: awaited(it.writer.write(b"x")),
    "another stream": lambda it: (it.other.wait(it.stream), it.other.synchronize()),
    "tobytes": lambda it: it.target.tobytes(),
    "crc32 of the bytes": lambda it: devbuf.crc32(it.target),
    "export": lambda it: it.target.__dlpack__(stream=1),
}


async def run_wait(wait, scene):
    result = wait(scene)
    if asyncio.iscoroutine(result):
        await result


@pytest.mark.parametrize("when", ["pending", "over"])
@pytest.mark.parametrize("name", [*STREAM_WAITS, *OTHER_WAITS])
def test_every_wait_that_covers_a_failed_call_raises(scene, name, when):
    async def main():
        if when == "over":
            await scene.failed()
        else:
            async with scene.queued():
                scene.stream.record()  # an event that nobody looks at takes nothing away
        with fails():
            await run_wait({**STREAM_WAITS, **OTHER_WAITS}[name], scene)
        # Only a wait on the stream itself ends the matter.
        with fails() if name in OTHER_WAITS else contextlib.nullcontext():
            scene.stream.synchronize()
        scene.stream.record().synchronize()
        await scene.stream

    asyncio.run(main())
    assert scene.target.tobytes() == bytes(64)


@pytest.mark.parametrize("name", ["tobytes", "export"])
def test_use_of_unwritten_bytes_raises_once_though_it_had_to_wait(scene, name):
    async def main():
        async with scene.queued():
            use = asyncio.get_running_loop().run_in_executor(None, OTHER_WAITS[name], scene)
            await asyncio.sleep(0.1)
        with fails():
            await use
        assert scene.target.tobytes() == bytes(64)
        with fails():
            scene.stream.synchronize()

    asyncio.run(main())


def test_waits_that_began_before_the_report_all_raise(scene):
    async def main():
        async with scene.queued():
            event = scene.stream.record()
            waits = [asyncio.ensure_future(awaited(scene.stream)) for _ in range(3)]
            await asyncio.sleep(0)
        for wait in waits:
            with fails():
                await wait
        scene.stream.synchronize()
        for _ in range(2):
            with fails():
                event.synchronize()

    asyncio.run(main())


@pytest.mark.parametrize("size", [8, MIB])
@pytest.mark.parametrize("operation", ["copy", "fill"])
def test_a_call_on_a_cpu_stream_raises_its_failure_whatever_the_size(scene, operation, size):
    on_cpu, dst = devbuf.Stream("cpu"), bytearray(size)

    async def main():
        async with scene.queued():
            on_cpu.wait(scene.stream)
        with fails():
            await on_cpu.record()

    asyncio.run(main())
    with fails():
        getattr(devbuf, operation)(dst, b"\1" * (size if operation == "copy" else 1), stream=on_cpu)
    assert dst == bytes(size)
    on_cpu.synchronize()


def test_event_before_the_failed_call_succeeds(scene):
    async def main():
        before = scene.stream.record()
        await scene.failed()
        before.synchronize()
        with fails():
            await scene.stream

    asyncio.run(main())


def test_cancelled_wait_leaves_the_failure_with_the_stream(scene):
    async def main():
        async with scene.queued():
            wait = asyncio.ensure_future(awaited(scene.stream))
            await asyncio.sleep(0)
            wait.cancel()
        with fails():
            await scene.stream.record()
        with fails():
            await scene.stream

    asyncio.run(main())


def test_callback_of_a_wait_in_c_reports_it_once(scene):
    made, recorder = c.Handles(), c.Recorder()

    async def main():
        async with scene.queued():
            c.call("stream_notify", made.stream(scene.stream), recorder.callback, None)

    asyncio.run(main())
    assert recorder.wait() == [(None, 0, 999)]
    scene.stream.synchronize()
    made.close()


def test_transfers_own_failure_goes_to_its_future_and_is_logged_if_that_is_dropped(scene, driver):
    logged = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, it: logged.append(it))
        driver.fail("cuMemcpyAsync")
        await asyncio.wait([scene.writer.write(bytes(MIB))])
        await scene.stream
        gc.collect()

    asyncio.run(main())
    assert [type(it["exception"]) for it in logged] == [devbuf.CudaError]


def test_failure_of_a_dropped_stream_is_printed(driver):
    code = """if True:
        import asyncio, devbuf
        from support import MIB
        from support.driver import Controls, Gate
        async def main():
            stream, buffer = devbuf.Stream(), devbuf.Buffer(MIB)
            with Gate(stream):
                written = devbuf.aio.Writer(buffer, stream=stream).write(bytes(MIB))
                Controls().fail("cuMemsetD8Async")
                buffer.fill(7, stream=stream)
            await written
            buffer[:1].copy_from(b"x", stream=stream)  # waits for the fill, and raises nothing
        asyncio.run(main())
        import time; time.sleep(0.5)
        devbuf.default_device().trim()
    """
    result = python("-c", code)
    assert result.returncode == 0
    assert "while dropping a stream: an earlier fill failed" in result.stderr
