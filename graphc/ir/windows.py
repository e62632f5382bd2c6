"""Taking a convolution's or a pool's operand apart: windows, over padding, over an image."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT
from graphc.ir.views import CONCAT, WINDOW
from graphc.symbolic import Size


class Padding(NamedTuple):
    inside: Node
    axis: int
    before: Size
    after: Size


def under_windows(patches: Node) -> tuple[Node, list[Node]]:
    """The image, and the window views in the order in which they were applied."""
    views: list[Node] = []
    while patches.op is WINDOW:
        views, (patches,) = [patches, *views], patches.inputs
    return patches, views


def with_windows(image: Node, views: Sequence[Node]) -> Node:
    for view in views:
        image = WINDOW(image, **view.attributes)
    return image


def is_zero(part: Node) -> bool:
    return part.op is CONSTANT and part["bits"] == 0


def paddings(padded: Node, is_fill: Callable[[Node], bool] = is_zero) -> Iterator[Padding]:
    """From the outside in."""
    while padded.op is CONCAT:
        axis, kept = padded["axis"], [at for at, part in enumerate(padded.inputs) if not is_fill(part)]
        if len(kept) != 1:
            return
        inside, before = padded.inputs[kept[0]], sum(x.shape[axis] for x in padded.inputs[: kept[0]])
        yield Padding(inside, axis, before, padded.shape[axis] - before - inside.shape[axis])
        padded = inside
