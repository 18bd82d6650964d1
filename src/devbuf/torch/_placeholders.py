"""Lets a module's own loading code run on tensors that are read only as it uses them.

A placeholder is known by its storage. Some calls, such as Parameter() and set_(), give a storage to
another tensor without a mode seeing them, and that tensor is then a placeholder too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from devbuf import Array
from devbuf.torch._mover import Mover
from devbuf.torch._pickles import tensors_in
from devbuf.torch._tensors import allocate, dtype_of, has_plain_bytes

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cuda", "requires_grad"
_METHODS = "size", "dim", "numel", "element_size", "is_floating_point", "__len__"
_READS_NO_ELEMENT = {
    *(getattr(torch.Tensor, it).__get__ for it in _PROPERTIES),
    *(getattr(torch.Tensor, it) for it in _METHODS),
}


class _Unread(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    name: str
    src: Array
    crc: int | None


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all tensors over one storage, and 0 if there is none. It runs no subclass."""
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else 0


class Placeholders(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Within this mode, a copy from a placeholder goes straight from the file to its destination.
    Any other use of its elements first reads them into its storage."""

    def __init__(self, mover: Mover) -> None:
        super().__init__()
        self._mover = mover
        self._unread: dict[int, _Unread] = {}  # by storage_id()
        self.used: set[int] = set()  # the ids of all tensors whose elements were read or written
        self.failure: Exception | None = None  # load_state_dict() would turn it into a message

    def make(self, name: str, src: Array, crc: int | None, device: torch.device) -> torch.Tensor:
        tensor = allocate(name, src, device)
        storage = tensor.untyped_storage()
        if not tensor.is_cpu:  # on the host, pages take no memory until they are written
            storage.resize_(0)
        self._unread[storage_id(tensor)] = _Unread(weakref.ref(storage), name, src, crc)
        return tensor

    def read_under(self, tensors: Iterable[torch.Tensor]) -> None:
        for it in tensors:
            self._read(storage_id(it))

    def read_kept(self) -> None:
        """Call it after dropping the state dict, for the placeholders that the module has kept."""
        for key in list(self._unread):
            self._read(key)

    def __torch_function__(
        self, call: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if call in _READS_NO_ELEMENT:
            return call(*args, **kwargs or {})
        if call is torch.Tensor.copy_ and len(args) > 1 and (found := self._source(*args[:2])):
            self.used.add(id(args[0]))
            self.read_under(args[:1])
            self._fill(args[0], found)
            return args[0]
        tensors = [it for _, it in tensors_in((args, kwargs))]
        self.used.update(map(id, tensors))
        self.read_under(tensors)
        return call(*args, **kwargs or {})

    def _source(self, dst: torch.Tensor, src: Any) -> _Unread | None:
        """What `src` stands for, if that can go straight into `dst`."""
        if not (has_plain_bytes(src) and has_plain_bytes(dst)):
            return None
        found = self._unread.get(storage_id(src))
        if not found or found.storage() is None or (dst.requires_grad and torch.is_grad_enabled()):
            return None
        whole = src.is_contiguous() and src.dtype == dtype_of(found.name, found.src)
        return found if whole and dst.shape == src.shape == found.src.shape else None

    def _fill(self, dst: torch.Tensor, unread: _Unread) -> None:
        try:
            self._mover.add(unread.name, dst, unread.src, unread.crc)
            self._mover.finish()
        except Exception as problem:
            self.failure = self.failure or problem
            raise

    def _read(self, key: int) -> None:
        found = self._unread.get(key)
        if found and (storage := found.storage()) is not None:
            whole = torch.empty(0, dtype=dtype_of(found.name, found.src), device=storage.device)
            self._fill(whole.set_(storage, 0, found.src.shape), found)  # set_() grows the storage
        self._unread.pop(key, None)
