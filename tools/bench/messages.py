"""asyncio: messages a second, the loop's lag, and the cost of a wait."""

import asyncio
import itertools
import os
import statistics
import time

import numpy as np
from peers import contents, noise

import devbuf
import devbuf.aio
from devbuf._cli.cases import GIB, KIB, MIB
from devbuf._cli.harness import summarise

FRAMES = [256] * 192 + [8 * KIB] * 56 + [256 * KIB] * 8
SIZE = sum(FRAMES)
TASKS, STREAMS = 16, 4


def cut(whole):
    ends = itertools.accumulate(FRAMES)
    return [whole[end - size : end] for size, end in zip(FRAMES, ends)]


def make_frames(pinned, seed):
    """Frames that do not touch one another."""
    memory = np.asarray(devbuf.Buffer(SIZE + 64 * len(FRAMES), kind="pinned" if pinned else "host"))
    memory[:] = noise(len(memory), seed)
    ends = itertools.accumulate(size + 64 for size in FRAMES)
    return [memory[end - size : end] for size, end in zip(FRAMES, ends)]


def with_devbuf(stream, dst, frames):
    writer = devbuf.aio.Writer(dst, stream=stream)

    def send():
        writer.seek(0)
        return writer.write(frames)

    return send


def in_executor(copy, synchronize):
    def send():
        copy()
        return asyncio.get_running_loop().run_in_executor(None, synchronize)

    return send


def senders(names):
    """Each side's way to make a stream, and to make the function that sends one message."""
    sides = {
        "devbuf": (devbuf.Stream, with_devbuf),
        "devbuf, frames as Buffers": (
            devbuf.Stream,
            lambda s, d, f: with_devbuf(s, d, list(map(devbuf.Buffer.wrap, f))),
        ),
    }
    cupy, torch = names.get("cupy"), names.get("torch")

    def cupy_each(stream, dst, frames):
        pairs = list(zip(cut(cupy.from_dlpack(dst)), frames))
        return in_executor(
            lambda: [to.set(frame, stream) for to, frame in pairs], stream.synchronize
        )

    def cupy_joined(stream, dst, frames):
        to = cupy.from_dlpack(dst)
        return in_executor(lambda: to.set(np.concatenate(frames), stream), stream.synchronize)

    def torch_copies(stream, pairs):
        def copy():
            with torch.cuda.stream(stream):
                for to, frame in pairs():
                    to.copy_(frame, True)

        return in_executor(copy, stream.synchronize)

    def torch_each(stream, dst, frames):
        pairs = list(zip(cut(torch.from_dlpack(dst)), map(torch.from_numpy, frames)))
        return torch_copies(stream, lambda: pairs)

    def torch_joined(stream, dst, frames):
        to = torch.from_dlpack(dst)
        return torch_copies(stream, lambda: [(to, torch.from_numpy(np.concatenate(frames)))])

    if cupy:
        for side, make in [("CuPy, a copy each", cupy_each), ("CuPy, joined first", cupy_joined)]:
            sides[side] = (lambda: cupy.cuda.Stream(non_blocking=True), make)
    if torch:
        for side, make in [
            ("PyTorch, a copy each", torch_each),
            ("PyTorch, joined first", torch_joined),
        ]:
            sides[side] = (torch.cuda.Stream, make)
    return sides


async def repeat(send, times):
    for _ in range(times):
        await send()


async def throughput(names, pinned, messages):
    frames = [make_frames(pinned, seed) for seed in range(TASKS)]
    dsts = [devbuf.Buffer(SIZE) for _ in frames]
    sends = {}
    for side, (make_stream, make_sender) in senders(names).items():
        streams = itertools.cycle([make_stream() for _ in range(STREAMS)])
        sends[side] = [make_sender(*each) for each in zip(streams, dsts, frames)]
    rounds, samples = 5, {side: [] for side in sends}
    each = max(1, messages // TASKS // rounds)
    for _, side in itertools.product(range(rounds), sends):
        for dst in dsts:
            dst.fill(0)
        start = time.perf_counter()
        await asyncio.gather(*(repeat(send, each) for send in sends[side]))
        samples[side].append((time.perf_counter() - start) / (each * TASKS))
        assert all(dst.tobytes() == b"".join(sent) for dst, sent in zip(dsts, frames)), side
    kind = "pinned" if pinned else "pageable"
    return summarise(
        f"a message of 256 {kind} frames, {rounds * each * TASKS:,} sent", samples, nbytes=SIZE
    )


async def timer_lag(*loads):
    """The 99th percentile of how late a 1 ms timer is, while each load repeats."""
    running = True

    async def keep_up(send):
        while running:
            await send()

    tasks = [asyncio.ensure_future(keep_up(send)) for send in loads]
    lags = []
    for _ in range(300):
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        lags.append(time.perf_counter() - start - 0.001)
    running = False
    await asyncio.gather(*tasks)
    return statistics.quantiles(lags, n=100)[-1]


async def lag():
    streams = [devbuf.Stream() for _ in range(STREAMS)]
    data, large = noise(GIB), devbuf.Buffer(GIB)
    loads = {"idle loop": [], "devbuf, 1 GiB pageable writes": [with_devbuf(None, large, data)]}
    for pinned in (False, True):
        loads[f"devbuf, {'pinned' if pinned else 'pageable'} messages"] = [
            with_devbuf(streams[i % STREAMS], devbuf.Buffer(SIZE), make_frames(pinned, i))
            for i in range(TASKS)
        ]
    samples = {side: [] for side in loads}
    for _, side in itertools.product(range(3), loads):
        samples[side].append(await timer_lag(*loads[side]))
    assert np.array_equal(contents(large), data)
    return summarise("p99 lag of a 1 ms timer", samples)


async def round_trip():
    stream, dst, src = devbuf.Stream(), devbuf.Buffer(256), devbuf.Buffer(256, kind="pinned")
    loop = asyncio.get_running_loop()
    waits = {
        "devbuf, await stream": lambda: stream,
        "run_in_executor": lambda: loop.run_in_executor(None, stream.synchronize),
    }
    samples = {side: [] for side in waits}
    for value, side in itertools.product(range(1, 21), waits):
        src.fill(value)
        for _ in range(100):
            start = time.perf_counter()
            dst.copy_from(src, stream=stream)
            await waits[side]()
            samples[side].append(time.perf_counter() - start)
        assert dst.tobytes() == src.tobytes()
    return summarise("one small copy and a wait", samples)


async def waiting_cost(names):
    shares = []
    for _ in range(3):
        names["torch"].cuda._sleep(2_000_000_000)
        wall, used = time.perf_counter(), time.process_time()
        await names["ts_wrapped"]
        shares.append(100 * (time.process_time() - used) / (time.perf_counter() - wall))
    return summarise("CPU used while awaiting 1 s of work", {"devbuf": shares}, unit="% of a core")


async def cancellation(messages):
    streams = [devbuf.Stream() for _ in range(STREAMS)]

    async def task(i, times):
        frames, dst = make_frames(i % 2, i), devbuf.Buffer(SIZE)
        send, reader = (
            with_devbuf(streams[i % STREAMS], dst, frames),
            devbuf.aio.Reader(dst, stream=streams[i % STREAMS]),
        )
        back, expected = bytearray(SIZE), b"".join(frames)
        for turn in range(times):
            frames[-1][-1] = turn % 256
            sent = send()
            if turn % 10 == 3:
                await asyncio.sleep(0)
                if sent.cancel():
                    await streams[i % STREAMS]
                    continue
            await sent
            reader.seek(0)
            await reader.read(back)
            assert back == expected[:-1] + bytes([turn % 256])

    def usage():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / MIB, len(
                os.listdir("/proc/self/fd")
            )

    readings = []
    for _ in range(4):
        await asyncio.gather(*(task(i, messages // TASKS // 4) for i in range(TASKS)))
        readings.append(usage())
    for column, unit in enumerate(["MiB resident", "descriptors"]):
        samples = {f"after quarter {i + 1}": [it[column]] for i, it in enumerate(readings)}
        yield summarise("with a tenth of the writes cancelled", samples, unit=unit)


async def collect(results):
    return [each async for each in results]


def messages(peers):
    for pinned in (False, True):
        yield asyncio.run(throughput(peers.names, pinned, peers.options.messages))
    yield asyncio.run(lag())
    yield asyncio.run(round_trip())
    if "torch" in peers.names:
        yield asyncio.run(waiting_cost(peers.names))
    yield from asyncio.run(collect(cancellation(peers.options.messages)))
