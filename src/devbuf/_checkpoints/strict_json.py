"""Parses the JSON in headers and indexes, which comes from strangers."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from typing import Any

MOST_NESTING = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def parse_json(text: bytes) -> dict[str, Any]:
    """Refuses deep nesting, a key that an object has twice, and anything but an object."""
    structure = _checked_structure(text)
    try:
        parsed = json.loads(text.decode())
        # Each key has a colon. A hook would triple the time, so it runs only if a key is missing
        # from the first two levels.
        if type(parsed) is dict and structure.count(b":") != len(parsed) + sum(
            [len(it) for it in parsed.values() if type(it) is dict]
        ):
            json.loads(text.decode(), object_pairs_hook=_refuse_repeats)
    except ValueError as problem:
        raise ValueError(f"its JSON is damaged: {problem}") from None
    return as_dict(parsed, "its JSON")


def parse_index(data: bytes) -> dict[str, Any]:
    """Refuses what parse_json() does. An editor may have saved an index in any Unicode encoding."""
    _checked_structure(data.replace(b"\0", b""))
    try:
        parsed = json.loads(data, object_pairs_hook=_refuse_repeats)
    except (ValueError, RecursionError) as problem:
        raise ValueError(f"its JSON is damaged: {problem}") from None
    return as_dict(parsed, "its JSON")


def _checked_structure(text: bytes) -> bytes:
    """The brackets, braces and colons that are outside strings."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    structure = b"".join(marks.split(b'"')[::2])
    # The parser recurses, and under a raised recursion limit it could overflow the stack.
    steps = memoryview(structure.translate(_DEPTH_CHANGES, b":")).cast("b")
    if MOST_NESTING + 1 in itertools.accumulate(steps):
        raise ValueError(f"its JSON is nested more than {MOST_NESTING} deep")
    return structure


def _refuse_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(unique := dict(pairs)) != len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"it has {name!r} twice")
    return unique


def as_dict(value: object, what: str) -> dict[str, Any]:
    if type(value) is not dict:
        raise ValueError(f"{what} is not an object")
    return value
