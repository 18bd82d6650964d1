"""Promise 5: any thread may call."""

import concurrent.futures
import contextlib
import ctypes
import signal
import threading
import weakref

import pytest

import devbuf
from support import KINDS, MIB, holding, is_exported, noise, zeros
from support.driver import Gate, call, context, current_context, make
from support.producers import CudaArray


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


@pytest.mark.parametrize("streams", ["none", "shared", "one each"])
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


def test_close_races_with_use(device):
    buffers, stream = [holding(b"\7" * 100_000, device) for _ in range(100)], devbuf.Stream(device)

    def work(i):
        seen = set()
        for buffer in buffers:
            try:
                if i == 0:
                    buffer.close()
                    zeros(100_000, device)
                else:
                    buffer.fill(7, stream=stream)
                    seen.update(buffer.tobytes()[::999])
            except ValueError as error:
                assert "closed" in str(error)
        return seen

    assert set().union(*on_threads(4, work)) <= {7}


class Interrupt(Exception):
    pass


@contextlib.contextmanager
def interrupted(handler=None):
    def interrupt(*_):
        raise Interrupt

    before = signal.signal(signal.SIGUSR1, handler or interrupt)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1])
    try:
        with pytest.raises(RuntimeError if handler else Interrupt):
            timer.start()
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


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
        with interrupted():
            waits[wait]()
        assert alive() is not None and not is_exported(host)
    any_stream.synchronize()
    assert alive() is None and host.count(1) == len(host)
    buffer.fill(9, stream=any_stream)
    assert buffer[-1:].tobytes() == b"\t"


def test_signal_handler_cannot_deadlock_on_the_interrupted_stream(gpu):
    buffer, stream = zeros(64, gpu), devbuf.Stream(gpu)
    with Gate(stream), interrupted(lambda *_: stream.synchronize()):
        buffer.copy_to(bytearray(64), stream=stream)
