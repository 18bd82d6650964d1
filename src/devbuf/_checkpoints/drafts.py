"""The hidden folders in which a save writes its files, and the clearing of those that kills leave.

A running save holds a lock on its folder of drafts, so one that can be locked is dead.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from devbuf._checkpoints.index import Index
from devbuf._checkpoints.paths import DRAFT_PREFIX

# A lock on a folder reaches no other machine, so another machine's draft is dead only by its age.
ABANDONED_AFTER_SECONDS = 24 * 3600
# A folder of n entries is searched for dead drafts only once in n / this many saves.
ENTRIES_PER_SAVE = 1000

INDEX_DRAFT = "index"

_saves_until_search: dict[Path, int] = {}


@contextlib.contextmanager
def drafts_for(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, for new files. An error about one of those names `path`."""
    try:
        with _new_drafts(path.parent) as drafts:
            _clear_dead(drafts)
            try:
                yield drafts
            except (KeyboardInterrupt, SystemExit):
                with contextlib.suppress(OSError):
                    _delete_strays(drafts)
                raise
    except OSError as problem:
        if DRAFT_PREFIX not in str(problem.filename):
            raise
        raise OSError(problem.errno, problem.strerror, str(path)) from None


def lasting_drafts(parent: Path) -> tuple[Path, int]:
    """A hidden folder that outlasts a call, and the descriptor whose closing leaves it dead."""
    while True:  # for the same reason as in _new_drafts
        drafts = parent / (_local_prefix() + os.urandom(8).hex())
        drafts.mkdir(0o700)
        with contextlib.suppress(FileNotFoundError), descriptor_of(drafts) as descriptor:
            if _try_lock(descriptor) is not False and drafts.exists():
                return drafts, os.dup(descriptor)


def note_shards(drafts: Path, new: Mapping[str, Path], old: Iterable[str]) -> None:
    """Notes the shards of a commit, so that whoever clears its drafts can finish it.

    A kill before the commit strands the new shards in the checkpoint's folder, and a kill after
    it the old ones. Each note is a symbolic link, since that is made in one step.
    """
    for age, files in [("new", new), ("old", {name: drafts.parent / name for name in old})]:
        for name, file in files.items():
            with contextlib.suppress(OSError):
                os.symlink(_note(age, file), drafts / name)


def shards_in_use(folder: Path) -> set[str] | None:
    """What the folder's indexes name, copies and backups too. None if one cannot be read."""
    used: set[str] = set()
    for name in os.listdir(folder):
        if "index" in name and ".json" in name and (folder / name).is_file():
            try:
                used |= Index(folder / name).shards()
            except ValueError:
                continue  # it is some other JSON, or so damaged that nothing loads through it
            except OSError:
                return None
    # An index may reach a shard through a link.
    return used | {os.path.basename(os.path.realpath(folder / it)) for it in used}


def delete(folder: Path, names: Iterable[str]) -> None:
    """A shard that stays behind does no harm, since no index names it."""
    for name in names:
        with contextlib.suppress(OSError):
            (folder / name).unlink()


@contextlib.contextmanager
def descriptor_of(folder: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Makes the names in it durable."""
    with descriptor_of(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as problem:
            if problem.errno != errno.EINVAL:  # some network file systems need no such call
                raise OSError(problem.errno, problem.strerror, str(folder)) from None


def _local_prefix() -> str:
    """Names the running kernel, whose locks all its containers share."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
    except OSError:
        kernel = os.uname().nodename
    return f"{DRAFT_PREFIX}{kernel}-"


@contextlib.contextmanager
def _new_drafts(parent: Path) -> Iterator[Path]:
    # Until it is locked, another save may take the new folder for a dead one. Then we make another.
    while True:
        drafts = parent / (_local_prefix() + os.urandom(8).hex())
        with contextlib.ExitStack() as stack:
            stack.callback(_remove_empty, drafts)
            drafts.mkdir(0o700)
            try:
                descriptor = stack.enter_context(descriptor_of(drafts))
            except FileNotFoundError:
                continue
            stack.callback(_remove, drafts, descriptor)
            if _try_lock(descriptor) is not False and drafts.exists():
                yield drafts
                return


def _try_lock(descriptor: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as problem:
        return False if isinstance(problem, BlockingIOError) else None
    return True


def _remove_empty(drafts: Path) -> None:
    with contextlib.suppress(OSError):
        drafts.rmdir()


def _remove(drafts: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(descriptor):
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=descriptor)
        drafts.rmdir()


def _clear_dead(own: Path) -> None:
    folder = own.parent
    if (left := _saves_until_search.pop(folder, 0)) == 0:
        with contextlib.suppress(OSError):  # saving one file takes no right to list the folder
            names = os.listdir(folder)
            left = len(names) // ENTRIES_PER_SAVE + 1
            for name in names:
                if name.startswith(DRAFT_PREFIX) and name != own.name:
                    with contextlib.suppress(OSError):
                        _clear_if_dead(folder / name, own.stat().st_uid)
    if left > 1:
        _saves_until_search[folder] = left - 1


def _clear_if_dead(drafts: Path, user: int) -> None:
    with descriptor_of(drafts, os.O_NOFOLLOW) as descriptor:
        facts = os.fstat(descriptor)
        if facts.st_uid != user or (locked := _try_lock(descriptor)) is False:
            return
        if not (locked and drafts.name.startswith(_local_prefix())):
            written = max([facts.st_mtime, *(it.lstat().st_mtime for it in drafts.iterdir())])
            if time.time() - written < ABANDONED_AFTER_SECONDS:
                return
        _delete_strays(drafts)
        _remove(drafts, descriptor)


def _delete_strays(drafts: Path) -> None:
    folder, notes = drafts.parent, list(filter(Path.is_symlink, drafts.iterdir()))
    if not notes or (used := shards_in_use(folder)) is None:
        return
    stranded = "new" if (drafts / INDEX_DRAFT).exists() else "old"
    sync_folder(folder)  # the old shards may go only once the new index is durable
    for note in notes:
        with contextlib.suppress(FileNotFoundError):
            if note.name not in used and os.readlink(note) == _note(stranded, folder / note.name):
                delete(folder, [note.name])


def _note(age: str, file: Path) -> str:
    """It holds across a rename, and tells the file from a later one of the same name."""
    facts = file.lstat()
    return f"{age}-{facts.st_ino}-{facts.st_size}-{facts.st_mtime_ns}"
