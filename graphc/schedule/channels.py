"""Tools for a back end's `Layouts`: a forced layout, and a convolution's image stored channels last."""

from __future__ import annotations

from graphc.ir.graph import replace
from graphc.ir.node import Node, Op
from graphc.ir.sources import ARGUMENT, CONSTANT
from graphc.ir.views import CONCAT, SLICE, before_rearrangements
from graphc.ir.windows import under_windows
from graphc.tensors.operands import apply, wrap
from graphc.tensors.shapes import moveaxis

# Its input, which is stored as its axes stand.
ROW_MAJOR = Op("row_major")


def image_under(patches: Node) -> Node | None:
    """The padded image, if these are its windows and they overlap."""
    image, views = under_windows(before_rearrangements(patches))
    return image if any(view["size"] != 1 for view in views) and len(image.shape) > 2 else None


def is_argument(image: Node) -> bool:
    while image.op in (CONCAT, SLICE):
        image = next((part for part in image.inputs if part.op is not CONSTANT), image.inputs[0])
    return image.op is ARGUMENT


def stored_channels_last(patches: Node, image: Node) -> Node:
    stored = moveaxis(apply(ROW_MAJOR, moveaxis(wrap(image), 1, -1)), -1, 1)
    return replace([patches], {image: stored.node})[0]
