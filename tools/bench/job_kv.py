"""docs/examples/kv_offload.py at full size, beside a model's work. It needs PyTorch."""

import itertools
import statistics
import time

import numpy as np
from peers import example

import devbuf
from devbuf._cli.cases import KIB, size_name
from devbuf._cli.harness import library_of, summarise
from devbuf._native import _tune

BLOCKS, MOVED = 2048, 512


class Load:
    """A step of about a millisecond, queued ahead many times on a stream of its own."""

    def __init__(self, torch, name, step):
        self.torch, self.stream, self.clock = torch, torch.cuda.Stream(), torch.cuda.Stream()
        self.name, self.step = name, step

    def mark(self, stream):
        return stream.record_event(self.torch.cuda.Event(enable_timing=True))

    def beside(self, action, seconds):
        """The action's time, and a step's time during it over its time before and after."""
        marks = []
        self.torch.cuda.synchronize()
        with self.torch.cuda.stream(self.stream):
            for _ in range(min(80 + int(1200 * seconds), 450)):
                self.step()
                marks.append(self.mark(self.stream))
        marks[20].synchronize()
        began, start = self.mark(self.clock), time.perf_counter()
        action()
        seconds, ended = time.perf_counter() - start, self.mark(self.clock)
        self.torch.cuda.synchronize()
        during, apart = [], []
        for first, second in zip(marks[5:], marks[6:]):
            overlaps = began.elapsed_time(second) > 0 and first.elapsed_time(ended) > 0
            (during if overlaps else apart).append(first.elapsed_time(second))
        return seconds, statistics.mean(during) / statistics.mean(apart)


def matmuls(torch):
    a, out = torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    return Load(torch, "matmuls", lambda: torch.mm(a, a, out=out))


def decoding(torch):
    """Bound by memory: a batch of 8 goes through 4 GiB of weights."""
    weights = torch.empty(8, 16384, 16384, device="cuda", dtype=torch.bfloat16).normal_()
    x, out = torch.randn(2, 8, 16384, device="cuda").bfloat16()
    return Load(torch, "decoding", lambda: [torch.mm(x, it.T, out=out) for it in weights])


def sides_for(peers, pool, layers, blocks, slots, down):
    torch, raw, page = peers.names["torch"], peers.names["raw"], layers[0][0].nbytes
    host = torch.from_dlpack(pool.memory).view(torch.bfloat16).view(-1, len(layers), page // 2)
    t_blocks, t_slots = torch.from_numpy(blocks).cuda(), torch.from_numpy(slots)
    on_gpu = np.add.outer([it.data_ptr() for it in layers], blocks * page).ravel()
    on_host = (
        np.add.outer(np.arange(len(layers)), slots * len(layers)).ravel() * page + host.data_ptr()
    )
    dsts, srcs = (on_host, on_gpu) if down else (on_gpu, on_host)
    sizes = np.full_like(dsts, page)

    def indexing():
        for i, layer in enumerate(layers):
            if down:
                host[t_slots, i] = layer[t_blocks].cpu()
            else:
                layer[t_blocks] = host[t_slots, i].cuda()
        peers.names["ts"].synchronize()

    def stacked():
        whole = torch.empty_like(host[:MOVED], device="cuda")
        for i, layer in enumerate(layers if down else []):
            whole[:, i] = layer[t_blocks]
        for part, slot in zip(whole, slots.tolist()):
            host[slot].copy_(part, True) if down else part.copy_(host[slot], True)
        for i, layer in enumerate([] if down else layers):
            layer[t_blocks] = whole[:, i]
        peers.names["ts"].synchronize()

    def ours():
        (pool.offload(blocks, slots) if down else pool.reload(slots, blocks)).synchronize()

    def in_one_hop():
        usual = _tune("blocks_two_hops_min", 1 << 62)
        ours()
        _tune("blocks_two_hops_min", usual)

    sides = {
        "devbuf": ours,
        "devbuf, without scratch": in_one_hop,
        "C cuMemcpyBatchAsync": lambda: raw.copy_batch(
            1, *(it.ctypes.data for it in (dsts, srcs, sizes)), len(sizes), wait=True
        ),
        "PyTorch indexing": indexing,
        "PyTorch, through a full GPU copy": stacked,
    }
    if "cuda.core" not in peers.absent:
        core, stream = peers.names["core_utils"], peers.names["ks"]
        make = type(peers.converters["k_"](pool.memory)).from_handle
        k_srcs, k_dsts = ([make(at, page) for at in it.tolist()] for it in (srcs, dsts))
        sides["cuda.core"] = lambda: (core.copy_batch(stream, k_srcs, k_dsts), stream.sync())

    def clear():
        for it in [pool.memory] if down else layers:
            devbuf.fill(it, 0)

    def check():
        pages = host.cuda()[t_slots]
        return all(
            torch.equal(it[t_blocks], pages[:, i]) and pages[:, i].all()
            for i, it in enumerate(layers)
        )

    return sides, clear, check


def kv_cases(peers, loads, count, page, spacing):
    """The slots are shuffled, and with a spacing of 2 none is next to another."""
    torch, rng = peers.names["torch"], np.random.default_rng(0)
    layers = [torch.rand(BLOCKS, page // 2, device="cuda").add(1).bfloat16() for _ in range(count)]
    pool = example("kv_offload").HostPool(layers, MOVED * spacing)
    size = len(pool.memory) // spacing
    line = devbuf.Buffer(size)
    slots, shuffled = rng.permutation(MOVED) * spacing, rng.permutation(BLOCKS)
    for down, blocks in [(True, shuffled[:MOVED]), (False, shuffled[-MOVED:])]:
        sides, clear, check = sides_for(peers, pool, layers, blocks, slots, down)
        sides = {side: it for side, it in sides.items() if library_of(side) not in peers.absent}
        alone = {}
        for side, action in sides.items():
            clear()
            torch.cuda.synchronize()
            start = time.perf_counter()
            action()
            alone[side] = time.perf_counter() - start
            assert check(), side
        line.copy_from(pool.memory[:size])
        ends = (pool.memory.ptr, line.ptr)[:: 1 if down else -1]
        sides["C, one contiguous copy"] = lambda ends=ends: peers.names["raw"].copy(
            1, *ends, size, wait=True
        )
        title = f"KV {'offload' if down else 'reload'} {count} x {MOVED} x {size_name(page)}"
        title += ", slots apart" * (spacing > 1)
        for load in loads:
            samples = {side: [] for side in sides}
            for _, side in itertools.product(range(5), sides):
                samples[side].append(load.beside(sides[side], alone.get(side, size / 5e10)))
            times, steps = (
                {side: [it[i] for it in all_] for side, all_ in samples.items()} for i in (0, 1)
            )
            yield summarise(f"{title}, beside {load.name}", times, nbytes=size)
            yield summarise(f"{title}: a step of {load.name} takes", steps, unit="times as long")


def kv(peers):
    loads = [make(peers.names["torch"]) for make in (matmuls, decoding)]
    for count, page, spacing in [(64, 32 * KIB, 1), (160, 8 * KIB, 1), (64, 32 * KIB, 2)]:
        yield from kv_cases(peers, loads, count, page, spacing)
