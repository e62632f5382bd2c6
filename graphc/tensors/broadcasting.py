"""Broadcasting as NumPy does it, where a dynamic dim that is 1 in a call stretches too.

It costs a gather wherever two dims meet, so only an imported model's variants are built in this way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce

from graphc.symbolic import Size, largest, smallest

# The sizes that each common size stands for, so that formulas do not nest. None while dims do not stretch.
_members: ContextVar[dict[Size, frozenset[Size]] | None] = ContextVar("members", default=None)


@contextmanager
def dims_stretching() -> Iterator[None]:
    outer = _members.set({})
    try:
        yield
    finally:
        _members.reset(outer)


def dims_stretch() -> bool:
    return _members.get() is not None


def common_size(sizes: Collection[Size]) -> Size:
    """The one among these that is not 1, if there is one."""
    members = _members.get()
    assert members is not None
    parts = sorted({part for size in sizes for part in members.get(size, [size])}, key=str)
    common = reduce(largest, parts) * reduce(smallest, [*parts, 1])
    members[common] = frozenset(parts)
    return common
