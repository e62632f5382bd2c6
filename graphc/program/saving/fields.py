"""Taking values out of JSON that nobody vouches for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from graphc.errors import (
    DTypeError,
    FormatError,
    GraphcError,
    IndexRangeError,
    LimitError,
    ShapeError,
    UsageError,
)

Item = TypeVar("Item")
INT64 = range(-(2**63), 2**63)
# What a requirement raises, by its name in a file.
ERRORS: dict[str, type[GraphcError]] = {
    "shape": ShapeError,
    "dtype": DTypeError,
    "index": IndexRangeError,
    "limit": LimitError,
    "usage": UsageError,
}


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise FormatError(complaint)


def typed(value: object, kind: type[Item]) -> Item:
    """Exactly that type: a bool is no int."""
    if type(value) is not kind:
        raise FormatError(f"expected {kind.__name__}, but found {type(value).__name__}")
    return value


def text(value: object) -> str:
    """JSON can spell half a surrogate pair, which nothing can print."""
    return typed(value, str).encode(errors="replace").decode()


def integer(value: object, allowed: range = INT64) -> int:
    number = typed(value, int)
    if number not in allowed:
        raise FormatError(f"a number lies outside {allowed.start} to {allowed.stop - 1}")
    return number


def items(value: object, count: int | None = None) -> list[Any]:
    found = typed(value, list)
    if count not in (None, len(found)):
        raise FormatError(f"a list has {len(found)} items in place of {count}")
    return found


def record(value: object, keys: Collection[str]) -> dict[str, Any]:
    found = typed(value, dict)
    if found.keys() != set(keys):
        raise FormatError(f"an object has the keys {list(found)!r:.200} in place of {list(keys)}")
    return found


def named(value: object, choices: Mapping[str, Item], what: str) -> Item:
    name = typed(value, str)
    if name not in choices:
        raise FormatError(f"there is no {what} {name!r:.60}")
    return choices[name]


def earlier(value: object, table: Sequence[Item]) -> Item:
    """Entries refer only to those before them, so nothing is circular and nothing recurses."""
    return table[integer(value, range(len(table)))]
