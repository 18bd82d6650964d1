"""What queued work costs a small call that has nothing to do with it."""

import asyncio
import contextlib
import ctypes
import timeit

import numpy as np

import devbuf
from devbuf._cli.harness import summarise


@contextlib.contextmanager
def stalled(peers, stream):
    """Holds the stream behind a flag in pinned memory."""
    flag, helper = devbuf.Buffer(4, kind="pinned"), devbuf.Stream()
    flag.fill(0)
    opened = ctypes.c_uint32.from_address(flag.ptr)
    peers.names["raw"].driver.cuStreamWaitValue32_v2(
        ctypes.c_void_p(helper.handle), ctypes.c_uint64(flag.ptr), 1, 0
    )
    stream.wait(helper)
    try:
        yield
    finally:
        opened.value = 1
        stream.synchronize()


def times_of(statement, **names):
    timer = timeit.Timer(statement, globals={"devbuf": devbuf, **names})
    return [it / 200 for it in timer.repeat(25, 200)]


async def beside_pending(peers, array):
    samples, stream = {"devbuf, idle": times_of("devbuf.fill(a, 7)", a=array)}, devbuf.Stream()
    for count in (200, 20_000):
        target = devbuf.Buffer(512 * count)
        pieces = [np.ones(256, "u1") for _ in range(count)]
        writer = devbuf.aio.Writer(target, stream=stream)
        with stalled(peers, stream):
            writes = [writer.write(it) for it in pieces]
            samples[f"devbuf, {count:,} writes"] = times_of("devbuf.fill(a, 7)", a=array)
        await asyncio.gather(*writes)
        dsts = [target[i : i + 256] for i in range(0, len(target), 512)]
        srcs = [target[i + 256 : i + 512] for i in range(0, len(target), 512)]
        devbuf.copy_batch(dsts, srcs)  # pinning its tables would wait for the stall
        with stalled(peers, stream):
            devbuf.copy_batch(dsts, srcs, stream=stream)
            samples[f"devbuf, a batch of {count:,}"] = times_of("devbuf.fill(a, 7)", a=array)
    return samples


def pending(peers):
    array, host = np.zeros(64, "u1"), devbuf.Buffer(64, kind="host")
    samples = asyncio.run(beside_pending(peers, array))
    assert (array == 7).all()
    yield summarise("fill 64 B of an unrelated NumPy array, beside pending work", samples)

    peers.device.trim()
    samples = {"devbuf, idle": times_of("it.fill(7)", it=host)}
    devbuf.Buffer(64).fill(1)
    samples["devbuf, after a GPU call"] = times_of("it.fill(7)", it=host)
    assert host.tobytes() == b"\7" * 64
    yield summarise("fill 64 B of a host Buffer", samples)
