"""Copies a state dict for async_save, into memory that the next save uses again."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from devbuf import Array, Buffer, copy_batch
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.tensors import REFUSALS
from devbuf.torch._tensors import CPU, PLAIN, is_movable
from devbuf.torch.dcp import _memory

# How long the next save waits for the last one's thread to begin. It then takes new memory.
START_SECONDS = 2
POLL_SECONDS = 0.01
_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])

_Found = dict[int, torch.Tensor]  # by the id of a tensor of the state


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
    """The staged state, which tells its save how it is being used."""

    save: _Save

    def items(self) -> Any:
        self.save.note_reader()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        # Sending a tensor to another process can move its bytes, to shared memory.
        self.save.pickled = True
        return dict, (dict(self.items()),)


class Stager:
    """Keeps one copy of the state, and refills it once no save is reading it."""

    def __init__(self, staging: str) -> None:
        if staging not in ("pinned", "device"):
            raise ValueError(f"staging must be 'pinned' or 'device', not {staging!r}")
        self._staging = staging
        self._last: tuple[_Save, weakref.ref[_Snapshot]] | None = None
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stager, (self._staging,)

    def _forget(self) -> None:
        self._kinds: list[_memory.Kind] = []
        self._copies: list[torch.Tensor] = []
        self._dsts: Sequence[Array | Buffer] = []  # the bytes of each copy
        self._dtensors: dict[int, DTensor] = {}  # by the id of the copy that each one wraps

    def wait(self) -> None:
        """Afterwards, no save reads the memory that this Stager still has."""
        while last := self._last:
            save, snapshot = last
            if snapshot() is not None:
                save.begun.wait(START_SECONDS)
            # A callback of the save's Future runs on the save's own thread.
            in_callback = (thread := save.thread) is threading.current_thread()
            # The thread need not end, but it lets go of the snapshot once it has finished the save.
            while thread and not in_callback and thread.is_alive() and snapshot() is not None:
                thread.join(POLL_SECONDS)
            if self._last is not last:
                continue  # a callback has begun another save
            if thread is None or save.pickled:
                self._forget()
            if in_callback:
                return  # other threads must still wait for it
            self._last = None

    def wait_if_outside(self) -> None:
        """The save itself gets here too, and may do so before its thread is known."""
        if last := self._last:
            save, current = last[0], threading.current_thread()
            if save.caller is current or save.thread not in (None, current):
                self.wait()

    def close(self) -> None:
        self.wait()
        copies = self._copies
        self._forget()  # first, or after Ctrl-C the next save would write the emptied tensors
        for it in copies:
            it.set_()  # a planner, or the traceback of a failure, may still have the tensor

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
                    allocate = _memory.on_devices if self._staging == "device" else _memory.pinned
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
        return copy.deepcopy(obj, copies)  # which takes the tensors that were found from there

    def _wrap(self, local: torch.Tensor, spec: Any) -> DTensor:
        """Making a DTensor takes longer than all else that is done for a tensor here."""
        known = self._dtensors.get(id(local))
        if known is None or not (known._spec is spec or known._spec == spec):
            known = self._dtensors[id(local)] = DTensor(local, spec, requires_grad=False)
        return known


def _collect(container: Any, found: _Found) -> None:
    """Finds the tensors of PyTorch's plain types, by their ids."""
    for it in container.values() if isinstance(container, Mapping) else container:
        if type(it) is DTensor:
            it = it._local_tensor
        kind = type(it)
        if kind in PLAIN:
            found[id(it)] = it
        elif kind not in _IMMUTABLE and isinstance(it, (list, tuple, Mapping)):
            _collect(it, found)
        elif kind is ShardedTensor:
            _collect([shard.tensor for shard in it.local_shards()], found)


def _kinds_of(found: _Found) -> list[_memory.Kind]:
    return [(it.shape, it.dtype, it.device) for it in found.values()]
