"""Forward mode. A gradient rule is linear in its gradient, so its own gradient is the op's tangent."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from graphc.autodiff.control import gradients_of_host_call
from graphc.autodiff.reverse import as_cotangent, gradient_parts, pull_back_all
from graphc.control.branches import branch
from graphc.control.loops import loop
from graphc.control.regions import Body, placeholder
from graphc.ir import dtypes
from graphc.ir.control import BRANCH, HOST_CALL, LOOP, RESULT_OF, Region, loop_parts
from graphc.ir.gradients import Gradients
from graphc.ir.graph import postorder, replace
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.structured import CUMSUM, GATHER, SUM
from graphc.ir.views import View
from graphc.tensors import Tensor
from graphc.tensors.creation import zeros
from graphc.tensors.operands import wrap
from graphc.transforms.tracing import reopened


class Dual(NamedTuple):
    value: Tensor
    tangent: Tensor | None = None  # None for zeros

    def whole(self) -> Tensor:
        return zeros(self.value.shape, self.value.dtype) if self.tangent is None else self.tangent


Results = dict[tuple[str, int], Dual]  # of a loop or a branch, by kind and number


def push_forward(
    roots: Sequence[Node], given: Mapping[Node, Dual], is_outside: Callable[[Node], bool] = lambda node: False
) -> list[Dual]:
    """A loop is built anew, to work out its values and their tangents together."""

    def is_leaf(node: Node) -> bool:
        return node in given or is_outside(node)

    done, results = dict(given), dict[Node, Results]()
    for node in postorder(roots, lambda node: () if is_leaf(node) else node.inputs):
        if is_leaf(node):
            done.setdefault(node, Dual(wrap(node)))
            continue
        if node.op is RESULT_OF and node.inputs[0] in results:
            done[node] = results[node.inputs[0]][node["kind"], node["number"]]
            continue
        inputs = [done[source] for source in node.inputs]
        varies = any(x.tangent is not None for x in inputs)
        with on_behalf_of(node):
            if varies and node.op in (LOOP, BRANCH):
                results[node] = (_loop if node.op is LOOP else _branch)(node, inputs)
            else:
                new = node.with_inputs(tuple(x.value.node for x in inputs))
                if node.op is RESULT_OF and node.inputs[0].op is HOST_CALL:
                    inputs = [done[source] for source in node.inputs[0].inputs]
                    varies = any(x.tangent is not None for x in inputs)
                done[node] = Dual(wrap(new), _tangent(new, inputs) if varies and _can_vary(new) else None)
    return [done[root] for root in roots]


def _can_vary(x: Node | Tensor) -> bool:
    return dtypes.is_inexact(x.dtype)


def _tangent(node: Node, inputs: Sequence[Dual]) -> Tensor | None:
    if isinstance(node.op, View) or node.op in (SUM, CUMSUM, GATHER):  # each is linear itself
        return wrap(node.with_inputs((inputs[0].whole().node, *node.inputs[1:])))
    seed = placeholder(node.shape, node.dtype)
    if node.op is RESULT_OF:  # of a host call, whose `inputs` these are
        parts: Gradients = gradients_of_host_call(node.inputs[0], {("final", node["number"]): seed})
    else:
        parts = gradient_parts(node, seed)
    pairs = zip(parts, (x.tangent for x in inputs))
    seeds = [
        (part.node, as_cotangent(x, part.dtype)) for part, x in pairs if part is not None and x is not None
    ]
    known = {
        x: x
        for x in (
            node,
            *node.inputs,
            *(x.value.node for x in inputs),
            *(tangent.node for _, tangent in seeds),
        )
    }
    (tangent,) = pull_back_all(seeds, [seed.node], stop=known)
    unseeded = known | {seed.node: zeros(node.shape, node.dtype).node}
    return None if tangent is None else wrap(replace([tangent.node], unseeded)[0])


def _region(body: Body, region: Region, values: Sequence[Dual]) -> list[Dual]:
    nodes = [x.value.node for x in values]
    return push_forward(reopened(body, region, nodes), dict(zip(nodes, values)))


def _joined(duals: Sequence[Dual]) -> list[Tensor]:
    """The values, and then the tangents of those that are floats."""
    return [x.value for x in duals] + [x.whole() for x in duals if _can_vary(x.value)]


def _paired(tensors: Sequence[Tensor], count: int) -> list[Dual]:
    tangents = iter(tensors[count:])
    return [Dual(x, next(tangents) if _can_vary(x) else None) for x in tensors[:count]]


def _branch(token: Node, inputs: Sequence[Dual]) -> Results:
    bodies = Body(), Body()
    for body, region in zip(bodies, token["regions"]):
        with body:
            body.results = [x.node for x in _joined(_region(body, region, inputs[1:]))]
    results = _paired(branch(inputs[0].value, bodies), len(token["regions"][0].graph.outputs))
    return {("final", at): x for at, x in enumerate(results)}


def _loop(token: Node, inputs: Sequence[Dual]) -> Results:
    (region,), (constants, carries, sequences) = token["regions"], loop_parts(token, inputs)
    count, is_scan = len(carries), token["length"] is not None

    def step(body: Body, before: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        history, tangents = _paired(before, count), iter(rows[len(sequences) :])
        own = [Dual(row, None if x.tangent is None else next(tangents)) for row, x in zip(rows, sequences)]
        outputs = _region(body, region, [*constants, *history, *own])
        return _joined(outputs[:count]), _joined(history + outputs[count:]) if is_scan else []

    rows = [x.value for x in sequences] + [x.tangent for x in sequences if x.tangent is not None]
    finals, stacks = loop(step, _joined(carries), rows, token["length"], token["reverse"], token["most"])
    results: Results = {("final", at): x for at, x in enumerate(_paired(finals, count))}
    for at, stack in enumerate(_paired(stacks, len(region.graph.outputs) * is_scan)):
        results[("history", at) if at < count else ("stack", at - count)] = stack
    return results
