"""What ops' `check` and `bounds` have in common. Kernels take these for granted, and test no bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from graphc.errors import GraphcError
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.symbolic import Dim, Fact, Size


class Malformed(GraphcError):
    """No array function would have made this node: it comes from a damaged file, or from a faulty pass."""


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Malformed(complaint)


def alike(first: Node, *others: Node, **attributes: Any) -> None:
    for other in others:
        if other.shape != first.shape or other.dtype != first.dtype:
            raise Malformed("its inputs differ in shape or dtype")


def has_axes(x: Node, count: int) -> None:
    if len(x.shape) < count:
        raise Malformed(f"its input {x.shape} has too few axes")


def floats(x: Node) -> None:
    if not dtypes.is_inexact(x.dtype):
        raise Malformed(f"it is not defined for {x.dtype}")


def numbers(x: Node) -> None:
    expect(x.dtype != dtypes.bool_, "it is not defined for bool")


def along_axes(x: Node, axes: Sequence[int], **attributes: Any) -> None:
    expect(list(axes) == sorted(set(axes)), "its axes are out of order")
    has_axes(x, max(axes, default=-1) + 1)


def floats_along_axes(x: Node, axes: Sequence[int], **attributes: Any) -> None:
    floats(x)
    along_axes(x, axes)


def in_int64(size: Size) -> Iterator[Fact]:
    if not (isinstance(size, Dim) and size.atom):  # a dim always is, and other atoms are if their parts are
        yield -(2**63), "<=", size
        yield size, "<=", 2**63 - 1


def not_zero(size: Size) -> Fact:
    return 1, "<=", abs(size)
