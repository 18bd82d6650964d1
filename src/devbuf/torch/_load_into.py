"""Loads a checkpoint into a module, as load_state_dict() does, but with no second copy of it.

Tensors that PyTorch's own code would only copy are filled first, in batches. If any module has
loading code of its own, load_state_dict() then runs as well, and reads the rest as it goes.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from devbuf import Array
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.paths import some_of
from devbuf._checkpoints.tensors import Progress, describe, describe_all, size_of
from devbuf._native import _shared_bytes
from devbuf.safetensors._checkpoint import Source
from devbuf.torch._mover import Mover
from devbuf.torch._placeholders import Placeholders, storage_id
from devbuf.torch._sources import Opened, Placement
from devbuf.torch._survey import EXTRA_STATE, Survey
from devbuf.torch._tensors import (
    CPU,
    PLAIN,
    DeviceLike,
    allocate,
    has_plain_bytes,
    is_movable,
    resolve,
)

_Copies = dict[str, tuple[Any, Array, Any]]  # by name: the destination, the source and its CRC


def load_into(
    module: torch.nn.Module,
    source: Source,
    *,
    strict: bool = True,
    device: DeviceLike | None = None,
    verify: bool = True,
    progress: Progress = None,
) -> _IncompatibleKeys:
    """Does what `module.load_state_dict(load(source), strict)` does, and returns the same.

    A tied name need be stored only once. Parameters and buffers on the meta device are made on
    `device`, by default the CPU, and stay tied. The other arguments are as in load().

        devbuf.torch.load_into(model, "model.safetensors")
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"module must be a torch.nn.Module, not {type(module).__name__}; to fill a mapping of"
            " tensors, use devbuf.safetensors.load_into"
        )
    where = CPU if device is None else resolve(device)
    with contextlib.ExitStack() as stack:
        with without_collections():
            opened = Opened(source, verify, CPU, any_values=True)
            state = opened.mapping()
            survey = Survey(module, state)
            copies = _plain_copies(module, survey, opened)
            keys = _IncompatibleKeys(*survey.mismatches(state))
            opened.stored.check_present(keys.missing_keys)
            if strict and any(keys) and not survey.edits_mismatches:
                raise _refusal(module, opened, _describe(keys))
            left = [name for name in state if name not in copies]
            has_own_code = survey.has_own_code or len(left) > len(keys.unexpected_keys)
            distinct, overlap = _without_repeats(copies)
            total = 0
            if progress is not None:
                rest = [opened.unread(name, state[name]) for name in left if has_own_code]
                total = size_of([it[1] for it in distinct.values()] + [it[0] for it in rest if it])
            mover = stack.enter_context(Mover(opened.files, progress, total))
            made = _start(distinct, overlap, mover, where)
        mover.finish()
        survey.replace(made)
        if not has_own_code:
            return keys
        result = _load_rest(module, survey, opened, copies, mover, where, strict)
    if progress is not None:
        progress(total, total)
    return result


def _plain_copies(module: torch.nn.Module, survey: Survey, opened: Opened) -> _Copies:
    copies, problems, state = {}, [], opened.mapping()
    # The last of a tensor's names wins, so one name under a hook takes the others along.
    hooked = {id(it) for name, it in survey.tensors.items() if name not in survey.plain}
    for name, dst in survey.plain.items():
        value = state.get(name)
        if not isinstance(value, (Array, torch.Tensor)):
            if name in state and not torch.overrides.is_tensor_like(value):
                problems.append(
                    f'While copying the parameter named "{name}", expected torch.Tensor or'
                    f" Tensor-like object from checkpoint but received {type(value)}"
                )
        elif dst.shape != value.shape:
            if dst.ndim or value.shape != (1,):  # as PyTorch once saved scalars
                problems.append(
                    f"size mismatch for {name}: copying a param with shape"
                    f" {torch.Size(value.shape)} from checkpoint, the shape in current model is"
                    f" {dst.shape}."
                )
        elif id(dst) not in hooked and (has_plain_bytes(dst) or _is_plain_meta(dst)):
            if found := opened.unread(name, value):
                copies[name] = dst, found[0], found[1]
            elif is_movable(value):
                copies[name] = dst, describe(name, value), None
    if problems:
        raise _refusal(module, opened, problems)
    if not opened.stored.path:
        # If the module loads from its own memory, the result depends on PyTorch's order of copies.
        given = {storage_id(it) for it in state.values() if isinstance(it, torch.Tensor)}
        if given and given & set(map(storage_id, survey.tensors.values())):
            return {}
    return copies


def _start(copies: _Copies, overlap: bool, mover: Mover, where: torch.device) -> dict[int, Any]:
    """Returns the tensors that it has made, by the ids of those on the meta device."""
    made = {}
    for name, (dst, src, crc) in copies.items():
        if dst.is_meta:
            made[id(dst)] = _real(dst, allocate(name, src, where, dst.dtype, dst.stride()))
        mover.add(name, made.get(id(dst), dst), src, crc)
        if overlap:  # where destinations overlap, the last one wins
            mover.finish()
    return made


def _describe(keys: _IncompatibleKeys) -> list[str]:
    quoted = [[f'"{name}"' for name in names] for names in keys]
    pairs = zip(["Missing", "Unexpected"], quoted)
    return [f"{title} key(s) in state_dict: {some_of(it)}." for title, it in pairs if it]


def _refusal(module: torch.nn.Module, opened: Opened, problems: list[str]) -> RuntimeError:
    """In PyTorch's words, which programs match."""
    title = f"Error(s) in loading state_dict for {type(module).__name__}"
    where = f" from {opened.stored.path}" if opened.stored.path else ""
    return RuntimeError("\n\t".join([f"{title}{where}:", *problems]))


def _without_repeats(copies: _Copies) -> tuple[_Copies, bool]:
    """Keeps the last of the names for one view, and says whether other destinations overlap."""
    last = {id(dst): name for name, (dst, _, _) in copies.items()}
    if len(last) < len(copies):
        copies = {name: it for name, it in copies.items() if last[id(it[0])] == name}
    arrays = describe_all({name: it[0] for name, it in copies.items() if not it[0].is_meta})
    return copies, bool(_shared_bytes(arrays.values(), len(arrays)))


def _is_plain_meta(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_meta and type(tensor) in PLAIN and tensor.layout is torch.strided)


def _real(meta: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """The parameter or buffer that takes the place of one on the meta device."""
    if type(meta) is torch.nn.Parameter:
        memory = torch.nn.Parameter(memory, meta.requires_grad)
    vars(memory).update(vars(meta))
    return memory


def _load_rest(
    module: torch.nn.Module,
    survey: Survey,
    opened: Opened,
    filled: Mapping[str, object],
    mover: Mover,
    where: torch.device,
    strict: bool,
) -> _IncompatibleKeys:
    # A tensor that was saved from a GPU goes to the module's, so that no other GPU is touched.
    home = next((it.device for it in survey.tensors.values() if not it.is_meta), where)
    placeholders = Placeholders(mover)
    state = _state_for(
        opened, survey, filled, placeholders, mover, lambda it: CPU if it == "cpu" else home
    )

    # Nothing tells in advance which meta tensors the module's code will fill. So it gets real ones
    # for all, and those that it leaves unfilled go back to the meta device.
    metas = {id(it): it for it in survey.tensors.values() if _is_plain_meta(it)}
    made = {
        key: _real(it, torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=where))
        for key, it in metas.items()
    }
    survey.replace(made)
    storages = {id(it): it.untyped_storage() for it in made.values()}
    unfilled: set[int] = set()

    def excuse_ties(_: object, keys: _IncompatibleKeys) -> None:
        keys.missing_keys[:] = survey.without_ties(keys.missing_keys)
        unfilled.update(id(survey.tensors.get(name)) for name in keys.missing_keys)

    try:
        with module.register_load_state_dict_post_hook(excuse_ties), placeholders:
            result = module.load_state_dict(state, strict)
    except Exception:
        if not placeholders.failure:
            # The traceback keeps the whole state dict, so read_kept() would read all of it.
            placeholders.read_under([*module.parameters(), *module.buffers()])
            raise
    finally:
        reset = {id(it) for it in made.values() if it.untyped_storage() is not storages[id(it)]}
        kept = (placeholders.used | reset) - unfilled if not placeholders.failure else set()
        survey.replace({id(it): metas[key] for key, it in made.items() if id(it) not in kept})
    if placeholders.failure:
        raise placeholders.failure
    del state
    placeholders.read_kept()
    return result


def _state_for(
    opened: Opened,
    survey: Survey,
    filled: Mapping[str, object],
    placeholders: Placeholders,
    mover: Mover,
    place: Placement,
) -> dict[str, Any]:
    state: Any = collections.OrderedDict()
    for name, value in opened.mapping().items():
        if name in filled:
            state[name] = survey.tensors[name]  # PyTorch skips a tensor's copy to itself
        elif (found := opened.unread(name, value)) and not name.endswith(EXTRA_STATE):
            state[name] = placeholders.make(name, found[0], found[1], place(found[2]))
        else:
            state[name] = opened.read(name, value, mover, place, None)
    mover.finish()
    if (metadata := getattr(opened.obj, "_metadata", None)) is not None:
        state._metadata = metadata
    return state  # type: ignore[no-any-return]
