"""Many pieces, blocks and strides, to completion."""

import mmap

import numpy as np
from peers import contents, noise

import devbuf
from devbuf._cli.cases import BATCH, KIB, pair_case, size_name, writing
from devbuf._cli.harness import Case

LOOP = "for a, b in zip(dsts, srcs): devbuf.copy(a, b, stream=s)"

# What devbuf does for tensors on a stream that is not theirs: it goes behind their own stream, and
# keeps the allocator from reusing them. Here `ts` stands for that other stream.
SAFE_FOREACH = """ts.wait_stream(torch.cuda.default_stream())
torch._foreach_copy_(t_dsts, t_srcs, True)
for it in t_dsts + t_srcs: it.record_stream(ts)"""


def batches(peers):
    for kinds in [("device", "pinned"), ("pinned", "device"), ("device", "device")]:
        sides = {
            "devbuf": BATCH,
            "cuda.core": "core_utils.copy_batch(ks, k_srcs, k_dsts)",
            "PyTorch": "torch._foreach_copy_(t_dsts, t_srcs, True)",
        }
        if kinds == ("device", "device") and "torch" in peers.names:
            sides["devbuf, tensors"] = "devbuf.copy_batch(t_dsts, t_srcs, stream=s)"
            sides["PyTorch, safely on another stream"] = SAFE_FOREACH
            sides["devbuf, tensors on their stream"] = (
                "devbuf.copy_batch(t_dsts, t_srcs, stream=ts_wrapped)\nts_wrapped.synchronize()"
            )
        yield pair_case(peers, 1000, 256, kinds, peers.waiting(sides), burst=10)

    for count, size, as_bytes in [
        (1000, 256, True),
        (1000, 4 * KIB, False),
        (4096, 32 * KIB, False),
    ]:
        data, dst = noise(count * size), devbuf.Buffer(count * size)
        pieces = [row.tobytes() if as_bytes else row.copy() for row in data.reshape(count, size)]
        names = {**peers.scope(dst=dst), "pieces": pieces}
        joined = (
            "np.frombuffer(b''.join(pieces), np.uint8)" if as_bytes else "np.concatenate(pieces)"
        )
        sides = {
            "devbuf": "devbuf.gather(dst, pieces, stream=s)",
            "CuPy, joined first": f"c_dst.set({joined}, cs)",
            "C, joined first": f"whole = {joined}\n"
            f"raw.copy(1, p_dst, whole.ctypes.data, {data.size}, wait=True)",
        }
        if not as_bytes and "torch" in names:
            names["pairs"] = list(
                zip(names["t_dst"].split(size), map(names["torch"].from_numpy, pieces))
            )
            sides["PyTorch, a copy each"] = "for a, b in pairs: a.copy_(b, True)"
        what = "bytes" if as_bytes else "NumPy arrays"
        yield peers.transfer(
            f"gather {count} x {size_name(size)} of {what}",
            names,
            sides,
            dst,
            data,
            burst=10 if count == 1000 else 1,
        )

    for kinds in [("device", "pinned"), ("device", "device")]:
        for count in (1, 2, 3, 4, 8):
            each = LOOP if count > 1 else "devbuf.copy(dsts[0], srcs[0], stream=s)"
            sides = {"devbuf": BATCH, "devbuf, a copy each": each}
            case = pair_case(peers, count, 256, kinds, sides, burst=50, seconds=0.05)
            case.name += ", to enqueue"
            yield case
            yield pair_case(peers, count, 256, kinds, peers.waiting(sides), burst=10, seconds=0.05)
    for count in (100_000, 1_000_000):
        yield pair_case(peers, count, 256, ("device", "pinned"), peers.waiting({"devbuf": BATCH}))

    rows = 4 << 20
    table, column, data = devbuf.Buffer(64 * rows), devbuf.Buffer(4 * rows), noise(64 * rows)
    table.copy_from(data)
    sides = {
        "devbuf": "devbuf.copy(dst, src, stream=s)",
        "PyTorch": "t_dst.copy_(t_src)",
        "CuPy": "cupy.copyto(c_dst, c_src)",
    }
    names = peers.scope(dst=column.view("float32"), src=table.view("float32", (rows, 16))[:, 3])
    expected = data.reshape(rows, 64)[:, 12:16].ravel()
    yield peers.transfer(
        "a column of 4 Mi floats at a 64 B pitch", names, sides, column, expected, seconds=0.05
    )


def block_cases(peers, layers, page, real_layout):
    """512 shuffled blocks of each layer, between the GPU and a mapping that is pinned in place."""
    blocks, moved = 1024, 512
    rng = np.random.default_rng(0)
    on_gpu, on_host = rng.permutation(blocks)[:moved], rng.permutation(moved)
    host = devbuf.Buffer.pin(mmap.mmap(-1, layers * moved * page))
    cache = devbuf.Buffer(layers * blocks * page)
    if real_layout:  # kv.transpose(0, 1) of [2, blocks, ...], and pool[:, layer]
        strides = (blocks * page, page // 2, blocks * page // 2, 1)
        whole = cache.view("uint8", (layers, blocks, 2, page // 2), strides=strides)
        pool = host.view("uint8", (layers, moved, page), strides=(page, layers * page, 1))
    else:
        whole, pool = (
            cache.view("uint8", (layers, blocks, page)),
            host.view("uint8", (layers, moved, page)),
        )
    names = {
        **peers.scope(host=host, cache=cache),
        "kv": [whole[i] for i in range(layers)],
        "pool": [pool[i] for i in range(layers)],
        "on_gpu": on_gpu,
        "on_host": on_host,
    }

    def same():
        here = contents(whole).reshape(layers, blocks, page)[:, on_gpu]
        return here.all() and np.array_equal(here, np.asarray(pool)[:, on_host])

    host.copy_from(noise(len(host)))
    title = f"copy_blocks {layers} x {moved} x {size_name(page)}" + ", real layout" * real_layout
    for way, arguments, dst, line in [
        ("up", "kv, on_gpu, pool, on_host", cache, "p_cache, p_host"),
        ("down", "pool, on_host, kv, on_gpu", host, "p_host, p_cache"),
    ]:
        yield Case(
            f"{title}, {way}",
            names,
            peers.waiting({"devbuf": f"devbuf.copy_blocks({arguments}, stream=s)"}),
            clear=lambda dst=dst: dst.fill(0),
            check=same,
            nbytes=len(host),
            seconds=0.1,
            unchecked={
                "C, one contiguous copy": f"raw.copy({{n}}, {line}, {len(host)}, wait=True)"
            },
        )
        devbuf.copy_blocks(names["kv"], on_gpu, names["pool"], on_host)


def blocks(peers):
    for layers, page in [(64, 32 * KIB), (160, 8 * KIB)]:
        for real_layout in (False, True):
            yield from block_cases(peers, layers, page, real_layout)

    for layers in (1, 32):
        count, page = 1024 // layers, 256
        data = noise(1024 * page)
        dst, src = devbuf.Buffer(data.size), devbuf.Buffer(data.size, kind="pinned")
        src.copy_from(data)
        names = peers.scope(dst=dst, src=src)
        for side, memory in [("dsts", dst), ("srcs", src)]:
            whole = memory.view("uint8", (layers, count, page))
            names[side] = [devbuf.Array(whole[i], ordered=False) for i in range(layers)]
        names["index"] = np.random.default_rng(0).permutation(count)
        yield writing(
            f"copy_blocks of 1024 blocks in {layers} layers, to enqueue",
            names,
            {"devbuf": "devbuf.copy_blocks(dsts, index, srcs, index, stream=s)"},
            dst,
            data,
            burst=20,
            seconds=0.1,
            unchecked={"C, one small copy": "raw.copy({n}, p_dst, p_src, 256)"},
        )
