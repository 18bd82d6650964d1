"""A checkpoint's folder: where each rank writes its files, and how a save commits them.

Each rank writes into a hidden folder of drafts, and keeps a lock on that until the save is over.
The coordinator then moves the files up, under names that no other save has, and renames .metadata
into place. So a save removes only drafts that are dead, and files that the old .metadata named.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem

from devbuf._checkpoints import commits
from devbuf._checkpoints.drafts import INDEX_DRAFT, drafts_for, lasting_drafts, sync_folder
from devbuf._checkpoints.folders import DCP_METADATA

METADATA = DCP_METADATA
EXTENSION = ".distcp"
# Searching the pickle for these is quicker than loading it, runs none of its code, and cannot give
# a path that leaves the folder. It finds PyTorch's names and devbuf's.
_DATA_FILE = re.compile(rb"__\d+_[0-9a-f_]+\.distcp")

# The drafts of each thread's last save, and the descriptor that holds their lock. PyTorch does not
# tell a writer when a save has ended, but it has once its thread has ended or begun another.
_claims: dict[threading.Thread, tuple[Path, int]] = {}


def file_system_for(path: object) -> Any:
    """PyTorch's own, which for a URL is the one on fsspec."""
    if "://" not in str(path):
        return FileSystem()
    try:
        from torch.distributed.checkpoint.fsspec_filesystem import FsspecReader
    except ImportError:  # older releases keep that module private
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
    return FsspecReader(path).fs


def is_local(file_system: object) -> bool:
    return isinstance(file_system, FileSystem)


def metadata_in(folder: Path, rank: int | None) -> Path:
    """The rank's own metadata, or with None that of the whole checkpoint."""
    return folder / (METADATA if rank is None else f"__{rank}{METADATA}")


def prepare(folder: Path, sync: bool) -> None:
    """Makes the folder, and clears what failed saves have left, before this one needs the room."""
    commits.check_not_committing(folder)
    release_claims()
    created = [it for it in (folder, *folder.parents) if not it.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with drafts_for(folder / METADATA):
        pass
    for each in created if sync else ():
        sync_folder(each.parent)


def claim_drafts(folder: Path) -> Path:
    claim = _claims[threading.current_thread()] = lasting_drafts(folder)
    return claim[0]


def release_claims() -> None:
    """Call it only while this thread is in no save, or to give up the one that it is in."""
    for thread in list(_claims):
        over = thread is threading.current_thread() or not thread.is_alive()
        if over and (claim := _claims.pop(thread, None)):
            shutil.rmtree(claim[0], ignore_errors=True)
            os.close(claim[1])


def _forget_claims() -> None:
    """A forked child, such as a DataLoader's worker, must neither remove drafts nor keep locks."""
    while _claims:
        os.close(_claims.popitem()[1][1])


os.register_at_fork(after_in_child=_forget_claims)


def commit(metadata: Path, text: bytes, files: Iterable[str], overwrite: bool, sync: bool) -> None:
    """`files` are the paths of the ranks' drafts, from the checkpoint's folder."""
    folder = metadata.parent
    new = {os.path.basename(it): folder / it for it in sorted(files)}
    drafts, lock = lasting_drafts(folder)
    try:
        _check_visible(new.values())
        commits.write_index(drafts / INDEX_DRAFT, text, sync)
        with commits.locked(folder):
            if not overwrite and metadata.exists():
                raise FileExistsError(f"another save has put a checkpoint in {folder} meanwhile")
            commits.commit(new, drafts / INDEX_DRAFT, metadata, _retired(metadata), EXTENSION, sync)
        # After a failure these drafts stay, since their notes tell a later save what to delete.
        shutil.rmtree(drafts, ignore_errors=True)
    finally:
        os.close(lock)
        for each in {it.parent for it in new.values()}:
            shutil.rmtree(each, ignore_errors=True)


def _check_visible(files: Iterable[Path]) -> None:
    for it in files:
        if not it.exists():
            cause = (
                "The coordinator cannot see a rank's file; all ranks must save to one shared folder"
            )
            raise FileNotFoundError(errno.ENOENT, cause, str(it))


def _retired(metadata: Path) -> set[str]:
    """The files of the checkpoint that is being replaced, unless a copy of .metadata names them."""
    if not metadata.exists():
        return set()
    names = _files_named_in(metadata)
    for other in metadata.parent.glob(f"{METADATA}?*"):
        if other.is_file() and other.name != f"{METADATA}.tmp":  # which PyTorch's writer may leave
            names -= _files_named_in(other)
    return names


def _files_named_in(metadata: Path) -> set[str]:
    return {it.decode() for it in _DATA_FILE.findall(metadata.read_bytes())}
