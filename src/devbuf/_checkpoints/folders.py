"""The one rule that finds a folder's model, for loads and saves alike.

It takes what transformers, diffusers or peft would take. docs/safetensors.md states it for users.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from pathlib import Path
from typing import NoReturn

from devbuf._checkpoints.index import EXTENSION as INDEX_EXTENSION
from devbuf._checkpoints.index import Index, is_index
from devbuf._checkpoints.paths import DOWNLOADS, some_of

TRANSFORMERS, DIFFUSERS, PEFT = STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
BIN, BIN_STEMS = ".bin", ("pytorch_model", DIFFUSERS, PEFT)
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
PICKLE = "it is a PyTorch pickle; read it with devbuf.torch.load"
DCP_METADATA = ".metadata"  # the file that makes a folder a distributed checkpoint

_SHARD_NUMBER = r"-\d+-of-\d+\."


def find_model(folder: Path, extension: str) -> Path:
    """Returns the file or the index of the model whose weights have that extension."""
    names = _listing(folder)
    found = _candidates(folder, names, extension)
    if len(found) > 1:
        raise ValueError(f"{folder} holds several models: {some_of(found)}; pass one of those")
    if not found:
        _refuse_without_model(folder, names, extension)
    if _rank(found[0], extension) == 2 or found[0].startswith(PEFT):
        _check_no_stand_in(folder, found[0], names, extension)
    return folder / found[0]


def has_only_pickles(folder: Path, extension: str) -> bool:
    """Whether the folder's model is in .bin files, which the libraries take as a last resort."""
    weights = [name for name in _listing(folder) if _library_of(name, extension)]
    return bool(weights) and not any(extension in name for name in weights)


def _stems(extension: str) -> tuple[str, ...]:
    return BIN_STEMS if extension == BIN else STEMS


def _check_no_stand_in(folder: Path, found: str, names: list[str], extension: str) -> None:
    """A head or an adapter must not be taken just because the model itself cannot be read."""
    stem = found.partition(".")[0]
    rivals = [name for name in names if _library_of(name, extension) not in (None, stem)]
    if not rivals or found == _configured(folder):
        return
    if not is_index(found) or _shards_of(folder / found).isdisjoint(rivals):
        raise ValueError(
            f"{folder} holds {found}, but its model seems to be {rivals[0]}, which is incomplete,"
            " a variant or in another format; pass the file that you mean"
        )


def check_sole_model(index: Path, extension: str) -> None:
    """Refuses to save shards where a reader of the folder would go on taking other weights."""
    folder, lone = index.parent, index.name.removesuffix(INDEX_EXTENSION)
    names = _listing(folder) if folder.is_dir() else []
    for name in names:
        if name == lone or _library_of(name, extension) in (DIFFUSERS, PEFT):
            _refuse_beside(index, name)
    if (named := _configured(folder)) in names and named != index.name:
        _refuse_beside(index, str(named))


def check_not_shadowed(file: Path, extension: str) -> None:
    """Refuses to save one file where a reader could take the same model's index in its place."""
    if is_index(file.name):
        raise ValueError(
            f"{file} is the name of an index, which one file of tensors must not replace; to save"
            " shards, pass its folder and max_shard_bytes"
        )
    # The folder is listed only when there is an index, since it may hold a million files.
    stem, _, variant = file.name.removesuffix(extension).partition(".")
    forms = [
        file.name + INDEX_EXTENSION,
        f"{stem}{extension}.index.{variant}.json",
        f"{stem}{extension}.{variant}{INDEX_EXTENSION}",
    ]
    for name in forms:
        if os.path.lexists(file.parent / name) and not _is_stale(file.parent / name):
            taken = _candidates(file.parent, _listing(file.parent), extension)
            if taken != [file.name]:
                _refuse_beside(file, name)


def _refuse_beside(path: Path, rival: str) -> NoReturn:
    raise ValueError(
        f"saving {path} would leave it beside {rival}, and a reader could take the stale one;"
        " delete that checkpoint first, or save to another folder"
    )


def _listing(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def _model_of(name: str, extension: str) -> str | None:
    """The stem and variant, such as "model.fp16", of a file or an index. A shard has none."""
    if name.endswith(extension):
        return None if re.search(_SHARD_NUMBER, name) else name.removesuffix(extension)
    if not is_index(name):
        return None
    parts = re.fullmatch(rf"(.+){re.escape(extension)}(\..+)?\.index(\..+)?\.json", name)
    return "".join(parts.groups("")) if parts else None


def _rank(name: str, extension: str) -> int:
    """0 for a name that a library takes by default, 1 for a variant of one, and 2 for any other."""
    stem, _, variant = (_model_of(name, extension) or "").partition(".")
    return bool(variant) if stem in _stems(extension) else 2


def _library_of(name: str, extension: str) -> str | None:
    """The standard stem of a file of weights, whether it is whole, a shard or a download."""
    stem = re.sub(rf"((-\d+)?{_SHARD_NUMBER}|\.).*", "", name)
    endings = {f".{it}" for it in name.split(".")[1:]}
    if BIN in endings and stem in BIN_STEMS:
        return stem
    return stem if extension in endings and stem in STEMS else None


def _candidates(folder: Path, names: list[str], extension: str) -> list[str]:
    """The files and indexes that the rule cannot choose between."""
    found = [name for name in names if _model_of(name, extension)]
    if len(found) < 2:
        return found
    if (named := _configured(folder)) in found:
        return [str(named)]
    best = min(_rank(name, extension) for name in found)
    found = [name for name in found if _rank(name, extension) == best]
    if len(found) > 1:
        found = [it for it in found if not (is_index(it) and _is_stale(folder / it))] or found
        for name in list(filter(is_index, found)):
            found = _without_other_form(folder / name, found, extension)
    return found


def _without_other_form(index: Path, found: list[str], extension: str) -> list[str]:
    """Drops the files that are an index's own shards, and settles a model that has both forms."""
    model = str(_model_of(index.name, extension))
    lone, stem, shards = model + extension, model.partition(".")[0], _shards_of(index)
    if lone in found and stem in _stems(extension):
        # diffusers looks for the index first, and transformers for the file. But a file that is
        # one of several shards is only part of the model.
        index_wins = stem == DIFFUSERS or shards > {lone}
        shards = shards | {lone} if index_wins else {index.name}
    return [name for name in found if name not in shards]


def _shards_of(index: Path) -> set[str]:
    """A damaged index names nothing here. It is reported if it is the one that is opened."""
    try:
        return Index(index).shards()
    except (ValueError, OSError):
        return set()


def _is_stale(index: Path) -> bool:
    try:
        return Index(index).is_stale()
    except (ValueError, OSError):
        return False


def _configured(folder: Path) -> object:
    """The file that config.json tells transformers to take, as in some of Mistral's models."""
    with contextlib.suppress(ValueError, OSError, AttributeError, RecursionError):
        return json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    return None


def _refuse_without_model(folder: Path, names: list[str], extension: str) -> NoReturn:
    if shards := [name for name in names if name.endswith(extension)]:
        raise ValueError(
            f"{folder} has shards such as {shards[0]}, but no index of them; finish the download"
        )
    for name in names:
        if name.endswith(DOWNLOADS):
            raise ValueError(f"{folder / name}: its download is unfinished")
        if name.endswith(PICKLES) and name != "training_args.bin":
            raise ValueError(f"{folder / name}: {PICKLE}")
    cause = f"No {extension} file in the folder"
    parts = [
        name
        for name in names
        if any((folder / name).glob(f"*{extension}"))  # as in a diffusers pipeline
        or os.path.exists(folder / name / DCP_METADATA)
    ]
    if os.path.exists(folder / DCP_METADATA):
        cause += "; it is a distributed checkpoint, which devbuf.torch.dcp.FileSystemReader loads"
    elif parts:
        cause += f"; pass one of its subfolders ({some_of(parts)})"
    raise FileNotFoundError(errno.ENOENT, cause, str(folder))
