"""A norm over groups of channels runs along their planes, so the convolution before it stores those."""

from __future__ import annotations

from graphc.ir.graph import Graph, readers, rebuild, walk
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL, SUM
from graphc.ir.views import RESHAPE
from graphc.schedule.channels import ROW_MAJOR
from graphc.schedule.policy import inlinable_steps


def _follows_a_product(image: Node) -> bool:
    steps = inlinable_steps(image, lambda x: x.op is ROW_MAJOR)
    return any(x.op is MATMUL and x.size == image.size for x in steps)


def with_planes(graph: Graph) -> Graph:
    read_by = readers(walk(graph.roots))

    def from_planes(reshape: Node, rebuilt: Node) -> Node:
        (image,), shape = rebuilt.inputs, reshape.shape
        if min(len(shape), len(image.shape)) < 3 or shape[0] != image.shape[0] or shape[1] == image.shape[1]:
            return rebuilt
        is_summed = any(x.op is SUM and x["axes"] == tuple(range(2, len(shape))) for x in read_by[reshape])
        return (
            rebuilt.with_inputs((ROW_MAJOR(image),)) if is_summed and _follows_a_product(image) else rebuilt
        )

    return graph.with_roots(rebuild(graph.roots, RESHAPE, from_planes))
