"""Calling a user's function on tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any, NamedTuple

from graphc.control.branches import check_functions
from graphc.control.prints import with_prints
from graphc.control.regions import Body
from graphc.control.rewriting import opened
from graphc.control.trees import Tree, flattened
from graphc.ir.control import PLACEHOLDER, Region
from graphc.ir.graph import walk
from graphc.ir.node import Node, recording
from graphc.ir.sources import LEAF
from graphc.tensors import Tensor
from graphc.tensors.operands import as_tensor


class Traced(NamedTuple):
    tree: Tree
    results: list[Tensor]
    made: set[Node]
    prints: list[Tensor]  # the results wait for these, if there are any results

    def is_outside(self, node: Node) -> bool:
        return node not in self.made or node.op in (LEAF, PLACEHOLDER)


def tensors_of(value: Any, op: str) -> tuple[Tree, list[Tensor]]:
    tree, leaves = flattened(value)
    return tree, [as_tensor(leaf, op) for leaf in leaves]


def traced(call: Callable[[], Any], op: str) -> Traced:
    with recording() as recorder:
        tree, results = tensors_of(call(), op)
        return Traced(tree, with_prints(recorder, results), recorder.made, recorder.prints)


def like(f: Callable[..., Any], op: str, transformed: Callable[..., Any]) -> Callable[..., Any]:
    """`transformed`, under the name and signature of `f`."""
    check_functions(op, f=f)
    return update_wrapper(transformed, f, updated=())


def reopened(body: Body, region: Region, values: Sequence[Node]) -> list[Node]:
    """A region's outputs over these values, as a part of the open `body`."""
    outputs, given = opened(region, values), set(values)
    body.made.update(node for node in walk(outputs, stop=given) if node not in given)
    return outputs
