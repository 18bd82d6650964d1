"""Moves a module, a tensor or a nest of tensors to a device."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from devbuf import asarray, copy_batch
from devbuf._checkpoints.garbage import without_collections
from devbuf.torch._ahead import ahead
from devbuf.torch._mover import Mover
from devbuf.torch._tensors import (
    CONVERSIONS,
    PLACES,
    DeviceLike,
    has_plain_bytes,
    resolve,
    with_huge_pages,
)

Movable = TypeVar("Movable")

# With devbuf's staging memory, this stays within the promise of 1 GiB.
AHEAD_BYTES = 768 << 20
# PyTorch is quicker at converting less than this on the host.
CONVERTED_MIN_BYTES = 1 << 20

_STOCK_APPLIES = torch.nn.Module._apply, torch.nn.RNNBase._apply
_Target = tuple[torch.device, torch.dtype]


def to(obj: Movable, device: DeviceLike, *, dtype: torch.dtype | None = None) -> Movable:
    """Does what `.to(device, dtype)` does: to a module in place, and else to each tensor in `obj`.

    A nest of dicts, lists and tuples is returned as a new one, with its other values as they are.

        devbuf.torch.to(model, "cpu")
        batch = devbuf.torch.to({"images": images, "labels": labels}, "cuda")
    """
    if type(device) is torch.dtype:
        raise TypeError(f"to() needs a device, and takes a type as dtype={device}")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    nest = _Nest(resolve(device), dtype)
    moved: Movable = nest.move(obj)
    if nest.dsts:
        copy_batch(nest.dsts, nest.srcs, cast=dtype is not None)
    return moved


def _is_worth_it(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    if tensor.device == device and (
        tensor.dtype is dtype or not tensor.is_cpu or tensor.numel() * 4 < CONVERTED_MIN_BYTES
    ):
        return False
    return (tensor.dtype, dtype) in CONVERSIONS


def _new_like(old: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return with_huge_pages(torch.empty_like(old, dtype=dtype, device=device))


class _Nest:
    """Builds the result with empty tensors, and collects the copies that will fill them."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self.dtype = device, dtype
        # Under forward-mode autograd or vmap, a tensor is more than its bytes.
        transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
        self.reachable = device.type in PLACES and not transformed
        self.dsts: list[torch.Tensor] = []
        self.srcs: list[torch.Tensor] = []

    def move(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is dict:
            return {key: self.move(it) for key, it in obj.items()}
        if kind is list or kind is tuple:
            return kind([self.move(it) for it in obj])
        if isinstance(obj, torch.Tensor):
            dtype = self.dtype or obj.dtype
            tracked = obj.requires_grad and torch.is_grad_enabled()
            ours = self.reachable and _is_worth_it(obj, self.device, dtype) and has_plain_bytes(obj)
            if tracked or not ours:
                return obj.to(self.device, dtype)
            self.srcs.append(obj)
            new = _new_like(obj, self.device, dtype)
            self.dsts.append(new)
            return new
        return obj if kind in (str, int, float) else self._move_other(obj)

    def _move_other(self, obj: Any) -> Any:
        if isinstance(obj, torch.nn.Module):
            return _move_module(obj, self.device, self.dtype)
        if isinstance(obj, torch.nn.utils.rnn.PackedSequence):  # its batch sizes stay on the host
            return obj.to(self.device, dtype=self.dtype)
        if isinstance(obj, (dict, list, UserDict)):  # other copies could share their contents
            new = copy.copy(obj)
            for key, it in obj.items() if isinstance(obj, Mapping) else enumerate(obj):
                new[key] = self.move(it)
            return new
        if isinstance(obj, Mapping):
            return {key: self.move(it) for key, it in obj.items()}
        if isinstance(obj, tuple):
            return getattr(obj, "_make", type(obj))([self.move(it) for it in obj])
        return obj


def _move_module(module: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """The module's own to() and _apply() still run, since libraries override both. devbuf comes in
    between the two, and answers for the function that to() gives to _apply()."""
    own = vars(module)
    if "_apply" in own or device.type not in PLACES:
        return module.to(device) if dtype is None else module.to(device, dtype)
    apply = module._apply
    # An override of _apply() may skip its tensors or change them first, so none is read ahead.
    overriding = [it for it in module.modules() if not _has_stock_apply(it)]
    unknown = {id(it) for each in overriding for it in _tensors_of(each)}

    def apply_ahead(convert: Callable[..., torch.Tensor], *more: Any, **options: Any) -> Any:
        with without_collections(), _converting_ahead(module, convert, unknown) as quicker:
            return apply(quicker, *more, **options)

    own["_apply"] = apply_ahead
    try:
        return module.to(device) if dtype is None else module.to(device, dtype)
    finally:
        del own["_apply"]


def _has_stock_apply(module: Any) -> bool:
    return getattr(module._apply, "__func__", None) in _STOCK_APPLIES


@contextlib.contextmanager
def _converting_ahead(
    module: Any, convert: Callable[..., torch.Tensor], unknown: set[int]
) -> Iterator[Any]:
    @functools.cache
    def probed(device: torch.device, dtype: torch.dtype, axes: int) -> _Target | None:
        # These strides are of no memory format, so asking for any format changes them.
        probe = torch.empty((2,) * axes or 0, dtype=dtype, device=device).transpose(0, -1)
        new = convert(probe)
        ours = new.stride() == probe.stride() and new.device.type in PLACES
        return (new.device, new.dtype) if ours else None

    def target_of(tensor: torch.Tensor) -> _Target | None:
        """It is None if PyTorch has to convert this tensor."""
        if not has_plain_bytes(tensor):
            return None
        target = probed(tensor.device, tensor.dtype, axes if (axes := tensor.ndim) in (4, 5) else 0)
        return target if target and _is_worth_it(tensor, *target) else None

    # Each tensor leaves these as it is done, so that its old memory is freed, as it is by PyTorch.
    waiting = {
        id(it): (it, *target)
        for it in _tensors_of(module)
        if id(it) not in unknown and (target := target_of(it))
    }
    ready: dict[int, torch.Tensor] = {}

    def sizes() -> Iterator[tuple[int, int]]:
        for key in list(waiting):
            yield key, waiting[key][0].numel() * waiting[key][2].itemsize

    def start(key: int, mover: Mover) -> tuple[int, torch.Tensor]:
        # devbuf gets each tensor's `data`, since swap_tensors() refuses a tensor that is exported.
        tensor, device, dtype = waiting[key]
        new = _new_like(old := tensor.data, device, dtype)
        mover.add("", new.data, asarray(old))
        return key, new

    def quicker(tensor: torch.Tensor) -> torch.Tensor:
        if (key := id(tensor)) not in waiting:
            target = target_of(tensor)
            if not target or (tensor.requires_grad and torch.is_grad_enabled()):
                return convert(tensor)
            copy_batch([(new := _new_like(tensor.data, *target)).data], [tensor.data], cast=True)
            return new
        while key not in ready:
            ready.update([next(results)])
        del waiting[key]
        return ready.pop(key)

    results = ahead(sizes(), start, AHEAD_BYTES)
    with contextlib.closing(results):
        yield quicker


def _tensors_of(module: Any) -> list[torch.Tensor]:
    """In the order in which _apply() asks for them."""
    found: list[torch.Tensor] = []
    for child in module.children() if module._modules else ():
        found += _tensors_of(child)
    for parameter in module._parameters.values():
        if parameter is not None:
            found.append(parameter)
            if parameter.is_leaf and parameter.grad is not None:
                found.append(parameter.grad)
    return found + [it for it in module._buffers.values() if it is not None]
