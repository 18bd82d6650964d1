"""Loads what torch.save or a distributed checkpoint wrote, and says whether its checksums hold.

People point the command at downloads, so nothing here lets a pickle run code.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch

import devbuf
from devbuf._checkpoints.folders import BIN, DCP_METADATA, find_model
from devbuf._checkpoints.index import LFS_POINTER, LFS_REMEDY
from devbuf._checkpoints.stored import Stored, open_files
from devbuf._cli.model_demo import announce, print_results, timed_load
from devbuf._cli.torch_sources import distributed_folder
from devbuf.torch import _pickles, _zips, load


def demonstrate_pytorch(device: devbuf.Device, source: Path) -> None:
    if device.is_cuda and not torch.cuda.is_available():
        raise ValueError(f"this PyTorch cannot use {device}; pass --device cpu")
    try:
        torch.empty(1, device=str(device))  # so that PyTorch's start on a GPU is not timed
        if folder := distributed_folder(source):
            demonstrate_distributed(device, folder)
        else:
            demonstrate_saved(device, find_model(source, BIN) if source.is_dir() else source)
    except torch.OutOfMemoryError as problem:
        raise MemoryError(str(problem)) from None
    except pickle.UnpicklingError as problem:
        reason = str(problem).removeprefix(f"{source}: ")
        raise ValueError(f"PyTorch cannot load {source} safely: {reason}") from None


def has_checksums(saved: devbuf.Buffer) -> bool:
    """torch.save gives one to every record or to none, and its old format has none."""
    zipped = saved[:4].tobytes() == _zips.MAGIC
    return zipped and any(it.crc for it in _zips.read_records(saved).values())


def count_tensors(obj: object) -> int:
    return sum(not it.is_meta for _, it in _pickles.tensors_in(obj))


def verify_unloaded(stored: Stored) -> None:
    """The checksums are the zip's, so they can be verified even if the pickle is not safe."""
    guarded = [it for it in stored.files.values() if has_checksums(it.buffer)]
    for file in guarded:
        try:
            _pickles.verify_in_file(file.buffer, _zips.read_records(file.buffer))
        except ValueError as problem:
            raise ValueError(f"{file.path}: {problem}") from None
    if len(guarded) == len(stored.files):
        print("crc32    verified without loading: the checksums hold", flush=True)


def demonstrate_saved(device: devbuf.Device, path: Path) -> None:
    stored = open_files(path)
    for file in stored.files.values():
        first = file.buffer[: len(LFS_POINTER)].tobytes()
        if not first.startswith((_zips.MAGIC, pickle.PROTO)):
            cause = "it is damaged, or torch.save did not write it"
            raise ValueError(f"{file.path}: {LFS_REMEDY if first == LFS_POINTER else cause}")
    size = sum(it.buffer.nbytes for it in stored.files.values())
    announce(device, path, size)
    try:
        obj, timing = timed_load(device, size, lambda it: load(path, str(device), progress=it))
    except pickle.UnpicklingError:
        verify_unloaded(stored)
        raise
    guarded = {shard for shard, file in stored.files.items() if has_checksums(file.buffer)}
    if stored.index:
        verified = count_tensors([obj[it] for it in obj if stored.shard_of(it) in guarded])
    else:
        verified = count_tensors(obj) if guarded else 0
    print_results(timing, verified, count_tensors(obj))


class MetadataUnpickler(pickle._Unpickler):
    """Builds only the plain records of which PyTorch makes a .metadata.

    The base is the one written in Python, since a flipped bit can make the one in C fill tens of
    gigabytes with its memo.
    """

    def find_class(self, module: str, name: str) -> Any:
        from torch.distributed.checkpoint import filesystem, metadata

        records = (
            *(
                "Metadata",
                "MetadataIndex",
                "StorageMeta",
                "TensorProperties",
                "_MEM_FORMAT_ENCODING",
            ),
            *(f"{it}StorageMetadata" for it in ("Tensor", "Chunk", "Bytes")),
        )
        allowed: dict[str, object] = {
            **{f"{metadata.__name__}.{it}": getattr(metadata, it) for it in records},
            **{f"torch.{key}": it for key, it in vars(torch).items() if type(it) is torch.dtype},
            f"{filesystem.__name__}._StorageInfo": filesystem._StorageInfo,
            "torch.Size": torch.Size,
            "torch.serialization._get_layout": torch.serialization._get_layout,
            "pathlib.PosixPath": PurePosixPath,
            "pathlib._local.PosixPath": PurePosixPath,
            # Some releases of Python 3.11 pickle the member of an enum as a call of getattr.
            "builtins.getattr": lambda _, member: metadata._MEM_FORMAT_ENCODING[member],
        }
        if (found := allowed.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, which is no record of PyTorch's and could run code"
            )
        return found


def tensors_of(metadata: Any) -> dict[str, Any]:
    return {name: it for name, it in metadata.state_dict_metadata.items() if hasattr(it, "size")}


def read_metadata(path: Path) -> tuple[Any, int]:
    """Also gives the size of all the tensors."""
    from devbuf.torch.dcp import _metadata

    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}; its save or download is unfinished")
    _metadata.verify(path)
    try:
        metadata = MetadataUnpickler(io.BytesIO(path.read_bytes())).load()
        size = 0
        for name, it in tensors_of(metadata).items():
            if sum(chunk.sizes.numel() for chunk in it.chunks) != it.size.numel():
                raise ValueError(f"the chunks of tensor {name!r} do not add up to it")
            size += it.size.numel() * it.properties.dtype.itemsize
        return metadata, size
    except Exception as problem:  # an unpickler that meets nonsense can raise anything
        cause = f"{type(problem).__name__}: {problem}"
        raise ValueError(f"{path} is damaged, or cannot be loaded safely ({cause})") from None


def loader_of(folder: Path, metadata: Any, device: str) -> Callable[[object], tuple[Any, Any]]:
    """The loader gives the tensors by name, and the items of the plan that filled them.

    dcp.load would unpickle .metadata, and its planner each value that is not a tensor.
    """
    from torch.distributed.checkpoint import DefaultLoadPlanner

    from devbuf.torch.dcp import FileSystemReader

    class Planner(DefaultLoadPlanner):  # type: ignore[misc]
        def load_bytes(self, _: object, value: io.BytesIO) -> None:
            saved = devbuf.Buffer.wrap(value.getvalue())
            _pickles.verify_in_file(saved, _zips.read_records(saved))

    def run(_: object) -> tuple[Any, Any]:
        tensors = {
            name: torch.empty(it.size, dtype=it.properties.dtype, device=device)
            for name, it in tensors_of(metadata).items()
        }
        state = {**dict.fromkeys(metadata.state_dict_metadata), **tensors}
        reader = FileSystemReader(folder)
        planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(state, metadata, True)
        reader.set_up_storage_reader(metadata, True)
        reader.read_data(plan := planner.create_local_plan(), planner).wait()
        return tensors, [it for it in plan.items if it.storage_index.fqn in tensors]

    return run


def demonstrate_distributed(device: devbuf.Device, folder: Path) -> None:
    metadata, size = read_metadata(folder / DCP_METADATA)
    announce(device, folder, size)
    try:
        (tensors, items), timing = timed_load(
            device, size, loader_of(folder, metadata, str(device))
        )
    except (OSError, MemoryError, torch.OutOfMemoryError, devbuf.CudaError):
        raise
    except Exception as problem:  # .metadata has no checksum, so its records may be nonsense
        if isinstance(problem, ValueError) and str(folder) in str(problem):
            raise
        raise ValueError(f"{folder} is damaged ({type(problem).__name__}: {problem})") from None
    places = [(it.storage_index.fqn, metadata.storage_data[it.storage_index]) for it in items]
    guarded = set()
    # One process wrote each file, so one chunk speaks for the others in it.
    for name, it in {it.relative_path: it for _, it in places}.items():
        with devbuf.Buffer.open(folder / name) as file:
            if has_checksums(file[it.offset : it.offset + it.length]):
                guarded.add(name)
    unverified = {name for name, it in places if it.relative_path not in guarded}
    print_results(timing, len(tensors) - len(unverified) if guarded else 0, len(tensors))
