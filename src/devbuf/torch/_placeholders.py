"""Lets a module's own loading code run on tensors that are read only as it uses them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from devbuf import Array
from devbuf.torch._mover import Mover
from devbuf.torch._pickles import tensors_in
from devbuf.torch._tensors import allocate, has_plain_bytes

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cuda", "requires_grad"
_METHODS = "size", "dim", "numel", "element_size", "is_floating_point", "__len__"
_READS_NO_ELEMENT = {
    *(getattr(torch.Tensor, it).__get__ for it in _PROPERTIES),
    *(getattr(torch.Tensor, it) for it in _METHODS),
}


class _Placeholder(torch.Tensor):  # type: ignore[misc]
    """Parameter() would take a plain tensor's memory with no call that a mode can see."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class Placeholders(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Within this mode, a copy from a placeholder goes straight from the file to its destination.
    Any other use of its elements first turns it into a real tensor."""

    def __init__(self, mover: Mover) -> None:
        super().__init__()
        self._mover = mover
        self._unread: dict[int, tuple[weakref.ref[Any], str, Array, int | None]] = {}
        self.used: set[int] = set()  # the ids of all tensors whose elements were read or written
        self.failure: Exception | None = None  # load_state_dict() would turn it into a message

    def make(self, name: str, src: Array, crc: int | None, device: torch.device) -> torch.Tensor:
        tensor = allocate(name, src, device, strides=(0,) * src.ndim)
        tensor.__class__ = _Placeholder
        self._unread[id(tensor)] = weakref.ref(tensor), name, src, crc
        return tensor

    def leave_none_in(self, module: torch.nn.Module) -> None:
        """Call it after dropping the state dict, for the placeholders that the module has kept."""
        for it in module.parameters():
            # Parameter() of a subclass, as a placeholder was, only marks the tensor.
            if type(it) is torch.Tensor and vars(it).pop("_is_param", False):
                it.__class__ = torch.nn.Parameter
        for reference, *_ in list(self._unread.values()):
            if (tensor := reference()) is not None:
                self._make_real(tensor)

    def __torch_function__(
        self, call: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if call in _READS_NO_ELEMENT:
            return call(*args, **kwargs or {})
        if call is torch.Tensor.copy_ and len(args) > 1 and self._can_fill(*args[:2]):
            self.used.add(id(args[0]))
            self._fill(*args[:2])
            return args[0]
        for _, tensor in tensors_in((args, kwargs)):
            self.used.add(id(tensor))
            if type(tensor) is _Placeholder:
                self._make_real(tensor)
        return call(*args, **kwargs or {})

    def _can_fill(self, dst: torch.Tensor, src: object) -> bool:
        return (
            isinstance(src, _Placeholder)
            and has_plain_bytes(dst)
            and dst.shape == src.shape
            and not (dst.requires_grad and torch.is_grad_enabled())
        )

    def _fill(self, dst: torch.Tensor, placeholder: torch.Tensor) -> None:
        _, name, src, crc = self._unread[id(placeholder)]
        try:
            self._mover.add(name, dst, src, crc)
            self._mover.finish()
        except Exception as problem:
            self.failure = self.failure or problem
            raise

    def _make_real(self, placeholder: torch.Tensor) -> None:
        _, name, src, _ = self._unread[id(placeholder)]
        real = allocate(name, src, placeholder.device)
        self._fill(real, placeholder)
        del self._unread[id(placeholder)]
        placeholder.__class__ = torch.Tensor
        placeholder.data = real
