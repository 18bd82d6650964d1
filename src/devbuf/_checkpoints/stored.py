"""The open files of a checkpoint, and the tensors that a format has found in them."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from devbuf import Array, Buffer
from devbuf._checkpoints.held_file import MOST_ATTEMPTS, HeldFile, refuse_changing
from devbuf._checkpoints.index import Index, is_index

# The file and name of each tensor that a checkpoint has given out. The key is the tensor's Buffer,
# which is the `obj` of all its views, and which outlives the checkpoint if they do.
_origin_of: weakref.WeakKeyDictionary[Buffer, tuple[HeldFile, str]] = weakref.WeakKeyDictionary()


class Stored:
    """What a load reads from. With no `path`, it is a mapping of tensors that the caller made."""

    def __init__(self, tensors: Mapping[str, Any], path: Path | None = None) -> None:
        self.tensors, self.path = dict(tensors), path
        self.files: dict[str, HeldFile] = {}  # by their names in the index; a lone file's is ""
        self.index: Index | None = None
        self.absent: set[str] = set()  # what the index puts in a shard that lacks it

    def add(self, shard: str, found: Mapping[str, Any]) -> None:
        """The index decides which shard each tensor comes from, and which are left out."""
        if self.index and found.keys() != (names := self.index.names_in[shard]):
            self.absent |= names - found.keys()
            found = {name: it for name, it in found.items() if name in names}
        self.tensors.update(found)

    def shard_of(self, name: str) -> str:
        return self.index.shard_of[name] if self.index else ""

    def give_out(self, name: str) -> Array:
        """Returns a tensor's Array, whose views files_under() will know."""
        array: Array = self.tensors[name]
        _origin_of[array.obj] = self.files[self.shard_of(name)], name
        return array

    def files_of(self, arrays: Iterable[Array]) -> Collection[HeldFile]:
        return self.files.values() if self.path else files_under(arrays)

    def checksums_of(self, arrays: Mapping[str, Array]) -> Mapping[str, int]:
        """The CRC-32 that was saved with each of these, if any was, and it is a whole tensor."""
        found: dict[str, int] = {}
        if self.path:
            for shard, file in self.files.items():
                if crcs := file.checksums():
                    names = self.index.names_in[shard] if self.index else crcs
                    found.update({name: crcs[name] for name in names if name in crcs})
        elif _origin_of:
            for name, it in arrays.items():
                if type(whole := it.obj) is Buffer and (origin := _origin_of.get(whole)):
                    crc = origin[0].checksums().get(origin[1])
                    if crc is not None and it.c_contiguous and it.nbytes == whole.nbytes:
                        found[name] = crc
        return found

    def check_present(self, needed: Iterable[str]) -> None:
        if self.absent and (absent := self.absent.intersection(needed)):
            name = min(absent)
            raise ValueError(
                f"{self.path} puts tensor {name!r} in {self.shard_of(name)}, which lacks it;"
                " download the model again, or load only the other tensors"
            )


def files_under(arrays: Iterable[Array]) -> set[HeldFile]:
    """The files of those arrays that are views of some checkpoint's tensors."""
    if not _origin_of:
        return set()
    owners = (it.obj for it in arrays)
    return {_origin_of[it][0] for it in owners if type(it) is Buffer and it in _origin_of}


def open_files(path: Path) -> Stored:
    """Opens one file, or an index and its shards, all of one save. No tensor is added yet.

    A save deletes shards only after it has replaced their index. So if the index is still in
    place once they are open, they are its own. Otherwise we start again with the new one.
    """
    stored = Stored({}, path)
    if not is_index(path.name):
        stored.files[""] = HeldFile(path)
        return stored
    for _ in range(MOST_ATTEMPTS):
        held = HeldFile(path)
        try:
            stored.index = Index(path, held)
            stored.files = {it: _open_shard(path, it) for it in sorted(stored.index.names_in)}
        except (OSError, ValueError):
            if held.is_current():
                raise
        else:
            if held.is_current():
                held.buffer.close()
                return stored
    raise refuse_changing(path)


def _open_shard(index: Path, name: str) -> HeldFile:
    try:
        return HeldFile(index.parent / name)
    except FileNotFoundError as problem:
        cause = f"A shard that {index.name} names is missing"
        raise FileNotFoundError(problem.errno, cause, problem.filename) from None
