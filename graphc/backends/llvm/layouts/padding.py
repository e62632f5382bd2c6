"""The phases of a transposed convolution each pad its image. One copy with the widest margins serves all."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from graphc.ir.graph import Graph, rebuild, walk
from graphc.ir.node import Node
from graphc.ir.views import TRANSPOSE
from graphc.ir.windows import paddings
from graphc.schedule.channels import ROW_MAJOR
from graphc.tensors import shapes
from graphc.tensors.operands import apply, wrap

_Margins = list[tuple[int, int]]  # before and after each axis


class _Copy(NamedTuple):
    """An image, stored with fixed margins of zeros and with its axes in an order."""

    image: Node
    order: tuple[int, ...]
    margins: _Margins


def _taken_apart(stored: Node) -> _Copy:
    (image,), rank = stored.inputs, len(stored.shape)
    order, image = (image["axes"], image.inputs[0]) if image.op is TRANSPOSE else (range(rank), image)
    margins = [(0, 0)] * rank
    for inside, axis, before, after in paddings(image):
        if not isinstance(before, int) or not isinstance(after, int):
            break
        margins[axis], image = (margins[axis][0] + before, margins[axis][1] + after), inside
    return _Copy(image, tuple(order), margins)


def with_shared_padding(graph: Graph) -> Graph:
    alike = defaultdict[object, dict[Node, _Margins]](dict)
    for node in walk(graph.roots):
        if node.op is ROW_MAJOR and any(map(any, (copy := _taken_apart(node)).margins)):
            alike[copy.image, copy.order][node] = copy.margins
    widest = {
        node: [(max(x for x, _ in sides), max(x for _, x in sides)) for sides in zip(*copies.values())]
        for copies in alike.values()
        for node in copies
        if len(copies) > 1
    }

    def part_of_widest(node: Node, rebuilt: Node) -> Node:
        if node not in widest:
            return rebuilt
        image, order, margins = _taken_apart(rebuilt)
        whole = apply(ROW_MAJOR, shapes.transpose(shapes.pad(wrap(image), widest[node]), order))
        starts = tuple(widest[node][axis][0] - margins[axis][0] for axis in order)
        return shapes.region(whole, starts, (1,) * whole.ndim, node.shape).node

    return graph.with_roots(rebuild(graph.roots, ROW_MAJOR, part_of_widest)) if widest else graph
