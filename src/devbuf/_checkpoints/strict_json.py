"""Parses the JSON in headers and indexes, which comes from strangers."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

MOST_NESTING = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

Pairs = list[tuple[str, object]]


def parse_json(text: bytes, hook: Callable[[Pairs], object] | None = None) -> dict[str, Any]:
    _check_nesting(text)
    try:
        parsed = json.loads(text.decode(), object_pairs_hook=hook or without_repeats)
    except ValueError as problem:
        raise ValueError(f"its JSON is damaged: {problem}") from None
    return as_dict(parsed, "its JSON")


def _check_nesting(text: bytes) -> None:
    """The parser recurses, and under a raised recursion limit it could overflow the stack."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_DEPTH_CHANGES, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    if MOST_NESTING + 1 in itertools.accumulate(memoryview(outside_strings).cast("b")):
        raise ValueError(f"its JSON is nested more than {MOST_NESTING} deep")


def without_repeats(pairs: Pairs) -> dict[str, object]:
    members = dict(pairs)
    if len(members) != len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"it has {name!r} twice")
    return members


def as_dict(value: object, what: str) -> dict[str, Any]:
    if type(value) is not dict:
        raise ValueError(f"{what} is not an object")
    return value
