"""docs/examples/checkpoint.py at full size. It needs PyTorch and safetensors."""

import json
import mmap
import re
import tempfile
from pathlib import Path

from peers import example

import devbuf
from devbuf._bench.cases import GIB, MIB
from devbuf._bench.harness import Case, summarise

PAIRS = 3072


class Baselines:
    """Each loads the file into existing parameters. A narrower one takes the first columns."""

    def __init__(self, torch, safetensors, path):
        self.torch, self.safetensors, self.path = torch, safetensors, path
        self.slots = [
            (torch.empty(4 * MIB, dtype=torch.uint8).pin_memory(), torch.cuda.Event())
            for _ in range(2)
        ]

    def entries(self, file, model):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        for name, parameter in model.items():
            begin, end = header[name]["data_offsets"]
            yield parameter, 8 + length + begin, end - begin, header[name]["shape"]

    def share(self, raw, shape, parameter):
        return raw.view(self.torch.bfloat16).view(shape)[..., : parameter.shape[-1]]

    def library(self, model):
        with self.safetensors.safe_open(self.path, "pt", "cuda:0") as file:
            for name, it in model.items():
                part = file.get_slice(name)
                whole = part.get_shape() == list(it.shape)
                it.copy_(file.get_tensor(name) if whole else part[:, : it.shape[1]])

    def loop(self, model):
        with open(self.path, "rb") as file:
            data = self.torch.frombuffer(
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=self.torch.uint8
            )
            for it, start, size, shape in self.entries(file, model):
                it.copy_(self.share(data[start : start + size], shape, it), True)

    def double_buffer(self, model):
        with open(self.path, "rb") as file:
            for i, (it, start, size, shape) in enumerate(self.entries(file, model)):
                slot, moved = self.slots[(i + 1) // 2 % 2]
                moved.synchronize()
                file.seek(start)
                file.readinto(slot[:size].numpy())
                it.copy_(self.share(slot[:size].cuda(non_blocking=True), shape, it))
                moved.record()


def private_memory(device):
    resident = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return (int(resident[1]) * 1024 + device._report()["staging_bytes"]) / MIB


def load_case(name, peers, names, stored, ranks):
    torch, checkpoint = peers.names["torch"], names["checkpoint"]
    wanted = {
        key: it[..., : it.shape[-1] // ranks] if it.ndim == 2 else it for key, it in stored.items()
    }
    model = {
        key: torch.nn.Parameter(it.clone(memory_format=torch.contiguous_format))
        for key, it in wanted.items()
    }
    size = sum(it.nbytes for it in model.values())
    pinned, line = devbuf.Buffer(GIB, kind="pinned"), devbuf.Buffer(GIB)
    sides = {
        "devbuf": f"checkpoint.load(model, checkpoint.open_tensors(path), 0, {ranks})",
        "devbuf, file mapped already": f"checkpoint.load(model, tensors, 0, {ranks})",
        "safetensors": "baselines.library(model); ts.synchronize()",
        "PyTorch loop": "baselines.loop(model); ts.synchronize()",
        "PyTorch, pinned double buffer": "baselines.double_buffer(model); ts.synchronize()",
    }
    return Case(
        name,
        {
            **names,
            **peers.scope(pinned=pinned, line=line),
            "model": model,
            "tensors": checkpoint.open_tensors(names["path"]),
        },
        sides,
        clear=lambda: torch._foreach_zero_(list(model.values())),
        check=lambda: all(torch.equal(model[key], it) for key, it in wanted.items()),
        nbytes=size,
        seconds=0,
        samples=2,
        unchecked={
            "C, from pinned memory": f"raw.copy(10, p_line, p_pinned, {size // 10}, wait=True)"
        },
    )


def cases(peers, folder):
    import safetensors.torch

    torch, checkpoint, path = peers.names["torch"], example("checkpoint"), folder / "model"
    stored = {}
    for i in range(PAIRS):
        for name, shape in [("weight", (2048, 768)), ("bias", (192,))]:
            stored[f"layers.{i}.{name}"] = torch.rand(shape, dtype=torch.bfloat16, device="cuda")
    safetensors.torch.save_file(stored, path)

    peers.device.trim()
    before = private_memory(peers.device)
    tensors = checkpoint.open_tensors(path)
    checkpoint.load(stored, tensors)
    extra = private_memory(peers.device) - before
    del tensors
    yield summarise("checkpoint load: extra memory", {"devbuf": [extra] * 2}, unit="MiB")

    names = {
        **peers.names,
        "checkpoint": checkpoint,
        "path": path,
        "stored": stored,
        "safetensors": safetensors,
        "baselines": Baselines(torch, safetensors, path),
    }
    yield load_case("checkpoint load", peers, names, stored, 1)
    yield load_case("checkpoint load of a column shard", peers, names, stored, 2)

    def saved_whole():
        with safetensors.safe_open(path, "pt", "cuda:0") as file:
            return all(torch.equal(file.get_tensor(key), it) for key, it in stored.items())

    sides = {
        "devbuf": "checkpoint.save(stored, path)",
        "safetensors": "safetensors.torch.save_file(stored, path)",
    }
    yield Case(
        "checkpoint save",
        names,
        sides,
        check=saved_whole,
        before="path.unlink()",
        nbytes=path.stat().st_size,
        seconds=0,
        samples=2,
    )


def checkpoint(peers):
    with tempfile.TemporaryDirectory() as folder, peers.names["torch"].no_grad():
        yield from cases(peers, Path(folder))
