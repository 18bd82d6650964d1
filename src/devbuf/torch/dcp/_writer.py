"""The storage writer, which is also the stager of async_save."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import io
import itertools
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, filesystem
from torch.distributed.checkpoint.storage import WriteResult

from devbuf import asarray
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.paths import StrPath
from devbuf._checkpoints.tensors import describe
from devbuf.torch._tensors import CPU, is_movable
from devbuf.torch.dcp import _folder, _metadata
from devbuf.torch.dcp._files import MOST_FILES, Entry, write_entries
from devbuf.torch.dcp._staging import Stager

# The most that is kept of what a planner or torch.save makes on the way, beyond one item.
BATCH_BYTES = 128 << 20
# The coordinator renames every file, so each of many ranks writes fewer.
FILES_IN_ALL = 128
_RESOLVING = "resolve_data", "lookup_object", "transform_object"


class FileSystemWriter(filesystem.FileSystemWriter):  # type: ignore[misc]
    """Takes the place of PyTorch's FileSystemWriter, with its arguments.

    A save over a checkpoint is all or nothing. For async_save, `staging` says where the copy of the
    state is kept: in "pinned" host memory, or on the "device". Later saves reuse that memory.

        writer = FileSystemWriter("checkpoint")
        saving = dcp.async_save(state, storage_writer=writer)
    """

    def __init__(
        self,
        path: StrPath,
        *args: Any,
        staging: Literal["pinned", "device"] = "pinned",
        **kwargs: Any,
    ) -> None:
        super().__init__(path, *args, **kwargs)
        self._stager = Stager(staging)
        self._set_path(path)
        given = inspect.signature(super().__init__).bind(path, *args, **kwargs).arguments
        form = getattr(given.get("serialization_format"), "value", "torch_save")
        self._encoded_by_pytorch = bool(given.get("_extensions")) or form != "torch_save"

    def _set_path(self, path: StrPath) -> None:
        self.fs = _folder.file_system_for(path)
        self.path = self.fs.init_path(path)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self._stager.wait_if_outside()
        super().reset()
        if checkpoint_id:
            self._set_path(checkpoint_id)

    def storage_meta(self) -> Any:
        self._stager.wait_if_outside()  # this is the first call of every save
        return super().storage_meta()

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of the state, once this writer's last background save has ended."""
        # Where PyTorch's code writes, it would copy ahead on a stream of the new thread's current
        # GPU, which is GPU 0 whatever the rank, and would wait for no other.
        self.per_thread_copy_ahead = 0
        snapshot = self._stager.stage(state_dict)
        _folder.release_claims()
        return snapshot

    def close(self) -> None:
        """Waits for the background save, and frees the copy. The writer can be used again."""
        self._stager.close()
        _folder.release_claims()

    def _metadata_path(self) -> Path:
        """With use_collectives=False, which PyTorch 2.6 lacks, each rank has its own."""
        rank = None if getattr(self, "use_collectives", True) else self.rank
        return _folder.metadata_in(self.path, rank).absolute()

    def prepare_local_plan(self, plan: Any) -> Any:
        if _folder.is_local(self.fs):
            metadata = self._metadata_path()
            if metadata.name != _folder.METADATA and metadata.with_name(_folder.METADATA).exists():
                raise FileExistsError(
                    f"loads would take the checkpoint that is in {self.path} before one that is"
                    " saved with use_collectives=False; save to another folder"
                )
            _folder.prepare(metadata.parent, self.sync_files)
        return super().prepare_local_plan(plan)

    def write_data(self, plan: Any, planner: Any) -> Any:
        if not _folder.is_local(self.fs):
            return super().write_data(plan, planner)
        done = torch.futures.Future()
        try:
            done.set_result(self._write_drafts(plan, planner) if plan.items else [])
        except BaseException:
            _folder.release_claims()
            raise
        return done

    def _write_drafts(self, plan: Any, planner: Any) -> list[Any]:
        drafts = _folder.claim_drafts(self._metadata_path().parent)
        # The coordinator cannot name the save, since a planner's cache gives back earlier plans.
        prefix = f"{drafts.name}/{plan.storage_data.prefix}{os.urandom(8).hex()}_"
        if self._encoded_by_pytorch:
            renamed = dataclasses.replace(plan.storage_data, prefix=prefix)
            plan = dataclasses.replace(plan, storage_data=renamed)
            written: list[Any] = super().write_data(plan, planner).wait()
            if len(written) != len(plan.items):  # some releases lose the errors of their threads
                raise OSError(f"a thread of PyTorch's writer failed to write to {self.path}")
            return written

        paths = (drafts.parent / f"{prefix}{it}{_folder.EXTENSION}" for it in itertools.count())
        results = []
        for batch in _batches(plan.items, planner):
            places = write_entries(batch, paths, self._most_files(), self.sync_files)
            batch.clear()
            names = {it: f"{drafts.name}/{it.name}" for it in {it.file for it in places}}
            with without_collections():
                results += [
                    WriteResult(index, length, filesystem._StorageInfo(names[file], offset, length))
                    for index, file, offset, length in places
                ]
        return results

    def _most_files(self) -> int | None:
        if not self.single_file_per_rank:
            return None
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return int(max(self.thread_count, 2, min(MOST_FILES, FILES_IN_ALL // ranks)))

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        if not _folder.is_local(self.fs):
            super().finish(metadata, results)
            return
        if version := getattr(filesystem, "CURRENT_DCP_VERSION", None):
            metadata.version = version
        metadata.storage_meta = self.storage_meta()
        with without_collections():
            metadata.storage_data = {it.index: it.storage_data for some in results for it in some}
            drafts = {it.relative_path for it in metadata.storage_data.values()}
            names = {it: os.path.basename(it) for it in drafts}
            for it in metadata.storage_data.values():
                it.relative_path = names[it.relative_path]
            text = _metadata.with_checksum(pickle.dumps(metadata))
        _folder.commit(self._metadata_path(), text, drafts, self.overwrite, self.sync_files)


def _batches(items: list[Any], planner: Any) -> Iterator[list[Entry]]:
    """The default planner gives the state's own tensors, so those all go in one batch. Another may
    give a new tensor each time, or the same scratch tensor."""
    kind = type(planner)
    lends = all(getattr(kind, it, None) is getattr(DefaultSavePlanner, it) for it in _RESOLVING)
    rest = collections.deque(items)
    while rest:
        # A full collection would keep the GIL from the training loop for a tenth of a second.
        # With no gradient, each DTensor is spared a node of autograd.
        with without_collections() if lends else contextlib.nullcontext(), torch.no_grad():
            batch = _take_batch(rest, planner, lends)
        yield batch


def _take_batch(items: collections.deque[Any], planner: Any, lends: bool) -> list[Entry]:
    batch: list[Entry] = []
    made = 0
    while items and made < BATCH_BYTES:
        item = items.popleft()
        data = planner.resolve_data(item)
        if isinstance(data, torch.Tensor) and is_movable(data):
            if not lends:
                made += data.nbytes
                data = data.clone() if made < BATCH_BYTES else data
            like = data.dtype, data.shape
            batch.append(Entry(item.index, describe(item.index.fqn, data), like, data.device))
        else:
            text = _saved_by_pytorch(data) if isinstance(data, torch.Tensor) else data.getvalue()
            made += len(text)
            batch.append(Entry(item.index, asarray(text), None, CPU))
    return batch


def _saved_by_pytorch(tensor: torch.Tensor) -> bytes:
    file = io.BytesIO()
    torch.save(tensor.detach().to(CPU, copy=True), file)  # a view would take its whole storage
    return file.getvalue()
