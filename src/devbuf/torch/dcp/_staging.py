"""Copies a state dict for async_save, into memory that the next save uses again."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from devbuf import Array, Buffer, asarray, copy_batch
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.tensors import REFUSALS
from devbuf.torch._tensors import CPU, DTYPES, PLAIN, has_plain_bytes

ALIGNMENT = 512
# How long the next save waits for the last one's thread to begin. It then takes new memory.
START_SECONDS = 2
_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_DTYPES = frozenset(DTYPES.values())
_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])

_Kind = tuple[torch.Size, torch.dtype, torch.device]
_Found = dict[int, torch.Tensor]  # by the id of a tensor of the state


def is_movable(tensor: torch.Tensor) -> bool:
    return has_plain_bytes(tensor) and tensor.dtype in _DTYPES


class _Save:
    """A background save. PyTorch tells a stager nothing of its end or failure, but runs each on a
    thread of its own, whose first step is to read the snapshot."""

    def __init__(self) -> None:
        self.caller = threading.current_thread()
        self.thread: threading.Thread | None = None
        self.begun = threading.Event()
        self.pickled = False

    def note_reader(self) -> None:
        if self.thread is None and threading.current_thread() is not self.caller:
            self.thread = threading.current_thread()
            self.begun.set()


class _Snapshot(dict[str, Any]):
    save: _Save

    def items(self) -> Any:
        self.save.note_reader()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        # Sending a tensor to another process can move its bytes, to shared memory.
        self.save.pickled = True
        return dict, (dict(self.items()),)


class Stager:
    def __init__(self, staging: str) -> None:
        if staging not in ("pinned", "device"):
            raise ValueError(f"staging must be 'pinned' or 'device', not {staging!r}")
        self._staging = staging
        self._last: tuple[_Save, weakref.ref[_Snapshot]] | None = None
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stager, (self._staging,)

    def _forget(self) -> None:
        self._kinds: list[_Kind] = []
        self._copies: list[torch.Tensor] = []
        self._dsts: Sequence[Array | Buffer] = []  # the bytes of each copy
        self._dtensors: dict[int, DTensor] = {}  # by the id of the copy that each one wraps

    def wait(self) -> None:
        """Afterwards, no save reads the memory that this Stager still has."""
        if self._last is None:
            return
        save, snapshot = self._last
        if snapshot() is not None:
            save.begun.wait(START_SECONDS)
        # A callback of the save's Future runs on the save's own thread.
        if save.thread not in (None, threading.current_thread()):
            save.thread.join()  # type: ignore[union-attr]
        if save.thread is None or save.pickled:
            self._forget()
        self._last = None

    def wait_if_caller(self) -> None:
        last = self._last
        if last and last[0].caller is threading.current_thread():
            self.wait()

    def close(self) -> None:
        self.wait()
        for it in self._copies:
            it.set_()  # a planner, or the traceback of a failure, may still have the tensor
        self._forget()

    def stage(self, state: dict[str, Any]) -> dict[str, Any]:
        self.wait()
        with without_collections(), torch.inference_mode(False), torch.no_grad():
            found: _Found = {}
            _collect(state, found)
            staged = self._copy_as_before(state, found)
            if staged is None:
                found = {key: it for key, it in found.items() if is_movable(it)}
                if (kinds := _kinds_of(found)) != self._kinds:
                    self.close()
                    allocate = _on_devices if self._staging == "device" else _pinned
                    self._copies, self._dsts = allocate(kinds)
                    self._kinds = kinds
                staged = self._copy(state, found)

        frames = traceback.walk_stack(sys._getframe())
        if not any(it.f_globals.get("__name__") == _SAVER for it, _ in frames):
            self._forget()  # the caller is not async_save, so nothing tells when it is done
            return staged
        snapshot = _Snapshot(staged)
        snapshot.save = _Save()
        self._last = snapshot.save, weakref.ref(snapshot)
        return snapshot

    def _copy_as_before(self, state: dict[str, Any], found: _Found) -> dict[str, Any] | None:
        """Asking which tensors devbuf can move would double the pause, so copy_batch finds out."""
        with contextlib.suppress(*REFUSALS):
            if _kinds_of(found) == self._kinds:
                return self._copy(state, found)
        return None

    def _copy(self, state: dict[str, Any], found: _Found) -> dict[str, Any]:
        # This comes first, so that copy_batch also waits for what PyTorch queues for it.
        staged: dict[str, Any] = self._rebuild(state, dict(zip(found, self._copies)))
        copy_batch(self._dsts, found.values())
        return staged

    def _rebuild(self, obj: Any, copies: _Found) -> Any:
        if (known := copies.get(id(obj))) is not None:
            return known
        kind = type(obj)
        if kind in _IMMUTABLE:
            return obj
        if kind is DTensor:
            if (local := copies.get(id(obj._local_tensor))) is not None:
                return self._wrap(local, obj._spec)
            return DTensor(self._rebuild(obj._local_tensor, copies), obj._spec, requires_grad=False)
        if isinstance(obj, dict):
            return {key: self._rebuild(it, copies) for key, it in obj.items()}
        if kind in (list, tuple):
            return kind([self._rebuild(it, copies) for it in obj])
        if kind is ShardedTensor:
            sharded = ShardedTensor._init_from_local_shards_and_global_metadata(
                obj.local_shards(), obj.metadata(), process_group=obj._process_group
            )
            sharded._local_shards = [copy.copy(it) for it in obj.local_shards()]
            for shard in sharded._local_shards:
                shard.tensor = self._rebuild(shard.tensor, copies)
            return sharded
        if isinstance(obj, torch.Tensor) and not hasattr(obj, "__create_write_items__"):
            return obj.detach().to(CPU, copy=True)
        return copy.deepcopy(obj)

    def _wrap(self, local: torch.Tensor, spec: Any) -> DTensor:
        """Making a DTensor takes longer than all else that is done for a tensor here."""
        known = self._dtensors.get(id(local))
        if known is None or not (known._spec is spec or known._spec == spec):
            known = self._dtensors[id(local)] = DTensor(local, spec, requires_grad=False)
        return known


def _collect(container: Any, found: _Found) -> None:
    """Finds the tensors of PyTorch's plain types, by their ids."""
    for it in container.values() if isinstance(container, dict) else container:
        if type(it) is DTensor:
            it = it._local_tensor
        kind = type(it)
        if kind in PLAIN:
            found[id(it)] = it
        elif kind in (list, tuple) or isinstance(it, dict):
            _collect(it, found)
        elif kind is ShardedTensor:
            _collect([shard.tensor for shard in it.local_shards()], found)


def _kinds_of(found: _Found) -> list[_Kind]:
    return [(it.shape, it.dtype, it.device) for it in found.values()]


def _sizes(kinds: list[_Kind]) -> list[int]:
    return [shape.numel() * dtype.itemsize for shape, dtype, _ in kinds]


def _pinned(kinds: list[_Kind]) -> tuple[list[torch.Tensor], Sequence[Array | Buffer]]:
    """One allocation, since pinning many is slow. Each tensor has a storage of its own in it, since
    torch.save writes whole storages."""
    sizes = _sizes(kinds)
    starts = list(itertools.accumulate((it + -it % ALIGNMENT for it in sizes), initial=0))
    gpu = next((device for _, _, device in kinds if device != CPU), CPU)
    memory = Buffer(starts[-1], str(gpu), kind="pinned")
    parts = [memory[start : start + size] for start, size in zip(starts, sizes)]
    return [
        torch.frombuffer(part, dtype=dtype).resize_(shape)
        if part.nbytes
        else torch.empty(shape, dtype=dtype, device=CPU)
        for part, (shape, dtype, _) in zip(parts, kinds)
    ], parts


def _on_devices(kinds: list[_Kind]) -> tuple[list[torch.Tensor], Sequence[Array | Buffer]]:
    sizes, copies = _sizes(kinds), []
    try:
        for gpu in {device for _, _, device in kinds} - {CPU}:
            _reserve(gpu, sum(it + ALIGNMENT for it, kind in zip(sizes, kinds) if kind[2] == gpu))
        for shape, dtype, device in kinds:
            copies.append(torch.empty(shape, dtype=dtype, device=device))
    except torch.OutOfMemoryError:
        copies.clear()  # the traceback would keep them from training
        raise torch.OutOfMemoryError(
            f"{device} has no room for a copy of the state, which has {sum(sizes):,} bytes; nothing"
            " was saved, so save with staging='pinned'"
        ) from None
    return copies, list(map(asarray, copies))


def _reserve(gpu: torch.device, size: int) -> None:
    """Leaves one block in PyTorch's cache, which spares a slow cudaMalloc for each tensor."""
    if torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu) < size:
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device=gpu)
