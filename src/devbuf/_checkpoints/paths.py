"""Takes the path of a checkpoint, and explains what people pass in its place."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Union

StrPath = Union[str, "os.PathLike[str]"]

DRAFT_PREFIX = ".devbuf-unfinished-"
DOWNLOADS = (".incomplete", ".part", ".crdownload")
LONGEST_PATH = 4096
MOST_NAMES_SHOWN = 6


def as_path(value: StrPath, what: str) -> Path:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise TypeError(
            f"{what} must be the path of a file or a folder, not {type(value).__name__}"
        )
    given = os.fspath(value)
    if len(given) > LONGEST_PATH or "\0" in (text := os.fsdecode(given)):
        raise ValueError(
            f"{what} must be a path, but looks like a file's contents; write those to a file, and"
            " pass its path"
        )
    # A Path has already made one slash of the two.
    scheme, slash, _ = text.partition(":/")
    if slash and scheme.isalnum() and not os.path.isdir(f"{scheme}:"):
        raise ValueError(
            f"{what} is a URL ({scheme}://...), but devbuf takes only local paths; download or"
            " upload the checkpoint with another tool"
        )
    return Path(text)


def check_not_hub_id(path: Path, extension: str) -> None:
    if os.path.lexists(path) or path.name.endswith((extension, ".json")):
        return
    if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(path)):
        cause = (
            "No such file or directory; for a model on the Hub, pass the folder that"
            " huggingface_hub.snapshot_download() returns"
        )
        raise FileNotFoundError(errno.ENOENT, cause, str(path))


def check_finished(path: Path) -> None:
    """A file that is written in parallel parts has its full length from the start."""
    if path.name.endswith(DOWNLOADS) or os.path.exists(f"{path}.aria2"):
        raise ValueError("its download is unfinished")
    if path.absolute().parent.name.startswith(DRAFT_PREFIX):
        raise ValueError("it is the draft of an unfinished save; load the checkpoint beside it")


def some_of(names: Sequence[object]) -> str:
    """Lists the first few names, for a message."""
    shown = ", ".join(str(name)[:120] for name in names[:MOST_NAMES_SHOWN])
    more = len(names) - MOST_NAMES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
