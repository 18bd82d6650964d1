"""Saves a module or a nest of tensors, all or nothing."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from devbuf import Array, Buffer, safetensors
from devbuf._checkpoints import commits
from devbuf._checkpoints.checksums import checksums_of
from devbuf._checkpoints.paths import StrPath, as_path
from devbuf._checkpoints.tensors import Meter, Progress, check_mapping, check_progress
from devbuf.safetensors._checkpoint import EXTENSION
from devbuf.torch import _pickles, _zips
from devbuf.torch._tensors import CPU, PLACES, has_plain_bytes


def save(
    obj: object,
    path: StrPath,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    checksums: bool = False,
    sync: bool = True,
    progress: Progress = None,
) -> None:
    """Writes a module's state_dict() or any other object, in the format that `path` asks for.

    A path that ends with .safetensors, or a folder with `max_shard_bytes`, gets what
    safetensors.torch.save_file() would write, or save_model() for a module. Any other gets a file
    of torch.save, which always has checksums. The options are those of devbuf.safetensors.save.

        devbuf.torch.save({"model": model.state_dict(), "step": step}, "checkpoint.pt")
    """
    check_progress(progress)
    target = as_path(path, "path")
    state: Any = obj.state_dict() if isinstance(obj, torch.nn.Module) else obj
    if max_shard_bytes is not None or target.name.endswith(EXTENSION):
        _check_flat(state)
        if isinstance(obj, torch.nn.Module) and (ties := _ties_in(state)):
            state = {name: it for name, it in state.items() if name not in ties}
            metadata = {**ties, **(metadata or {})}
        safetensors.save(
            {name: _with_plain_bytes(it) for name, it in state.items()},
            path,
            metadata=metadata,
            max_shard_bytes=max_shard_bytes,
            checksums=checksums,
            sync=sync,
            progress=progress,
        )
    elif metadata is not None:
        raise ValueError(
            "a file of torch.save has no place for metadata; put it in the object, or save to a"
            f" {EXTENSION} file"
        )
    elif os.fsdecode(path).endswith(os.sep):
        commits.refuse_folder(target)
    else:
        records = _pickles.records_of(state)
        arrays = list(records.values())
        pieces = _zips.frame(zip(records, arrays, checksums_of(arrays)))
        with commits.replacing_file(target.absolute(), target.suffix or ".pt", sync) as draft:
            _write(pieces, draft, sync, progress)


def _check_flat(state: Any) -> None:
    check_mapping(state, "obj")
    for name, it in state.items():
        if isinstance(it, (Mapping, list, tuple, str, int, float, type(None))):
            raise TypeError(
                f"tensor {name!r} is of type {type(it).__name__}, but safetensors holds only a flat"
                " mapping of tensors; save other state to a .pt file"
            )


def _write(pieces: list[Array], path: Path, sync: bool, progress: Progress) -> None:
    ends = list(itertools.accumulate((it.nbytes for it in pieces), initial=0))
    file = Buffer.open(path, "x", nbytes=ends[-1], direct=None if sync else False)
    with file, contextlib.ExitStack() as stack:
        dsts = [file[begin:end] for begin, end in zip(ends, ends[1:-1])]
        stack.callback(dsts.clear)  # a traceback would keep them, and they keep the file open
        Meter(progress, pieces[:-1]).copy([""] * len(dsts), dsts, pieces[:-1])
        # The directory comes last, so that no reader takes a draft that has holes.
        file[ends[-2] :].copy_from(pieces[-1])
        if sync:
            file.flush()


def _ties_in(state: Mapping[str, Any]) -> dict[str, str]:
    """Maps each name that need not be stored to the one that holds its bytes, as save_model()."""
    sharing = collections.defaultdict(list)
    for name, it in state.items():
        if has_plain_bytes(it) and it.numel():
            sharing[it.device, it.untyped_storage().data_ptr()].append(name)
    ties: dict[str, str] = {}
    for names in (sorted(it) for it in sharing.values() if len(it) > 1):
        whole = [it for it in names if state[it].nbytes == state[it].untyped_storage().nbytes()]
        ties.update({name: whole[0] for name in names if whole and name != whole[0]})
    return ties


def _with_plain_bytes(value: Any) -> object:
    """What has no bytes at all is left for devbuf.safetensors to refuse."""
    if not isinstance(value, torch.Tensor) or has_plain_bytes(value) or value.is_meta:
        return value
    value = value.resolve_conj().resolve_neg()
    return value if value.device.type in PLACES else value.to(CPU)
