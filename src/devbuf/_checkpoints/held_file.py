"""Notices when an open file is overwritten in place, or when another file takes its path."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from devbuf import Buffer, copy_batch

SAMPLE_BYTES = 4096
MOST_ATTEMPTS = 100


def stamp_of(path: Path) -> tuple[int, int, int, int] | None:
    """The device, inode, size and time of last write, or None if there is no such file."""
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns


def refuse_changing(path: Path) -> OSError:
    cause = "The file was overwritten after it was opened; open it again once it is complete"
    return OSError(errno.ESTALE, cause, str(path))


class HeldFile:
    """A file that is open for reading, so that no other file can get its inode number."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        # The file's format replaces this, if it can hold a CRC-32 for each tensor's name.
        self.checksums: Callable[[], Mapping[str, int]] = dict
        for _ in range(MOST_ATTEMPTS):
            self._stamp = stamp_of(path)
            self.buffer = Buffer.open(path)
            if self.is_current():  # otherwise the stamp could be another file's
                self._sample = self._read_sample()
                return
        raise refuse_changing(path)

    def _read_sample(self) -> bytearray:
        sample = bytearray(min(SAMPLE_BYTES, self.buffer.nbytes))
        copy_batch([sample], [self.buffer[: len(sample)]])
        return sample

    def is_current(self) -> bool:
        """Whether the path still leads to this file, and nothing has written to it."""
        return stamp_of(self._absolute) == self._stamp

    def check_intact(self) -> None:
        """A file that was only replaced or deleted is intact, since we still have the old one.

        The first bytes show what the stamp cannot: a write within one tick of the file system's
        clock, or to a file that has been renamed.
        """
        same_start = self._read_sample() == self._sample
        old, new = self._stamp, stamp_of(self._absolute)
        if not same_start or (old and new and old[:2] == new[:2] and old != new):
            raise refuse_changing(self._absolute)


@contextlib.contextmanager
def kept_intact(files: Collection[HeldFile]) -> Iterator[None]:
    """Raises if a file is overwritten before or during the block, which outdates its header."""
    for file in files:
        file.check_intact()
    yield
    for file in files:
        file.check_intact()
