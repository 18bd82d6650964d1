"""Loading and saving checkpoints, and KV blocks in a file. It needs PyTorch and safetensors.

The files go in the folder for temporary files, so point TMPDIR at the disk to measure.
"""

import contextlib
import gc
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from checkpoint_files import (
    PlainThreads,
    all_equal,
    evict,
    llama_shapes,
    many_shapes,
    random_tensors,
)
from peers import HERE, example
from processes import resident_bytes

import devbuf
from devbuf._cli.cases import GIB, KIB, MIB
from devbuf._cli.harness import Case, library_of, summarise


class Checkpoint:
    """Random tensors on the GPU, and the same in two cached shards."""

    def __init__(self, peers, title, shapes, folder):
        self.peers, self.title, self.folder = peers, title, folder
        self.torch = peers.names["torch"]
        self.stored = random_tensors(self.torch, shapes)
        self.nbytes = sum(it.nbytes for it in self.stored.values())
        self.plain = PlainThreads(peers.names["raw"], self.nbytes + MIB)
        self.paths = self.write(folder)

    def write(self, folder):
        limit = self.nbytes * 55 // 100
        devbuf.safetensors.save(self.stored, folder, max_shard_bytes=limit, sync=False)
        return sorted(map(str, folder.glob("*.safetensors")))

    def case(self, title, names, sides, **options):
        plain, count = self.plain, self.nbytes // (256 * MIB) + 1
        ends = plain.memory.ptr, plain.pinned.ptr, self.nbytes // count
        names = {**self.peers.names, **vars(self), "shutil": shutil, "evict": evict, **names}
        names["from_pinned"] = lambda: names["raw"].copy(count, *ends, wait=True)
        options = {"nbytes": self.nbytes, "seconds": 0, "samples": 3, **options}
        return Case(f"checkpoint, {self.title}: {title}", names, sides, **options)

    def loading(self, title, loaders, folder=None, **options):
        torch, out = self.torch, {}
        model = {name: torch.empty_like(it) for name, it in self.stored.items()}
        paths = self.write(folder) if folder else self.paths
        sides = {
            "devbuf load_into": "devbuf.safetensors.load_into(model, folder); out.update(model)"
        }
        for side in loaders:
            sides[side] = f"out.update(loaders[{side!r}](paths)); torch.cuda.synchronize()"
        return self.case(
            title,
            {
                "model": model,
                "out": out,
                "loaders": loaders,
                "paths": paths,
                "folder": folder or self.folder,
            },
            sides,
            before="out.clear()",
            clear=lambda: torch._foreach_zero_(list(model.values())),
            check=lambda: all_equal(torch, out, self.stored),
            unchecked={"C pread": "plain.read(paths)", "C, from pinned memory": "from_pinned()"},
            **options,
        )

    def loading_columns(self):
        from safetensors import safe_open

        def half(it):
            return it[..., : it.shape[-1] // 2] if it.ndim == 2 else it

        def ours():
            with devbuf.safetensors.open(self.folder) as file:
                devbuf.safetensors.load_into(model, {name: half(it) for name, it in file.items()})

        def theirs():
            for path in self.paths:
                with safe_open(path, "pt", "cuda:0") as file:
                    for name in file.offset_keys():
                        model[name].copy_(file.get_slice(name)[..., : model[name].shape[-1]])
            self.torch.cuda.synchronize()

        wanted = {name: half(it) for name, it in self.stored.items()}
        model = {name: it.new_empty(it.shape) for name, it in wanted.items()}
        return self.case(
            "half of the columns",
            {"ours": ours, "theirs": theirs},
            {"devbuf": "ours()", "safetensors": "theirs()"},
            clear=lambda: self.torch._foreach_zero_(list(model.values())),
            check=lambda: all_equal(self.torch, model, wanted),
            nbytes=sum(it.nbytes for it in model.values()),
        )

    def saving(self, sync):
        from safetensors.torch import save_file

        def theirs():
            save_file(self.stored, target / "model.safetensors")

        target, save = (
            self.folder.with_name("saved"),
            f"devbuf.safetensors.save(stored, sync={sync}",
        )
        sides = {"devbuf": f"{save}, path=target / 'model.safetensors')"}
        if not sync:
            sides["devbuf, in 8 shards"] = f"{save}, path=target, max_shard_bytes=nbytes * 2 // 15)"
            sides["safetensors"] = "theirs()"
        return self.case(
            f"save, sync={sync}",
            {"target": target, "theirs": theirs},
            sides,
            before="shutil.rmtree(target, ignore_errors=True); target.mkdir()",
            check=lambda: all_equal(self.torch, devbuf.safetensors.load(target), self.stored),
            unchecked={"C pwrite": f"plain.write(target / 'plain', nbytes, direct={sync})"},
            warm_up=False,
            samples=5 if sync else 3,
        )

    def extra_memory(self):
        def in_use():
            return (resident_bytes() + self.peers.device._report()["staging_bytes"]) / MIB

        self.peers.device.trim()
        before, seen = in_use(), []
        devbuf.safetensors.load_into(
            self.stored, self.folder, progress=lambda *_: seen.append(in_use())
        )
        title = f"checkpoint, {self.title}: extra host memory"
        return summarise(title, {"devbuf": [max(seen) - before]}, unit="MiB")


@contextlib.contextmanager
def loader_processes(peers, cache, cores=None):
    """Gives a function for each side, which times a load in that side's own process. As in a new
    container, the driver's cache of compiled code is empty there."""
    from checkpoint_loaders import LOADERS

    def timer(child):
        def seconds(paths):
            child.stdin.write(json.dumps(paths).encode() + b"\n")
            return float(child.stdout.readline())

        return seconds

    def start(side):
        pinning = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
        return subprocess.Popen(
            [*pinning, sys.executable, HERE / "checkpoint_loaders.py", side, cache],
            env=os.environ
            | {"CUDA_CACHE_PATH": stack.enter_context(tempfile.TemporaryDirectory())},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    with contextlib.ExitStack() as stack:
        children = {
            side: stack.enter_context(start(side))
            for side in LOADERS
            if library_of(side) not in peers.absent and not (cache == "cold" and "mapped" in side)
        }
        yield {side: timer(it) for side, it in children.items() if it.stdout.readline()}
        for child in children.values():
            child.stdin.close()  # so that they all end at once


def in_turns(files, timers, rounds, times=None):
    """Adds to each side's list of times."""
    times = {} if times is None else times
    for side in ([*timers, *reversed(timers)] * rounds)[: rounds * len(timers)]:
        with contextlib.suppress(ValueError, BrokenPipeError):  # its process has said why it failed
            seconds = timers[side](files.paths)
            times.setdefault(side, []).append(seconds)
    return times


def summary(files, title, times):
    return summarise(f"checkpoint, {files.title}: {title}", times, nbytes=files.nbytes)


def first_loads(files):
    times = {}
    for _ in range(3):
        with loader_processes(files.peers, "cached") as timers:
            in_turns(files, timers, 1, times)
    return summary(files, "a first load", times)


def loads_on_four_cores(files):
    with loader_processes(files.peers, "cached", cores=4) as timers:
        in_turns(files, timers, 1)
        return summary(files, "on 4 cores", in_turns(files, timers, 3))


def cold_loads(files):
    def plain(paths):
        start = time.perf_counter()
        files.plain.read(paths, direct=True)
        return time.perf_counter() - start

    evict(files.paths)
    with loader_processes(files.peers, "cold") as timers:
        return summary(files, "cold", in_turns(files, {**timers, "C direct pread": plain}, 2))


def working_loaders(peers, paths):
    from checkpoint_loaders import LOADERS

    loaders = {}
    for side, make in LOADERS.items():
        if library_of(side) in peers.absent:
            continue
        try:
            (load := make(False))(paths)
            loaders[side] = load
        except Exception as problem:  # a peer that is absent or broken can raise anything
            print(f"skipped {side}: {problem!r}", file=sys.stderr)
    return loaders


def kv_on_disk(peers, folder, slots=1024, count=64):
    """Half of the slots, at random. Each has 2 MiB."""
    torch, rng = peers.names["torch"], np.random.default_rng(0)
    layers = [torch.rand(slots, 16 * KIB, device="cuda").add(1).bfloat16() for _ in range(count)]
    pool = example("kv_offload").DiskPool(layers, slots, folder / "slots")
    places, blocks = (rng.permutation(slots)[: slots // 2] for _ in range(2))
    size, expected = len(pool.memory) // 2, torch.stack([it[blocks] for it in layers], 1)
    plain = PlainThreads(peers.names["raw"], size)
    plain.write(folder / "plain", size, direct=True)
    names = {"pool": pool, "places": places, "blocks": blocks, "plain": plain, "size": size}
    names |= {"path": folder / "plain", "evict": evict}
    shared = {
        "before": "evict([pool.path])",
        "nbytes": size,
        "seconds": 0,
        "samples": 7,
        "warm_up": False,
    }

    def stored():
        whole = pool.memory.copy_to(devbuf.Buffer(2 * size)).view("bfloat16", (slots, count, -1))
        return torch.equal(torch.from_dlpack(whole)[places], expected)

    yield Case(
        "KV slots to a cold file",
        names,
        {"devbuf": "pool.offload(blocks, places); pool.memory.flush()"},
        check=stored,
        unchecked={"C direct pwrite, in order": "plain.write(path, size, direct=True)"},
        **shared,
    )
    yield Case(
        "KV slots from a cold file",
        names,
        {"devbuf": "pool.reload(places, blocks).synchronize()"},
        clear=lambda: torch._foreach_zero_(layers),
        check=lambda: torch.equal(torch.stack([it[blocks] for it in layers], 1), expected),
        unchecked={"C direct pread, in order": "plain.read([path], direct=True)"},
        **shared,
    )


def opening(folder, counts=(10_000, 100_000)):
    weight = np.zeros((2, 2), "f2")
    for count in counts:
        path, opened = folder / f"{count}.safetensors", []
        tensors = {f"model.layers.{i}.mlp.weight": weight for i in range(count)}
        devbuf.safetensors.save(tensors, path, sync=False)
        yield Case(
            f"checkpoint: open {count:,} tensors",
            {"devbuf": devbuf, "path": path, "opened": opened, "gc": gc},
            {"devbuf": "opened.append(devbuf.safetensors.open(path))"},
            before="opened.clear(); gc.enable()",
            check=lambda opened=opened, tensors=tensors: list(opened[0]) == sorted(tensors),
            seconds=0,
            samples=2,
        )


def model_cases(peers, folder, wanted):
    files = Checkpoint(peers, "a model", llama_shapes(), folder / "model")
    if wanted("a first load"):
        yield first_loads(files)
    if wanted("on 4 cores"):
        yield loads_on_four_cores(files)
    # This comes before any peer runs in this process, since some keep the files mapped.
    if wanted("model: cold"):
        yield cold_loads(files)
    loaders = working_loaders(peers, files.paths)
    yield files.loading("cached", loaders, samples=5)
    yield files.loading_columns()
    if wanted("tmpfs") and shutil.disk_usage("/dev/shm").free > files.nbytes + GIB:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            yield files.loading("tmpfs", loaders, Path(memory))
    os.sync()  # so that the disk is idle from here on
    yield from map(files.saving, (False, True))
    shutil.rmtree(folder / "saved", ignore_errors=True)
    if wanted("6144 tensors"):
        del files
        files = Checkpoint(peers, "6144 tensors", many_shapes(), folder / "many")
        yield files.extra_memory()
        yield files.loading("cached", loaders, warm_up=False)
        shutil.rmtree(folder / "many")


def checkpoint(peers):
    def wanted(title):
        return re.search(peers.options.match, title)

    with tempfile.TemporaryDirectory() as name, peers.names["torch"].no_grad():
        folder = Path(name)
        yield from itertools.chain(
            model_cases(peers, folder, wanted), kv_on_disk(peers, folder), opening(folder)
        )
