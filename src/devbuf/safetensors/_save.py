"""Saves a checkpoint, all or nothing."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Mapping
from pathlib import Path

from devbuf import Array, Buffer, asarray
from devbuf._checkpoints import commits
from devbuf._checkpoints.checksums import checksums_of, verify_in_files
from devbuf._checkpoints.held_file import kept_intact
from devbuf._checkpoints.paths import StrPath, as_path
from devbuf._checkpoints.stored import Stored, files_under
from devbuf._checkpoints.tensors import (
    Meter,
    Progress,
    check_mapping,
    check_progress,
    describe_all,
    size_of,
)
from devbuf.safetensors import _header
from devbuf.safetensors._checkpoint import EXTENSION


class _Contents:
    """What one file will hold."""

    def __init__(
        self, tensors: dict[str, Array], metadata: Mapping[str, str] | None, crcs: Mapping[str, int]
    ) -> None:
        self.tensors = _header.in_stored_order(tensors)
        self.header = _header.encode(self.tensors.items(), metadata, crcs)
        self.tensor_bytes = size_of(tensors.values())


def save(
    tensors: Mapping[str, object],
    path: StrPath,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    checksums: bool = False,
    sync: bool = True,
    progress: Progress = None,
) -> None:
    """Writes tensors that lie in any memory and have any layout.

    With `max_shard_bytes`, `path` is a folder that gets shards and their index. Whatever fails or
    is killed, `path` holds the whole old checkpoint or the whole new one; with `sync`, also after
    a power cut. With `checksums`, each tensor's entry gets a CRC-32, which devbuf's loads verify.
    A whole tensor of an open checkpoint must match the one that it has there.
    `progress(done, total)` is called with counts of bytes.
    """
    check_mapping(tensors, "tensors")
    _check_strings(tensors, metadata)
    check_progress(progress)
    target = as_path(path, "path").absolute()  # another thread may change the current folder
    arrays = describe_all(tensors)
    sources = files_under(arrays.values())
    # The new file must not pass off a damaged source as sound, least of all by replacing it.
    with kept_intact(sources):
        saved = Stored(arrays).checksums_of(arrays)
        verify_in_files({name: (arrays[name], crc) for name, crc in saved.items()})
    crcs = dict(zip(arrays, checksums_of(list(arrays.values())))) if checksums else {}
    if max_shard_bytes is not None:
        shards = [
            _Contents(it, metadata, crcs) for it in _split(arrays, _shard_limit(max_shard_bytes))
        ]
        names, total = [list(it.tensors) for it in shards], size_of(arrays.values())
        in_index = metadata if metadata and not shards else {}  # no header is there to hold it
        replacing = commits.replacing_shards(target, EXTENSION, names, total, in_index, sync)
        with replacing as drafts, kept_intact(sources):
            _write(dict(zip(drafts, shards)), sync, progress)
    elif os.fsdecode(path).endswith(os.sep):
        commits.refuse_folder(target)
    else:
        contents = _Contents(arrays, metadata, crcs)
        with commits.replacing_file(target, EXTENSION, sync) as draft, kept_intact(sources):
            _write({draft: contents}, sync, progress)


def _check_strings(tensors: Mapping[str, object], metadata: Mapping[str, str] | None) -> None:
    for name in tensors:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
    if _header.METADATA in tensors:
        raise ValueError(f"no tensor can be named {_header.METADATA}; pass metadata=")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must map strings to strings, not be a {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map strings to strings, not {key!r} to {value!r}")


def _shard_limit(value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"max_shard_bytes must be an integer, not {value!r}")
    if (limit := operator.index(value)) < 1:
        raise ValueError(f"max_shard_bytes must be at least 1, not {limit}")
    return limit


def _split(tensors: dict[str, Array], limit: int) -> list[dict[str, Array]]:
    """Goes by name, so the mapping's order does not matter. A tensor over the limit is alone."""
    shards: list[dict[str, Array]] = []
    size = 0
    for name, array in sorted(tensors.items()):
        if not shards or size + array.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = array
        size += array.nbytes
    return shards


def _write(files: dict[Path, _Contents], sync: bool, progress: Progress) -> None:
    """Writes them all in one call, so that they are written side by side."""
    names: list[str] = []
    dsts: list[Buffer] = []
    srcs: list[Array] = []
    with contextlib.ExitStack() as stack:
        buffers = []
        for path, contents in files.items():
            # The page cache is quicker than any disk, but if we must wait for the disk it only
            # adds a copy.
            size = len(contents.header) + contents.tensor_bytes
            file = Buffer.open(path, "x", nbytes=size, direct=None if sync else False)
            buffers.append(stack.enter_context(file))
            stack.callback(dsts.clear)  # a traceback would keep them, and they keep the files open
            end = 0
            for name, array in [
                (_header.METADATA, asarray(bytes(8) + contents.header[8:])),
                *contents.tensors.items(),
            ]:
                begin, end = end, end + array.nbytes
                names.append(name)
                dsts.append(file[begin:end])
                srcs.append(array)
        Meter(progress, srcs).copy(names, dsts, srcs)
        # The header's length comes last, so that no reader takes a draft that has holes.
        for file, contents in zip(buffers, files.values()):
            file[:8].copy_from(contents.header[:8])
        if sync:
            for file in buffers:
                file.flush()
