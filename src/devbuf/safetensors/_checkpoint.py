"""Opens and loads a checkpoint: one file, or the shards of an index."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Union

from devbuf import Array, Device, default_device
from devbuf._checkpoints.folders import find_model
from devbuf._checkpoints.held_file import HeldFile
from devbuf._checkpoints.loading import load_existing, load_new
from devbuf._checkpoints.paths import StrPath, as_path, check_finished, check_not_hub_id
from devbuf._checkpoints.stored import Stored, open_files
from devbuf._checkpoints.tensors import Progress, check_mapping
from devbuf.safetensors import _header

if TYPE_CHECKING:
    from devbuf._native import _DeviceLike

EXTENSION = ".safetensors"
Source = Union[StrPath, Mapping[str, object]]


class Checkpoint(Mapping[str, Array]):
    """A read-only Mapping of names to Arrays over the files, in the order of their bytes.

    `metadata` is a dict of the strings in the headers and the index, and `path` is the file
    or the index.
    """

    def __init__(self, source: StrPath) -> None:
        path = as_path(source, "source")
        check_not_hub_id(path, EXTENSION)
        self.path = find_model(path, EXTENSION) if path.is_dir() else path
        stored = open_files(self.path)
        self.metadata = stored.index.metadata if stored.index else {}
        for shard, file in stored.files.items():
            found, strings = _read_file(file)
            stored.add(shard, found)
            self.metadata = {**strings, **self.metadata}
        self._stored: Stored | None = stored

    def __getitem__(self, name: str) -> Array:
        """An Array over the tensor's bytes in the file."""
        return stored_in(self).give_out(name)

    def __iter__(self) -> Iterator[str]:
        """The names."""
        return iter(stored_in(self).tensors)

    def __len__(self) -> int:
        """The number of tensors."""
        return len(stored_in(self).tensors)

    def close(self) -> None:
        """Gives up the files. Each stays open for as long as an Array over it lives."""
        self._stored = None

    def __enter__(self) -> Checkpoint:
        """Returns the Checkpoint."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes the Checkpoint."""
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._stored is None else f"{len(self)} tensors"
        return f"<devbuf.safetensors.Checkpoint {str(self.path)!r}, {state}>"


def open(source: StrPath) -> Checkpoint:
    """Reads only the headers of a .safetensors file, an .index.json, or the model in a folder."""
    return Checkpoint(source)


def load(
    source: Source, device: _DeviceLike = None, *, verify: bool = True, progress: Progress = None
) -> dict[str, Array]:
    """Reads every tensor into a new Array on the device. Any framework takes those by DLPack.

    `source` is what open() takes, or a mapping of Arrays, such as slices of an open checkpoint.
    With `verify`, a tensor that was saved with a checksum must match it where it has landed.
    `progress(done, total)` is called with counts of bytes.
    """
    where = default_device() if device is None else Device(device)
    return load_new(stored_in(source), where, verify, progress)


def load_into(
    dsts: Mapping[str, object],
    source: Source,
    *,
    cast: bool = False,
    strict: bool = True,
    verify: bool = True,
    progress: Progress = None,
) -> tuple[list[str], list[str]]:
    """Fills existing tensors, such as a state_dict(), by name. It checks them all first.

    Returns the names that are missing from `source`, and those in it that were not expected. With
    `strict`, any of either is a KeyError. With `cast`, each tensor is converted to its
    destination's type. `source`, `verify` and `progress` are as in load().

    It sees only the mapping. Where a module's hooks put copies in its state_dict(), it fills those
    copies, and the module stays as it was.
    """
    check_mapping(dsts, "dsts")
    return load_existing(dsts, stored_in(source), cast, strict, verify, progress)


def stored_in(source: Source) -> Stored:
    """What the loaders read, for whatever they take as a `source`."""
    if not isinstance(source, Mapping):
        source = Checkpoint(source)
    if not isinstance(source, Checkpoint):
        return Stored(source)
    if source._stored is None:
        raise ValueError(f"the checkpoint {source.path} is closed")
    return source._stored


def _read_file(file: HeldFile) -> tuple[dict[str, Array], dict[str, str]]:
    try:
        check_finished(file.path)
        tensors, metadata, crcs = _header.read(file.buffer)
    except ValueError as problem:
        file.buffer.close()  # a traceback would keep it open
        raise ValueError(f"{file.path}: {problem}") from None
    file.checksums = functools.cache(functools.partial(_header.checked, file.buffer, crcs))
    return tensors, metadata
