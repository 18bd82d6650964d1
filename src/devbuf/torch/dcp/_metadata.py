"""The checksum of .metadata, in which a flipped bit could move or shorten a chunk unnoticed.

It follows the end of the pickle, where PyTorch does not read. A tool that pickles the metadata
again drops it, so it cannot go stale.
"""

from __future__ import annotations

import struct
import zlib
from pathlib import Path

from devbuf._checkpoints.checksums import REMEDY

_MARK = b"devbuf-crc32"
_TRAILER = struct.Struct(f"<{len(_MARK)}sI")


def with_checksum(pickled: bytes) -> bytes:
    return pickled + _TRAILER.pack(_MARK, zlib.crc32(pickled))


def verify(path: Path) -> None:
    """Passes over a file with no checksum, such as PyTorch's writer makes."""
    text = path.read_bytes()
    pickled, trailer = text[: -_TRAILER.size], text[-_TRAILER.size :]
    if pickled and trailer.startswith(_MARK) and with_checksum(pickled) != text:
        raise ValueError(f"{path} is damaged, and does not match its CRC-32; {REMEDY}")
