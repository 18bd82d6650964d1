"""Finds what load_state_dict() would do with each part of a module, without calling it."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

from devbuf.torch._tensors import has_plain_bytes

EXTRA_STATE = "_extra_state"

_STOCK_LOADER = torch.nn.Module._load_from_state_dict
_NORM_LOADER = torch.nn.BatchNorm1d._load_from_state_dict


class Survey:
    """`tensors` has the parameters and persistent buffers by name. `plain` has those whose stored
    tensor no hook or override can see, and so rename or change, before it is copied."""

    def __init__(self, module: torch.nn.Module, state: Mapping[str, object]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.plain: dict[str, torch.Tensor] = {}
        self.on_meta: list[tuple[str, dict[str, Any], str]] = []  # a name, its table and its key
        self._expected: dict[str, None] = {}  # the plain names and those of extra state, in order
        self._prefixes: list[str] = []  # of the plain modules, in order
        self._others: list[str] = []  # the prefixes under which names are not ours to judge
        overridden = getattr(module.load_state_dict, "__func__", None)
        self.has_own_code = self.edits_mismatches = (
            overridden is not torch.nn.Module.load_state_dict
        )
        if self.has_own_code:
            self._others.append("")
        self._visit(module, "", not self.has_own_code, state)

    def _visit(self, module: Any, prefix: str, plain: bool, state: Mapping[str, object]) -> None:
        if plain and not _only_copies(module, prefix, state):
            plain, self.has_own_code = False, True
            self._others.append(prefix)
        for table, left_out in (
            (module._parameters, ()),
            (module._buffers, module._non_persistent_buffers_set),
        ):
            for key, tensor in table.items():
                if tensor is not None and key not in left_out:
                    name = prefix + key
                    self.tensors[name] = tensor
                    if plain:
                        self.plain[name], self._expected[name] = tensor, None
                    if tensor.is_meta:
                        self.on_meta.append((name, table, key))
        if plain:
            self._prefixes.append(prefix)
            if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
                self._expected[prefix + EXTRA_STATE], self.has_own_code = None, True
        if module._load_state_dict_post_hooks:
            self.has_own_code = self.edits_mismatches = True
        for key, child in module._modules.items():
            if child is None:
                self._others.append(f"{prefix}{key}.")
            else:
                self._visit(child, f"{prefix}{key}.", plain, state)

    def mismatches(self, state: Mapping[str, object]) -> tuple[list[str], list[str]]:
        """The missing and the unexpected names of the plain modules, in PyTorch's order."""
        others = tuple(self._others)
        missing = [name for name in self._expected if name not in state]
        unexpected = [
            it for it in state if it not in self._expected and not str(it).startswith(others)
        ]
        if unexpected:
            places = {prefix: place for place, prefix in enumerate(self._prefixes)}

            def place_of(name: str) -> int:
                while name not in places:
                    name = name[: name.rfind(".", 0, -1) + 1]
                return places[name]

            unexpected.sort(key=lambda it: place_of(str(it)))
        return self.without_ties(missing), unexpected

    def without_ties(self, missing: list[str]) -> list[str]:
        """Leaves out each name whose bytes are all filled under another name."""
        if not missing:
            return missing
        absent = set(missing)
        filled = {id(it): it for name, it in self.tensors.items() if name not in absent}
        missing = [name for name in missing if id(self.tensors.get(name)) not in filled]
        in_storage = collections.defaultdict(list)
        for it in filter(has_plain_bytes, filled.values() if missing else ()):
            in_storage[it.untyped_storage().data_ptr()].append(it)

        def is_covered(tensor: torch.Tensor | None) -> bool:
            if tensor is None or not has_plain_bytes(tensor) or not tensor.numel():
                return False
            storage = tensor.untyped_storage()
            return any(
                it.nbytes == storage.nbytes() or (it.dtype == tensor.dtype and it.is_set_to(tensor))
                for it in in_storage[storage.data_ptr()]
            )

        return [name for name in missing if not is_covered(self.tensors.get(name))]

    def replace(self, by_id: Mapping[int, torch.Tensor]) -> None:
        """Swaps the tensors of those ids, in every place that was on the meta device."""
        for name, table, key in self.on_meta:
            if (new := by_id.get(id(table.get(key)))) is not None:
                table[key] = self.tensors[name] = new


def _only_copies(module: Any, prefix: str, state: Mapping[str, object]) -> bool:
    if module._load_state_dict_pre_hooks:
        return False
    loader = getattr(module._load_from_state_dict, "__func__", None)
    if loader is _NORM_LOADER:  # which only adds this count to checkpoints that lack it
        return f"{prefix}num_batches_tracked" in state or not module.track_running_stats
    return loader is _STOCK_LOADER
