"""Random nests of PyTorch's tensors, and a comparison of all that a program can see of two."""

import collections
import io
import pickle
import random
import zipfile

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn]
DTYPES += [torch.float8_e5m2, torch.complex64, torch.complex128, torch.int64, torch.int32]
DTYPES += [torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool]
Point = collections.namedtuple("Point", "x y")


def filled(rng, shape, dtype):
    """Finite values, since a conversion need not keep the bits of a NaN."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = torch.rand(shape, generator=generator) * 100
    return values > 50 if dtype is torch.bool else values.to(dtype)


def random_view(rng, base):
    """All of it, permuted, sliced or broadcast."""
    view = base.permute(rng.sample(range(base.ndim), base.ndim))
    way = rng.randrange(5)
    if way == 0 and view.ndim:
        return view[rng.randrange(2) :: rng.randint(1, 2)]
    return view.expand(2, *view.shape) if way == 1 else view if way == 2 else base.detach()


def random_tensor(rng, where, earlier, dtypes=DTYPES):
    if earlier and rng.random() < 0.3:
        other = rng.choice(earlier)
        return other if rng.random() < 0.5 else random_view(rng, other.detach())
    shape = [rng.choice([0, 1, 2, 3, 5, 10, 10, 33]) for _ in range(rng.randrange(4))]
    tensor = random_view(rng, filled(rng, shape, rng.choice(dtypes)).to(rng.choice(["cpu", where])))
    # PyTorch cannot load a float8 tensor that requires a gradient.
    if tensor.is_floating_point() and tensor.itemsize > 1 and rng.random() < 0.3:
        tensor = tensor.detach().requires_grad_()
        tensor = torch.nn.Parameter(tensor, rng.random() < 0.5) if rng.random() < 0.5 else tensor
    if tensor.numel():  # releases of PyTorch differ in whether empty storages stay shared
        earlier.append(tensor)
    return tensor


def random_nest(seed, where):
    rng, earlier = random.Random(seed), []

    def make(depth):
        if depth == 3 or (depth and rng.random() < 0.5):
            others = [None, 7, 2.5, "text", b"bytes", {1, 2}, torch.float16, torch.Size([2, 3])]
            return rng.choice(others) if rng.random() < 0.2 else random_tensor(rng, where, earlier)
        values = [make(depth + 1) for _ in range(rng.randint(2 if depth == 0 else 0, 6))]
        kind = rng.choice([dict, collections.OrderedDict, list, tuple])
        if issubclass(kind, dict):
            return kind((rng.choice([i, f"key{i}"]), it) for i, it in enumerate(values))
        return kind(values)

    return make(0)


def bytes_of(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.flatten().view(torch.uint8).numpy().tobytes() if plain.numel() else b""


def facts(obj, layout=True):
    """With `layout`, also the strides, and which tensors and storages are the same."""
    numbers = {}

    def of(it):
        if isinstance(it, torch.Tensor):
            seen = [type(it), it.dtype, it.shape, it.device, it.requires_grad, it.layout]
            if it.is_meta:
                return seen
            if it.is_quantized or it.layout is not torch.strided:
                return [*seen, bytes_of(it.dequantize() if it.is_quantized else it.to_dense())]
            if layout and it.numel():
                storage = it.untyped_storage()
                seen += [it.stride(), it.storage_offset(), storage.nbytes()]
                seen += [numbers.setdefault(key, len(numbers)) for key in (id(it), storage._cdata)]
            return [*seen, bytes_of(it)]
        if hasattr(it, "items"):
            return type(it), [(of(k), of(v)) for k, v in it.items()], getattr(it, "_metadata", 0)
        return (type(it), list(map(of, it))) if isinstance(it, (list, tuple)) else it

    return of(obj)


def each_tensor(obj, change):
    if isinstance(obj, torch.Tensor):
        return change(obj)
    if isinstance(obj, dict):
        return type(obj)((key, each_tensor(it, change)) for key, it in obj.items())
    if type(obj) in (list, tuple):
        return type(obj)(each_tensor(it, change) for it in obj)
    return obj


def stock_load(path, device=None):
    return torch.load(path, device, weights_only=True)


def repack(path, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    """As another tool would: in another order and folder, and with no alignment."""
    with zipfile.ZipFile(path) as old:
        members = {name.partition("/")[2]: old.read(name) for name in reversed(old.namelist())}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in members.items():
            if (data := change(name, data)) is not None:
                new.writestr(f"other/{name}", data)


def flip_a_bit_of(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(bytes_of(tensor)) + tensor.nbytes // 2] ^= 1
    path.write_bytes(data)


class Net(torch.nn.Module):
    """It has a tie, running statistics, dropout, and a buffer that no checkpoint holds."""

    def __init__(self, seed=0, width=6):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = torch.nn.Embedding(9, width)
        self.body = torch.nn.Sequential(
            torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.2)
        )
        self.head = torch.nn.Linear(width, 9)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(width))
        self.register_buffer("scale", torch.arange(1.0, width + 1, device="cpu"), persistent=False)

    def forward(self):
        return self.head(self.body(self.embed.weight * self.scale + self.shift))


def state_of(module):
    state = module.state_dict(keep_vars=True)
    return facts([state, [it.grad for it in module.parameters()], dict(module.named_buffers())])


def reads_old_files():
    """Later releases refuse what is not a zip, under weights_only."""
    torch.save(0, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return stock_load(io.BytesIO(file.getvalue())) == 0
    except pickle.UnpicklingError:
        return False
