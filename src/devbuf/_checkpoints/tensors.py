"""Describes and copies named tensors, so that an error names the tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Optional

from devbuf import Array, asarray, copy_batch
from devbuf._native import _as_typed

Progress = Optional[Callable[[int, int], object]]
REFUSALS = (TypeError, ValueError, BufferError)


def check_mapping(value: object, what: str) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{what} must be a mapping of names to tensors, such as a state_dict(),"
            f" not {type(value).__name__}"
        )


def check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")


def describe(name: str, tensor: Any) -> Array:
    try:
        return asarray(tensor)
    except REFUSALS as problem:
        if getattr(tensor, "is_meta", False):
            raise ValueError(
                f"tensor {name!r} is on the meta device, and has no bytes; see 'A model on the"
                " meta device' in devbuf's docs/pytorch.md"
            ) from None
        if type(problem) not in REFUSALS:  # another library's own kind
            raise
        raise type(problem)(f"tensor {name!r}: {str(problem).removeprefix('asarray: ')}") from None


def describe_all(tensors: Mapping[str, Any]) -> dict[str, Array]:
    try:
        return dict(zip(tensors, map(asarray, tensors.values())))
    except REFUSALS:  # only the slower way can say which
        return {name: describe(name, it) for name, it in tensors.items()}


def size_of(arrays: Iterable[Array]) -> int:
    return sum(map(operator.attrgetter("nbytes"), arrays))


class Meter:
    """Copies batches that together make up `srcs`, and tells `progress` how far they are."""

    def __init__(self, progress: Progress = None, srcs: Iterable[Array] = ()) -> None:
        check_progress(progress)
        self._progress, self._total, self._done = progress, size_of(srcs), 0

    def report(self, more: int = 0, _of: int = 0) -> None:
        if self._progress is not None:
            self._progress(min(self._done + more, self._total), self._total)

    def copy(
        self,
        names: Sequence[str],
        dsts: Sequence[Any],
        srcs: Sequence[Array],
        cast: bool = False,
    ) -> None:
        report = None if self._progress is None else self.report
        pairs = zip(*map(_typed, dsts, srcs)) if cast and srcs else (dsts, srcs)
        try:
            copy_batch(*pairs, cast=cast, progress=report)
        except REFUSALS as problem:
            index = getattr(problem, "piece", None)
            if index is None or type(problem) not in REFUSALS:
                raise
            cause = str(problem).split(": ", 2)[-1]
            raise type(problem)(f"{label(names[index], srcs[index])}: {cause}") from None
        self._done += size_of(srcs)


def _typed(dst: Array, src: Array) -> tuple[Array, ...]:
    """cast=True refuses raw bytes, so a pair that needs no conversion takes its dtype as a type."""
    return (_as_typed(dst), _as_typed(src)) if dst.dtype == src.dtype else (dst, src)


def label(name: str, source: Array) -> str:
    """Names the tensor, and its file if it is in one."""
    return f"tensor {name!r} of '{source.path}'" if source.path else f"tensor {name!r}"
