"""CRC-32 on the GPU and on the host, beside zlib and a plain copy of as many bytes."""

import tempfile
import zlib

from peers import noise

import devbuf
from devbuf._cli.cases import GIB, MIB, size_name
from devbuf._cli.harness import Case

NEVER = 1 << 62


def checksum_case(peers, name, sides, expected, nbytes, operands, **options):
    """Each side leaves its result in `found[0]`."""
    found = [None]
    return Case(
        name,
        {**peers.names, **operands, "zlib": zlib, "found": found},
        {side: f"found[0] = {code}" for side, code in sides.items()},
        clear=lambda: found.__setitem__(0, None),
        check=lambda: found[0] == expected,
        nbytes=nbytes,
        **options,
    )


def one_range(peers, data):
    src, dst = devbuf.Buffer(data.nbytes), devbuf.Buffer(data.nbytes)
    src.copy_from(data)
    for name, key in [("", slice(None)), (" from an odd byte", slice(3, None))]:
        yield checksum_case(
            peers,
            f"crc32 of {size_name(data.nbytes)} on the GPU{name}",
            {"devbuf": "devbuf.crc32(src)"},
            zlib.crc32(data[key]),
            data[key].nbytes,
            {"src": src[key], "dst": dst[key]},
            unchecked={"devbuf copy": "devbuf.copy(dst, src)"},
        )


def tensors(peers, data, sizes):
    """Each tensor holds one of a few slices of `data`, so that zlib has little to check."""
    torch, keys = peers.names["torch"], [(i % 7, size) for i, size in enumerate(sizes)]
    device = str(peers.device)
    source = torch.from_numpy(data[: max(sizes) + 7]).to(device)
    srcs = [source[start : start + size].clone() for start, size in keys]
    crcs = {(start, size): zlib.crc32(data[start : start + size]) for start, size in set(keys)}
    return checksum_case(
        peers,
        f"crc32_batch of {len(sizes)} tensors, {sum(sizes) / 1e9:.1f} GB",
        {"devbuf": "devbuf.crc32_batch(srcs)"},
        [crcs[it] for it in keys],
        sum(sizes),
        {"srcs": srcs, "dsts": [torch.empty_like(it) for it in srcs]},
        unchecked={"devbuf copy_batch": "devbuf.copy_batch(dsts, srcs)"},
    )


def on_host(peers, data):
    expected, size = zlib.crc32(data), size_name(data.nbytes)
    ours = dict.fromkeys(["devbuf on one core", "devbuf on threads"], "devbuf.crc32(src)")
    yield checksum_case(
        peers,
        f"crc32 of {size} on the host",
        {**ours, "zlib": "zlib.crc32(src)"},
        expected,
        data.nbytes,
        {"src": data},
        settings={"devbuf on one core": {"threaded_min": NEVER}},
        samples=3,
    )
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        yield checksum_case(
            peers,
            f"crc32 of {size} in a cached file",
            {"devbuf": "devbuf.crc32(src)"},
            expected,
            data.nbytes,
            {"src": devbuf.Buffer.open(file)},
        )


def checksums(peers, size=GIB, large=3 * MIB, count=3072):
    data = noise(size)
    yield from one_range(peers, data)
    if "torch" in peers.names:
        yield tensors(peers, data, [large, 384] * count)
        yield tensors(peers, data, [8 * large] * 210)
    yield from on_host(peers, data)
