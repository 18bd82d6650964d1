"""Loads stored tensors into new memory, or into existing ones of the same names."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping

from devbuf import Array, Buffer, Device
from devbuf._checkpoints import checksums
from devbuf._checkpoints.held_file import kept_intact
from devbuf._checkpoints.paths import some_of
from devbuf._checkpoints.stored import Stored
from devbuf._checkpoints.tensors import REFUSALS, Meter, Progress, describe, describe_all, label
from devbuf._native import _shared_bytes

FIRST_GROUP_BYTES = 64 << 20
COMPARED_AT_ONCE = 16 << 20


def load_new(source: Stored, where: Device, verify: bool, progress: Progress) -> dict[str, Array]:
    source.check_present(source.absent)
    stored = describe_all(source.tensors)
    meter = Meter(progress, stored.values())
    loaded: dict[str, Array] = {}

    def allocate(names: list[str]) -> None:
        for name in names:
            if name not in loaded:
                like = stored[name]
                loaded[name] = Buffer(like.nbytes, where).view(like.dtype, like.shape)

    # Allocating takes the driver a good part of the time that reading takes, so a second thread
    # does it one group ahead.
    groups = list(_growing_groups(stored))
    with kept_intact(source.files_of(stored.values())):
        for names, coming in zip(groups, [*groups[1:], []]):
            allocate(names)
            with _head_start(allocate, coming):
                meter.copy(names, [loaded[it] for it in names], [stored[it] for it in names])
    if verify:
        _verify(source, loaded, stored)
    return loaded


def _verify(source: Stored, dsts: Mapping[str, Array], srcs: Mapping[str, Array]) -> None:
    """Both mappings have the same names, in the same order."""
    if crcs := source.checksums_of(srcs):
        checksums.verify([*srcs], [*dsts.values()], [*srcs.values()], [*map(crcs.get, srcs)])


@contextlib.contextmanager
def _head_start(work: Callable[[list[str]], None], names: list[str]) -> Iterator[None]:
    """Tries `work` on a second thread. The caller finishes it afterwards, and meets any error."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            work(names)

    thread = threading.Thread(target=attempt, name="devbuf allocate")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # no thread starts while Python is ending
            if names:
                thread.start()
                stack.callback(thread.join)
        yield


def _growing_groups(tensors: Mapping[str, Array]) -> Iterator[list[str]]:
    """The first is small, so that reading starts soon. There are few, since each ends in a wait."""
    group: list[str] = []
    size, limit = 0, FIRST_GROUP_BYTES
    for name, array in tensors.items():
        if size >= limit:
            yield group
            group, size, limit = [], 0, 3 * size
        group.append(name)
        size += array.nbytes
    yield group


def load_existing(
    dsts: Mapping[str, object],
    source: Stored,
    cast: bool,
    strict: bool,
    verify: bool,
    progress: Progress,
) -> tuple[list[str], list[str]]:
    stored = source.tensors
    unexpected = [name for name in stored if name not in dsts]
    targets, missing, ties = _match(dsts, stored)
    source.check_present(missing)
    if (missing or unexpected) and (strict or not targets):
        raise KeyError(
            f"the names in {source.path or 'the source'} do not match."
            + _listed("Missing", missing)
            + _listed("Unexpected", unexpected)
            + " Pass a dict that renames them"
            + (", or strict=False to load the rest." if targets else ".")
        )

    srcs, converts = describe_all({name: stored[name] for name in targets}), False
    for (name, dst), src in zip(targets.items(), srcs.values()):
        if src.shape != dst.shape:
            raise ValueError(
                f"{label(name, src)} has shape {src.shape}, but its destination has {dst.shape}"
            )
        if src.dtype != dst.dtype:
            if not cast:
                raise TypeError(
                    f"{label(name, src)} holds {src.dtype}, but its destination holds {dst.dtype};"
                    " types are converted only with cast=True"
                )
            converts = True
    with kept_intact(source.files_of(srcs.values())):
        for kept, tied in ties:
            if not _equal({kept: srcs[kept], tied: srcs.pop(tied)}, targets.pop(tied)):
                raise ValueError(
                    f"the destinations {kept!r} and {tied!r} are tied, but their stored tensors"
                    " differ; untie them, or leave one of the two out of the source"
                )
        meter = Meter(progress, srcs.values())
        meter.copy(list(targets), list(targets.values()), list(srcs.values()), converts)
    if verify:
        _verify(source, targets, srcs)
    return missing, unexpected


def _listed(title: str, names: list[str]) -> str:
    return f" {title}: {some_of(names)}." if names else ""


def _match(
    dsts: Mapping[str, object], stored: Mapping[str, object]
) -> tuple[dict[str, Array], list[str], list[tuple[str, str]]]:
    """The destinations that are stored, the names that get no bytes, and the stored ties."""
    targets = describe_all({name: it for name, it in dsts.items() if name in stored})
    missing = {name: it for name, it in dsts.items() if name not in stored}
    arrays = dict(targets)
    for name, it in missing.items():
        with contextlib.suppress(*REFUSALS):  # a state_dict may hold other things
            arrays[name] = describe(name, it)

    names, count, ties = list(arrays), len(targets), []
    for first, second, same_view in _shared_bytes(arrays.values(), count):
        if not same_view:
            raise ValueError(
                f"the destinations {names[first]!r} and {names[second]!r} overlap, and are not"
                " the same view"
            )
        if second < count:
            ties.append((names[first], names[second]))
        elif first < count:
            del missing[names[second]]
    return targets, list(missing), ties


def _equal(pair: dict[str, Array], dst: Array) -> bool:
    """Whether two stored tensors would put the same bytes in `dst`."""
    first, second = pair.values()
    if first is second or not dst.nbytes:
        return True
    like = first if first.dtype == second.dtype else dst
    items = min(COMPARED_AT_ONCE, like.nbytes) // like.itemsize
    copies = [bytearray(items * like.itemsize) for _ in pair]
    for parts in zip(_parts(first, items), _parts(second, items)):
        size = parts[0].size * like.itemsize
        views = [Buffer.wrap(it)[:size].view(like.dtype, parts[0].shape) for it in copies]
        Meter().copy(list(pair), views, parts, like is dst)
        if copies[0] != copies[1]:  # what lies beyond this part is equal, from the earlier ones
            return False
    return True


def _parts(array: Array, items: int) -> Iterator[Array]:
    """Cuts an array into views of at most so many items."""
    if array.size <= items:
        yield array
        return
    rows = len(array)
    if step := items // (array.size // rows):
        yield from (array[row : row + step] for row in range(0, rows, step))
    else:
        for row in range(rows):
            yield from _parts(array[row], items)
