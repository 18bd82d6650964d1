"""Which of PyTorch's tensors, devices and conversions devbuf moves itself."""

from __future__ import annotations

from typing import Union

import torch

from devbuf import Array, Buffer, Device
from devbuf._checkpoints.tensors import label
from devbuf.safetensors._header import CODES

DeviceLike = Union[str, int, torch.device, Device]

CPU = torch.device("cpu")
# AMD's GPUs are also called "cuda".
PLACES = ("cpu",) if torch.version.hip else ("cpu", "cuda")
PLAIN = (torch.Tensor, torch.nn.Parameter)
DTYPES = {name: getattr(torch, name) for name in [*CODES, "complex128"] if hasattr(torch, name)}
# NumPy asks for huge pages from the same size.
HUGE_PAGES_MIN_BYTES = 4 << 20

_COMMON = (torch.float16, torch.bfloat16, torch.float32)
_NARROW = (torch.float8_e4m3fn, torch.float8_e5m2)
# Pairs of a source's type and a destination's.
CONVERSIONS = {
    *((it, it) for it in DTYPES.values()),
    *((src, dst) for src in _COMMON + _NARROW for dst in _COMMON),
    *((src, torch.float64) for src in (torch.float32, *_NARROW)),
    (torch.float64, torch.float32),
}


def has_plain_bytes(tensor: torch.Tensor) -> bool:
    """Whether its elements are what lies at its address, in memory that devbuf can reach."""
    return (
        type(tensor) in PLAIN
        and (tensor.is_cpu or (tensor.is_cuda and "cuda" in PLACES))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_movable(tensor: torch.Tensor) -> bool:
    """Whether it has plain bytes, of a type that devbuf knows."""
    return has_plain_bytes(tensor) and (tensor.dtype, tensor.dtype) in CONVERSIONS


def resolve(device: DeviceLike) -> torch.device:
    """Gives "cuda" the number of the current GPU."""
    if isinstance(device, Device):
        device = str(device)
    found = torch.device(device)
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return CPU if found.type == "cpu" else found


def check_floating(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be one of PyTorch's floating-point types, not {dtype!r}")


def dtype_of(name: str, src: Array) -> torch.dtype:
    try:
        return DTYPES[src.dtype]
    except KeyError:
        raise TypeError(
            f"{label(name, src)} holds {src.dtype}, which PyTorch {torch.__version__} lacks; load"
            " it with devbuf.safetensors"
        ) from None


def allocate(
    name: str,
    src: Array,
    device: torch.device,
    dtype: torch.dtype | None = None,
    strides: tuple[int, ...] | None = None,
) -> torch.Tensor:
    """A new tensor in the shape of `src`, and by default of its type."""
    if dtype is None:
        dtype = dtype_of(name, src)
    # empty_like is of no use here: for a meta tensor it first imports SymPy, which takes 0.3 s.
    try:
        if strides is None:
            tensor = torch.empty(src.shape, dtype=dtype, device=device)
        else:
            tensor = torch.empty_strided(src.shape, strides, dtype=dtype, device=device)
    except RuntimeError as problem:  # which a full GPU's OutOfMemoryError is
        raise type(problem)(f"{label(name, src)}: {problem}") from None
    return with_huge_pages(tensor)


def with_huge_pages(new: torch.Tensor) -> torch.Tensor:
    """Most of the time of filling new host memory goes to faulting in its pages, and PyTorch's
    allocator does not ask for huge ones."""
    if new.is_cpu and new.nbytes >= HUGE_PAGES_MIN_BYTES and type(new) is torch.Tensor:
        storage = new.untyped_storage()
        Buffer.from_address(storage.data_ptr(), storage.nbytes()).advise(huge_pages=True)
    return new


def floats_as(dtype: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
    """The type that a loader's `dtype` argument gives to a stored one."""
    return dtype if dtype is not None and stored.is_floating_point else stored
