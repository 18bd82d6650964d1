"""Has PyTorch read and write the pickle of torch.save, without touching the storages' bytes."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import sys
import types
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import _weights_only_unpickler

from devbuf import Array, Buffer, asarray
from devbuf._checkpoints import checksums
from devbuf._checkpoints.garbage import without_collections
from devbuf.torch import _zips
from devbuf.torch._tensors import CPU, DTYPES, has_plain_bytes

PICKLE = "data.pkl"
# What builds containers and dense tensors without reading an element. Anything else might.
_INERT = {
    *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
    *(f"builtins.{it}" for it in ("set", "complex", "bytearray")),
    *(f"torch._utils._rebuild_{it}" for it in ("tensor_v2", "tensor_v3", "parameter")),
    *(f"torch.{it}" for it in ("Size", "device", "storage.UntypedStorage", *DTYPES)),
    *(f"torch.{it}" for it in vars(torch) if it.endswith("Storage")),
}
# This finds each global that a pickle names, and may find more. It takes a tenth of the time of
# PyTorch's exact search, which therefore runs only if this one finds something suspect.
_GLOBAL = re.compile(rb"c([^\0- ]{1,255})\n([^\0- ]{1,255})\n")
_CONTAINERS = (dict, list, tuple, set)


class Stub(NamedTuple):
    """A tensor on the meta device that stands for a stored one."""

    name: str
    tensor: torch.Tensor
    record: _zips.Record  # its storage
    location: str  # the device that it was saved from
    array: Array  # its elements in the file
    whole: bool  # whether those are all the bytes of the storage, each once


def tensors_in(obj: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in a nest, once, with a name for messages."""
    stack, seen = [(name, obj)], set()
    while stack:
        name, it = stack.pop()
        if id(it) in seen:
            continue
        seen.add(id(it))
        if isinstance(it, torch.Tensor):
            yield name, it
        elif isinstance(it, _CONTAINERS):
            pairs = [*(it.items() if isinstance(it, dict) else enumerate(it))]
            if isinstance(it, dict):
                pairs += [("keys", key) for key in it if type(key) is not str]
                pairs += getattr(it, "__dict__", {}).items()
            prefix = f"{name[-200:]}." if name else ""
            for key, value in reversed(pairs):
                if isinstance(value, (torch.Tensor, _CONTAINERS)):
                    stack.append((f"{prefix}{key if type(key) in (str, int) else '?'}", value))


@without_collections()
def read_stubs(records: Mapping[str, _zips.Record]) -> tuple[Any, list[Stub]] | None:
    """The saved object with a Stub for each tensor, or None if it is one for torch.load."""
    if PICKLE not in records:
        raise ValueError("it is a zip archive, but not one of torch.save; unpack it first")
    if "constants.pkl" in records or any(it.compressed for it in records.values()):
        return None
    if "byteorder" in records and records["byteorder"].data.tobytes() != sys.byteorder.encode():
        return None
    text = records[PICKLE].data.tobytes()
    if not _is_inert(text):
        return None

    storages: dict[str, torch.UntypedStorage] = {}
    facts: dict[int, tuple[str, str, int]] = {}  # a storage's record, location and size, by its id
    uses = 0

    def stand_in(saved: tuple[Any, ...]) -> torch.storage.TypedStorage:
        nonlocal uses
        _, kind, key, location, count = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if key not in storages:
            storages[key] = torch.UntypedStorage(count * dtype.itemsize, device="meta")
            facts[id(storages[key])] = f"data/{key}", str(location), count * dtype.itemsize
        uses += 1
        return torch.storage.TypedStorage(wrap_storage=storages[key], dtype=dtype, _internal=True)

    with as_damage():
        unpickler = _weights_only_unpickler.Unpickler(io.BytesIO(text), encoding="utf-8")
        unpickler.persistent_load = stand_in
        obj = unpickler.load()
    stubs = []
    for name, tensor in tensors_in(obj):
        known = facts.get(id(tensor.untyped_storage()))
        if not known or tensor.is_conj() or tensor.is_neg() or tensor.dtype not in _DTYPES:
            return None
        stubs.append(_stub(name, tensor, records.get(known[0]), known[1], known[2]))
    # If there are more uses than tensors, the object also holds a bare storage.
    return (obj, stubs) if len(stubs) == uses else None


_DTYPES = {dtype: name for name, dtype in DTYPES.items()}


def _is_inert(text: bytes) -> bool:
    if {b".".join(it).decode("latin-1") for it in _GLOBAL.findall(text)} <= _INERT:
        return True
    with contextlib.suppress(Exception):  # torch.load will say what is wrong
        return bool(_weights_only_unpickler.get_globals_in_pkl(io.BytesIO(text)) <= _INERT)
    return False


def _stub(
    name: str, tensor: torch.Tensor, record: _zips.Record | None, location: str, size: int
) -> Stub:
    if record is None or record.data.nbytes != size:
        found = "is missing" if record is None else f"has {record.data.nbytes:,}"
        raise ValueError(f"tensor {name!r}: its storage should have {size:,} bytes, but {found}")
    item = tensor.element_size()
    try:
        data = record.data[tensor.storage_offset() * item :]
        strides = [it * item for it in tensor.stride()]
        array = data.view(_DTYPES[tensor.dtype], tensor.shape, strides=strides)
    except (ValueError, OverflowError):
        raise ValueError(
            f"tensor {name!r}: its storage of {size:,} bytes is too short for its shape"
            f" {tuple(tensor.shape)} and its strides"
        ) from None
    dense = array.c_contiguous or checksums.in_order_of(array, array).c_contiguous
    return Stub(name, tensor, record, location, array, dense and array.nbytes == size)


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """An unpickler that meets nonsense can raise anything."""
    try:
        yield
    except (pickle.UnpicklingError, OSError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as problem:
        raise ValueError(f"PyTorch cannot read it ({type(problem).__name__}: {problem})") from None


def load_by_pytorch(file: Buffer, device: torch.device | None) -> Any:
    with as_damage():
        return torch.load(
            io.BufferedReader(_zips.Reader(file)), device, weights_only=True, mmap=False
        )


def verify_in_file(file: Buffer, records: Mapping[str, _zips.Record]) -> None:
    """For the records that PyTorch will read, since it checks no CRC."""
    chosen = {name: it for name, it in records.items() if it.crc is not None}
    if any(it.compressed for it in chosen.values()):
        with as_damage(), zipfile.ZipFile(io.BufferedReader(_zips.Reader(file))) as archive:
            damaged = [archive.testzip()]
    else:
        found = checksums.checksums_of([asarray(it.data) for it in chosen.values()])
        damaged = [name for (name, it), crc in zip(chosen.items(), found) if crc != it.crc]
    if any(damaged):
        raise ValueError(
            f"its record {damaged[0]!r} is damaged, and does not match its CRC-32;"
            f" {checksums.REMEDY}"
        )


class _Pickled(Exception):
    """Ends torch.save once it has pickled the object, before it copies any storage."""


@without_collections()
def records_of(obj: object) -> dict[str, Array]:
    """What torch.save would write, by name. The storages' bytes stay where they are."""
    text = io.BytesIO()
    storages: dict[str, torch.UntypedStorage] = {}

    class Pickler:
        """torch.save derives from this, and adds the persistent_id() that names each storage."""

        def __init__(self, _: object, protocol: int) -> None:
            self.protocol = protocol

        def dump(self: Any, obj: object) -> None:
            _Recording(text, self.protocol, self.persistent_id, storages).dump(obj)
            raise _Pickled

    module = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    with contextlib.suppress(_Pickled):
        torch.save(obj, io.BytesIO(), pickle_module=module)
    # There is no ".format_version", which would tell PyTorch that it can compute the offsets.
    small = {PICKLE: text.getvalue(), "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    large = {f"data/{key}": _bytes_of(it) for key, it in storages.items()}
    storages.clear()  # the classes above are in cycles, and would keep them until a collection
    return {name: asarray(it) for name, it in {**small, **large}.items()}


class _Recording(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, protocol: int, name: Any, storages: dict[str, Any]
    ) -> None:
        super().__init__(file, protocol)
        self._name, self._storages = name, storages

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, (torch.storage.TypedStorage, torch.UntypedStorage)):
            return None
        saved = self._name(obj)
        self._storages[saved[2]] = getattr(obj, "_untyped_storage", obj)
        return saved


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return tensor if has_plain_bytes(tensor) else tensor.to(CPU)
