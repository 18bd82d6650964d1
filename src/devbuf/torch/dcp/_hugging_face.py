"""Describes the safetensors files of HuggingFaceStorageWriter, which writes no .metadata.

Each file's header has the offsets of its chunks within their tensors. No file has a whole shape.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

from devbuf import safetensors
from devbuf._checkpoints.index import Index
from devbuf.safetensors._checkpoint import EXTENSION
from devbuf.torch._tensors import dtype_of

_INDEX = "model.safetensors.index.json"
_OFFSETS = "DCP_SHARDING_INFO"


def files_in(folder: Path) -> list[str]:
    if (folder / _INDEX).exists():
        return sorted(Index(folder / _INDEX).shards())
    return sorted(it.name for it in folder.glob(f"*{EXTENSION}"))


def describe_files(folder: Path, files: list[str]) -> Any:
    tensors: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    for file in files:
        with safetensors.open(folder / file) as stored:
            offsets = json.loads(stored.metadata.get(_OFFSETS, "{}"))
            for name, array in stored.items():
                at = offsets[name]["saved_offsets"] if offsets else [0] * array.ndim
                _add(tensors, places, file, name, array, at)
    for name, it in tensors.items():
        if sum(chunk.sizes.numel() for chunk in it.chunks) != it.size.numel():
            raise ValueError(
                f"the files in {folder} do not hold each element of tensor {name!r} once; one is"
                " missing, or is left from another save"
            )
    return md.Metadata(tensors, storage_data=places, storage_meta=md.StorageMeta())


def _add(
    tensors: dict[str, Any], places: dict[Any, Any], file: str, name: str, array: Any, at: list[int]
) -> None:
    if name not in tensors:
        properties = md.TensorProperties(dtype_of(name, array))
        tensors[name] = md.TensorStorageMetadata(properties, torch.Size(array.shape), [])
    whole = tensors[name]
    whole.size = torch.Size(max(n, a + b) for n, a, b in zip(whole.size, at, array.shape))
    if array.size:  # a rank with no rows can have the offsets of another's
        whole.chunks.append(md.ChunkStorageMetadata(torch.Size(at), torch.Size(array.shape)))
        places[md.MetadataIndex(name, at)] = _StorageInfo(file, 0, 0)
