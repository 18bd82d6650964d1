"""devbuf.torch beside PyTorch's own calls and the other loaders. `--match` picks "Llama",
"6144" or "batch". The files go in the folder for temporary files, and are read from the page cache.

Run as a script, this file is a new process that times one side once it is told to.
"""

import contextlib
import functools
import gc
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from processes import host_bytes, serve_once, start

import devbuf
from devbuf._cli.cases import MIB
from devbuf._cli.harness import Case, library_of, summarise

ROUNDS = 4
PT, SAFETENSORS = "load a .pt file", "load safetensors"
TO_CPU, TO_GPU, SAVE = 'to("cpu")', 'to("cuda")', "save a .pt file, sync=False"


def models():
    from checkpoint_files import llama_shapes, many_shapes

    halved = {name: (it[0] // 2, *it[1:]) for name, it in many_shapes().items()}
    return {"a Llama of 5.1 GB": llama_shapes(3072, 6912, 23), "6144 tensors, 4.8 GB": halved}


class Model:
    """The same random tensors in every process, and their files. Each side is a generator of
    `(job, seconds)`, which checks what it did."""

    def __init__(self, folder, device):
        import torch

        import devbuf.torch

        self.torch, self.ours, self.folder, self.device = torch, devbuf.torch, Path(folder), device
        self.shapes = json.loads((self.folder / "shapes.json").read_text())
        self.pt, self.plain, self.checked = (self.folder / it for it in ("a.pt", "plain", "crc"))
        torch.ones(1, device=device).item()

    def tensors(self):
        torch = self.torch
        torch.manual_seed(0)
        options = {"dtype": torch.bfloat16, "device": self.device}
        return {name: torch.rand(it, **options) for name, it in self.shapes.items()}

    def module(self):
        root = self.torch.nn.Module()
        for name, tensor in self.tensors().items():
            *path, last = name.split(".")
            owner = root
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, self.torch.nn.Module())
                owner = owner._modules[part]
            owner.register_parameter(last, self.torch.nn.Parameter(tensor))
        return root

    def write(self):
        tensors = self.tensors()
        self.nbytes = sum(it.nbytes for it in tensors.values())
        self.ours.save(tensors, self.pt, sync=False)
        for folder in (self.plain, self.checked):
            options = {"max_shard_bytes": self.nbytes * 2 // 7, "checksums": folder is self.checked}
            self.ours.save(tensors, folder, sync=False, **options)

    def check(self, got):
        torch, expected = self.torch, self.tensors()
        got = {k: it if torch.is_tensor(it) else torch.from_dlpack(it) for k, it in got.items()}
        assert got.keys() == expected.keys(), "wrong names"
        assert all(torch.equal(got[k].to(self.device), it) for k, it in expected.items()), "wrong"

    def timed(self, call):
        """Every call meets an empty cache in PyTorch's allocator, as a first one does."""
        on_gpu = self.device != "cpu"
        if on_gpu:
            self.torch.cuda.synchronize()
            self.torch.cuda.empty_cache()
        start = time.perf_counter()
        result = call()
        if on_gpu:
            self.torch.cuda.synchronize()
        return result, time.perf_counter() - start

    def loading(self, job, load, rounds=ROUNDS):
        for left in reversed(range(rounds)):
            got, seconds = self.timed(load)
            if not left:
                self.check(got)
            del got
            yield job, seconds

    def filling(self, job, fill):
        module = self.module()
        with self.torch.no_grad():
            self.torch._foreach_zero_(list(module.parameters()))
        for _ in range(ROUNDS):
            yield job, self.timed(lambda: fill(module))[1]
        self.check(module.state_dict())

    def moving(self, to, rounds=ROUNDS):
        module = self.module()
        for _ in range(rounds):
            for job, device in [(TO_CPU, "cpu"), (TO_GPU, self.device)]:
                yield job, self.timed(lambda device=device: to(module, device))[1]
                assert {str(it.device) for it in module.parameters()} == {device}
        self.check(module.state_dict())

    def saving(self, save, rounds=1):
        tensors, path = self.tensors(), self.folder / "saved.pt"
        for left in reversed(range(rounds)):
            yield SAVE, self.timed(lambda: save(tensors, path))[1]
            if not left:
                self.check(self.ours.load(path, self.device))
            path.unlink()

    def save_at_its_best(self, tensors, path):
        from torch.utils.serialization import config

        with config.patch({"save.compute_crc32": False, "save.use_pinned_memory_for_d2h": True}):
            self.torch.save(tensors, path)

    def peer(self, side):
        from checkpoint_loaders import LOADERS

        load = LOADERS[side](False)
        paths = lambda: sorted(map(str, self.plain.glob("*.safetensors")))  # noqa: E731
        return self.loading(SAFETENSORS, lambda: load(paths()), 2)

    def new_sides(self):
        """Those that get a process of their own."""
        ours, base, device = self.ours, devbuf.safetensors, self.device

        def load(job, call, source, **options):
            return self.loading(job, lambda: call(source, device, **options))

        def iterate(*arguments):
            return dict(ours.iterate(*arguments))

        return {
            "devbuf.torch load .pt": load(PT, ours.load, self.pt),
            "devbuf.safetensors load": load(SAFETENSORS, base.load, self.plain),
            "devbuf.safetensors load_into": self.filling(
                SAFETENSORS, lambda it: base.load_into(it.state_dict(), self.plain)
            ),
            "devbuf.torch load": load(SAFETENSORS, ours.load, self.plain),
            "devbuf.torch load, verified": load(SAFETENSORS, ours.load, self.checked),
            "devbuf.torch load_into": self.filling(
                SAFETENSORS, lambda it: ours.load_into(it, self.plain)
            ),
            "devbuf.torch iterate": load(SAFETENSORS, iterate, self.plain),
            "devbuf.torch to": self.moving(ours.to),
        }

    def later_sides(self):
        """PyTorch's own calls take seconds, so a process's first is no different from its next."""
        torch, ours, device = self.torch, self.ours, self.device
        load = functools.partial(torch.load, self.pt, device, weights_only=True, mmap=True)
        return {
            "devbuf.torch load, verify=False": self.loading(
                PT, lambda: ours.load(self.pt, device, verify=False)
            ),
            "devbuf.safetensors load, verified": self.loading(
                SAFETENSORS, lambda: devbuf.safetensors.load(self.checked, device)
            ),
            "PyTorch, mmap=True": self.loading(PT, load, 1),
            "PyTorch": self.moving(lambda module, device: module.to(device), 1),
            "devbuf.torch save": self.saving(functools.partial(ours.save, sync=False), 2),
            "PyTorch, pinned and without CRCs": self.saving(self.save_at_its_best),
            "PyTorch, defaults": self.saving(torch.save),
        }

    def extra_memory(self):
        """In MiB: the most that a load takes on the host, and what it leaves on the GPU."""
        device, seen = devbuf.Device(self.device), []

        def on_gpu():
            held = [device.stats()[it] for it in ("device", "scratch")]
            in_pytorch = self.torch.cuda.memory_allocated() if device.is_cuda else 0
            return in_pytorch + sum(it["in_use"] + it["cached"] for it in held)

        gc.collect()
        device.trim()
        before = host_bytes(device), on_gpu()
        self.ours.load(self.pt, self.device, progress=lambda *_: seen.append(host_bytes(device)))
        return (max(seen) - before[0]) / MIB, (on_gpu() - before[1]) / MIB


def prepare(folder, device, side):
    model = Model(folder, device)
    timings = model.new_sides().get(side) or model.peer(side)
    return lambda _: list(timings)


def model_cases(title, shapes, device, absent):
    from checkpoint_loaders import LOADERS

    peers = [it for it in LOADERS if library_of(it) not in {*absent, "devbuf"}]
    first, later = {}, {}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "shapes.json").write_text(json.dumps(shapes))
        model = Model(folder, device)
        children = {
            it: start(stack, __file__, folder, device, it) for it in [*model.new_sides(), *peers]
        }
        model.write()
        ready = {side: it for side, it in children.items() if it.stdout.readline()}
        for side, child in children.items():
            answer = child.communicate("go\n")[0] if side in ready else ""
            if not answer:  # its process has said why
                print(f"skipped {side}: it failed", file=sys.stderr)
            for job, seconds in json.loads(answer or "[]"):
                table = later if side in first.get(job, ()) else first
                table.setdefault(job, {}).setdefault(side, []).append(seconds)
        for side, timings in model.later_sides().items():
            for job, seconds in timings:
                for table in (
                    (later, first) if side.startswith("PyTorch") and job in first else (later,)
                ):
                    table.setdefault(job, {}).setdefault(side, []).append(seconds)
        for when, table in [("a process's first", first), ("later", later)]:
            for job, times in table.items():
                yield summarise(f"torch, {title}: {job}, {when}", times, nbytes=model.nbytes)
        extra = zip(["most on the host", "left on the GPU"], model.extra_memory())
        samples = {f"devbuf, {what}": [it or 1e-9] for what, it in extra}
        yield summarise(f"torch, {title}: extra memory of a load", samples, unit="MiB")


def batch_cases(torch, device):
    import devbuf.torch

    def each_to(obj):
        if isinstance(obj, dict):
            return {key: each_to(it) for key, it in obj.items()}
        return [each_to(it) for it in obj] if isinstance(obj, list) else obj.to(device)

    def flat(obj):
        if torch.is_tensor(obj):
            return [obj]
        return [
            each for it in (obj.values() if isinstance(obj, dict) else obj) for each in flat(it)
        ]

    def tokens():
        return torch.randint(1000, (8, 128))

    batches = {
        "1 small tensor": {"tokens": tokens()},
        "3 small tensors": {"inputs": {"tokens": tokens(), "mask": tokens()}, "labels": tokens()},
        "32 small tensors": [{"boxes": torch.rand(7, 4), "labels": tokens()} for _ in range(16)],
        "39 MB of images": {"images": torch.rand(64, 3, 224, 224), "labels": tokens()},
    }
    for title, batch in batches.items():
        out = [None]

        def check(batch=batch, out=out):
            pairs = list(zip(flat(out[0]), flat(batch)))
            return all(str(it.device) == device and torch.equal(it.cpu(), src) for it, src in pairs)

        yield Case(
            f"torch, a batch of {title}: {TO_GPU}",
            {
                "to": devbuf.torch.to,
                "each_to": each_to,
                "batch": batch,
                "out": out,
                "device": device,
            },
            {"devbuf": "out[0] = to(batch, device)", "PyTorch": "out[0] = each_to(batch)"},
            check=check,
            burst=2 if "MB" in title else 50,
        )


def torch_job(peers):
    device = str(peers.device)
    yield from batch_cases(peers.names["torch"], device)
    for title, shapes in models().items():
        if re.search(peers.options.match, f"torch, {title}"):
            yield from model_cases(title, shapes, device, peers.absent)


if __name__ == "__main__":
    serve_once(prepare)
