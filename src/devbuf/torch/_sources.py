"""Opens whatever the loaders take as a `source`, and makes tensors of what it holds."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from devbuf import Array
from devbuf._checkpoints import folders
from devbuf._checkpoints.held_file import HeldFile
from devbuf._checkpoints.index import is_index
from devbuf._checkpoints.paths import as_path, check_finished
from devbuf._checkpoints.stored import Stored, open_files
from devbuf._checkpoints.tensors import describe, describe_all, size_of
from devbuf.safetensors._checkpoint import EXTENSION, Source, stored_in
from devbuf.torch import _pickles, _zips
from devbuf.torch._mover import Mover
from devbuf.torch._pickles import Stub
from devbuf.torch._survey import EXTRA_STATE
from devbuf.torch._tensors import CPU, PLAIN, allocate, dtype_of, floats_as, resolve

# Takes the device that a tensor was saved from, and returns the one to load it on.
Placement = Callable[[str], torch.device]
_ONLY_WEIGHTS = "\ndevbuf always loads with weights_only=True. For False, call torch.load itself."


class Opened:
    """`obj` is the saved object, in which each tensor that has yet to be read is an Array, if it is
    from safetensors, or else on the meta device. A file that only torch.load can read has been
    loaded already, with `fallback` as its map_location.

    With `any_values`, a mapping may also hold what is no operand. That stays as it is, and so do
    PyTorch's tensors and a module's extra state.
    """

    def __init__(
        self, source: Source, verify: bool, fallback: torch.device | None, any_values: bool = False
    ) -> None:
        self._verify, self._fallback = verify, fallback
        self._stubs: dict[int, Stub] = {}  # by the id of the tensor
        self._crcs: Mapping[str, int] = {}
        self.obj: Any
        path = None if isinstance(source, Mapping) else _pickles_at(as_path(source, "source"))
        self.pickled, self.by_pytorch = path is not None, False
        if path is None:
            self.stored = stored_in(source)
            if any_values and not self.stored.path:
                pairs = self.stored.tensors.items()
                self.obj = collections.OrderedDict((k, _as_array(k, it)) for k, it in pairs)
                self.obj._metadata = getattr(source, "_metadata", None)
                arrays = {name: it for name, it in self.obj.items() if type(it) is Array}
            else:
                self.obj = arrays = describe_all(self.stored.tensors)
            self.files = self.stored.files_of(arrays.values())
            for file in self.files:
                file.check_intact()
            if verify:
                self._crcs = self.stored.checksums_of(arrays)
        else:
            self.stored = open_files(path)
            self.files = self.stored.files.values()
            self.obj = self._read_pickles(self.stored)

    def mapping(self) -> Mapping[str, Any]:
        if not isinstance(self.obj, Mapping):
            raise TypeError(
                f"{self.stored.path} holds a {type(self.obj).__name__}, not a mapping of names to"
                " tensors; use devbuf.torch.load"
            )
        return self.obj

    def _read_pickles(self, stored: Stored) -> Any:
        for shard, file in stored.files.items():
            try:
                obj = self._read_pickle(file)
            except (ValueError, pickle.UnpicklingError, torch.OutOfMemoryError) as problem:
                kind = ValueError if isinstance(problem, ValueError) else type(problem)
                remedy = _ONLY_WEIGHTS if kind is pickle.UnpicklingError else ""
                raise kind(f"{file.path}: {problem}{remedy}") from None
            file.check_intact()
            if not stored.index:
                return obj
            if not isinstance(obj, Mapping):
                raise ValueError(
                    f"{file.path} is a shard, but holds no mapping of names to tensors"
                )
            stored.add(shard, obj)
        return stored.tensors

    def _read_pickle(self, file: HeldFile) -> Any:
        check_finished(file.path)
        if file.buffer[:4].tobytes() == _zips.MAGIC:
            records = _zips.read_records(file.buffer)
            if self._verify and _pickles.PICKLE in records:
                _pickles.verify_in_file(file.buffer, {_pickles.PICKLE: records[_pickles.PICKLE]})
            if found := _pickles.read_stubs(records):
                self._stubs.update({id(it.tensor): it for it in found[1]})
                return found[0]
            if self._verify:
                _pickles.verify_in_file(file.buffer, records)
        self.by_pytorch = True
        return _pickles.load_by_pytorch(file.buffer, self._fallback)

    def unread(self, name: str, value: object) -> tuple[Array, int | None, str] | None:
        """If a value of the mapping is an unread tensor: its elements, their CRC, its location."""
        if type(value) is Array:
            return value, self._crcs.get(name), "cpu"
        stub = self._stubs.get(id(value))
        if stub is None:
            return None
        return stub.array, stub.record.crc if self._verify and stub.whole else None, stub.location

    def stored_bytes(self) -> int:
        """How many bytes reading the whole of `obj` would move."""
        if not self.pickled:
            return size_of(self.obj.values())
        stubs = [self._stubs.get(id(it)) for _, it in _pickles.tensors_in(self.obj)]
        return sum({id(it.record): it.record.data.nbytes for it in stubs if it}.values())

    def read(
        self, name: str, value: Any, mover: Mover, place: Placement, dtype: torch.dtype | None
    ) -> Any:
        """Returns `value` with real tensors, which hold their elements once the mover is done."""
        if type(value) is Array:
            tensor = allocate(name, value, place("cpu"), floats_as(dtype, dtype_of(name, value)))
            mover.add(name, tensor, value, self._crcs.get(name))
            return tensor
        storages: dict[tuple[int, torch.dtype], torch.UntypedStorage] = {}
        for _, it in _pickles.tensors_in(value):
            wanted = floats_as(dtype, it.dtype)
            if stub := self._stubs.pop(id(it), None):
                # Tensors of several types can share a storage only if they keep its bytes.
                key = id(stub.record), torch.uint8 if wanted == it.dtype else it.dtype
                if key not in storages:
                    storages[key] = self._read_storage(stub, key[1], wanted, mover, place)
                real = torch.empty(0, dtype=wanted, device=storages[key].device)
                _become(it, real.set_(storages[key], it.storage_offset(), it.shape, it.stride()))
            elif wanted != it.dtype:
                converted = it.detach().to(wanted)
                if type(it) in PLAIN:
                    _become(it, converted)
                else:
                    it.data = converted
        return value

    def read_alone(
        self, name: str, value: Any, mover: Mover, place: Placement, dtype: torch.dtype | None
    ) -> Any:
        """Like read(), but a view of a larger storage becomes a tensor with only its own bytes."""
        stub = self._stubs.get(id(value))
        if stub is None or stub.whole:
            return self.read(name, value, mover, place, dtype)
        real = allocate(name, stub.array, place(stub.location), floats_as(dtype, value.dtype))
        mover.add(name, real, stub.array)
        _become(self._stubs.pop(id(value)).tensor, real.detach())
        return value

    def _read_storage(
        self, stub: Stub, stored: torch.dtype, wanted: torch.dtype, mover: Mover, place: Placement
    ) -> torch.UntypedStorage:
        data = stub.record.data
        src = data.view(stored, data.nbytes // stored.itemsize)
        flat = allocate(stub.name, src, place(stub.location), floats_as(wanted, stored))
        mover.add(stub.name, flat, src, stub.record.crc if self._verify else None)
        return flat.untyped_storage()


def _as_array(name: str, value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) or str(name).endswith(EXTRA_STATE)):
        with contextlib.suppress(TypeError):
            return describe(name, value)
    return value


def _become(tensor: torch.Tensor, real: torch.Tensor) -> None:
    """Puts the real tensor wherever the nest refers to this one, and so keeps its ties."""
    real.requires_grad = tensor.requires_grad
    # The public swap_tensors() takes ten times as long, to swap the class and attributes too.
    torch._C._swap_tensor_impl(tensor, real)
    tensor._backward_hooks = collections.OrderedDict()  # which binds them to the new tensor


def placement(device: torch.device | None) -> Placement:
    """As map_location does it: None is the device that each tensor was saved from."""

    @functools.cache
    def as_saved(location: str) -> torch.device:
        if location == "cpu":
            return CPU
        nothing = torch.UntypedStorage(0, device=CPU)
        return resolve(torch.serialization.default_restore_location(nothing, location).device)

    return as_saved if device is None else lambda _: device


def _pickles_at(path: Path) -> Path | None:
    """The file or index of torch.save that the path stands for, or None if it is safetensors."""
    if path.is_dir():
        only = folders.has_only_pickles(path, EXTENSION)
        return folders.find_model(path, folders.BIN) if only else None
    if is_index(path.name):
        return None if EXTENSION in path.name or f"{folders.BIN}." not in path.name else path
    if path.name.endswith(EXTENSION) or not path.is_file():
        return None
    with path.open("rb") as file:
        first = file.read(9)
    # The length of a safetensors header could begin with the same bytes, but its JSON comes next.
    return path if first.startswith((_zips.MAGIC, pickle.PROTO)) and first[8:] != b"{" else None
