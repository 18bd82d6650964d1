"""Opens a checkpoint: one file, or the shards of an index."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from devbuf._checkpoints.folders import find_model
from devbuf._checkpoints.held_file import MOST_ATTEMPTS, HeldFile, refuse_changing
from devbuf._checkpoints.index import Index, is_index
from devbuf._checkpoints.paths import StrPath, as_path, check_finished, check_not_hub_id
from devbuf._native import Array, Buffer
from devbuf.safetensors import _header

EXTENSION = ".safetensors"

# The file of each tensor that a Checkpoint has given out. The key is the tensor's Buffer, which is
# the `obj` of all its views, and which outlives the Checkpoint if they do.
_file_of: weakref.WeakKeyDictionary[Buffer, HeldFile] = weakref.WeakKeyDictionary()


class Checkpoint(Mapping[str, Array]):
    """A read-only Mapping of names to Arrays over the files, in the order of their bytes.

    `metadata` is a dict of the strings in the headers and the index, and `path` is the file
    or the index.
    """

    def __init__(self, source: StrPath) -> None:
        path = as_path(source, "source")
        check_not_hub_id(path, EXTENSION)
        self.path = find_model(path, EXTENSION) if path.is_dir() else path
        self._tensors: dict[str, Array] | None = {}
        self._files: dict[str, HeldFile] = {}  # by their names in the index
        self._shard_of: dict[str, str] = {}
        self._absent: set[str] = set()  # what the index puts in a shard that lacks it
        if is_index(self.path.name):
            self._read_shards(*_open_shards(self.path))
        else:
            self._files[""] = HeldFile(self.path)
            self._tensors, self.metadata = _read_file(self.path, self._files[""])

    def _read_shards(self, index: Index, files: dict[str, HeldFile]) -> None:
        """The index decides which shard each tensor comes from, and which are left out."""
        self._files, self._shard_of, self.metadata = files, index.shard_of, index.metadata
        promised: dict[str, set[str]] = {shard: set() for shard in files}
        for name, shard in index.shard_of.items():
            promised[shard].add(name)
        for shard, names in promised.items():
            found, strings = _read_file(self.path.parent / shard, files[shard])
            if found.keys() != names:
                self._absent |= names - found.keys()
                found = {name: it for name, it in found.items() if name in names}
            self._open_tensors().update(found)
            self.metadata = {**strings, **self.metadata}

    def _check_stored(self, needed: Iterable[str]) -> None:
        if self._absent and (absent := self._absent.intersection(needed)):
            name = min(absent)
            raise ValueError(
                f"{self.path} puts tensor {name!r} in {self._shard_of[name]}, which lacks it;"
                " download the model again, or load only the other tensors"
            )

    def _open_tensors(self) -> dict[str, Array]:
        if self._tensors is None:
            raise ValueError(f"the checkpoint {self.path} is closed")
        return self._tensors

    def __getitem__(self, name: str) -> Array:
        """An Array over the tensor's bytes in the file."""
        array = self._open_tensors()[name]
        _file_of[array.obj] = self._files[self._shard_of.get(name, "")]
        return array

    def __iter__(self) -> Iterator[str]:
        """The names."""
        return iter(self._open_tensors())

    def __len__(self) -> int:
        """The number of tensors."""
        return len(self._open_tensors())

    def close(self) -> None:
        """Gives up the files. Each stays open for as long as an Array over it lives."""
        self._tensors, self._files = None, {}

    def __enter__(self) -> Checkpoint:
        """Returns the Checkpoint."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes the Checkpoint."""
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._tensors is None else f"{len(self._tensors)} tensors"
        return f"<devbuf.safetensors.Checkpoint {str(self.path)!r}, {state}>"


def open(source: StrPath) -> Checkpoint:
    """Reads only the headers of a .safetensors file, an .index.json, or the model in a folder."""
    return Checkpoint(source)


def files_under(arrays: Iterable[Array]) -> set[HeldFile]:
    """The files of those arrays that are views of some Checkpoint's tensors."""
    if not _file_of:
        return set()
    owners = (it.obj for it in arrays)
    return {_file_of[it] for it in owners if type(it) is Buffer and it in _file_of}


@contextlib.contextmanager
def kept_intact(files: Collection[HeldFile]) -> Iterator[None]:
    """Raises if a file is overwritten before or during the block, which outdates its header."""
    for file in files:
        file.check_intact()
    yield
    for file in files:
        file.check_intact()


def _read_file(path: Path, file: HeldFile) -> tuple[dict[str, Array], dict[str, str]]:
    try:
        check_finished(path)
        return _header.read(file.buffer)
    except ValueError as problem:
        file.buffer.close()  # a traceback would keep it open
        raise ValueError(f"{path}: {problem}") from None


def _open_shards(path: Path) -> tuple[Index, dict[str, HeldFile]]:
    """Opens an index and its shards, all of one save.

    A save deletes shards only after it has replaced their index. So if the index is still in
    place once they are open, they are its own. Otherwise we start again with the new one.
    """
    for _ in range(MOST_ATTEMPTS):
        held = HeldFile(path)
        try:
            index = Index(path, held)
            files = {it: _open_shard(path, it) for it in sorted(set(index.shard_of.values()))}
        except (OSError, ValueError):
            if held.is_current():
                raise
        else:
            if held.is_current():
                return index, files
    raise refuse_changing(path)


def _open_shard(index: Path, name: str) -> HeldFile:
    try:
        return HeldFile(index.parent / name)
    except FileNotFoundError as problem:
        cause = f"A shard that {index.name} names is missing"
        raise FileNotFoundError(problem.errno, cause, problem.filename) from None
