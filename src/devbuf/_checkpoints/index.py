"""The index of a model's shards, as the Hugging Face libraries write it for every format."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from devbuf._checkpoints.held_file import HeldFile
from devbuf._checkpoints.strict_json import as_dict, parse_index

EXTENSION = ".index.json"
MOST_BYTES = 100_000_000
LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "it is a Git LFS pointer; fetch the real file with `git lfs pull`"


def is_index(name: str) -> bool:
    """A variant's name comes before "json", as in model.safetensors.index.fp16.json."""
    return ".index." in name and name.endswith(".json")


class Index:
    """`shard_of` has each tensor's file, as a path from the index's folder."""

    def __init__(self, path: Path, file: HeldFile | None = None) -> None:
        self.path, self.file = path, file or HeldFile(path)
        try:
            if self.file.buffer.nbytes > MOST_BYTES:
                raise ValueError(f"it is over the limit of {MOST_BYTES:,} bytes")
            self.shard_of, self.metadata = _parse(self.file.buffer.tobytes())
        except ValueError as problem:
            raise ValueError(f"{path}: {problem}") from None
        self.names_in: dict[str, set[str]] = {shard: set() for shard in set(self.shard_of.values())}
        for name, shard in self.shard_of.items():
            self.names_in[shard].add(name)

    def shards(self) -> set[str]:
        return set(map(os.path.normpath, self.names_in))

    def is_stale(self) -> bool:
        """Whether all its shards are gone, as save_pretrained of one file over shards leaves it."""
        there = [os.path.lexists(self.path.parent / it) for it in self.shards()]
        # A save that has replaced the index since we read it has also deleted these shards.
        return bool(there) and not any(there) and self.file.is_current()


def _parse(data: bytes) -> tuple[dict[str, str], dict[str, str]]:
    if data.startswith(LFS_POINTER):
        raise ValueError(LFS_REMEDY)
    index = parse_index(data)
    if "weight_map" not in index:
        raise ValueError("it has no weight_map")
    shard_of: dict[str, str] = as_dict(index["weight_map"], "its weight_map")
    if not all(type(shard) is str for shard in shard_of.values()):
        raise ValueError("its weight_map has a value that is not a file name")
    for shard in set(shard_of.values()):
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or "\0" in shard:
            raise ValueError(f"it names {shard!r}, which is not a file in its folder")
    # The strings are the caller's metadata. The numbers, such as total_size, are the writer's.
    notes = index["metadata"] if type(index.get("metadata")) is dict else {}
    return shard_of, {key: value for key, value in notes.items() if type(value) is str}


def encode_index(shard_of: Mapping[str, str], total: int, metadata: Mapping[str, str]) -> bytes:
    index = {"metadata": {"total_size": total, **metadata}, "weight_map": shard_of}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
