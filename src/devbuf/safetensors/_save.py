"""Saves a checkpoint, all or nothing."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections.abc import Mapping
from pathlib import Path

from devbuf._native import Array, Buffer, asarray
from devbuf.safetensors import _header, _index, _replace
from devbuf.safetensors._checkpoint import StrPath, as_path
from devbuf.safetensors._tensors import (
    Meter,
    Progress,
    check_mapping,
    check_progress,
    describe_all,
    size_of,
)

LONE_FILE = "model" + _index.EXTENSION
INDEX = LONE_FILE + _index.INDEX_EXTENSION


class _Contents:
    """What one file will hold."""

    def __init__(self, tensors: dict[str, Array], metadata: Mapping[str, str] | None) -> None:
        def alignment(name: str) -> int:
            return tensors[name].itemsize & -tensors[name].itemsize

        # With the wide types first, every tensor is aligned.
        self.tensors = {
            name: tensors[name] for name in sorted(tensors, key=alignment, reverse=True)
        }
        self.header = _header.encode(self.tensors.items(), metadata)
        self.tensor_bytes = size_of(tensors.values())


def save(
    tensors: Mapping[str, object],
    path: StrPath,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
    sync: bool = True,
    progress: Progress = None,
) -> None:
    """Writes tensors that lie in any memory and have any layout.

    With `max_shard_bytes`, `path` is a folder that gets shards and their index. Whatever fails or
    is killed, `path` holds the whole old checkpoint or the whole new one; with `sync`, also after
    a power cut. `progress(done, total)` is called with counts of bytes.
    """
    check_mapping(tensors, "tensors")
    _check_strings(tensors, metadata)
    check_progress(progress)
    target = as_path(path, "path").absolute()  # another thread may change the current folder
    arrays = describe_all(tensors)
    if max_shard_bytes is not None:
        shards = [_Contents(it, metadata) for it in _split(arrays, _shard_limit(max_shard_bytes))]
        _save_shards(shards, target, sync, progress)
    elif os.fsdecode(path).endswith(os.sep):
        _replace.refuse_folder(target)
    else:
        _save_file(_Contents(arrays, metadata), target, sync, progress)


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
    """Keeps the order. A tensor over the limit has a shard to itself."""
    shards: list[dict[str, Array]] = [{}]
    size = 0
    for name, array in tensors.items():
        if shards[-1] and size + array.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = array
        size += array.nbytes
    return shards


def _write(files: dict[Path, _Contents], old: Path, sync: bool, progress: Progress) -> None:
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
            _replace.inherit_permissions(path, old)
            end = 0
            for name, array in [
                (_header.METADATA, asarray(contents.header)),
                *contents.tensors.items(),
            ]:
                begin, end = end, end + array.nbytes
                names.append(name)
                dsts.append(file[begin:end])
                srcs.append(array)
        Meter(progress, size_of(srcs)).copy(names, dsts, srcs)
        if sync:
            for file in buffers:
                file.flush()


def _refuse_beside(path: Path, rival: Path) -> None:
    if os.path.lexists(rival):
        raise ValueError(
            f"saving {path} would leave it beside {rival.name}, and a reader could take the stale"
            " one; delete that checkpoint first, or save to another folder"
        )


def _save_file(contents: _Contents, path: Path, sync: bool, progress: Progress) -> None:
    _replace.check_replaceable(path)
    _refuse_beside(path, Path(f"{path}{_index.INDEX_EXTENSION}"))
    with _replace.drafts_for(path) as drafts:
        if sync:
            _replace.check_syncable(path.parent)
        _write({drafts / path.name: contents}, path, sync, progress)
        os.replace(drafts / path.name, path)
    if sync:
        _replace.sync_folder(path.parent)


def _save_shards(shards: list[_Contents], folder: Path, sync: bool, progress: Progress) -> None:
    index = folder / INDEX
    _replace.check_replaceable(index)
    _refuse_beside(index, folder / LONE_FILE)
    created = [it for it in (folder, *folder.parents) if not it.exists()]
    if not created:
        _replace.check_syncable(folder)  # locking it takes the same right
    elif sync:
        _replace.check_syncable(created[-1].parent)
    folder.mkdir(parents=True, exist_ok=True)
    with _replace.drafts_for(index) as drafts:
        files = {drafts / str(number): it for number, it in enumerate(shards)}
        _write(files, index, sync, progress)
        with _replace.locked(folder):
            _commit(files, drafts / INDEX, index, sync)
    if sync:
        for each in created:
            _replace.sync_folder(each.parent)


def _commit(files: dict[Path, _Contents], draft: Path, index: Path, sync: bool) -> None:
    """Touches no shard of another index, nor any of the old one until that is replaced."""
    folder, old = index.parent, _shards_named_by(index)
    indexes = set(folder.glob(f"*{_index.INDEX_ENDING}")) - {index}
    others = {name for it in indexes for name in _shards_named_by(it) or ()}
    names = _unused_names(len(files), set(os.listdir(folder)) if old is None else old | others)
    shard_of = {name: shard for shard, it in zip(names, files.values()) for name in it.tensors}
    text = _index.encode(shard_of, sum(it.tensor_bytes for it in files.values()))
    with Buffer.open(draft, "x", nbytes=len(text), direct=False) as file:
        _replace.inherit_permissions(draft, index)
        file.copy_from(text)
        if sync:
            file.flush()
    try:
        for shard, name in zip(files, names):
            os.replace(shard, folder / name)
        if sync:
            _replace.sync_folder(folder)
        os.replace(draft, index)
    except BaseException:
        if draft.exists():  # Ctrl-C can also come just after the rename
            _delete(folder, set(names))
        raise
    if sync:
        _replace.sync_folder(folder)
    _delete(folder, (old or set()) - others)


def _shards_named_by(index: Path) -> set[str] | None:
    """None if it is damaged, so that any file could be one of them."""
    try:
        return set(map(os.path.normpath, _index.read(index).values()))
    except FileNotFoundError:
        return set()
    except ValueError:
        return None


def _unused_names(count: int, used: set[str]) -> list[str]:
    stems = itertools.chain(["model"], (f"model-{n}" for n in itertools.count(1)))
    choices = (
        [f"{stem}-{i + 1:05}-of-{count:05}{_index.EXTENSION}" for i in range(count)]
        for stem in stems
    )
    return next(filter(used.isdisjoint, choices))


def _delete(folder: Path, shards: set[str]) -> None:
    """A shard that stays behind does no harm, since no index names it."""
    for name in shards:
        if name.endswith(_index.EXTENSION):
            with contextlib.suppress(OSError):
                (folder / name).unlink()
