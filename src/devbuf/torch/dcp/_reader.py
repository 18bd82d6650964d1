"""The storage reader, which takes this rank's slices straight into its tensors."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import os
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, filesystem
from torch.distributed.checkpoint.planner import LoadItemType

from devbuf import Array, Buffer
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.held_file import HeldFile, kept_intact
from devbuf._checkpoints.paths import StrPath
from devbuf._checkpoints.tensors import describe, label
from devbuf._native import _shared_bytes
from devbuf.safetensors import _header
from devbuf.safetensors._checkpoint import EXTENSION as SAFETENSORS
from devbuf.torch import _pickles, _zips
from devbuf.torch._mover import Mover
from devbuf.torch._tensors import is_movable
from devbuf.torch.dcp import _folder, _hugging_face, _metadata
from devbuf.torch.dcp._chunks import Chunk, find_elements, naming

# A checkpoint can have more files than a process may open.
FILES_AT_ONCE = 64
_RESOLVING = "resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor"

# A read item, the elements that it asks for, and their CRC-32 if they are a whole chunk.
_Read = tuple[Any, Array, "int | None"]


class FileSystemReader(filesystem.FileSystemReader):  # type: ignore[misc]
    """Takes the place of PyTorch's FileSystemReader and HuggingFaceStorageReader.

    With `verify`, each chunk that is read whole must match its CRC-32 where it has landed.

        dcp.load(state, storage_reader=FileSystemReader("checkpoint"))
    """

    def __init__(self, path: StrPath, *args: Any, verify: bool = True, **kwargs: Any) -> None:
        super().__init__(path, *args, **kwargs)
        self.verify = verify
        self._failure: Exception | None = None  # of the last call of read_metadata
        self._set_path(path)

    def _set_path(self, path: StrPath) -> None:
        self.fs = _folder.file_system_for(path)
        self.path = self.fs.init_path(path)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        super().reset()
        if checkpoint_id:
            self._set_path(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """If this fails, PyTorch asks for the rank's own metadata, and some releases then drop both
        errors. So that second call returns, and set_up_storage_reader raises the error."""
        earlier, self._failure = self._failure, None
        again = earlier is not None and "rank" in kwargs
        # If .metadata is there but cannot be read, a rank's own is that of an older checkpoint.
        if not again or isinstance(earlier, FileNotFoundError):
            try:
                return self._read_metadata(*args, **kwargs)
            except Exception as problem:
                if not again:
                    self._failure = problem
                    raise
                earlier = earlier if isinstance(problem, FileNotFoundError) else problem
        self._failure = earlier
        return Metadata({})

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        super().set_up_storage_reader(*args, **kwargs)

    @without_collections()
    def _read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        bare = _folder.is_local(self.fs) and not any(self.path.glob(f"*{_folder.METADATA}"))
        if bare and (files := _hugging_face.files_in(self.path)):
            metadata = _hugging_face.describe_files(self.path, files)
            metadata.storage_meta.load_id = self.load_id
            return metadata
        if self.verify and _folder.is_local(self.fs):
            _metadata.verify(_folder.metadata_in(self.path, kwargs.get("rank")))
        try:
            return super().read_metadata(*args, **kwargs)
        except OSError:
            raise
        except Exception as problem:  # a damaged pickle can raise anything
            raise ValueError(
                f"the {_folder.METADATA} in {self.path} is truncated or damaged, or needs code that"
                f" is not installed ({type(problem).__name__}: {problem})"
            ) from problem

    def read_data(self, plan: Any, planner: Any) -> Any:
        wanted = collections.defaultdict(list)
        with without_collections():
            for item in plan.items:
                place = self.storage_data[item.storage_index]
                wanted[place.relative_path].append((item, place))
        for name, items in wanted.items():
            if os.path.isabs(name) or os.pardir in name.split(os.sep):
                raise ValueError(
                    f"the checkpoint in {self.path} puts tensor {items[0][0].storage_index.fqn!r}"
                    f" in {name!r}, which is outside its folder"
                )
        if not _folder.is_local(self.fs):
            return super().read_data(plan, planner)
        names = sorted(wanted)
        for at in range(0, len(names), FILES_AT_ONCE):
            with contextlib.ExitStack() as stack:
                some = names[at : at + FILES_AT_ONCE]
                files = {self._open(it, wanted[it], stack): wanted[it] for it in some}
                with kept_intact(files):
                    self._read(files, plan, planner)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _open(
        self, name: str, items: list[tuple[Any, Any]], stack: contextlib.ExitStack
    ) -> HeldFile:
        try:
            file = HeldFile(Path(self.path, name))
        except FileNotFoundError as problem:
            cause = (
                f"The file of tensor {items[0][0].storage_index.fqn!r} is missing; it was deleted,"
                " is on another machine, or a save has just replaced the checkpoint"
            )
            raise FileNotFoundError(problem.errno, cause, problem.filename) from None
        size = stack.enter_context(file.buffer).nbytes
        for item, place in items:
            if not 0 <= place.offset <= place.offset + place.length <= size:
                raise ValueError(
                    f"tensor {item.storage_index.fqn!r} of '{file.path}': the file is truncated;"
                    f" it has {size:,} bytes, and needs {place.offset + place.length:,}"
                )
        return file

    def _read(self, files: dict[HeldFile, list[tuple[Any, Any]]], plan: Any, planner: Any) -> None:
        with without_collections():
            reads, others = self._locate(files)
        for item, stored, encoded in others:
            name = item.storage_index.fqn
            with naming(name, stored.path):
                if item.type is LoadItemType.BYTE_IO and not encoded:
                    self._load_object(item, stored, planner)
                else:
                    with _pickles.as_damage():
                        super().read_data(dataclasses.replace(plan, items=[item]), planner).wait()
        with Mover() as mover:
            if _resolves_in_batches(planner):
                _fill(reads, planner, mover)
            else:
                for it in reads:
                    _fill([it], planner, mover)

    def _locate(
        self, files: dict[HeldFile, list[tuple[Any, Any]]]
    ) -> tuple[list[_Read], list[tuple[Any, Buffer, bool]]]:
        """What devbuf moves, and the other items with their bytes and whether those are encoded."""
        reads, others, zipped, chunks = [], [], [], []
        for file, items in files.items():
            buffer = file.buffer
            if file.path.name.endswith(SAFETENSORS):
                with naming(items[0][0].storage_index.fqn, file.path):
                    arrays, _, fields = _header.read(buffer)
                crcs = _header.checked(buffer, fields) if self.verify else {}
                for item, _ in items:
                    name = item.storage_index.fqn
                    reads.append(self._narrow(item, arrays[name], crcs.get(name)))
                continue
            for item, place in items:
                stored = buffer[place.offset : place.offset + place.length]
                encoded = bool(getattr(place, "transform_descriptors", None))
                if encoded or item.type is LoadItemType.BYTE_IO:
                    others.append((item, stored, encoded))
                else:
                    zipped.append(item)
                    chunks.append(Chunk(item.storage_index.fqn, stored, item.lengths))
        for item, chunk, found in zip(zipped, chunks, find_elements(chunks, self.verify)):
            if found:
                reads.append(self._narrow(item, *found))
            else:
                others.append((item, chunk.zip, False))
        return reads, others

    def _narrow(self, item: Any, chunk: Array, crc: int | None) -> _Read:
        if chunk.shape == item.lengths and not any(item.storage_offsets):
            return item, chunk, crc if self.verify else None
        if chunk.ndim == len(item.lengths):
            part = chunk[tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths))]
            if part.shape == item.lengths:
                return item, part, None
        raise ValueError(
            f"{label(item.storage_index.fqn, chunk)} has shape {chunk.shape} there, which is not"
            " what the metadata says; the two are of different saves"
        )

    def _load_object(self, item: Any, stored: Buffer, planner: Any) -> None:
        """Only the default planner's bytes are known to be a zip of torch.save."""
        zipped = type(planner).load_bytes is DefaultLoadPlanner.load_bytes
        if zipped and self.verify:
            _pickles.verify_in_file(stored, _zips.read_records(stored))
        with _pickles.as_damage() if zipped else contextlib.nullcontext():
            planner.load_bytes(item, io.BytesIO(stored.tobytes()))


def _resolves_in_batches(planner: Any) -> bool:
    """Another planner may give the same scratch tensor for each item."""
    if hasattr(planner, "supports_batched_resolve"):
        return bool(planner.supports_batched_resolve)
    kind = type(planner)
    return all(getattr(kind, it, None) is getattr(DefaultLoadPlanner, it) for it in _RESOLVING)


def _fill(reads: list[_Read], planner: Any, mover: Mover) -> None:
    # With no gradient, each DTensor is spared a node of autograd.
    with without_collections(), torch.no_grad():
        dsts = [planner.resolve_tensor(item).detach() for item, _, _ in reads]
        for (item, src, _), dst in zip(reads, dsts):
            if dst.shape != src.shape:
                raise ValueError(
                    f"{label(item.storage_index.fqn, src)} gives shape {src.shape}, but its"
                    f" destination has {tuple(dst.shape)}"
                )
        later = _written_twice(reads, dsts)
        for number, ((item, src, crc), dst) in enumerate(zip(reads, dsts)):
            if number not in later:
                mover.add(item.storage_index.fqn, dst, src, crc)
    mover.finish()
    for number in sorted(later):
        item, src, crc = reads[number]
        mover.add(item.storage_index.fqn, dsts[number], src, crc)
        mover.finish()
    for (item, _, _), dst in zip(reads, dsts):
        planner.commit_tensor(item, dst)


def _written_twice(reads: list[_Read], dsts: list[torch.Tensor]) -> set[int]:
    """The destinations that must stay out of the batch, since they share bytes, as ties do."""
    numbers = [number for number, it in enumerate(dsts) if is_movable(it)]
    arrays = [describe(reads[it][0].storage_index.fqn, dsts[it]) for it in numbers]
    pairs = _shared_bytes(arrays, len(arrays))
    if all(same_view for _, _, same_view in pairs):
        return {numbers[second] for _, second, _ in pairs}
    return set(numbers)
