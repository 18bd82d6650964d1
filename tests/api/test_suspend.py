"""Giving memory back for a while."""

import asyncio
import contextlib
import pickle
import threading

import numpy as np
import pytest

import devbuf
from devbuf import Buffer
from support import MIB, eventually, holding, noise, output_of, tuned
from support.disk import SMALL_CHUNKS
from support.driver import Gate, Graph

DATA = noise(4096)


def sleeper(device, data=DATA):
    buffer = Buffer(len(data), device, suspendable=True)
    buffer.copy_from(data)
    return buffer


def in_use(device, kind):
    return device.stats()[kind]["in_use"]


@pytest.mark.parametrize("size", [0, 1, 5 * MIB + 1])
def test_bytes_and_address_survive(device, size):
    buffer = sleeper(device, noise(size))
    start, part = buffer.ptr, buffer[1:]
    for _ in range(2):
        buffer.suspend()
        buffer.suspend(keep=False)
        assert buffer.suspended and part.suspended and "suspended" in repr(buffer)
        buffer.resume()
        buffer.resume()
        assert (buffer.suspended, buffer.ptr, buffer.tobytes()) == (False, start, noise(size))


def test_without_keep_the_memory_is_only_usable_again(device):
    buffer = sleeper(device)
    start, part = buffer.ptr, buffer.view("u1")[::2]
    buffer.suspend(keep=False)
    buffer.resume()
    devbuf.fill(part, 7)
    assert (buffer.ptr, buffer.tobytes()[::2]) == (start, b"\7" * 2048)


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("ending", [Buffer.resume, Buffer.close])
def test_the_memory_goes_back_and_so_does_the_saved_copy(gpu, keep, ending):
    def now():
        return in_use(gpu, "device"), in_use(devbuf.Device("cpu"), "host")

    gpu.trim()
    on_gpu, on_host = now()
    buffer = Buffer(4 * MIB, gpu, suspendable=True)
    assert now() == (on_gpu + 4 * MIB, on_host)
    buffer.suspend(keep=keep)
    assert now() == (on_gpu, on_host + 4 * MIB * keep)
    ending(buffer)
    assert eventually(lambda: now() == (on_gpu + 4 * MIB * (ending is Buffer.resume), on_host))


async def write_to(memory):
    await devbuf.aio.Writer(memory).write(b"x")


USES = {
    "fill": lambda it, on: it.fill(0),
    "fill on a stream": lambda it, on: it[8:16].fill(0, stream=on),
    "source": lambda it, on: devbuf.copy(Buffer(8, it.device), it[:8], stream=on),
    "view": lambda it, on: devbuf.copy(bytearray(4), it.view("u1")[:8:2]),
    "cast": lambda it, on: devbuf.copy(np.zeros(2, "f8"), it[:8].view("f4"), cast=True),
    "batch": lambda it, on: devbuf.copy_batch([bytearray(1), it[:1]], [b"a", b"b"], stream=on),
    "blocks": lambda it, on: devbuf.copy_blocks(
        it.view("u1", (4, -1)), [0], np.ones((1, 1024), "u1"), [0]
    ),
    "prepared": lambda it, on: devbuf.Batch([Buffer(8, it.device)], [it[:8]]).run(stream=on),
    "aio": lambda it, on: asyncio.run(write_to(it)),
    "tobytes": lambda it, on: it.tobytes(),
    "pickle": lambda it, on: pickle.dumps(it, 5),
    "ptr": lambda it, on: it.ptr,
    "dlpack": lambda it, on: it.view("f4").__dlpack__(),
}


@pytest.mark.parametrize("use", USES)
def test_each_use_is_refused_meanwhile(device, use):
    buffer, stream = sleeper(device), devbuf.Stream(device)
    buffer.suspend()
    with pytest.raises(ValueError, match="suspended; call resume"):
        USES[use](buffer, stream)
    assert holding(DATA, device).tobytes() == DATA
    buffer.resume()
    assert buffer.tobytes() == DATA
    USES[use](buffer, stream)


def test_a_use_by_address_is_refused_too(device):
    buffer = sleeper(device)
    alias = Buffer.from_address(buffer.ptr + 8, 8)
    buffer.suspend()
    assert alias.suspended and not holding(DATA, device).suspended
    with pytest.raises(ValueError, match="suspended"):
        alias.fill(0)


@pytest.mark.parametrize("method", [Buffer.suspend, Buffer.resume])
def test_only_a_whole_suspendable_buffer_will_do(device, method):
    with sleeper(device) as closed:
        pass
    cases = {"suspendable=True": Buffer(8, device), "slice": sleeper(device)[1:], "closed": closed}
    for message, buffer in cases.items():
        with pytest.raises(ValueError, match=message):
            method(buffer)


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_other_kinds_are_refused(device, kind):
    with pytest.raises(ValueError, match=f"{kind} memory cannot be suspendable"):
        Buffer(8, device, kind=kind, suspendable=True)


def test_it_waits_for_other_libraries_and_for_jobs(gpu, foreign):
    buffer, stream = sleeper(gpu), devbuf.Stream(gpu)

    async def main():
        with Gate(foreign, stream) as gate:
            foreign.memset(buffer.ptr, 1, 8)
            written = devbuf.aio.Writer(buffer[8:], stream=stream).write(b"job")
            gate.open_soon()
            buffer.suspend()
        await written

    asyncio.run(main())
    buffer.resume()
    assert buffer.tobytes() == b"\1" * 8 + b"job" + DATA[11:]


def test_ctrl_c_ends_the_wait_and_changes_nothing(gpu):
    code = """
        import signal, devbuf
        from support.driver import Gate
        buffer = devbuf.Buffer(8, suspendable=True)
        buffer.fill(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with Gate():
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                buffer.suspend()
            except KeyboardInterrupt:
                print(buffer.suspended)
        print(sum(buffer.tobytes()))
    """
    assert output_of(code).split() == ["False", "8"]


def test_it_is_refused_from_within_a_call_on_that_memory(device, tmp_path):
    data = noise(1 << 16)
    buffer, other, seen = sleeper(device, bytes(len(data))), sleeper(device), []

    def progress(done, total):
        if 0 < done < total and not seen:
            with pytest.raises(RuntimeError, match="once that call has returned"):
                buffer.suspend()
            other.suspend()
            seen.append(done)

    path = tmp_path / "model.safetensors"
    devbuf.safetensors.save({"w": data}, path, sync=False)
    with tuned(**SMALL_CHUNKS):
        devbuf.safetensors.load_into({"w": buffer.view("u1")}, path, progress=progress)
    assert seen and other.suspended and buffer.tobytes() == data
    buffer.suspend()


def test_resume_on_a_full_gpu_loses_nothing(gpu, driver):
    buffer = sleeper(gpu)
    gpu.trim()
    full = driver.bytes_in_use()
    buffer.suspend()
    with driver.capacity(full):
        with Buffer(2 * MIB, gpu), pytest.raises(devbuf.OutOfMemoryError):
            buffer.resume()
        assert buffer.suspended
        buffer.resume()  # which has to empty the cache first
    assert buffer.tobytes() == DATA


def test_a_captured_graph_stays_valid(gpu, foreign):
    buffer = sleeper(gpu)
    with Graph(foreign) as graph:
        devbuf.copy(buffer[:8], buffer[8:16], stream=foreign)
    buffer.suspend()
    buffer.resume()
    graph.replay()
    assert buffer.tobytes() == DATA[8:16] + DATA[8:]
    graph.destroy()


def test_calls_that_race_with_it_succeed_or_are_refused(device):
    buffer, source, over = sleeper(device), holding(DATA, device), threading.Event()

    def use(stream):
        while not over.wait(0.0001):
            with contextlib.suppress(ValueError):
                buffer.copy_from(source, stream=stream)

    def toggle():
        for _ in range(15):
            buffer.suspend()
            buffer.resume()

    users = [threading.Thread(target=use, args=(it,)) for it in (None, devbuf.Stream(device))]
    togglers = [threading.Thread(target=toggle) for _ in range(2)]
    for thread in users + togglers:
        thread.start()
    for thread in togglers:
        thread.join()
    over.set()
    for thread in users:
        thread.join()
    assert buffer.tobytes() == DATA


def test_suspendable_memory_cannot_be_pinned(device):
    buffer = devbuf.Buffer(1 << 16, device, kind="host", suspendable=True)
    for operand in (buffer, buffer[8:16], memoryview(buffer)):
        with pytest.raises(ValueError, match="suspendable memory cannot be pinned"):
            devbuf.Buffer.pin(operand)
