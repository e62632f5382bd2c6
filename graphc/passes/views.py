"""Rules that shorten chains of views."""

from __future__ import annotations

from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, constant_with_shape
from graphc.ir.views import BROADCAST, RELABEL, RESHAPE, SLICE, TRANSPOSE, View
from graphc.passes.engine import rule, rules_in


@rule(View)
def fold_view_of_constant(node: Node) -> Node | None:
    """A constant looks the same from every side."""
    (source,) = node.inputs
    return constant_with_shape(source, node.shape) if source.op is CONSTANT else None


@rule(RESHAPE, RELABEL, BROADCAST, TRANSPOSE)
def drop_unchanged_view(node: Node) -> Node | None:
    """It shows its input as it is."""
    (source,) = node.inputs
    unchanged = (
        list(node["axes"]) == sorted(node["axes"]) if node.op is TRANSPOSE else node.shape == source.shape
    )
    return source if unchanged else None


@rule(RESHAPE, RELABEL, BROADCAST)
def merge_reshapes(node: Node) -> Node | None:
    """Of two in a row, only the last shape matters."""
    (inner,) = node.inputs
    return node.op(*inner.inputs, shape=node.shape) if inner.op is node.op else None


@rule(TRANSPOSE)
def merge_transposes(node: Node) -> Node | None:
    """Two permutations are one."""
    (inner,) = node.inputs
    if inner.op is not TRANSPOSE:
        return None
    return TRANSPOSE(*inner.inputs, axes=tuple(inner["axes"][axis] for axis in node["axes"]))


@rule(RELABEL)
def use_required_size(node: Node) -> Node | None:
    """A slice whose clamped size is required to be something simpler can just take that many."""
    (inner,) = node.inputs
    if inner.op is not SLICE:
        return None
    return SLICE(*inner.inputs, starts=inner["starts"], steps=inner["steps"], shape=node.shape)


RULES = rules_in(list(globals().values()))
