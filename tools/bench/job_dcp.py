"""devbuf.torch.dcp beside PyTorch's storage, on one rank. `--match` picks among the titles
"dcp, MODEL: PART", as in "Llama.*(load|pause)". The files go in the folder for temporary files.

Run as a script, this file is a new process that times one side once it is told to.
"""

import concurrent.futures
import contextlib
import gc
import json
import mmap
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from processes import host_bytes, serve_once, start

import devbuf
from devbuf._cli.cases import MIB, noise
from devbuf._cli.harness import library_of, summarise

PARTS = "memory", "load", "save", "durable", "training", "pause"
STAGINGS = "pinned", "device"
# The sides that get a process of their own, for each part.
NEW_SIDES = {"load": ["load"], "save": ["save"], "pause": STAGINGS}
CACHED, FIRST = "into the page cache", "devbuf, a process's first"
THREADS = 16
# The disk's own rate is taken from at most this many bytes.
DISK_BYTES = 4 << 30


def models():
    from checkpoint_files import llama_shapes, many_shapes

    return {
        "a Llama of 5.1 GB": llama_shapes(3072, 6912, 23),
        "6144 tensors, 9.7 GB": many_shapes(),
    }


class Model:
    """The same random tensors in every process. Each side is a generator of `(job, value)`, which
    checks what it did."""

    def __init__(self, folder, shapes, device):
        import torch
        import torch.distributed.checkpoint as dcp

        import devbuf.torch.dcp

        self.torch, self.dcp, self.ours = torch, dcp, devbuf.torch.dcp
        self.folder, self.device, self.on_gpu = Path(folder), device, device != "cpu"
        options = {"dtype": torch.bfloat16, "device": device}
        torch.manual_seed(0)
        self.tensors = {name: torch.rand(it, **options) for name, it in shapes.items()}
        self.state = {"model": self.tensors}
        self.loaded = {"model": {name: torch.zeros(it, **options) for name, it in shapes.items()}}
        self.nbytes = sum(it.nbytes for it in self.tensors.values())

    def timed(self, call, *arguments, **options):
        if self.on_gpu:
            self.torch.cuda.synchronize()
        begun = time.perf_counter()
        result = call(*arguments, **options)
        if self.on_gpu:
            self.torch.cuda.current_stream().synchronize()
        return result, time.perf_counter() - begun

    def writer(self, sync_files=False, **options):
        return self.ours.FileSystemWriter(self.folder, sync_files=sync_files, **options)

    def stock_writer(self):
        options = {"thread_count": 8, "cache_staged_state_dict": self.on_gpu}
        return self.dcp.FileSystemWriter(self.folder, sync_files=False, **options)

    def load(self, storage):
        """Returns the seconds that it took, once the folder is known to hold the state."""
        self.torch._foreach_zero_(list(self.loaded["model"].values()))
        reader = storage.FileSystemReader(self.folder)
        seconds = self.timed(self.dcp.load, self.loaded, storage_reader=reader)[1]
        self.check(self.loaded)
        return seconds

    def check(self, got):
        same = [(got["model"][k].to(self.device) == it).all() for k, it in self.tensors.items()]
        assert self.torch.stack(same).all(), "wrong bytes"

    def clear(self):
        """Each save meets an empty folder, and no pages that are still to be written back."""
        with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(Path.unlink, filter(Path.is_file, self.folder.iterdir())))

    def once_saved(self, side):
        self.dcp.save(self.state, storage_writer=self.writer())
        yield from side

    def loading(self, storage, rounds):
        for _ in range(rounds):
            yield "cached", self.load(storage)

    def saving(self, job, writer, rounds):
        for _ in range(rounds):
            self.clear()
            yield job, self.timed(self.dcp.save, self.state, storage_writer=writer)[1]
        self.load(self.ours)

    def disk(self, job):
        """Direct writes from host memory, scaled to the size of the state."""
        chunk = mmap.mmap(-1, 8 * MIB)
        chunk.write(noise(len(chunk)))
        starts = range(0, min(self.nbytes, DISK_BYTES), len(chunk))
        size, flags = len(starts) * len(chunk), os.O_WRONLY | os.O_CREAT | os.O_DIRECT

        def write():
            with open(os.open(self.folder / "direct", flags), "wb", 0) as file:
                os.posix_fallocate(file.fileno(), 0, size)
                with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
                    written = sum(pool.map(lambda at: os.pwrite(file.fileno(), chunk, at), starts))
                os.fsync(file.fileno())
            assert written == size, "a short write"

        yield job, self.timed(write)[1] * self.nbytes / size

    def pausing(self, staging):
        with contextlib.closing(self.writer(staging=staging)) as writer:
            for job in ("the first", *["later ones"] * 3):
                self.clear()
                saving, seconds = self.timed(self.dcp.async_save, self.state, storage_writer=writer)
                saving.result()
                yield job, seconds
        self.load(self.ours)

    def stock_pausing(self):
        """Only the copy is timed, since PyTorch takes many seconds to write it."""
        writer = self.stock_writer()
        for job in ("the first", "later ones"):
            staged, seconds = self.timed(writer.stage, self.state)
            yield job, seconds
        self.check(staged)

    def bus(self):
        size = min(self.nbytes, 256 * MIB)
        src, dst = (devbuf.Buffer(size, self.device, kind=it) for it in ("device", "pinned"))
        seconds = min(self.timed(dst.copy_from, src)[1] for _ in range(5))
        yield "later ones", seconds * self.nbytes / size

    def training(self, staging):
        """The mean step while a durable save is written, or with no staging while none is. On a
        GPU a step is of about 50 TFLOP, and ends by reading its loss."""
        torch = self.torch
        width, rows = (4096, 32768) if self.on_gpu else (8, 8)
        options = {"dtype": torch.bfloat16, "device": self.device}
        layers = [torch.nn.Linear(width, width, **options) for _ in range(16)]
        model, batch = torch.nn.Sequential(*layers), torch.rand(rows, width, **options)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=self.on_gpu)

        def step():
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        for _ in range(3):
            step()
        if staging is None:
            yield "a step", statistics.mean(self.timed(step)[1] for _ in range(10))
            return
        with contextlib.closing(self.writer(True, staging=staging)) as writer:
            saving, steps = self.dcp.async_save(self.state, storage_writer=writer), 0
            begun = time.perf_counter()
            while not (steps and saving.done()):
                step()
                steps += 1
            yield "a step", (time.perf_counter() - begun) / steps
            saving.result()
        self.load(self.ours)

    def memory(self, begin):
        """The most that the host holds while the Future that `begin` returns is running."""
        gc.collect()
        (device := devbuf.Device(self.device)).trim()
        running = begin()
        seen = [host_bytes(device)]
        while concurrent.futures.wait([running], 0.002).not_done:
            seen.append(host_bytes(device))
        running.result()
        yield "extra on the host", max(1, max(*seen, host_bytes(device)) - seen[0]) / MIB

    def memory_of_save(self, staging=None):
        with contextlib.ExitStack() as stack:
            writer = self.writer(staging=staging or "pinned")
            stack.callback(writer.close)
            if staging:  # the count starts once the copy is made
                yield from self.memory(
                    lambda: self.dcp.async_save(self.state, storage_writer=writer)
                )
            else:
                yield from self.memory_of(self.dcp.save, self.state, storage_writer=writer)
        self.load(self.ours)

    def memory_of_load(self):
        reader = self.ours.FileSystemReader(self.folder)
        yield from self.memory_of(self.dcp.load, self.loaded, storage_reader=reader)
        self.check(self.loaded)

    def memory_of(self, call, *arguments, **options):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            yield from self.memory(lambda: pool.submit(call, *arguments, **options))

    def new_sides(self):
        return {
            "load": self.loading(self.ours, 1),
            "save": self.saving(CACHED, self.writer(), 1),
            **{it: self.pausing(it) for it in STAGINGS},
        }

    def parts(self, elsewhere):
        """Memory comes first, before the heap has grown. PyTorch's own calls take seconds, so they
        get one sample each."""
        durable = "sync_files=True"
        return {
            "memory": {
                "devbuf load": self.once_saved(self.memory_of_load()),
                "devbuf save": self.memory_of_save(),
                **{f"devbuf async_save, {it}": self.memory_of_save(it) for it in STAGINGS},
            },
            "load": {
                "devbuf, verified": self.once_saved(self.loading(self.ours, 3)),
                FIRST: self.once_saved(elsewhere("load")),
                "PyTorch": self.once_saved(self.loading(self.dcp, 1)),
            },
            "save": {
                "devbuf": self.saving(CACHED, self.writer(), 3),
                FIRST: elsewhere("save"),
                "PyTorch, 8 threads": self.saving(CACHED, self.stock_writer(), 1),
            },
            "durable": {
                "devbuf": self.saving(durable, self.writer(True), 1),
                "the disk, by direct writes": self.disk(durable),
            },
            "training": {
                "no save": self.training(None),
                **{f"devbuf, {it}": self.training(it) for it in STAGINGS},
            },
            # This comes last, since PyTorch never gives its pinned memory back.
            "pause": {
                **{f"devbuf, {it}": elsewhere(it) for it in STAGINGS},
                "the bus": self.bus(),
                "PyTorch, cached and pinned": self.stock_pausing(),
            },
        }


def prepare(folder, device, side):
    import torch

    import devbuf.torch.dcp  # noqa: F401

    warnings.simplefilter("ignore")
    torch.ones(1, device=device).item()

    def timings(shapes):
        model = Model(folder, json.loads(shapes), device)
        gc.freeze()  # as the parent has done for PyTorch's side
        return list(model.new_sides()[side])

    return timings


def part_cases(title, model, sides, **units):
    """A side that fails, or that moves wrong bytes, is left out."""
    table = {}
    for side, values in sides.items():
        try:
            for job, value in list(values):
                table.setdefault(job, {}).setdefault(side, []).append(value)
        except (Exception, model.dcp.CheckpointException):
            print(f"skipped {side} in {title}: {traceback.format_exc()}", file=sys.stderr)
        model.clear()
    return [summarise(f"{title}, {job}", samples, **units) for job, samples in table.items()]


def model_cases(title, shapes, device, parts, absent):
    def elsewhere(side):
        yield from json.loads(children[side].communicate(json.dumps(shapes) + "\n")[0])

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        new = [side for part in parts for side in NEW_SIDES.get(part, ())]
        children = {it: start(stack, __file__, folder, device, it) for it in new}
        model = Model(folder, shapes, device)
        assert all(it.stdout.readline() for it in children.values()), "a process failed"
        for part, sides in model.parts(elsewhere).items():
            if part in parts:
                sides = {side: it for side, it in sides.items() if library_of(side) not in absent}
                units = {"unit": "MiB"} if part == "memory" else {}
                nbytes = 0 if part in ("memory", "training") else model.nbytes
                yield from part_cases(f"{title}: {part}", model, sides, nbytes=nbytes, **units)


def dcp_job(peers):
    device, cuda = str(peers.device), peers.names["torch"].cuda
    # Most programs train on the default stream, which is also that of a background save's thread.
    with cuda.stream(cuda.default_stream()) if peers.device.is_cuda else contextlib.nullcontext():
        for name, shapes in models().items():
            title = f"dcp, {name}"
            if parts := [it for it in PARTS if re.search(peers.options.match, f"{title}: {it}")]:
                yield from model_cases(title, shapes, device, parts, peers.absent)


if __name__ == "__main__":
    serve_once(prepare)
