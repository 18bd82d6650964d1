"""The headline cases: a small fill, pageable memory, batches, a transpose and a file."""

from __future__ import annotations

import math
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import devbuf
from devbuf._cli.harness import Case
from devbuf._cli.peers import Peers

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BURST = 200
BATCH = "devbuf.copy_batch(dsts, srcs, stream=s)"


def noise(size: int, seed: int = 0) -> devbuf.Buffer:
    """Pageable bytes, none zero, with an odd period, so that a chunk in the wrong place shows."""
    period = random.Random(seed).randbytes(min(size, MIB + 1)).replace(b"\0", b"\1")
    data = devbuf.Buffer(size, kind="host")
    whole, rest = divmod(size, len(period))
    devbuf.gather(data, [period] * whole + [period[:rest]])
    return data


def holds(memory: Any, expected: Any) -> bool:
    actual, wanted = devbuf.Buffer.wrap(memory), devbuf.Buffer.wrap(expected)
    step = 8 * MIB
    scratch = bytearray(min(step, len(wanted)))
    for start in range(0, len(wanted), step):
        del scratch[len(wanted) - start :]
        part = slice(start, start + step)
        if actual[part].copy_to(scratch) != memoryview(wanted[part]):
            return False
    return len(actual) == len(wanted)


def size_name(size: int) -> str:
    units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")]
    return next(f"{size // unit} {name}" for unit, name in units if size >= unit)


def writing(
    name: str,
    names: dict[str, Any],
    sides: dict[str, str],
    dst: Any,
    expected: object,
    **options: Any,
) -> Case:
    """A case whose sides must each leave `expected` in the contiguous `dst`."""
    return Case(
        name, names, sides, lambda: devbuf.fill(dst, b"\0"), lambda: holds(dst, expected), **options
    )


def small_fill(peers: Peers) -> Case:
    dst = devbuf.Buffer(256, peers.device)
    sides = {
        "devbuf": "dst.fill(7, stream=s)",
        "cuda.core": "k_dst.fill(7, stream=ks)",
        "CuPy": "c_dst.data.memset_async(7, 256, cs)",
        "PyTorch": "t_dst.fill_(7)",
    }
    if not peers.device.is_cuda:
        sides["NumPy"] = "n_dst.fill(7)"
    return writing(
        "fill 256 B, to enqueue", peers.scope(dst=dst), sides, dst, b"\7" * 256, burst=BURST
    )


def copy_case(
    peers: Peers,
    name: str,
    dst: devbuf.Buffer,
    src: devbuf.Buffer,
    expected: devbuf.Buffer,
    **options: Any,
) -> Case:
    to_gpu, from_gpu = dst.kind == "device", src.kind == "device"
    sides = {"devbuf": "devbuf.copy(dst, src, stream=s)", "PyTorch": "t_dst.copy_(t_src, True)"}
    if to_gpu:
        sides["CuPy"] = "cupy.copyto(c_dst, c_src)" if from_gpu else "c_dst.set(c_src, cs)"
    elif from_gpu:
        sides["CuPy"] = "c_src.get(cs, out=c_dst, blocking=False)"
    else:
        sides["NumPy"] = "np.copyto(n_dst, n_src)"
    if "host" not in (dst.kind, src.kind):
        sides["cuda.core"] = "k_dst.copy_from(k_src, stream=ks)"
    names = peers.scope(dst=dst, src=src)
    return writing(name, names, peers.waiting(sides), dst, expected, nbytes=len(dst), **options)


def pageable(peers: Peers, largest: int = GIB) -> Iterator[Case]:
    data, back = noise(largest), devbuf.Buffer(largest, kind="host")
    buffer = devbuf.Buffer(largest, peers.device)
    size = 256
    while size <= largest:
        options = {"burst": max(1, min(20, 64 * MIB // size)), "seconds": 0.06}
        name, part, there = size_name(size), data[:size], buffer[:size]
        yield copy_case(peers, f"{name} from pageable memory", there, part, part, **options)
        if peers.device.is_cuda:
            there.copy_from(part)
            yield copy_case(
                peers, f"{name} to pageable memory", back[:size], there, part, **options
            )
        size *= 4


def pair_case(
    peers: Peers,
    count: int,
    size: int,
    kinds: tuple[Any, Any],
    sides: dict[str, str],
    **options: Any,
) -> Case:
    """Pieces with gaps between them, so that none merge. The destination's kind is first."""
    data = noise(2 * count * size)
    dst, src = (devbuf.Buffer(len(data), peers.device, kind=kind) for kind in kinds)
    src.copy_from(data)
    devbuf.fill(data.view("uint8", (count, 2, size))[:, 1], 0)
    pieces = {
        name: [whole[start : start + size] for start in range(0, len(whole), 2 * size)]
        for name, whole in [("dsts", dst), ("srcs", src)]
    }
    alone = all(side.startswith("devbuf") for side in sides)
    names = {**peers.names, **pieces} if alone else peers.scope(**pieces)
    return writing(
        f"{count:,} x {size_name(size)}, {src.kind} to {dst.kind}",
        names,
        sides,
        dst,
        data,
        **options,
    )


def counts(peers: Peers) -> Iterator[Case]:
    sides = {
        "devbuf": BATCH,
        "cuda.core": "core_utils.copy_batch(ks, k_srcs, k_dsts)",
        "CuPy": "for a, b in zip(c_dsts, c_srcs): a.set(b, cs)",
        "PyTorch": "torch._foreach_copy_(t_dsts, t_srcs, True)",
    }
    if not peers.device.is_cuda:
        sides["NumPy"] = "for a, b in zip(n_dsts, n_srcs): a[:] = b"
    for count in (1, 10, 100, 1000, 10_000):
        options = {"burst": max(1, min(10, 1000 // count)), "seconds": 0.06}
        yield pair_case(peers, count, 256, ("device", "pinned"), peers.waiting(sides), **options)


def transposed(peers: Peers, largest: int) -> Case:
    n = math.isqrt(min(largest, 64 * MIB) // 4)
    data = noise(4 * n * n)
    items = memoryview(data).cast("i")
    expected = b"".join(items[column::n].tobytes() for column in range(n))
    dst, src = (devbuf.Buffer(len(data), peers.device).view("int32", (n, n)) for _ in range(2))
    devbuf.copy(src, data)
    sides = {"devbuf": "devbuf.copy(dst, src.T, stream=s)", "PyTorch": "t_dst.copy_(t_src.T)"}
    if peers.device.is_cuda:
        sides["CuPy"] = "cupy.copyto(c_dst, c_src.T)"
    else:
        sides["NumPy"] = "np.copyto(n_dst, n_src.T)"
    name, names = f"transpose {n} x {n} int32", peers.scope(dst=dst, src=src)
    return writing(name, names, peers.waiting(sides), dst, expected, nbytes=len(data), seconds=0.06)


def cached_file(peers: Peers, size: int) -> Iterator[Case]:
    """Each side opens the file anew. The peers map it, which is their quickest way to a GPU."""
    data, dst = noise(size), devbuf.Buffer(size, peers.device)
    sides = {
        "devbuf": "dst.copy_from(devbuf.Buffer.open(path), stream=s)",
        "PyTorch": "t_dst.copy_(torch.from_file(path, size=len(dst), dtype=torch.uint8))",
    }
    if peers.device.is_cuda:
        sides["CuPy"] = "c_dst.set(np.asarray(np.memmap(path, mode='r')), cs)"
    else:
        sides["NumPy"] = "with open(path, 'rb', 0) as file: file.readinto(n_dst)"
    with tempfile.NamedTemporaryFile(prefix="devbuf-bench-") as file:
        file.write(memoryview(data))
        file.flush()
        name, names = f"{size_name(size)} from a cached file", peers.scope(dst=dst)
        names["path"] = file.name
        yield writing(name, names, peers.waiting(sides), dst, data, nbytes=size, seconds=0.06)


def headline(peers: Peers, largest: int) -> Iterator[Case]:
    yield small_fill(peers)
    yield from pageable(peers, largest)
    yield from counts(peers)
    yield transposed(peers, largest)
    yield from cached_file(peers, largest)
