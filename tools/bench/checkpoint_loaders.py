"""Each library's quickest way from safetensors files to the GPU, without GPUDirect Storage.

A function here imports its library and returns `load(paths)`, which gives a dict of tensors. With
`cold` it picks direct I/O. Several libraries read such settings only once, so that takes a process
of its own: run as a script, this file is one, and times a load for each line of its input.
"""

import gc
import json
import os
import sys
import time

import torch
from checkpoint_files import all_equal, evict, llama_shapes, random_tensors
from processes import open_answers

THREADS = min(16, len(os.sched_getaffinity(0)))
GPU = "cuda:0"


def ours(cold):
    import devbuf.safetensors

    return lambda paths: devbuf.safetensors.load(os.path.dirname(paths[0]), GPU)


def stock(cold):
    from safetensors.torch import load_file

    return lambda paths: {name: it for path in paths for name, it in load_file(path, GPU).items()}


def prefetch(cold):
    from safetensors import safe_open

    def tensors_of(path):
        file = safe_open(path, "pt", GPU, backend="pread")
        with file, file.prefetch(threads=THREADS) as coming:
            return list(coming)

    return lambda paths: dict(pair for path in paths for pair in tensors_of(path))


def fast(cold):
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(cold))
    from fastsafetensors import SafeTensorsFileLoader

    def load(paths):
        files = SafeTensorsFileLoader(None, GPU, nogds=True, max_threads=THREADS)
        files.add_filenames({0: paths})
        copied = files.copy_files_to_device(allow_inflight=True)
        tensors = {name: copied.get_tensor(name) for name in files.get_keys()}
        for each in (copied, files):
            each.close()
        return tensors

    return load


def instant(cold, mapped=False):
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"
    import instanttensor

    buffered = instanttensor.Backend.MMAP if mapped else instanttensor.BackendPolicy.BUFFERED

    def load(paths):
        with instanttensor.safe_open(paths, "pt", GPU, backend=None if cold else buffered) as files:
            return dict(files.tensors())

    return load


def runai(cold):
    ways = ["io_uring_direct", "libaio_direct"] * cold + ["sync_buffered"]
    os.environ["RUNAI_STREAMER_FS_STRATEGY"] = ",".join(ways)
    if not cold:
        os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(THREADS)
    from runai_model_streamer import SafetensorsStreamer

    def load(paths):
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(paths, device=GPU, owned=True)
            tensors = dict(streamer.get_tensors())
            torch.cuda.synchronize()
        return tensors

    return load


def kvik(cold):
    """It knows nothing of the format, so it reads whole files, and the tensors are views."""
    settings = {"COMPAT_MODE": "ON", "NTHREADS": THREADS}
    settings |= dict.fromkeys(["AUTO_DIRECT_IO_READ", "AUTO_DIRECT_IO_READ_OVERREAD"], int(cold))
    os.environ.update({f"KVIKIO_{name}": str(value) for name, value in settings.items()})
    import kvikio

    def views(path, whole):
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = whole[file.tell() :]
        for name, it in header.items():
            yield name, data[slice(*it["data_offsets"])].view(torch.bfloat16).view(it["shape"])

    def load(paths):
        wholes = [torch.empty(os.path.getsize(it), dtype=torch.uint8, device=GPU) for it in paths]
        files = [kvikio.CuFile(it) for it in paths]
        reads = [file.pread(whole) for file, whole in zip(files, wholes)]
        tensors = dict(pair for each in zip(paths, wholes) for pair in views(*each))
        for read, file in zip(reads, files):
            read.get()
            file.close()
        return tensors

    return load


LOADERS = {
    "devbuf load": ours,
    "safetensors": stock,
    "safetensors prefetch": prefetch,
    "fastsafetensors": fast,
    "InstantTensor": instant,
    "InstantTensor mapped": lambda cold: instant(cold, mapped=True),
    "Run:ai": runai,
    "KvikIO": kvik,
}


def serve(side, cache):
    answers = open_answers()
    load = LOADERS[side](cache == "cold")
    torch.ones(1, device=GPU).item()
    print("ready", file=answers)
    for line in sys.stdin:
        paths = json.loads(line)
        if cache == "cold":
            evict(paths)
        start = time.perf_counter()
        tensors = load(paths)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        assert all_equal(torch, tensors, random_tensors(torch, llama_shapes())), "wrong bytes"
        del tensors
        gc.collect()  # a mapping that lingers would keep the file cached
        torch.cuda.empty_cache()
        print(seconds, file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
