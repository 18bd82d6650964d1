"""transformers inside devbuf.transformers.enabled(), and outside it. `--match` picks "Llama" or
"experts". The files go in the folder for temporary files. No timed call meets a full collection
of the garbage that importing transformers leaves, which takes 0.2 s on either side.

`python job_transformers.py tiny` runs it all on cpu with small models. With other arguments, this
file is a new process that times its first load once it is told to.
"""

import concurrent.futures
import contextlib
import gc
import importlib.util
import json
import mmap
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from processes import serve_once, start

import devbuf
from devbuf._cli.cases import MIB
from devbuf._cli.harness import summarise

OURS, STOCK = SIDES = ("devbuf", "transformers")
LLAMA = {"hidden_size": 3072, "intermediate_size": 6912, "num_hidden_layers": 23}
LLAMA |= {"num_attention_heads": 24}
EXPERTS = {"hidden_size": 2048, "moe_intermediate_size": 384, "num_hidden_layers": 11}
EXPERTS |= {"num_attention_heads": 16, "num_experts": 64}
TINY = {"hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 2}
MODELS = {
    "a Llama of 5.1 GB": ("llama", LLAMA),
    "a mixture of experts of 3.8 GB, in 2,214 tensors": ("qwen3_moe", EXPERTS),
}


class Loader:
    """It has imported all that a load needs, and has started CUDA."""

    def __init__(self, kind, folder, device):
        import torch
        import transformers

        import devbuf.transformers

        self.torch, self.folder, self.device = torch, Path(folder), device
        self.on_gpu = device != "cpu"
        self.blocks = {OURS: devbuf.transformers.enabled, STOCK: contextlib.nullcontext}
        self.config_class = transformers.CONFIG_MAPPING[kind]
        self.model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[self.config_class]  # imports
        self.auto = transformers.AutoModelForCausalLM
        transformers.logging.disable_progress_bar()
        if not self.on_gpu:
            devbuf.torch._pretrained.DEVICE_TYPES = ("cpu",)
        torch.ones(1, device=device).item()

    def timed(self, side, call):
        """Every call meets an empty cache in PyTorch's allocator, as a first one does."""
        cuda = self.torch.cuda
        gc.collect()
        if self.on_gpu:
            cuda.empty_cache()
            cuda.reset_peak_memory_stats()
        self.before = self.gpu_memory()[1]
        start = time.perf_counter()
        with self.blocks[side]():
            result = call()
        if self.on_gpu:
            cuda.synchronize()
        return result, time.perf_counter() - start

    def load(self, side, folder=None, **options):
        options = {"device_map": self.device, **options}
        return self.timed(side, lambda: self.auto.from_pretrained(folder or self.folder, **options))

    def gpu_memory(self):
        """The most that PyTorch has had from the driver, and what it has now."""
        if not self.on_gpu:
            return 0, 0
        return self.torch.cuda.max_memory_reserved(), self.torch.cuda.memory_reserved()

    def digest(self, model):
        sums = [it.view(self.torch.int16).sum() for it in model.state_dict().values()]
        return hash(tuple(self.torch.stack(sums).tolist()))


class Job(Loader):
    def build(self, sizes):
        if self.on_gpu:  # room left in the last model's blocks would hide part of this one's peak
            gc.collect()
            self.torch.cuda.empty_cache()
        config = self.config_class(**{"vocab_size": 32000, **sizes})
        with self.torch.device(self.device):
            self.model = self.auto.from_config(config, dtype=self.torch.bfloat16).eval()
        self.nbytes = sum(it.nbytes for it in self.model.state_dict().values())
        gc.freeze()  # so that the collection before each call is quick

    def check(self, model, dtype=None):
        got, expected = model.state_dict(), self.model.state_dict()
        assert list(got) == list(expected), "wrong names"
        for name, it in expected.items():
            it = it.to(dtype or it.dtype)
            assert (got[name].dtype, got[name].device) == (it.dtype, it.device), name
            assert self.torch.equal(got[name], it), f"wrong bytes in {name}"

    def saves(self):
        def stock():
            self.model.save_pretrained(self.folder)
            for path in self.folder.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())

        other = self.folder.with_name("ours")
        ours = self.timed(OURS, lambda: self.model.save_pretrained(other))[1]
        self.check(self.load(OURS, other)[0])
        shutil.rmtree(other)
        return {OURS: [ours], STOCK: [self.timed(STOCK, stock)[1]]}

    def first_loads(self, children):
        times = {}
        for side, child in children.items():
            seconds, digest = json.loads(child.communicate("go\n")[0])
            assert digest == self.digest(self.model), f"{side} loaded wrong bytes"
            times[side] = [seconds]
        return times

    def later_loads(self, **options):
        """Gives the seconds, and the MiB of GPU memory at the peak and afterwards."""
        times, peak, left = {OURS: [], STOCK: []}, {}, {}
        for side in [STOCK, OURS, OURS, OURS, OURS]:
            model, seconds = self.load(side, **options)
            times[side].append(seconds)
            # devbuf's peak is that of the whole process, so it can only overstate this call's.
            stats = devbuf.Device(self.device).stats()
            held = [stats[it] for it in ("device", "scratch") if side == OURS and self.on_gpu]
            own = sum(it["peak"] for it in held), sum(it["in_use"] + it["cached"] for it in held)
            for table, theirs, ours in zip((peak, left), self.gpu_memory(), own):
                table[side] = [(theirs + ours - self.before) / MIB or 1e-9]
            self.check(model, options.get("dtype"))
            del model
        return times, *({side: it[side] for side in SIDES} for it in (peak, left))

    def on_the_cpu(self):
        def first_logits():
            with self.torch.no_grad():
                return self.auto.from_pretrained(self.folder)(self.torch.tensor([[5]])).logits

        times, results = {OURS: [], STOCK: []}, []
        for side in (STOCK, OURS, STOCK):
            logits, seconds = self.timed(side, first_logits)
            times[side] = [seconds]  # the first call also starts PyTorch's threads
            results.append(logits)
        assert self.torch.allclose(results[0], results[1], atol=0.1)
        return times

    def cold_loads(self):
        from checkpoint_files import evict

        paths, times = list(self.folder.glob("*.safetensors")), {}
        for side in (OURS, "disk, by direct reads", STOCK):
            gc.collect()
            evict(paths)
            if side in SIDES:
                model, seconds = self.load(side)
                self.check(model)
                del model
            else:
                seconds = sum(map(read_directly, paths))
            times[side] = [seconds]
        return times


def read_directly(path, threads=16, chunk=8 * MIB):
    def read(first):
        with mmap.mmap(-1, chunk) as memory:
            for offset in range(first * chunk, path.stat().st_size, threads * chunk):
                os.preadv(file.fileno(), [memory], offset)

    start = time.perf_counter()
    file = open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0)  # noqa: SIM115
    with file, concurrent.futures.ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    return time.perf_counter() - start


def prepare(kind, folder, device, side):
    loader = Loader(kind, folder, device)

    def first_load(_):
        model, seconds = loader.load(side)
        return seconds, loader.digest(model)

    return first_load


def model_cases(title, job, children):
    def row(name, samples, unit="s"):
        nbytes = job.nbytes if unit == "s" else 0
        return summarise(f"transformers, {title}: {name}", samples, unit=unit, nbytes=nbytes)

    yield row("save_pretrained, durable", job.saves())
    yield row("from_pretrained, a process's first", job.first_loads(children))
    for name, options in [("later", {}), ("converting", {"dtype": job.torch.float16})]:
        times, peak, left = job.later_loads(**options)
        yield row(f"from_pretrained, {name}", times)
        yield row(f"peak GPU memory, {name}", peak, "MiB")
        yield row(f"GPU memory afterwards, {name}", left, "MiB")
    yield row("on the CPU, up to the first logits", job.on_the_cpu())
    yield row("from_pretrained, cold", job.cold_loads())


def cases(models, device):
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())
        children = {
            kind: {
                side: start(stack, __file__, kind, f"{root}/{kind}", device, side) for side in SIDES
            }
            for kind, _ in models.values()
        }
        jobs = {kind: Job(kind, f"{root}/{kind}", device) for kind in children}
        for each in children.values():
            assert all(it.stdout.readline() for it in each.values()), "a process failed"
        for title, (kind, sizes) in models.items():
            (job := jobs.pop(kind)).build(sizes)
            yield from model_cases(title, job, children[kind])
            shutil.rmtree(job.folder)


def transformers_job(peers):
    if importlib.util.find_spec("transformers") is None:
        print("skipped transformers: it is not installed", file=sys.stderr)
        return
    chosen = {k: it for k, it in MODELS.items() if re.search(peers.options.match, k)}
    yield from cases(chosen, str(peers.device))


if __name__ == "__main__":
    if sys.argv[1:] == ["tiny"]:
        from devbuf._cli.report import print_table

        tiny = {title: (kind, sizes | TINY) for title, (kind, sizes) in MODELS.items()}
        for results in cases(tiny, "cpu"):
            print(results[0].case)
            print_table(results)
    else:
        serve_once(prepare)
