"""Large transfers, and pageable ones of every size, to completion."""

import mmap
import tempfile

import numpy as np
from harness import Case, library_of
from peers import GIB, MIB, contents, noise, size_name

import devbuf

WAITS = {"devbuf": "s", "cuda.core": "ks", "CuPy": "cs", "PyTorch": "ts"}


def waiting(sides):
    """Ends each side with a wait for its own stream."""
    endings = {
        name: f"; {stream}.{'sync' if stream == 'ks' else 'synchronize'}()"
        for name, stream in WAITS.items()
    }
    return {side: code + endings.get(library_of(side), "") for side, code in sides.items()}


def transfer(name, names, sides, dst, expected, **options):
    return Case(
        name,
        names,
        waiting(sides),
        clear=lambda: devbuf.fill(dst, b"\0"),
        check=lambda: np.array_equal(contents(dst), expected),
        nbytes=expected.nbytes,
        **options,
    )


def copy_case(name, peers, dst, src, expected, **options):
    to_gpu, from_gpu = (devbuf.asarray(it).cuda for it in (dst, src))
    sides = {
        "devbuf": "devbuf.copy(dst, src, stream=s)",
        "C": f"raw.copy({{n}}, p_dst, p_src, {expected.nbytes}, wait=True)",
        "CuPy": "c_src.get(cs, out=c_dst, blocking=False)"
        if not to_gpu
        else "cupy.copyto(c_dst, c_src)"
        if from_gpu
        else "c_dst.set(c_src, cs)",
        "PyTorch": "t_dst.copy_(t_src, True)",
    }
    if isinstance(dst, devbuf.Buffer) and isinstance(src, devbuf.Buffer):
        sides["cuda.core"] = "k_dst.copy_from(k_src, stream=ks)"
    return transfer(name, peers.scope(dst=dst, src=src), sides, dst, expected, **options)


def bandwidth(peers):
    data = noise(GIB)
    first, second, pinned = (
        devbuf.Buffer(GIB),
        devbuf.Buffer(GIB),
        devbuf.Buffer(GIB, kind="pinned"),
    )
    sides = {
        "devbuf": "dst.fill(7, stream=s)",
        "C": f"raw.fill({{n}}, p_dst, {GIB}, 7, 1, wait=True)",
        "cuda.core": "k_dst.fill(7, stream=ks)",
        "CuPy": f"c_dst.data.memset_async(7, {GIB}, cs)",
        "PyTorch": "t_dst.fill_(7)",
    }
    yield transfer(
        "fill 1 GiB", peers.scope(dst=first), sides, first, np.full(GIB, 7, np.uint8), seconds=0.05
    )
    for width in (8, 12, 16):
        size = GIB // width * width
        names = {**peers.scope(dst=first[:size]), "pattern": data[:width].tobytes()}
        filled = transfer(
            f"fill 1 GiB with {width} B",
            names,
            {"devbuf": "dst.fill(pattern, stream=s)"},
            first[:size],
            np.tile(data[:width], size // width),
            seconds=0.05,
        )
        filled.unchecked = {"C memset": f"raw.fill({{n}}, p_dst, {size}, 7, 1, wait=True)"}
        yield filled

    pinned.copy_from(data)
    yield copy_case("1 GiB from pinned memory", peers, first, pinned, data)
    yield copy_case("1 GiB to pinned memory", peers, pinned, first, data)
    yield copy_case("1 GiB device to device", peers, second, first, data, seconds=0.05)
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        yield copy_case("1 GiB from a mapped file", peers, first, mapping, data)

    if "torch" in peers.names:
        names = peers.scope(dst=first[:MIB], src=data[:MIB])
        sides = {
            "devbuf": "dst.copy_from(src, stream=ts_wrapped)",
            "PyTorch": "t_dst.copy_(t_src, True)",
        }
        busy = transfer(
            "1 MiB from pageable memory behind 1 s of work, to return",
            names,
            {},
            first[:MIB],
            data[:MIB],
            seconds=0,
        )
        busy.sides, busy.nbytes, busy.before = sides, 0, "torch.cuda._sleep(2_000_000_000)"
        yield busy


def pageable(peers):
    data, back, buffer = noise(GIB), np.empty(GIB, np.uint8), devbuf.Buffer(GIB)
    for size in (4**power for power in range(4, 16)):
        options = {"burst": max(1, min(20, 64 * MIB // size)), "seconds": 0.06}
        name, part = size_name(size), data[:size]
        yield copy_case(f"{name} from pageable memory", peers, buffer[:size], part, part, **options)
        yield copy_case(
            f"{name} to pageable memory", peers, back[:size], buffer[:size], part, **options
        )
