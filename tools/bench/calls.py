"""The cost of one small call."""

import array
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from peers import contents, noise

import devbuf
from devbuf._cli.cases import BURST, MIB, writing
from devbuf._cli.harness import Case, summarise


def small_case(name, names, sides, expected):
    return writing(f"{name}, to enqueue", names, sides, names["dst"], expected, burst=BURST)


def on_streams(statement):
    return {"devbuf": statement.format("s"), "devbuf, foreign stream": statement.format("foreign")}


def calls(peers):
    host = noise(256)
    pinned = devbuf.Buffer(256, kind="pinned")
    pinned.copy_from(host)
    names = peers.scope(dst=devbuf.Buffer(256), pinned=pinned, host=host)

    for pattern in (b"\7", b"\1\2", b"\1\2\3\4"):
        width, number = len(pattern), int.from_bytes(pattern, "little")
        value = 7 if width == 1 else pattern
        typed = dict(names)
        if "torch" in names:
            typed["t_dst"] = names["t_dst"].view(getattr(names["torch"], f"int{8 * width}"))
        if "cupy" in names:
            typed["c_dst"] = names["c_dst"].view(f"i{width}")
        sides = {
            **on_streams(f"dst.fill({value!r}, stream={{}})"),
            "C": f"raw.fill({{n}}, p_dst, 256, {number}, {width})",
            "cuda.core": f"k_dst.fill({value!r}, stream=ks)",
            "CuPy": "c_dst.data.memset_async(7, 256, cs)"
            if width == 1
            else f"c_dst.fill({number})",
            "PyTorch": f"t_dst.fill_({number})",
        }
        if width == 1:
            sides["C, through devbuf's table"] = "table_fill({n}, dst, s)"
        yield small_case(f"fill 256 B with {width} B", typed, sides, pattern * (256 // width))

    sides = {
        **on_streams("dst.copy_from(pinned, stream={})"),
        "C": "raw.copy({n}, p_dst, p_pinned, 256)",
        "C, through devbuf's table": "table_copy({n}, dst, pinned, s)",
        "cuda.core": "k_dst.copy_from(k_pinned, stream=ks)",
        "CuPy": "c_dst.set(c_pinned, cs)",
        "PyTorch": "t_dst.copy_(t_pinned, True)",
    }
    yield small_case("256 B from pinned memory", names, sides, host)
    sides = {
        **on_streams("dst.copy_from(host, stream={})"),
        "C": "raw.copy({n}, p_dst, p_host, 256)",
        "CuPy": "c_dst.set(host, cs)",
        "PyTorch": "t_dst.copy_(t_host, True)",
    }
    yield small_case("256 B from a NumPy array", names, sides, host)

    sides = {
        "devbuf": f"devbuf.Buffer({MIB})",
        "C": f"raw.allocate({{n}}, {MIB})",
        "cuda.core": f"kd.allocate({MIB}, stream=ks)",
        "CuPy": f"cupy.cuda.alloc({MIB})",
        "PyTorch": f"torch.empty({MIB}, dtype=torch.uint8, device='cuda')",
    }
    yield Case("allocate and free 1 MiB", names, sides, burst=BURST)


def arrays(peers):
    host = noise(256)
    names = peers.scope(dst=devbuf.Buffer(256), host=host)
    names.update(data=bytes(256), numbers=list(range(1000)), array=array)
    kinds = {"a NumPy array": "host", "a PyTorch tensor": "t_dst", "a CuPy array": "c_dst"}
    for what, name in kinds.items():
        if name in names:
            sides = {
                "devbuf": f"devbuf.Array({name})",
                "C, through devbuf's table": f"table_describe({{n}}, {name})",
                "cuda.core": f"core_utils.StridedMemoryView.from_any_interface({name}, -1)",
            }
            yield Case(f"describe {what}", names, sides, burst=BURST)
    names["Array"] = devbuf.Array
    yield Case(
        "describe bytes",
        names,
        {"devbuf": "Array(data)", "memoryview": "memoryview(data)"},
        burst=BURST,
    )
    sides = {"devbuf": "devbuf.SsizeArray(numbers)", "array.array": "array.array('q', numbers)"}
    yield Case("SsizeArray of 1000 ints", names, sides, burst=20)
    if "torch" not in names:
        return

    dst, names["kept"] = names["dst"], devbuf.Array(names["t_dst"])
    sides = {
        "devbuf": "devbuf.fill(t_dst, 0, stream=s)",
        "devbuf, on the tensor's stream": "devbuf.fill(t_dst, 0, stream=ts_wrapped)",
        "devbuf, given PyTorch's object": "devbuf.fill(t_dst, 0, stream=ts)",
        "devbuf, a kept Array on its stream": "devbuf.fill(kept, 0, stream=ts_wrapped)",
        "PyTorch zero_": "t_dst.zero_()",
        "PyTorch fill_": "t_dst.fill_(0)",
    }
    yield Case(
        "zero a 256 B tensor, to enqueue",
        names,
        sides,
        lambda: dst.fill(1),
        lambda: not contents(dst).any(),
        BURST,
    )
    sides = {
        "devbuf": "devbuf.copy(t_dst, host, stream=s)",
        "devbuf, on the tensor's stream": "devbuf.copy(t_dst, host, stream=ts_wrapped)",
        "CuPy": "c_dst.set(host, cs)",
        "PyTorch": "t_dst.copy_(t_host, True)",
    }
    yield small_case("256 B from NumPy into a tensor", names, sides, host)


def cpu(_):
    for size, burst in [(256, BURST), (1024 * MIB, 1)]:
        dst, src = devbuf.Buffer(size, "cpu"), noise(size)
        names = {"dst": dst, "src": src, "n_dst": np.asarray(dst), "np": np}
        checked = {
            "clear": lambda dst=dst: dst.fill(0),
            "burst": burst,
            "nbytes": size if burst == 1 else 0,
        }
        sides = {"devbuf": "dst.fill(7)", "NumPy": "n_dst.fill(7)"}
        yield Case(
            f"cpu: fill {size:,} B",
            names,
            sides,
            check=lambda it=names: (it["n_dst"] == 7).all(),
            **checked,
        )
        sides = {"devbuf": "dst.copy_from(src)", "NumPy": "np.copyto(n_dst, src)"}
        yield Case(
            f"cpu: copy {size:,} B",
            names,
            sides,
            check=lambda it=names: np.array_equal(it["n_dst"], it["src"]),
            **checked,
        )


def gather_halves(dst, src, _array):
    # A constant slice would be one object, whose reference count all the threads would fight over.
    half = len(src) // 2
    devbuf.gather(dst, (src[:half], src[half:]))


def threads(_):
    """Each thread works on Buffers of its own. Only free-threaded Python can scale."""
    turns = 100_000
    operations = {
        "fill": lambda dst, _src, _array: dst.fill(7),
        "copy": lambda dst, src, _array: dst.copy_from(src),
        "copy from a bytearray": lambda dst, _src, array: dst.copy_from(array),
        "gather of halves": gather_halves,
    }

    def work(operation):
        array = bytearray(b"\7" * 256)
        dst, src = devbuf.Buffer(256, "cpu"), devbuf.Buffer.wrap(array).copy_to()
        dst.fill(0)
        for _ in range(turns):
            operation(dst, src, array)
        return dst.tobytes() == array

    def time_of_a_call(count, operation):
        with ThreadPoolExecutor(count) as pool:
            start = time.perf_counter()
            if not all(pool.map(work, [operation] * count)):
                raise SystemExit("a thread wrote the wrong bytes")
            return (time.perf_counter() - start) / turns

    most = min(8, len(os.sched_getaffinity(0)))
    for name, operation in operations.items():
        samples = {f"devbuf, {count} at once": [] for count in (1, most)}
        for _ in range(9):
            for count, times in zip((1, most), samples.values()):
                times.append(time_of_a_call(count, operation))
        yield summarise(f"cpu: {name}, 256 B, on each thread", samples)


def imports(peers):
    modules = {"devbuf": "devbuf", "cuda.core": "cuda.core", "CuPy": "cupy"}
    code = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    samples = {side: [] for side in modules if side not in peers.absent}
    for _ in range(3):
        for side, times in samples.items():
            times.append(
                float(subprocess.check_output([sys.executable, "-c", code.format(modules[side])]))
            )
    yield summarise("import, in a new process", samples)


FIRST_FILL = """
import time, torch, devbuf
tensor = torch.zeros(256, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
{}
torch.cuda.synchronize()
print(time.perf_counter() - start)
assert torch.from_dlpack(tensor).tolist() == [7] * 256
"""


def first_calls(peers):
    """PyTorch has made the context, and the driver's cache of compiled code is empty."""
    sides = {
        "devbuf": ("devbuf.fill(tensor, 7)", "1"),
        "devbuf, with a new Buffer": ("(tensor := devbuf.Buffer(256)).fill(7)", "1"),
        "devbuf, with only PTX": ("devbuf.fill(tensor, 7)", "ptx"),
    }

    def seconds(call, kernels):
        with tempfile.TemporaryDirectory() as cache:
            settings = os.environ | {"CUDA_CACHE_PATH": cache, "DEVBUF_KERNELS": kernels}
            command = [sys.executable, "-c", FIRST_FILL.format(call)]
            return float(subprocess.check_output(command, env=settings))

    samples = {side: [seconds(*it) for _ in range(3)] for side, it in sides.items()}
    yield summarise("the first fill of 256 B in a new process", samples)
