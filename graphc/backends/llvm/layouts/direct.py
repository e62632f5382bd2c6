"""Which convolutions run along their image's rows, with the filters as a product's left side."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.ir import dtypes
from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import Graph, replace, walk
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL, MAX, MIN
from graphc.ir.views import BROADCAST, CONCAT, SLICE, WINDOW, before_rearrangements
from graphc.ir.windows import under_windows, with_windows
from graphc.passes.engine import rewrite, rule
from graphc.passes.less_work import folded_axis_by_axis
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument
from graphc.schedule.policy import is_packed
from graphc.symbolic import Shape, Size, at_most, ceil_div, product, round_up
from graphc.tensors import Tensor, shapes
from graphc.tensors.convolution import is_by_group
from graphc.tensors.operands import wrap
from graphc.tensors.products import contract

if TYPE_CHECKING:
    from graphc.backends.llvm.host import Host

FEW_FILTERS = 16  # they would fill too little of a tile's width
SHORT_ROW = 12  # it would fill too little of a vector
TINY_ROW = 3  # too short, however few the filters
_LONG_RUN, _NARROW_IMAGE = 16, 80
_TRANSPOSING_COST = 32  # of a result, in terms
_COPYING_COST = 2  # of a pixel, in multiplications of vectors; twice that once the copy leaves the cache
_CACHED_COPY = 1 << 20
_MASKED_PASS_COST = 2  # of a second pass, in taps
_MOST_WEIGHTS = 1 << 17  # each vector of the image meets them all, so they must stay in the L2 cache


def is_short(row: Size, filters: int) -> bool:
    """Whether the image's row fills too little of a vector, and the filters would fill more."""
    return at_most(row, min(max(filters - 1, TINY_ROW), SHORT_ROW))


@rule(MATMUL, MULTIPLY)
def _thin_image(node: Node) -> Node | None:
    """Where a stride and a dilation share a factor, the windows read only every so many pixels."""
    patches, weight = node.inputs
    image, views = under_windows(before_rearrangements(patches))
    # Copied end to end, the pixels under a single tap fill whole vectors.
    is_copied = node.op is MATMUL and is_argument(image) and all(x["size"] == 1 for x in views)
    factors = {x["axis"]: x["step"] if is_copied else math.gcd(x["step"], x["dilation"]) for x in views}
    if len(factors) < len(views) or max(factors.values(), default=1) == 1 or max(factors) >= len(image.shape):
        return None
    steps = tuple(factors.get(axis, 1) for axis in range(len(image.shape)))
    thin = shapes.region(wrap(image), (0,) * len(steps), steps, tuple(map(ceil_div, image.shape, steps))).node
    thin = ROW_MAJOR(thin) if is_copied else thin
    for view in views:
        thinner = {name: ceil_div(view[name], factors[view["axis"]]) for name in ("step", "dilation")}
        thin = WINDOW(thin, **view.attributes | thinner)
    return node.with_inputs((*replace([patches], {views[-1]: thin}), weight))


def _filled(size: int, lanes: int) -> float:
    return size / round_up(max(size, 1), lanes)


def _swapped(node: Node, patches: Node) -> Node:
    """Channels go outermost, so that a window's taps share their cache lines."""
    batch, rows, inner, columns = map(len, MATMUL.groups(node))

    def last(x: Tensor, count: int) -> Tensor:
        return x.moveaxis(range(batch, batch + count), range(-count, 0))

    left = last(wrap(node.inputs[1]), inner).moveaxis(-1, -inner)
    right = last(wrap(patches), rows).moveaxis(batch + inner - 1, batch)
    return last(contract(left, right, batch=batch, inner=inner), columns).node


def _stored(patches: Node, image: Node) -> Node:
    """The same patches, of an image that lies channels first."""
    return patches if image.op is ROW_MAJOR else replace([patches], {image: ROW_MAJOR(image)})[0]


def _padded_argument_under(patches: Node) -> Node | None:
    """It lies channels first, so its padding costs a mask for every tap."""
    image = image_under(patches)
    return image if image and image.op in (CONCAT, SLICE) and is_argument(image) else None


@rule(MAX, MIN)
def _pool_planes_in_two_passes(node: Node) -> Node | None:
    return _padded_argument_under(node.inputs[0]) and folded_axis_by_axis(node, _MASKED_PASS_COST)


@rule(MULTIPLY)
def _pad_depthwise_image_once(node: Node) -> Node | None:
    patches, filters = node.inputs
    if not (image := _padded_argument_under(patches)) or filters.op is not BROADCAST:
        return None
    return node.with_inputs((_stored(patches, image), filters))


def _without_margins(patches: Node) -> Node:
    """Each tap along a row gets a copy of the image, whose rows are as long as the result's, and so join."""
    window = before_rearrangements(patches)
    image, (*others, last) = under_windows(window)
    copies = ROW_MAJOR(wrap(with_windows(image, [last])).moveaxis(-1, 2).node)
    taps = wrap(with_windows(wrap(copies).moveaxis(2, -1).node, others)).moveaxis(len(image.shape), -1)
    return replace([patches], {window: taps.node})[0]


def _speed_without_margins(window: Node, filters: int, lanes: int) -> float:
    """As a part of the peak. It is 0 where the rows would not join."""
    image, views = under_windows(window)
    if len(views) < 2 or window["size"] == 1 or any(view["step"] != 1 for view in views):
        return 0
    lines, plane = product(image.shape[2:-1]), views[-2]["count"] * window["count"]
    uses = filters * product(view["count"] * view["size"] for view in views[:-1])
    if not (isinstance(lines, int) and isinstance(plane, int) and isinstance(uses, int) and uses):
        return 0
    cost = _COPYING_COST * (1 if at_most(image.size * window["size"], _CACHED_COPY) else 2)
    return _filled(plane, lanes) / (1 + cost * lanes * lines / uses)


def _speed_along_rows(window: Node, width: Size, lanes: int) -> float:
    """Short rows may be taken end to end, with the margins between them."""
    pitch = window.inputs[0].shape[window["axis"]]
    if not isinstance(width, int) or not isinstance(pitch, int):
        return 1
    return max(_filled(width, lanes), width / max(pitch, 1))


def _speed_channels_last(window: Node, inner: Shape, filters: int, lanes: int) -> float:
    """The filters fill the vectors, and a row of taps is read as one run."""
    terms = int(product(inner))
    # Up to three taps count alike, so that the phases of a transposed convolution all go one way.
    run = int(inner[-1]) * (max(int(product(inner[-2:-1])), 3) if window["dilation"] == 1 else 1)
    return _filled(filters, lanes) * min(run / _LONG_RUN, 1) * terms / (terms + _TRANSPOSING_COST)


def _is_direct_gradient(image: Node, row: Size, width: Size, filters: int, lanes: int) -> bool:
    """For the filters' gradient, whose terms run along a `row` of the image."""
    packs_well = at_most(_LONG_RUN, row) and at_most(width, _NARROW_IMAGE)
    most = 2 * FEW_FILTERS if is_argument(image) and not packs_well else FEW_FILTERS
    if packs_well and isinstance(width, int) and _filled(width, lanes) < 0.7:
        most -= 1  # filters that fill a vector do better
    return filters <= most and not at_most(width, _LONG_RUN - 1 if packs_well else SHORT_ROW)


def with_direct_convolutions(graph: Graph, host: Host) -> Graph:
    """Those with few filters, and those between an argument and results, which both lie channels first."""
    graph = graph.with_roots(rewrite(graph.roots, [_thin_image], []))
    lanes, feeds_windows = host.lanes // 2, set(walk(node for node in walk(graph.roots) if node.op is WINDOW))

    @rule(MATMUL)
    def swap_sides(node: Node) -> Node | None:
        (patches, weight), (_, rows, inner, columns) = node.inputs, MATMUL.groups(node)
        window, filters, terms = before_rearrangements(patches), product(columns), product(inner)
        if window.op is not WINDOW or is_packed(weight) or node.dtype not in (dtypes.float32, dtypes.float64):
            return None
        if len(rows) != len(inner) or not isinstance(filters, int) or window["step"] > 2:
            return None
        (image, _), width = under_windows(window), window["count"]
        if window.size == image.size and not image_under(window) and window["step"] == 1:
            width = product(image.shape[2:])  # with one tap, a plane is one row
        if not is_by_group(patches, window):
            is_direct = _is_direct_gradient(image, rows[-1], width, filters, lanes)
            must_store = is_direct and image.op is not ROW_MAJOR
            return node.with_inputs((_stored(patches, image), weight)) if must_store else None
        if not isinstance(terms, int):
            return None
        otherwise = _speed_channels_last(window, inner, filters, 2 * lanes)
        filled = _filled(width, lanes) if isinstance(width, int) else 1
        fills_vectors = (filled >= 0.8 and not at_most(width, lanes)) or filled * 0.8 > otherwise
        is_plain = is_argument(image.inputs[0] if image.op is ROW_MAJOR else image)
        is_alone = is_plain and node not in feeds_windows and filters * terms <= _MOST_WEIGHTS
        # With one tap, copying an image to lie channels first costs as much as the unused lanes.
        is_free = is_plain or image_under(patches) or image.op is CONCAT
        few = FEW_FILTERS if is_free else FEW_FILTERS // 2
        is_direct = 1 < filters <= few or (is_alone and fills_vectors)
        if is_short(width, filters):  # but packing strided windows of few channels goes pixel by pixel
            is_strided = window["step"] == 2 and image_under(patches) is not None
            is_direct &= is_strided and not at_most(width, TINY_ROW) and filled > 2 * otherwise
        speed = _speed_along_rows(window, width, lanes) if is_direct else otherwise
        if is_alone and _speed_without_margins(window, filters, lanes) > speed:
            return _swapped(node, _without_margins(patches))
        return _swapped(node, _stored(patches, image)) if is_direct else None

    pools = [] if host.has_mask_registers else [_pool_planes_in_two_passes]
    return graph.with_roots(rewrite(graph.roots, [swap_sides, _pad_depthwise_image_once, *pools], []))
