"""Puts new files in the place of old ones, so that a failure or a kill leaves one or the other."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from devbuf import Buffer
from devbuf._checkpoints import folders
from devbuf._checkpoints.access import inherit_access
from devbuf._checkpoints.drafts import (
    INDEX_DRAFT,
    delete,
    descriptor_of,
    drafts_for,
    note_shards,
    shards_in_use,
    sync_folder,
)
from devbuf._checkpoints.index import EXTENSION as INDEX_EXTENSION
from devbuf._checkpoints.index import Index, encode_index, is_index

# The lock is not on the checkpoint's own folder, which `flock ckpt/ python train.py` holds.
LOCK = ".devbuf-lock"
_NO_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EBUSY)

_this_thread = threading.local()


def refuse_folder(path: Path) -> NoReturn:
    cause = "Is a directory; name a file in it, or pass max_shard_bytes"
    raise IsADirectoryError(errno.EISDIR, cause, str(path))


@contextlib.contextmanager
def replacing_file(path: Path, extension: str, sync: bool) -> Iterator[Path]:
    """Gives the path of a draft for the caller to write, and then puts that in place."""
    _check_replaceable(path)
    folders.check_not_shadowed(path, extension)
    with drafts_for(path) as drafts:
        if sync:
            _check_readable(path.parent)
        yield drafts / "0"
        folders.check_not_shadowed(path, extension)  # shards may have been saved meanwhile
        inherit_access([drafts / "0"], [path])
        _rename(drafts / "0", path)
    if sync:
        sync_folder(path.parent)


@contextlib.contextmanager
def replacing_shards(
    folder: Path,
    extension: str,
    tensors: Sequence[Sequence[str]],
    total: int,
    metadata: Mapping[str, str],
    sync: bool,
) -> Iterator[list[Path]]:
    """Gives the path of a draft for each list of tensors' names, and then commits them all."""
    if is_index(folder.name) and not folder.is_dir():
        raise ValueError(f"{folder} is the name of an index; to save shards, pass its folder")
    index = folder / (folders.TRANSFORMERS + extension + INDEX_EXTENSION)
    _check_replaceable(index)
    folders.check_sole_model(index, extension)
    check_not_committing(folder)
    created = [it for it in (folder, *folder.parents) if not it.exists()]
    if created and sync:
        _check_readable(created[-1].parent)
    folder.mkdir(parents=True, exist_ok=True)
    with drafts_for(index) as drafts:
        files = [drafts / str(number) for number in range(len(tensors))]
        yield files
        with locked(folder):
            folders.check_sole_model(index, extension)  # a file may have been saved meanwhile
            old = _own_shards(index)
            shards = dict(zip(_new_names(folder, extension, len(files), old), files))
            shard_of = {name: shard for shard, names in zip(shards, tensors) for name in names}
            write_index(drafts / INDEX_DRAFT, encode_index(shard_of, total, metadata), sync)
            commit(shards, drafts / INDEX_DRAFT, index, old, extension, sync)
    if sync:
        for each in created:
            sync_folder(each.parent)


def write_index(draft: Path, text: bytes, sync: bool) -> None:
    with Buffer.open(draft, "x", nbytes=len(text), direct=False) as file:
        file.copy_from(text)
        if sync:
            file.flush()


def commit(
    shards: dict[str, Path], draft: Path, index: Path, old: set[str], extension: str, sync: bool
) -> None:
    """Renaming the index is the commit. Until then, no file of the old checkpoint is touched."""
    folder = index.parent
    olds = [folder / name for name in sorted(old)]
    inherit_access(shards.values(), list(filter(Path.is_file, olds)) or [index])
    inherit_access([draft], [index])
    # What lies in a subfolder may be another model's, and the subfolder may be a link.
    retired = {it for it in old if os.sep not in it and it.endswith(extension)}
    note_shards(draft.parent, shards, retired)
    try:
        for name, shard in shards.items():
            _rename(shard, folder / name)
        if sync:
            sync_folder(folder)
        _rename(draft, index)
    except BaseException:
        if draft.exists():  # Ctrl-C can also come just after the rename
            delete(folder, [name for name, shard in shards.items() if not shard.exists()])
        raise
    if sync:
        sync_folder(folder)
    if retired and (used := shards_in_use(folder)) is not None:
        delete(folder, retired - used)


def _own_shards(index: Path) -> set[str]:
    """A damaged index has none, so that every file is spared."""
    try:
        return Index(index).shards()
    except (FileNotFoundError, ValueError):
        return set()


def _new_names(folder: Path, extension: str, count: int, old: set[str]) -> list[str]:
    """Each save's names have a higher number than any before, so no index can name a later shard.

    A reader in another library may have read the old index and not yet opened its shards.
    """
    stem = folders.TRANSFORMERS
    pattern = re.compile(rf"{stem}(?:-(\d+))?-\d+-of-\d+{re.escape(extension)}")
    taken = old.union(os.listdir(folder), shards_in_use(folder) or ())
    number = 1 + max((int(it[1] or 0) for it in map(pattern.fullmatch, taken) if it), default=-1)
    prefix = f"{stem}-{number}" if number else stem
    return [f"{prefix}-{i + 1:05}-of-{count:05}{extension}" for i in range(count)]


def _check_replaceable(path: Path) -> None:
    if path.is_dir():
        refuse_folder(path)
    if path.exists() and not (path.is_file() or path.is_symlink()):
        raise ValueError(f"{path} is a pipe, a socket or a device, which a save would replace")


def _check_readable(folder: Path) -> None:
    """Syncing a folder takes the right to read it, which writing a file there does not."""
    with descriptor_of(folder):
        pass


def _rename(draft: Path, path: Path) -> None:
    try:
        os.replace(draft, path)
    except OSError as problem:
        if problem.errno not in _NO_RENAME:
            raise
        cause = (
            f"{problem.strerror}: a save must rename its new file into place, and this mount"
            " refused; save to a local disk, and copy the result"
        )
        raise OSError(problem.errno, cause, str(path)) from None


def check_not_committing(folder: Path) -> None:
    if os.path.realpath(folder) in _committing():
        raise RuntimeError(
            f"this thread was interrupted while it committed another save to {folder}; let that"
            " one finish, or save to another folder"
        )


def _committing() -> set[str]:
    """The folders whose lock this thread holds or awaits. A signal handler must not wait too."""
    held: set[str] = vars(_this_thread).setdefault("folders", set())
    return held


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps this machine's other saves out of the folder, where its file system has locks."""
    lock, name = folder / LOCK, os.path.realpath(folder)
    try:
        _committing().add(name)
        # Each holder removes the lock, so whoever waited for that one starts again.
        while True:
            with contextlib.ExitStack() as stack:
                if _acquire(lock, stack):
                    yield
                    return
    finally:
        _committing().discard(name)


def _acquire(lock: Path, stack: contextlib.ExitStack) -> bool:
    def quietly(call: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(OSError):
            call(*arguments)

    with contextlib.suppress(FileExistsError):
        lock.mkdir()
    try:
        descriptor = stack.enter_context(descriptor_of(lock, os.O_NOFOLLOW))
        quietly(os.fchmod, descriptor, 0o755)  # whatever the umask, other users must open it
        stack.callback(quietly, fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
        quietly(fcntl.flock, descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_ino != lock.stat().st_ino:
            return False
    except FileNotFoundError:
        return False
    stack.callback(quietly, os.rmdir, lock)
    return True
