"""`check_nans`: the graph works out the number of the first op with a NaN, and a host call raises for it.

Each op is looked at after its inputs. The first one with a NaN thus has none in its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from graphc.control.prints import after_print
from graphc.control.rewriting import deep_transform
from graphc.control.trees import flattened
from graphc.errors import NaNError, UsageError
from graphc.ir import dtypes
from graphc.ir.checks import expect
from graphc.ir.control import (
    BRANCH,
    DEFINITIONS,
    HOST_CALL,
    LOOP,
    PLACEHOLDER,
    RESULT_OF,
    Region,
    walk_with_sizes,
)
from graphc.ir.dtypes import Array
from graphc.ir.graph import NO_FAULT, Graph, transform, walk
from graphc.ir.host import HostFunction
from graphc.ir.node import Node, Origin, Type, on_behalf_of, place_of
from graphc.ir.origins import building_order
from graphc.ir.sources import ARGUMENT, CONSTANT, LEAF, MARKERS, constant
from graphc.ir.structured import CUSTOM_GRADIENT, DISTINCT
from graphc.ir.views import View
from graphc.passes.faults import with_faults_as_results
from graphc.tensors import maths
from graphc.tensors.core import Tensor
from graphc.tensors.host import host_call
from graphc.tensors.operands import origins_of, rebuilt, wrap

Outputs = TypeVar("Outputs")
# These only pass values on. For a constant NaN, the op that lets it into its result is named.
_MAKE_NONE = {ARGUMENT, CONSTANT, CUSTOM_GRADIENT, DISTINCT, *MARKERS}


def _results(number: Node, *others: Node, texts: Sequence[str], places: Sequence[Origin]) -> list[Type]:
    expect(number.dtype == dtypes.int64 and not others, "it takes one int64")
    expect(len(texts) == len(places), "its texts do not fit its places")
    return [(number.shape, dtypes.bool_)]


def _run(call: Node, numbers: Array) -> list[Array]:
    found = (numbers >= 0) & (numbers < len(call["texts"]))
    if found.any():
        first = numbers[found][0]
        raise NaNError(f"{call['texts'][first]}{place_of(call['places'][first])}")
    return [found]


_CHECK_NANS = HostFunction("check_nans", _results, _run, harmless=lambda number: NO_FAULT)


def _complaint(node: Node) -> str | None:
    """None for a node that needs no look."""
    if not dtypes.is_inexact(node.dtype) or node.op in _MAKE_NONE or isinstance(node.op, View):
        return None
    described = f"{node.dtype}{node.shape}"
    if node.op is LEAF and node["storage"].name:
        return f"input {node['storage'].name!r} has a NaN"
    if node.op is LEAF:
        return f"a {'parameter' if node['storage'].trainable else 'tensor'}, {described}, has a NaN"
    if node.op is PLACEHOLDER:
        return f"an argument, {described}, has a NaN"
    maker = node.inputs[0] if node.op is RESULT_OF else node
    name = maker["function"] if maker.op is HOST_CALL else maker.op.name
    return f"{name} made a NaN, in a result that is {described}"


class _Search:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.texts, self.places = list[str](), list[Origin]()
        built, origins = building_order(x.history for x in tensors), origins_of(tensors)
        self._turn_of_node = {node: at for at, node in enumerate(built)}
        # A body's nodes were made again when it was closed, so only their lines tell their order.
        self._turn_of_line = {origins[node]: at for node, at in reversed(self._turn_of_node.items())}
        self._faults_of: dict[Node, list[Node]] = {}  # by loop or branch

    def _looking_inside(self, node: Node) -> Node:
        if node.op not in (LOOP, BRANCH):
            return node
        graphs = list(map(self._checked_body, node["regions"]))
        with on_behalf_of(node):
            token, self._faults_of[token] = with_faults_as_results(node, graphs)
        return token

    def _checked_body(self, region: Region) -> Graph:
        roots = region.graph.roots
        order = walk(sorted(walk(roots), key=lambda node: self._turn_of_line.get(node.origin, 0)))
        *new, fault = self._with_fault(roots, order, transform)
        return replace(region.graph.with_roots(new), checks=(fault,))

    def _with_fault(
        self, roots: Sequence[Node], order: Sequence[Node], rebuild: Callable[..., list[Node]]
    ) -> list[Node]:
        """The roots, and then the number of the first node in `order` that has a NaN, or `NO_FAULT`."""
        new = rebuild([*roots, *order], self._looking_inside)
        first = wrap(constant(NO_FAULT, dtypes.int64))
        for old, node in reversed(list(zip(order, new[len(roots) :]))):
            with on_behalf_of(old):
                for fault in map(wrap, self._faults_of.get(node, ())):
                    first = maths.where(fault == NO_FAULT, first, fault)
                if complaint := _complaint(old):
                    first = maths.where(maths.isnan(wrap(node)).any(), len(self.texts), first)
                    self.texts.append(complaint)
                    self.places.append(old.origin)
        return [*new[: len(roots)], first.node]

    def checked(self, roots: Sequence[Node]) -> list[Node]:
        nodes = walk_with_sizes(roots, DEFINITIONS.size_of)
        order = walk(sorted(nodes, key=lambda node: self._turn_of_node.get(node, len(self._turn_of_node))))
        return self._with_fault(roots, order, lambda x, change: deep_transform(x, change, into_bodies=False))


def check_nans(outputs: Outputs) -> Outputs:
    """The same tensors, in programs that raise a `NaNError` for the first op under them that makes a NaN.

    The error names the op and its line, or an input that has a NaN. Such a run writes no state.
    """
    tree, leaves = flattened(outputs)
    if not (tensors := [leaf for leaf in leaves if isinstance(leaf, Tensor)]):
        raise UsageError(f"check_nans: it takes tensors that are built, not a {type(outputs).__name__}")
    search = _Search(tensors)
    *results, number = rebuilt(tensors, lambda: search.checked([x.node for x in tensors]))
    (done,) = host_call(_CHECK_NANS, number, texts=search.texts, places=search.places, has_effect=True)
    tied = iter(after_print(results, done))
    return tree.holding([next(tied) if isinstance(x, Tensor) else x for x in leaves])  # type: ignore[no-any-return]
