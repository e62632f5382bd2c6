"""Index arithmetic: one formula for each axis of a shape."""

from __future__ import annotations

from typing import TypeAlias

from graphc.symbolic.division import recombine
from graphc.symbolic.polynomial import Shape, Size, axis, memoized, product

Index: TypeAlias = tuple[Size, ...]


def axes_of(shape: Shape, prefix: str = "i") -> Index:
    """An index that runs over all of `shape`: a loop variable for each axis, or 0 where its size is 1."""
    return tuple(0 if size == 1 else axis(f"{prefix}{at}", size) for at, size in enumerate(shape))


@memoized
def ravel(index: Index, shape: Shape) -> Size:
    """The row-major position of `index`."""
    offset: Size = 0
    for position, size in zip(index, shape):
        offset = offset * size + position
    return recombine(offset)


def unravel(offset: Size, shape: Shape) -> Index:
    """The index at a row-major position."""
    if 0 in shape:
        # No such element exists. With the empty loop's variable in it, no load is lifted out of that loop.
        last = max(at for at, size in enumerate(shape) if size == 0)
        return tuple(offset if at == last else 0 for at in range(len(shape)))
    index = []
    for size in reversed(shape[1:]):
        index.append(offset % size)
        offset = offset // size
    return (offset, *reversed(index)) if shape else ()


def _matching_groups(left: Shape, right: Shape) -> list[tuple[slice, slice]]:
    """The finest split of two shapes into runs of axes with equal products."""
    right_ends = {product(right[:end]): end for end in range(len(right), 0, -1)}
    groups, left_start, right_start = [], 0, 0
    for left_end in range(1, len(left)):
        right_end = right_ends.get(product(left[:left_end]), 0)
        if right_start < right_end < len(right):
            groups.append((slice(left_start, left_end), slice(right_start, right_end)))
            left_start, right_start = left_end, right_end
    return [*groups, (slice(left_start, None), slice(right_start, None))]


def _regrouped(index: Index, shape: Shape, other: Shape) -> Index:
    """A group of channels follows from the channel alone, even where padding hides the other ranges."""
    if len(shape) > 1 and len(other) > 1 and isinstance(shape[0], int) and isinstance(other[0], int):
        members, rest = divmod(shape[0], other[0] or 1)
        if members and not rest and 0 not in (*shape, *other):
            within = ravel((index[0] % members, *index[1:]), (members, *shape[1:]))
            return index[0] // members, *unravel(within, other[1:])
    return unravel(ravel(index, shape), other)


@memoized
def reshape_index(index: Index, shape: Shape, other: Shape) -> Index:
    """The index in `other` of the element at `index` in `shape`. Divides only within unmatched groups."""
    index = tuple(position for position, size in zip(index, shape) if size != 1)
    shape, wanted = (tuple(size for size in sizes if size != 1) for sizes in (shape, other))
    found = iter(
        position
        for source, target in _matching_groups(shape, wanted)
        for position in _regrouped(index[source], shape[source], wanted[target])
    )
    return tuple(0 if size == 1 else next(found) for size in other)
