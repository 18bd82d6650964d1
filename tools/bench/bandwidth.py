"""Large transfers, and pageable ones of every size, to completion."""

import mmap
import tempfile

import numpy as np
from peers import noise

import devbuf
from devbuf._cli import cases
from devbuf._cli.cases import GIB, MIB
from devbuf._cli.harness import Case


def beside_c(case):
    case.sides["C"] = f"raw.copy({{n}}, p_dst, p_src, {case.nbytes}, wait=True)"
    return case


def into_new_array(peers, src, data):
    """The pages of the destination are made on the way."""
    names = {**peers.scope(src=src), "made": [None]}
    sides = {
        "devbuf": "devbuf.copy(made[0], src, stream=s)",
        "PyTorch": "torch.from_numpy(made[0]).copy_(t_src)",
        "CuPy": "c_src.get(cs, out=made[0])",
    }
    return Case(
        "1 GiB to a new NumPy array",
        names,
        peers.waiting(sides),
        check=lambda: cases.holds(names["made"][0], data),
        before=f"made[0] = np.empty({GIB}, np.uint8)",
        nbytes=GIB,
    )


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
    yield peers.transfer(
        "fill 1 GiB", peers.scope(dst=first), sides, first, np.full(GIB, 7, np.uint8), seconds=0.05
    )
    for width in (8, 12, 16):
        size = GIB // width * width
        names = {**peers.scope(dst=first[:size]), "pattern": data[:width].tobytes()}
        filled = peers.transfer(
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
    yield beside_c(cases.copy_case(peers, "1 GiB from pinned memory", first, pinned, data))
    yield beside_c(cases.copy_case(peers, "1 GiB to pinned memory", pinned, first, data))
    yield beside_c(
        cases.copy_case(peers, "1 GiB device to device", second, first, data, seconds=0.05)
    )
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        mapping = devbuf.Buffer.wrap(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        yield beside_c(cases.copy_case(peers, "1 GiB from a mapped file", first, mapping, data))

    yield into_new_array(peers, first, data)

    if "torch" in peers.names:
        names = peers.scope(dst=first[:MIB], src=data[:MIB])
        sides = {
            "devbuf": "dst.copy_from(src, stream=ts_wrapped)",
            "PyTorch": "t_dst.copy_(t_src, True)",
        }
        yield cases.writing(
            "1 MiB from pageable memory behind 50 ms of work, to return",
            names,
            sides,
            first[:MIB],
            data[:MIB],
            seconds=0,
            samples=50,
            before="torch.cuda._sleep(100_000_000)",
        )


def pageable(peers):
    return map(beside_c, cases.pageable(peers))
