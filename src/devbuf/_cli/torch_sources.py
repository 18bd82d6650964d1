"""Recognises PyTorch's checkpoints without importing it, since it may not be installed."""

from __future__ import annotations

import re
from pathlib import Path

from devbuf._checkpoints.folders import BIN, BIN_STEMS, DCP_METADATA, has_only_pickles
from devbuf._checkpoints.index import is_index
from devbuf.safetensors._checkpoint import EXTENSION

DISTCP = ".distcp"
# A zip of torch.save opens with its pickle, and the format before that with a magic number.
_OPENING = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl|\x80.{1,10}\x8a\x0al\xfc\x9cF", re.DOTALL)


def distributed_folder(path: Path) -> Path | None:
    """The distributed checkpoint that the path is, or is a file of."""
    if path.is_dir():
        return path if (path / DCP_METADATA).is_file() or any(path.glob(f"*{DISTCP}")) else None
    is_part = path.is_file() and (path.name == DCP_METADATA or path.suffix == DISTCP)
    return path.parent if is_part else None


def needs_pytorch(path: Path) -> bool:
    if distributed_folder(path):
        return True
    if path.is_dir():
        return has_only_pickles(path, EXTENSION)
    if not path.is_file() or EXTENSION in path.name:
        return False
    if is_index(path.name):
        return f"{BIN}." in path.name
    # These names count whatever the file holds, so that a damaged one is not moved as mere data.
    if path.suffix in (".pt", ".pth") or (path.suffix == BIN and path.name.startswith(BIN_STEMS)):
        return True
    with path.open("rb") as file:
        return bool(_OPENING.match(file.read(512)))
