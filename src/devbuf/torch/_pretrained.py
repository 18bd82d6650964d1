"""Reads the tensors that one from_pretrained call asks for, in batches and ahead of their use.

transformers first plans: it asks for every tensor, and says where each is to go. Then it takes
them, a parameter at a time. It has opened the same files itself, so whatever we cannot read is
left to its own code.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Optional

import torch

from devbuf import Array, Device
from devbuf._checkpoints.checksums import verify_in_files
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.held_file import HeldFile, stamp_of
from devbuf._checkpoints.tensors import describe_all
from devbuf.safetensors._checkpoint import EXTENSION, stored_in
from devbuf.torch import _pickles, _zips
from devbuf.torch._mover import Mover
from devbuf.torch._tensors import CONVERSIONS, DTYPES, PLACES, allocate, resolve

# On the CPU, transformers maps the file and copies nothing, which no read can beat. The tests set
# this to ("cpu",), to run the same code without a GPU.
DEVICE_TYPES = tuple(it for it in PLACES if it != "cpu")
# The bound on tensors that have been read, and that transformers has yet to fuse or quantise.
# It leaves room under 1 GiB for the scratch memory of conversions.
AHEAD_BYTES = 896 << 20

# Cuts this rank's part out of a source, and puts it on a device.
Shard = Optional[Callable[..., Any]]
Found = dict[str, tuple[Array, Optional[int]]]  # each tensor's elements and their CRC-32


class Request:
    """One tensor that transformers has asked for. It calls this to take the tensor."""

    def __init__(
        self,
        reader: Reader,
        stock: Callable[[], Any],
        source: Any,
        device: torch.device,
        dtype: torch.dtype | None,
        shard: Shard,
    ) -> None:
        self.reader, self.stock, self.source = reader, stock, source
        self.device, self.dtype, self.shard = device, dtype, shard
        self.name = ""
        self.crc: int | None = None
        self.parts: list[Array] = []  # with none, the stock code reads it
        self.batch: list[Request] = []  # this and the others that transformers takes at once
        self.cost = 0  # the bytes that count towards AHEAD_BYTES
        self.tensors: list[torch.Tensor] | None = None  # the parts' destinations, once started
        self.mark = 0  # they have landed once the Mover has landed this many pieces

    def __call__(self) -> Any:
        if not self.parts:
            return self.stock()
        tensors = self.reader.take(self)
        if self.shard is None:
            return tensors[0]
        return self.shard(_Slices(self.source, lambda _: tensors.pop(0)), device=self.device)


class _Slices:
    """Stands for a stored tensor while transformers shards it."""

    def __init__(self, source: Any, cut: Callable[[Any], torch.Tensor]) -> None:
        self._source, self._cut = source, cut

    def get_shape(self) -> list[int]:
        return _shape_of(self._source)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._cut(index)


class Reader:
    """Use it in `with`, on one thread. It opens the files when it first needs them."""

    def __init__(self, files: Iterable[str], verify: bool) -> None:
        self._stamps = {Path(it): stamp_of(Path(it)) for it in files}
        self._verify, self._pickled = verify, not str(next(iter(self._stamps))).endswith(EXTENSION)
        self._places: dict[Any, torch.device | None] = {}
        self._found: Found | None = None
        self._mover = Mover()
        self._planning, self._cleanups = contextlib.ExitStack(), contextlib.ExitStack()
        # By parameter and then by source, which is the order in which transformers takes them.
        self._groups: dict[int, dict[str, list[Request]]] = {}
        self._queue: collections.deque[Request] | None = None  # made when the planning ends
        self._room, self._full = AHEAD_BYTES, False
        self._inference = torch.is_inference_mode_enabled()
        self.frugal = False  # whether transformers would hold just one parameter's sources
        self.left: list[str] = []  # the names of the tensors that the stock code takes whole

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._planning, self._cleanups, self._mover:
            # A traceback keeps transformers' requests, which would keep memory and files.
            for request in self._requests():
                request.tensors, request.parts, request.batch = None, [], []
            self._groups, self._queue, self._found = {}, None, {}
            self._mover = Mover()

    def device_for(self, source: object, device: Any) -> torch.device | None:
        """Where a tensor is to go, or None if transformers had better move it."""
        if device is None or (isinstance(source, torch.Tensor) and not self._pickled):
            return None  # disable_mmap has read the file already
        if device not in self._places:
            self._places[device] = self._prepare(resolve(device))
        return self._places[device]

    def _prepare(self, where: torch.device) -> torch.device | None:
        if where.type not in DEVICE_TYPES:
            return None
        if self._found is None:
            self._planning.enter_context(without_collections())
            self._open()
        if not self._found:
            return None
        self._cleanups.enter_context(_leaving_no_cache(Device(str(where))))
        return where

    def _open(self) -> None:
        self._found = {}
        found: Found = {}
        files = []
        for path, stamp in self._stamps.items():
            try:
                file, tensors = (_open_pickle if self._pickled else _open_safetensors)(path)
            except (OSError, ValueError, pickle.UnpicklingError):
                return  # transformers has accepted this file, so it reads what we cannot
            if not tensors or stamp_of(path) != stamp:  # it may have opened an earlier save
                return
            files.append(file)
            found.update(tensors)
        self._found, self._mover = found, Mover(files)

    def plan(self, request: Request, name: str, group: object, pattern: str, fused: bool) -> None:
        """`group` stands for a parameter, and `pattern` for one list of its sources."""
        array, crc = (self._found or {}).get(name, (None, None))
        source = request.source
        if array is None or list(array.shape) != _shape_of(source):
            return
        stored = DTYPES.get(array.dtype)
        dtype = request.dtype or stored
        if dtype is None or (stored, dtype) not in CONVERSIONS:
            return
        if self._pickled and not source.is_contiguous():  # PyTorch's rule picks the new strides
            return
        request.name, request.dtype = name, dtype
        if request.shard is None:
            request.parts, request.crc = [array], crc if self._verify else None
        else:
            request.parts = _parts_for(request.shard, source, array, dtype)
        if not request.parts:
            return
        request.batch = self._groups.setdefault(id(group), {}).setdefault(pattern, [])
        request.batch.append(request)
        if fused or self.frugal or len(request.parts) > 1:
            request.cost = sum([it.size for it in request.parts]) * dtype.itemsize
        # A tensor with no cost is the parameter itself. The others may be taken in another order
        # than this, so they get only half of the room.
        if self._room - request.cost >= AHEAD_BYTES // 2 or not request.cost:
            self._start_early(request)

    def take(self, request: Request) -> list[torch.Tensor]:
        if self._queue is None:
            self._planning.close()
            self._queue = collections.deque(self._requests())
        if request.tensors is None:
            # transformers is about to hold all of these, so the bound need not.
            for it in request.batch:
                if it.tensors is None:
                    self._start(it)
        queue = self._queue
        while queue and (queue[0].tensors is not None or queue[0].cost <= self._room):
            if (coming := queue.popleft()).tensors is None:
                self._start_early(coming)
        self._mover.wait(request.mark)
        self._room += request.cost
        tensors, request.tensors, request.parts = request.tensors or [], [], []
        return tensors

    def verify_left(self) -> None:
        """Verifies in their files the tensors that the stock code has taken, since it does not."""
        if not (self._verify and self.left):
            return
        if self._found is None:
            with without_collections():
                self._open()
        found = self._found or {}
        verify_in_files({name: found[name] for name in self.left if name in found})

    def _requests(self) -> list[Request]:
        return [it for group in self._groups.values() for each in group.values() for it in each]

    def _start_early(self, request: Request) -> None:
        """On a full GPU we stop reading ahead, since there may be room when the tensor is taken."""
        if not self._full:
            try:
                self._start(request)
            except torch.OutOfMemoryError:
                self._full = True

    def _start(self, request: Request) -> None:
        name, device, dtype = request.name, request.device, request.dtype
        # Unless it is frugal, transformers allocates on threads that inference mode does not reach.
        leaves = self._inference and not self.frugal
        with torch.inference_mode(False) if leaves else contextlib.nullcontext():
            tensors = [allocate(name, it, device, dtype) for it in request.parts]
        for tensor, part in zip(tensors, request.parts):
            self._mover.add(name, tensor, part, request.crc)
        request.tensors, request.mark = tensors, self._mover.added
        self._room -= request.cost


@contextlib.contextmanager
def _leaving_no_cache(device: Device) -> Iterator[None]:
    """Conversions and checksums use GPU memory that devbuf would keep, and the model may need."""

    def cached() -> int:
        stats = device.stats()
        return stats["device"]["cached"] + stats["scratch"]["cached"]

    before = cached()
    try:
        yield
    finally:
        if cached() > before:
            device.trim()


def _shape_of(source: Any) -> list[int]:
    return list(source.shape if isinstance(source, torch.Tensor) else source.get_shape())


def _parts_for(
    shard: Callable[..., Any], source: Any, array: Array, dtype: torch.dtype
) -> list[Array]:
    """Shards the tensor on the meta device, to learn which slices this rank will ask for."""
    parts = []

    def cut(index: Any) -> torch.Tensor:
        parts.append(array[index] if index is not ... else array)
        return torch.empty(parts[-1].shape, dtype=dtype, device="meta")

    shard(_Slices(source, cut), device="meta")
    return parts


def _open_safetensors(path: Path) -> tuple[HeldFile, Found]:
    stored = stored_in(path)
    arrays = describe_all(stored.tensors)
    crcs = stored.checksums_of(arrays)
    return stored.files[""], {name: (it, crcs.get(name)) for name, it in arrays.items()}


def _open_pickle(path: Path) -> tuple[HeldFile, Found]:
    """It finds no tensors in a file that only torch.load can read."""
    file = HeldFile(path)
    _, stubs = _pickles.read_stubs(_zips.read_records(file.buffer)) or (None, [])
    return file, {it.name: (it.array, it.record.crc if it.whole else None) for it in stubs}
