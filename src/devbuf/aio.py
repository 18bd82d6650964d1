"""Gather writes and scatter reads for asyncio: one submission and one completion for each."""

from __future__ import annotations

import asyncio
import operator
import os
from typing import TYPE_CHECKING

from devbuf._completions import start_transfer
from devbuf._native import Cursor

if TYPE_CHECKING:
    from devbuf._native import _Operand, _Pieces, _StreamLike

__all__ = ["Reader", "Writer"]


class _Positioned:
    _cursor: Cursor

    def tell(self) -> int:
        """The position at which the next call starts."""
        return self._cursor.offset

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Moves the position as a file's seek() does, but never past the end, and returns it."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._cursor.offset, os.SEEK_END: self._cursor.size}
        if whence not in origins:
            raise ValueError(f"seek: whence must be 0, 1 or 2, not {whence!r}")
        return self._cursor.seek(origins[whence] + operator.index(offset))

    @property
    def remaining(self) -> int:
        """The bytes from the position to the end."""
        return self._cursor.size - self._cursor.offset

    def __repr__(self) -> str:
        return f"<devbuf.aio.{type(self).__name__} at {self.tell()} of {self._cursor.size} bytes>"


class Writer(_Positioned):
    """A cursor that writes pieces one after another into a contiguous operand.

    A write checks its pieces, takes its range and starts at the call. Leave the pieces alone until
    its Future is done. With no stream, the Writer has a private one.
    """

    def __init__(self, dst: _Operand, *, stream: _StreamLike = None) -> None:
        self._cursor = Cursor(dst, stream, True)

    def write_some(self, pieces: _Pieces) -> asyncio.Future[int]:
        """Writes the pieces, stopping short only at the end. The result is the bytes taken."""
        return start_transfer(self._cursor, pieces, exact=False)

    def write(self, pieces: _Pieces) -> asyncio.Future[int]:
        """Writes all the pieces, or raises ValueError and writes nothing."""
        return start_transfer(self._cursor, pieces, exact=True)


class Reader(_Positioned):
    """A cursor that fills pieces one after another from a contiguous operand.

    A read checks its pieces, takes its range and starts at the call. Leave the pieces alone until
    its Future is done. With no stream, the Reader has a private one.
    """

    def __init__(self, src: _Operand, *, stream: _StreamLike = None) -> None:
        self._cursor = Cursor(src, stream, False)

    def read_some(self, pieces: _Pieces) -> asyncio.Future[int]:
        """Fills the pieces, stopping short only at the end. The result is the bytes read."""
        return start_transfer(self._cursor, pieces, exact=False)

    def read(self, pieces: _Pieces) -> asyncio.Future[int]:
        """Fills all the pieces, or raises EOFError and reads nothing."""
        return start_transfer(self._cursor, pieces, exact=True)
