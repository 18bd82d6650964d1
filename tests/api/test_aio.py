import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import os
import sys
import weakref

import numpy as np
import pytest

import devbuf
from devbuf.aio import Reader, Writer
from support import (
    KIB,
    MIB,
    PATIENCE,
    eventually,
    holding,
    is_exported,
    noise,
    output_of,
    zeros,
)
from support.driver import Gate, Graph
from support.producers import CudaArray
from support.sharing import descriptors


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine function on a new loop, on which nothing may be logged."""
    new_loop = pytest.importorskip(request.param).new_event_loop

    def run(main):
        loop, logged = new_loop(), []
        loop.set_exception_handler(lambda _, context: logged.append(context))
        try:
            loop.run_until_complete(main())
        finally:
            loop.close()
        assert logged == []

    return run


class Counted:
    """Counts how often an awaitable suspends."""

    def __init__(self, awaitable):
        self.awaitable = awaitable

    def __await__(self):
        suspensions = 0
        for future in self.awaitable.__await__():
            suspensions += 1
            yield future
        return suspensions


def test_work_that_is_over_does_not_suspend(run, device):
    stream = devbuf.Stream(device)
    event = stream.record()
    stream.synchronize()

    @run
    async def _():
        assert await Counted(stream) == await Counted(event) == 0
        assert await Counted(Writer(zeros(4, device)).write([])) == 0


@pytest.mark.parametrize("what", ["stream", "event"])
def test_await_suspends_once_and_releases_the_holds(run, gpu, any_stream, what):
    @run
    async def _():
        array = CudaArray(zeros(4, gpu))
        alive = weakref.ref(array)
        with Gate(any_stream) as gate:
            devbuf.fill(array, 7, stream=any_stream)
            del array
            asyncio.get_running_loop().call_later(0.02, gate.open)
            assert await Counted(any_stream if what == "stream" else any_stream.record()) == 1
            assert gate.is_open and alive() is None


def test_event_is_not_held_up_by_later_work(run, gpu):
    @run
    async def _():
        stream = devbuf.Stream(gpu)
        with Gate(stream) as first:
            event = stream.record()
            with Gate(stream):
                asyncio.get_running_loop().call_later(0.02, first.open)
                await event
                assert not stream.done


def test_many_loops_await_one_stream_without_polling(driver, gpu):
    stream = devbuf.Stream(gpu)

    async def main():
        await asyncio.gather(*(Counted(stream) for _ in range(10)))
        return gate.is_open

    queries = driver.counting("cuStreamQuery", "cuEventQuery", main_thread=False)
    with queries as counts, concurrent.futures.ThreadPoolExecutor(4) as pool, Gate(stream) as gate:
        gate.open_soon()
        assert list(pool.map(lambda _: asyncio.run(main()), range(4))) == [True] * 4
    assert sum(counts.values()) < 100


@pytest.mark.parametrize("size", [100, 3 * MIB])
@pytest.mark.parametrize("piece_kind", ["host", "pinned", "device"])
@pytest.mark.one_case
def test_concurrent_writes_take_ranges_in_call_order(run, device, kind, size, piece_kind):
    messages = [[noise(size, i), b"", noise(7, i)] for i in range(4)]
    expected = b"".join(map(b"".join, messages))
    buffer = zeros(len(expected), device, kind)

    @run
    async def _():
        writer, reader = Writer(buffer), Reader(buffer)
        writes = [
            writer.write([holding(it, device, piece_kind) for it in message])
            for message in messages
        ]
        assert (writer.tell(), writer.remaining) == (len(expected), 0)
        assert await asyncio.gather(*writes) == [size + 7] * 4
        parts = [zeros(size, device, piece_kind), bytearray(len(expected) - size)]
        assert await reader.read(parts) == len(expected)
        assert parts[0].tobytes() + parts[1] == expected


def test_some_stops_short_only_at_the_end(run, device):
    buffer, columns = zeros(8, device), np.arange(8, dtype=np.uint8).reshape(2, 4).T

    @run
    async def _():
        writer, reader, parts = Writer(buffer), Reader(buffer), [bytearray(5), bytearray(b"?" * 5)]
        assert await writer.write_some([b"abc", columns, b"more"]) == 8
        assert await writer.write_some(b"x") == 0
        assert await reader.read_some(parts) == 8
        assert parts == [b"abc\0\4", b"\1\5\2??"]
        assert await reader.read_some(parts) == 0
        assert (reader.seek(-3, os.SEEK_END), reader.seek(1, os.SEEK_CUR), reader.remaining) == (
            5,
            6,
            2,
        )


def test_bad_input_raises_at_the_call_and_leaves_the_cursor(run, device):
    buffer = zeros(8, device)
    writer, reader = Writer(buffer), Reader(buffer)
    with pytest.raises(RuntimeError, match="running asyncio loop"):
        writer.write(b"a")
    with pytest.raises(RuntimeError, match="running asyncio loop"):
        next(devbuf.Stream(device).__await__())
    with pytest.raises(ValueError, match="read-only"):
        Writer(b"abc")
    with pytest.raises(ValueError, match="C-contiguous"):
        Reader(buffer.view("u1")[::2])
    for position in (-1, 9):
        with pytest.raises(ValueError, match="outside 0 to 8"):
            writer.seek(position)

    @run
    async def _():
        with pytest.raises(ValueError, match="write: the pieces hold 9 bytes but only 8 remain"):
            writer.write([b"12345", b"6789"])
        with pytest.raises(TypeError, match="piece 1 of pieces"):
            writer.write_some([b"a", None])
        with pytest.raises(EOFError, match="9 bytes"):
            reader.read(bytearray(9))
        with pytest.raises(ValueError, match="read-only"):
            reader.read_some(b"a")

    assert (writer.tell(), reader.tell(), buffer.tobytes()) == (0, 0, bytes(8))


@pytest.mark.parametrize("kind", ["host", "pinned"])
@pytest.mark.parametrize("frame", [100, 8 * KIB])
def test_one_completion_and_one_suspension_for_a_write(run, driver, gpu, kind, frame):
    frames = [holding(noise(frame, i), gpu, kind) for i in range(256)]
    buffer = zeros(256 * frame, gpu)

    @run
    async def _():
        with driver.counting("cuStreamAddCallback", main_thread=False) as counts:
            assert await Counted(Writer(buffer).write(frames)) <= 1
        assert counts["cuStreamAddCallback"] <= 1

    assert buffer.tobytes() == b"".join(noise(frame, i) for i in range(256))


@pytest.mark.one_case
def test_stalled_stream_never_blocks_the_loop(run, gpu, any_stream):
    data, back = bytearray(noise(40 * MIB)), bytearray(40 * MIB)
    buffer, other = zeros(len(data), gpu), zeros(len(data), gpu)

    @run
    async def _():
        writer = Writer(buffer, stream=any_stream)
        with Gate(any_stream):
            pending = [
                writer.write(memoryview(data)[i : i + 200 * KIB])
                for i in range(0, 20 * MIB, 200 * KIB)
            ]
            pending.append(writer.write(memoryview(data)[writer.tell() :]))
            pending.append(Reader(buffer, stream=any_stream).read(back))
            pending += map(asyncio.ensure_future, [any_stream.record(), any_stream])
            await Writer(other).write(data)
            assert not any(it.done() for it in pending) and not any_stream.done
        await asyncio.gather(*pending)
        assert back == data and not is_exported(data) and not is_exported(back)


@pytest.mark.long
def test_huge_write_of_mixed_pieces_then_thousands_of_medium_ones(gpu):
    data = noise(MIB)
    sources = [holding(data, gpu, "pinned"), holding(data, gpu), memoryview(data)]
    keys = [slice(i, i + (70_000 if i % 5000 == 0 else i % 97)) for i in range(100_000)]
    expected = b"".join(data[key] for key in keys)
    buffer = zeros(len(expected), gpu)

    async def main():
        writer, pieces = Writer(buffer), [sources[i % 3][key] for i, key in enumerate(keys)]
        assert await writer.write(pieces) == len(expected) and buffer.tobytes() == expected
        buffer.fill(0)
        writer.seek(0)
        await asyncio.gather(*(writer.write(pieces[i : i + 50]) for i in range(0, len(keys), 50)))

    asyncio.run(main())
    assert buffer.tobytes() == expected


def test_thousands_of_writes_behind_a_stall(run, gpu):
    source, buffer, stream = (
        holding(noise(3000), gpu, "pinned"),
        zeros(3000, gpu),
        devbuf.Stream(gpu),
    )

    @run
    async def _():
        writer = Writer(buffer, stream=stream)
        with Gate(stream):
            pending = [writer.write(source[i : i + 1]) for i in range(3000)]
        await asyncio.gather(*pending)

    assert buffer.tobytes() == noise(3000)


@pytest.mark.parametrize(
    "later", ["fill", "upload", "no stream", "export", "another stream", "handle"]
)
@pytest.mark.sweep
def test_later_calls_never_overtake_a_write(run, gpu, any_stream, foreign, later):
    buffer = zeros(8 * MIB, gpu, "managed" if later == "export" else "device")
    tail, address, second = buffer[-4:], buffer.ptr + 8 * MIB - 4, devbuf.Stream(gpu)

    def by_handle():
        type(foreign)(any_stream.handle).memset(address, 7, 4)

    calls = {
        "fill": lambda: tail.fill(7, stream=any_stream),
        "upload": lambda: tail.copy_from(b"\7" * 4, stream=any_stream),
        "no stream": lambda: tail.fill(7),
        "export": lambda: np.asarray(tail).fill(7),
        "another stream": lambda: (second.wait(any_stream), tail.fill(7, stream=second)),
        "handle": by_handle,
    }

    @run
    async def _():
        with Gate(any_stream) as gate:
            write = Writer(buffer, stream=any_stream).write(noise(8 * MIB))
            gate.open_soon()
            calls[later]()
            await write
        await any_stream
        await second

    assert buffer.tobytes() == noise(8 * MIB)[:-4] + b"\7" * 4


def test_plain_calls_queue_behind_a_write_on_a_private_stream(run, gpu):
    buffer, copied, stream, second = (
        zeros(MIB, gpu),
        zeros(MIB, gpu),
        devbuf.Stream(gpu),
        devbuf.Stream(gpu),
    )

    @run
    async def _():
        with Gate(stream):
            Writer(buffer, stream=stream).write(noise(MIB))
            buffer[:4].fill(7, stream=stream)
            second.wait(stream.record())
            copied.copy_from(buffer, stream=second)
        await second

    assert copied.tobytes() == b"\7" * 4 + noise(MIB)[4:]


def test_cancelled_write_keeps_its_holds_and_its_range(run, gpu, any_stream):
    data, buffer = bytearray(b"abcd"), zeros(8, gpu)

    @run
    async def _():
        writer = Writer(buffer, stream=any_stream)
        with Gate(any_stream):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(writer.write(devbuf.Buffer.pin(data)), 0.01)
            assert is_exported(data) and writer.tell() == 4
        await writer.write(b"efgh")

    assert buffer.tobytes() == b"abcdefgh" and eventually(lambda: not is_exported(data))


@pytest.mark.parametrize("size", [4, MIB])
def test_second_loop_awaits_what_a_closed_one_gave_up_on(run, gpu, any_stream, size):
    buffer = zeros(size, gpu)
    writer, source = Writer(buffer, stream=any_stream), holding(noise(size), gpu, "pinned")
    with Gate(any_stream) as gate:
        event = any_stream.record()

        @run
        async def _():
            for awaitable in (writer.write(source), event, any_stream):
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(awaitable, 0.005)

        source.close()

        @run
        async def _():
            asyncio.get_running_loop().call_later(0.01, gate.open)
            await event
            assert gate.is_open
            await any_stream

    assert buffer.tobytes() == noise(size)


@pytest.mark.parametrize("when", ["queued", "running", "over"])
@pytest.mark.one_case
def test_cancellation_lets_go_of_pageable_memory(run, device, when):
    buffer, stream = holding(b"\7" * (32 * MIB), device), devbuf.Stream(device)

    @run
    async def _():
        reader, back = Reader(buffer, stream=stream), bytearray(32 * MIB)
        if when == "queued":
            Reader(buffer, stream=stream).read(bytearray(32 * MIB))
        read = reader.read(back)
        if when != "queued":
            assert eventually(lambda: back[0] and (when == "running" or stream.done))
        assert read.cancel() and not is_exported(back)
        back[:] = bytes(len(back))
        await stream
        assert back == bytes(len(back)) and reader.remaining == 0


class CtrlC:
    """Raises KeyboardInterrupt once, at that step of the asyncio glue.

    A step is a call, a line, or the return of a C function, where a result is not yet stored.
    """

    def __init__(self, step):
        self.steps_left, self.landed = step, False

    def trace(self, frame, event, _):
        ours = frame.f_globals["__name__"] in ("devbuf._completions", "devbuf.aio")
        if ours and event in ("call", "line", "c_return"):
            self.steps_left -= 1
            if self.steps_left == -1:
                self.landed = True
                raise KeyboardInterrupt
        return self.trace if ours else None

    def __enter__(self):
        self.before = sys.gettrace(), sys.getprofile()
        sys.settrace(self.trace)
        sys.setprofile(self.trace)
        return self

    def __exit__(self, *exception):
        sys.settrace(self.before[0])
        sys.setprofile(self.before[1])


def run_to_the_end(loop, task):
    while not task.done():
        with contextlib.suppress(KeyboardInterrupt):
            loop.run_until_complete(task)
    return task.result()


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_ctrl_c_at_each_step_leaves_every_future_to_complete(library, device):
    new_loop, data = pytest.importorskip(library).new_event_loop, noise(300 * KIB)

    async def wait(waitable):
        with contextlib.suppress(KeyboardInterrupt):
            await waitable

    async def start(stream, targets, started):
        for number, target in enumerate(targets):
            source = bytearray(data)
            try:
                started[number] = Writer(target, stream=stream).write(source)
            except KeyboardInterrupt:
                assert not is_exported(source)
        with contextlib.suppress(KeyboardInterrupt):
            if 2 in started:
                started[2].cancel()
        waits = [asyncio.ensure_future(wait(it)) for it in (stream, stream.record())]
        return await asyncio.wait([*started.values(), *waits], timeout=PATIENCE)

    stream = devbuf.Stream(device)
    for step in itertools.count():
        targets, started = [zeros(len(data), device) for _ in range(3)], {}
        with contextlib.closing(new_loop()) as loop, CtrlC(step) as ctrl_c:
            task = loop.create_task(start(stream, targets, started))
            assert run_to_the_end(loop, task)[1] == set(), step
        for number, future in started.items():
            if not (number == 2 and future.cancelled()):
                assert (future.result(), targets[number].tobytes()) == (len(data), data), step
        if not ctrl_c.landed:
            break
    assert step > 50


def test_ctrl_c_at_each_step_of_a_wait_loses_no_failure(gpu, driver):
    target, spare = zeros(64, gpu), zeros(MIB, gpu)

    async def wait(stream, raised):
        try:
            await stream
        except (KeyboardInterrupt, devbuf.CudaError) as problem:
            raised += [type(problem), type(problem.__context__)]

    async def queue_a_failure(stream):
        Writer(spare, stream=stream).write(bytes(MIB))
        driver.fail("cuMemsetD8Async")
        target.fill(7, stream=stream)

    for step in itertools.count():
        stream, raised = devbuf.Stream(gpu), []
        with contextlib.closing(asyncio.new_event_loop()) as loop, Gate(stream) as gate:
            loop.run_until_complete(queue_a_failure(stream))
            task = loop.create_task(wait(stream, raised))
            loop.call_soon(gate.open)  # once the wait has begun
            with CtrlC(step) as ctrl_c:
                run_to_the_end(loop, task)
            loop.run_until_complete(wait(stream, raised))
        assert devbuf.CudaError in raised, step
        if not ctrl_c.landed:
            break
    assert step > 20


def count_eventfds():
    gc.collect()
    return sum("eventfd" in it for it in descriptors())


@pytest.mark.parametrize("finish_first", [False, True])
def test_closed_loop_leaks_nothing(run, gpu, finish_first):
    data, buffer, stream = bytearray(noise(MIB)), zeros(MIB, gpu), devbuf.Stream(gpu)
    with Gate(stream) as gate:
        before = count_eventfds()

        @run
        async def _():
            Writer(buffer, stream=stream).write(data)
            next(stream.__await__())
            if finish_first:
                gate.open()
                stream.synchronize()

    assert eventually(lambda: not is_exported(data)) and buffer.tobytes() == data
    assert eventually(lambda: count_eventfds() <= before)


def test_close_on_a_loop_leaves_unpinning_to_the_background(run, driver):
    data = bytearray(MIB)

    @run
    async def _():
        with driver.counting("cuMemHostUnregister") as counts:
            devbuf.Buffer.pin(data).close()
        assert counts["cuMemHostUnregister"] == 0

    assert eventually(lambda: not is_exported(data))


def test_awaiting_a_capturing_stream_is_refused(run, gpu, foreign):
    writer = Writer(zeros(4, gpu), stream=foreign)
    source = zeros(4, gpu)

    @run
    async def _():
        with Graph(foreign) as graph:
            with pytest.raises(devbuf.CudaError, match="capture"):
                writer.write(source)
            with pytest.raises(devbuf.CudaError, match="capture"):
                await devbuf.Stream.wrap(foreign)
        graph.destroy()

    assert writer.tell() == 0


@pytest.mark.parametrize("size", [4, MIB])
def test_failure_to_register_the_callback_is_reported(run, driver, gpu, size):
    stream = devbuf.Stream(gpu)
    writer = Writer(zeros(size, gpu), stream=stream)

    @run
    async def _():
        with Gate(stream):
            driver.fail("cuStreamAddCallback")
            with pytest.raises(devbuf.CudaError, match="cuStreamAddCallback"):
                await writer.write(bytes(size))
        writer.seek(0)
        assert await writer.write(bytes(size)) == size


@pytest.mark.parametrize("fault_first", [False, True])
def test_device_fault_reaches_every_waiter(driver, fault_first):
    code = f"""
        import asyncio, devbuf
        from support import eventually, is_exported
        from support.driver import Controls, Gate
        stream, data = devbuf.Stream(), bytearray(1 << 20)
        writer = devbuf.aio.Writer(devbuf.Buffer(1 << 22), stream=stream)
        small = bytearray(8)
        pinned = devbuf.Buffer.pin(small)
        gate = Gate(stream)
        event = stream.record()

        async def code_of(start):
            try:
                await start()
            except devbuf.CudaError as error:
                return error.code

        async def main():
            asyncio.get_running_loop().call_later(0.05, Controls().fault)
            if {fault_first}:
                Controls().fault()
            starts = [lambda: writer.write(pinned), lambda: stream, lambda: event]
            starts += [lambda: writer.write(data), lambda: stream]
            print(await asyncio.gather(*map(code_of, starts)), is_exported(data))
        asyncio.run(main())
        pinned.close()
        print(eventually(lambda: not is_exported(small)))
    """
    assert output_of(code) == "[700, 700, 700, 700, 700] False\nTrue"


def test_write_to_host_memory_does_not_wait_for_its_sources_producer(gpu, foreign):
    source, target = zeros(64, gpu, "pinned"), zeros(64, "cpu")

    async def main():
        with Gate(foreign):
            foreign.memset(source.ptr, 7, 64)
            written = devbuf.aio.Writer(target).write(CudaArray(source, stream=foreign.handle))
            assert not written.done()
        await written

    asyncio.run(main())
    assert target.tobytes() == b"\7" * 64


def test_write_that_overlaps_itself_allocates_nothing_on_the_loop(gpu, driver):
    buffer = holding(noise(3 * MIB), gpu)
    gpu.trim()

    async def main():
        writer = devbuf.aio.Writer(buffer)
        await writer.write(buffer[:0])
        with driver.counting("cuMemAlloc") as calls:
            await writer.write(buffer[1:])
        assert calls == {"cuMemAlloc": 0}

    asyncio.run(main())
    assert buffer[:-1].tobytes() == noise(3 * MIB)[1:]
