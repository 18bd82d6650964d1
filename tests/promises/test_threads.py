"""Promise 5: any thread may call."""

import concurrent.futures
import contextlib
import ctypes
import mmap
import random
import threading
import weakref

import numpy as np
import pytest

import devbuf
from support import (
    KIB,
    KINDS,
    MIB,
    eventually,
    holding,
    is_exported,
    noise,
    output_of,
    tuned,
    zeros,
)
from support.driver import ForeignStream, Gate, call, context, current_context, make
from support.producers import CudaArray
from support.signals import interrupting, press_ctrl_c


def on_threads(count, work):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@contextlib.contextmanager
def someone_elses_context():
    other = make("cuCtxCreate_v2", 0, 0)
    yield
    call("cuCtxDestroy_v2", ctypes.c_void_p(other))


@pytest.mark.parametrize("current", [contextlib.nullcontext, context, someone_elses_context])
def test_callers_context_is_left_as_it_was(gpu, current):
    made_elsewhere = zeros(MIB, gpu)

    def work(_):
        with current():
            before, stream = current_context(), devbuf.Stream(gpu)
            for kind in KINDS:
                made_elsewhere.copy_from(holding(noise(MIB), gpu, kind), stream=stream)
            devbuf.Buffer.pin(bytearray(4096)).close()
            devbuf.fill(CudaArray(made_elsewhere[:1]), noise(MIB)[0], stream=stream)
            stream.record().synchronize()
            gpu.memory_info()
            gpu.trim()
            return made_elsewhere.tobytes() == noise(MIB) and current_context() == before

    assert on_threads(1, work) == [True]


@pytest.mark.parametrize("current", [contextlib.nullcontext, someone_elses_context])
def test_objects_are_used_and_dropped_on_another_thread(gpu, current):
    stream, data = devbuf.Stream(gpu), bytearray(MIB)
    owned = [stream, stream.record(), devbuf.Buffer.pin(data)]
    owned += [devbuf.Buffer(MIB, gpu, kind=kind) for kind in KINDS]
    del stream

    def work(_):
        with current():
            before = current_context()
            for buffer in owned[3:]:
                buffer.fill(7, stream=owned[0])
                buffer.copy_to(owned[2], stream=owned[0])
            del buffer
            owned[0].synchronize()
            owned.clear()
            gpu.trim()
            return current_context() == before

    assert on_threads(1, work) == [True]
    assert data == b"\7" * MIB and eventually(lambda: not is_exported(data))


def test_another_gpus_context_is_neither_used_nor_lost(gpu, second_gpu):
    buffer = zeros(MIB, gpu)
    with context(1):
        before = current_context()
        for stream in (None, 0, 2):
            buffer.copy_from(noise(MIB, stream or 0), stream=stream)
            assert buffer.tobytes() == noise(MIB, stream or 0) and current_context() == before


def test_per_thread_stream_is_the_calling_threads(gpu):
    stream, stalled, free = devbuf.Stream.wrap(2, gpu), zeros(4, gpu), zeros(4, gpu)

    def work(_):
        free.fill(9, stream=stream)
        stream.synchronize()
        return stream.done

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(work, 0).result()  # the driver makes that thread's stream now
        with Gate(ForeignStream(2)):
            stalled.fill(7, stream=stream)
            assert pool.submit(work, 0).result() and not stream.done
    assert (stalled.tobytes(), free.tobytes()) == (b"\7" * 4, b"\t" * 4)


def test_completions_need_no_gil_and_driver_calls_give_it_up(gpu):
    code = """
        import asyncio, ctypes, threading, devbuf
        from support.driver import ForeignStream, context
        streams = [devbuf.Stream() for _ in range(4)]
        handles = [ctypes.c_void_p(it.handle) for it in streams]
        buffer, source = devbuf.Buffer(1 << 20), devbuf.Buffer(1 << 20, kind="pinned")
        over, called = threading.Event(), []

        def wait_with_the_gil():
            with context():
                while not over.wait(0.0005):
                    for handle in handles:
                        assert ctypes.PyDLL("libcuda.so.1").cuStreamSynchronize(handle) == 0

        async def write(stream):
            for _ in range(100):
                await devbuf.aio.Writer(buffer, stream=stream).write(source)

        async def main():
            await asyncio.gather(*map(write, streams))

        thread = threading.Thread(target=wait_with_the_gil)
        thread.start()
        asyncio.run(main())
        over.set()
        thread.join()

        # Another library's callback, which needs the GIL while devbuf is in the driver.
        callback = ctypes.CFUNCTYPE(None)(lambda: called.append(1))
        stream, host = streams[0], devbuf.Buffer(1 << 20, kind="pinned")
        uses = [lambda: buffer.copy_to(bytearray(1 << 20), stream=stream), stream.synchronize,
                lambda: host.copy_from(source, stream=stream), stream.device.trim,
                lambda: devbuf.Buffer.pin(bytearray(4096)).close(),
                lambda: [buffer[:4].fill(1, stream=stream) for _ in range(3000)]]
        for use in uses:
            ForeignStream(stream.handle).call("cuStreamAddCallback", after=(callback, None, 0))
            use()
        stream.synchronize()
        print(len(called))
    """
    assert output_of(code) == "6"


@pytest.mark.parametrize("streams", ["none", "shared", "one each"])
@pytest.mark.one_case
def test_many_threads_on_one_buffer(device, streams):
    size = 300_000
    buffer, common = zeros(16 * size, device), devbuf.Stream(device)

    def work(i):
        stream = {"none": None, "shared": common, "one each": devbuf.Stream(device)}[streams]
        part, back = buffer[i * size : (i + 1) * size], bytearray(size)
        for turn in range(5):
            data = noise(size, i + turn)
            part.copy_from(data, stream=stream)
            part[:8].fill(i, stream=stream)
            part.copy_to(stream=stream).copy_to(back, stream=stream)
            assert back == bytes([i]) * 8 + data[8:]
        return True

    assert on_threads(16, work) == [True] * 16


def test_pageable_export_is_gone_on_return_while_another_thread_releases(device):
    buffer, over = devbuf.Buffer(64 * KIB, device), threading.Event()
    rows = [devbuf.Buffer(512, device) for _ in range(128)]  # enough to be held as one
    calls = [
        lambda data: devbuf.fill(data, 1),
        buffer.copy_from,
        lambda data: devbuf.copy_batch([*rows, buffer], [*[bytes(512)] * len(rows), data]),
    ]

    def release():
        while not over.is_set():
            devbuf.Buffer.wrap(mmap.mmap(-1, 4096)).close()  # unmapping lets go of the GIL

    other, held = threading.Thread(target=release), 0
    other.start()
    try:
        for call in calls * 1000:
            call(data := bytearray(len(buffer)))
            held += is_exported(data)
    finally:
        over.set()
        other.join()
    assert held == 0


def test_sixteen_threads_race_closes_against_every_use(device):
    size, streams = 48 * KIB, [None, devbuf.Stream(device), devbuf.Stream(device)]
    assert streams[2].handle is not None

    # A slot's Buffers only ever hold its own byte, so another shows that memory was reused early.
    def make(slot):
        return holding(bytes([slot]) * size, device, KINDS[slot % len(KINDS)])

    slots = [make(slot) for slot in range(8)]
    # Two users would race on the bytes, which is the caller's fault. Closing takes no turn.
    turns = [threading.Lock() for _ in slots]
    uses = [
        lambda it, slot, stream: it.fill(slot, stream=stream),
        lambda it, slot, stream: it.copy_from(bytes([slot]) * size, stream=stream),
        lambda it, slot, stream: devbuf.gather(it, [bytes([slot]) * 9] * 9, stream=stream) and None,
        lambda it, slot, stream: it.copy_to(bytearray(size), stream=stream),
        lambda it, slot, stream: it.copy_to(stream=stream).tobytes(),
        lambda it, slot, stream: it[100:].tobytes(),
        lambda it, slot, stream: devbuf.Buffer.wrap(it.view("int64")).tobytes(),
        lambda it, slot, stream: devbuf.Buffer.wrap(it.__dlpack__()).tobytes(),
        lambda it, slot, stream: stream and stream.record().synchronize(),
    ]

    def work(seed):
        choose, reads = random.Random(seed).choice, 0
        for _ in range(100):
            slot, stream = choose(range(len(slots))), choose(streams)
            try:
                if seed % 4 == 0:
                    slots[slot].close(stream)
                    slots[slot] = make(slot)
                    continue
                with turns[slot]:
                    seen = choose(uses)(slots[slot], slot, stream)
                if seen:
                    assert seen.count(slot) == len(seen)
                    reads += 1
            except ValueError as error:
                assert "closed" in str(error)
        return reads

    assert sum(on_threads(16, work)) > 0
    assert [it.tobytes() for it in slots] == [bytes([slot]) * size for slot in range(8)]


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("ending", ["close", "del", "a view's release"])
def test_a_pin_ends_with_its_buffer_while_other_threads_release_theirs(gpu, ending, exported):
    def work(_):
        for _ in range(150):
            with mmap.mmap(-1, 4 * KIB) as mapping:  # which cannot close while it is exported
                pinned = devbuf.Buffer.pin(mapping)
                assert not exported or pinned.ptr
                if ending == "close":
                    pinned.close()
                elif ending == "del":
                    del pinned
                else:
                    with memoryview(pinned):
                        pinned.close()
        return mapping.closed

    assert all(on_threads(4, work))


@pytest.mark.parametrize("wait", ["stream", "event", "no stream", "download", "upload"])
def test_signal_ends_a_wait_and_the_work_keeps_its_holds(gpu, any_stream, wait):
    buffer, host = zeros(40 * MIB, gpu), bytearray(b"\1" * (40 * MIB))
    array = CudaArray(buffer)
    alive = weakref.ref(array)
    waits = {
        "stream": any_stream.synchronize,
        "event": lambda: any_stream.record().synchronize(),
        "no stream": lambda: buffer.copy_to(host),
        "download": lambda: buffer.copy_to(host, stream=any_stream),
        "upload": lambda: buffer.copy_from(host, stream=any_stream),
    }
    with Gate(any_stream):
        devbuf.fill(array, 7, stream=any_stream)
        del array
        with pytest.raises(KeyboardInterrupt), interrupting(press_ctrl_c, 0.05):
            waits[wait]()
        assert alive() is not None and not is_exported(host)
    any_stream.synchronize()
    assert alive() is None and host.count(1) == len(host)
    buffer.fill(9, stream=any_stream)
    assert buffer[-1:].tobytes() == b"\t"


def test_signal_handler_cannot_deadlock_on_the_interrupted_stream(gpu):
    buffer, stream = zeros(64, gpu), devbuf.Stream(gpu)
    with Gate(stream), pytest.raises(RuntimeError), interrupting(stream.synchronize, 0.05):
        buffer.copy_to(bytearray(64), stream=stream)


@pytest.mark.parametrize("direction", ["upload", "download"])
@pytest.mark.long
def test_ctrl_c_ends_a_long_staged_copy_that_is_making_progress(gpu, direction):
    size, stream = 256 * MIB, devbuf.Stream(gpu)
    buffer, host = devbuf.Buffer(size, gpu), bytearray(size)
    buffer.fill(7)
    # One small chunk at a time makes it last for seconds.
    slowly = tuned(chunk_min=KIB, chunk_max=KIB, ring_bytes=KIB)
    with slowly, pytest.raises(KeyboardInterrupt), interrupting(press_ctrl_c, 0.05):
        (buffer.copy_from if direction == "upload" else buffer.copy_to)(host, stream=stream)
    if direction == "upload":
        host[::KIB] = b"\x09" * (size // KIB)  # which a source that is read again would show
    with memoryview(host) as whole:
        copied = whole[::KIB].tobytes()
    stream.synchronize()
    assert b"\x09" not in buffer.tobytes()[::KIB]
    assert host[::KIB] == copied and (host[-1], buffer[-1:].tobytes()) == (0, b"\7")
    assert not is_exported(host)
    buffer[:MIB].copy_from(noise(MIB), stream=stream)
    assert buffer[:MIB].tobytes() == noise(MIB)


@pytest.mark.parametrize("forwards", [False, True])
@pytest.mark.long
def test_ctrl_c_ends_a_long_move_within_one_array(forwards):
    array = np.zeros(256 * MIB, "u1")
    array[[1, -2]] = 1
    dst, src = (array[1:], array[:-1]) if forwards else (array[:-1], array[1:])
    # Tiny slices make it last for seconds.
    with tuned(move_slice=4), pytest.raises(KeyboardInterrupt), interrupting(press_ctrl_c):
        devbuf.copy(dst, src)
    assert (array[1], array[-2]) == ((1, 0) if forwards else (0, 1))


def test_threads_may_locate_one_array_while_others_use_it(gpu):
    buffer = holding(noise(64), gpu)
    arrays = [devbuf.Array(CudaArray(buffer), ordered=False) for _ in range(200)]

    def work(number):
        out = bytearray(64)
        for array in arrays:
            assert array.device == gpu if number % 2 else devbuf.copy(out, array) is None
        return number % 2 or out == noise(64)

    assert all(on_threads(4, work))
