"""Permuted and converting copies, to completion, beside a plain copy. They need PyTorch."""

import time

import devbuf
from devbuf._cli.harness import Case

# The source's shape and type, and the order of its axes in the destination.
PERMUTATIONS = {
    "transpose 8192 x 8192 bfloat16": ((8192, 8192), "bfloat16", (1, 0)),
    "transpose 8191 x 8193 float32": ((8191, 8193), "float32", (1, 0)),
    "NHWC to NCHW, 256 x 512 x 512 x 3 uint8": ((256, 512, 512, 3), "uint8", (0, 3, 1, 2)),
    "NCHW to NHWC, 64 x 256 x 56 x 56 float16": ((64, 256, 56, 56), "float16", (0, 2, 3, 1)),
    "swap heads and tokens, 4096 x 16 x 8 x 128 bfloat16": (
        (4096, 16, 8, 128),
        "bfloat16",
        (0, 2, 1, 3),
    ),
}
SHORT_AXES = {
    "CHW to HWC, 3 x 2160 x 3840 uint8": ((3, 2160, 3840), "uint8", (1, 2, 0)),
    "interleave stereo, 2 x 8 Mi int16": ((2, 8 << 20), "int16", (1, 0)),
}
IMAGES = ((128, 224, 224, 3), "uint8", (0, 3, 1, 2))
# The kinds of the destination and the source.
WAYS = {
    "on the GPU": ("device", "device"),
    "up from pageable memory": ("device", "host"),
    "down to pageable memory": ("host", "device"),
    "up from pinned memory": ("device", "pinned"),
    "down to pinned memory": ("pinned", "device"),
    "on the host": ("host", "host"),
}


class Memory:
    """One Buffer for each kind and side, which the cases share, since pinning is slow."""

    def __init__(self, peers, size):
        self.torch, self.size, self.buffers = peers.names["torch"], size, {}

    def array(self, kind, side, dtype, shape):
        if (kind, side) not in self.buffers:
            self.buffers[kind, side] = devbuf.Buffer(self.size, kind=kind)
        return self.buffers[kind, side].view(dtype, shape)

    def tensor(self, array):
        raw = self.torch.from_dlpack(devbuf.Buffer.wrap(array))
        return raw.view(getattr(self.torch, array.dtype)).view(array.shape)


def copy_case(peers, memory, name, way, shape, dtype, order, to=None):
    """The rate counts the bytes of the wider type, and so does the plain copy."""
    torch, (dst_kind, src_kind) = memory.torch, WAYS[way]
    where = "cuda" if peers.device.is_cuda else "cpu"
    src = memory.array(src_kind, "src", dtype, shape)
    dst = memory.array(dst_kind, "dst", to or dtype, [shape[i] for i in order])
    t_dst, t_src = memory.tensor(dst), memory.tensor(src)
    values = torch.rand(shape, device=where).mul(100).add(1).to(t_src.dtype)
    t_src.copy_(values)
    expected, size = values.permute(order).to(t_dst.dtype), max(dst.nbytes, src.nbytes)
    names = {
        **peers.names,
        "dst": dst,
        "src": src.transpose(order),
        "t_dst": t_dst,
        "t_src": t_src,
        "order": order,
        "time": time,
        "plain_dst": memory.array(dst_kind, "dst", "u1", size),
        "plain_src": memory.array(src_kind, "src", "u1", size),
    }
    sides = {
        "devbuf": f"devbuf.copy(dst, src, cast={bool(to)}, stream=s)",
        "PyTorch": "t_dst.copy_(t_src.permute(order), True)",
    }
    if way.startswith("up"):
        sides["PyTorch"] = "t_dst.copy_(t_src.cuda(non_blocking=True).permute(order))"
    elif way.startswith("down") and to:
        sides["PyTorch"] = "t_dst.copy_(t_src.permute(order).to(t_dst.dtype), True)"
    plain = {"devbuf, a plain copy": "devbuf.copy(plain_dst, plain_src, stream=s)"}
    burst = 10 if way == "on the GPU" else 1
    if way == "on the host":
        sides, plain = (
            {side: code.replace(", stream=s", "") for side, code in it.items()}
            for it in (sides, plain)
        )
        if not to:
            same_size = getattr(torch, f"int{8 * src.itemsize}")
            names.update(n_dst=t_dst.view(same_size).numpy(), n_src=t_src.view(same_size).numpy())
            sides["NumPy"] = "np.copyto(n_dst, n_src.transpose(order))"
    else:
        sides, plain = (
            peers.waiting({side: f"for _ in range({{n}}): {code}" for side, code in it.items()})
            for it in (sides, plain)
        )
    return Case(
        f"{name}, {way}",
        names,
        sides,
        clear=lambda: devbuf.fill(dst, 0),
        check=lambda: torch.equal(t_dst.to(where), expected),
        burst=burst,
        nbytes=size,
        seconds=0.05,
        samples=3 if way == "on the host" else 7,
        # PyTorch's threads spin for a while after their work, and would slow the next side's.
        before="time.sleep(0.03)" if way == "on the host" else "pass",
        unchecked=plain,
    )


def memory_for(peers):
    return Memory(peers, 256 << 20)


def permutations(peers):
    memory = memory_for(peers)
    for way in list(WAYS)[:-1]:
        for name, layout in PERMUTATIONS.items():
            yield copy_case(peers, memory, name, way, *layout)
    name, way = "128 images of 224 x 224 to NCHW", "up from pinned memory"
    yield copy_case(peers, memory, name, way, *IMAGES)
    yield copy_case(peers, memory, f"{name} float32", way, *IMAGES, "float32")


def host_permutations(peers):
    """Set DEVBUF_THREADS=1 and OMP_NUM_THREADS=1 to compare them on one thread."""
    memory = memory_for(peers)
    for name, layout in {**PERMUTATIONS, **SHORT_AXES}.items():
        yield copy_case(peers, memory, name, "on the host", *layout)
    case = copy_case(
        peers,
        memory,
        "BGR to RGB, 2160 x 3840 x 3 uint8",
        "on the host",
        (2160, 3840, 3),
        "uint8",
        (0, 1, 2),
    )
    names = case.names
    names.update(
        src=names["src"][..., ::-1],
        n_src=names["n_src"][..., ::-1],
        reverse=memory.torch.tensor([2, 1, 0]),
    )
    case.sides["PyTorch"] = "torch.index_select(t_src, 2, reverse, out=t_dst)"
    case.check = lambda: (names["n_dst"] == names["n_src"]).all()
    yield case


def conversions(peers):
    memory, count = Memory(peers, 1 << 30), 1 << 28
    narrowing, widening = ("float32", "bfloat16"), ("bfloat16", "float32")
    on_gpu = [
        narrowing,
        widening,
        ("float32", "float16"),
        ("float16", "bfloat16"),
        ("uint8", "float32"),
        ("int8", "float16"),
        ("float8_e4m3fn", "bfloat16"),
    ]
    for way in WAYS:
        pairs = (
            on_gpu if way == "on the GPU" else [widening if way.startswith("down") else narrowing]
        )
        for dtype, to in pairs:
            yield copy_case(
                peers, memory, f"256 Mi of {dtype} as {to}", way, (count,), dtype, (0,), to
            )
