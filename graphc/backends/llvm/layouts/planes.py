"""Where a convolution's result is stored channels first after all, since its reader runs along the rows."""

from __future__ import annotations

from graphc.ir.graph import Graph, postorder, readers, rebuild, walk
from graphc.ir.node import Node
from graphc.ir.structured import GATHER, MATMUL, SUM
from graphc.ir.views import RESHAPE
from graphc.schedule.channels import ROW_MAJOR
from graphc.schedule.policy import is_inlinable
from graphc.symbolic import nominal


def _from_planes(reader: Node) -> Node:
    image, *others = reader.inputs
    steps = postorder([image], lambda x: x.inputs if is_inlinable(x) and x.op is not ROW_MAJOR else ())
    follows_a_product = any(x.op is MATMUL and x.size == image.size for x in steps)
    return reader.with_inputs((ROW_MAJOR(image), *others)) if follows_a_product else reader


def with_planes(graph: Graph) -> Graph:
    """Before a norm over groups of channels, and before it is enlarged on the way to a result."""
    order = walk(graph.roots)
    read_by, feeds_products = readers(order), set(walk(x for x in order if x.op is MATMUL))

    def before_group_norm(reshape: Node, rebuilt: Node) -> Node:
        old, new = reshape.inputs[0].shape, reshape.shape
        makes_groups = min(len(new), len(old)) > 2 and new[0] == old[0] and new[1] != old[1]
        is_summed = any(x.op is SUM and x["axes"] == tuple(range(2, len(new))) for x in read_by[reshape])
        return _from_planes(rebuilt) if makes_groups and is_summed else rebuilt

    def before_enlarging(gather: Node, rebuilt: Node) -> Node:
        enlarges = gather["axis"] >= 2 and nominal(gather.inputs[0].size) < nominal(gather.size)
        return _from_planes(rebuilt) if enlarges and gather not in feeds_products else rebuilt

    return graph.with_roots(rebuild(graph.roots, {RESHAPE: before_group_norm, GATHER: before_enlarging}))
