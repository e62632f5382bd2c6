"""A scan's small products that need not wait for each other, as one large product before or after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace as changed

from graphc.ir import dtypes
from graphc.ir.control import LOOP, PLACEHOLDER, RESULT_OF, Control, Region, dims_of, loop_parts, result_of
from graphc.ir.elementwise import ADD, CAST
from graphc.ir.graph import Graph, replace, transform, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.structured import MATMUL
from graphc.ir.views import TRANSPOSE, Rearrangement
from graphc.passes.loops import pruned
from graphc.symbolic import Size, nominal, variables
from graphc.tensors.operands import wrap

_GROWTH = 8  # what is kept for all rounds may be this many times the sequences that the scan has anyway


class _Scan:
    """Its body stands over the constants themselves, so work on those can move out."""

    def __init__(self, token: Node) -> None:
        (region,), self._token = token["regions"], token
        self._constants, self._starts, sequences = loop_parts(token, token.inputs)
        self._count = 0
        own = [self._stand_in(x) for x in region.arguments[len(self._constants) :]]
        self._carries, rows = own[: len(self._starts)], own[len(self._starts) :]
        self._sequence_of = dict(zip(rows, sequences))
        self._graph = region.inlined([*self._constants, *own])
        self._local = set(self._graph.defined)
        self._room = _GROWTH * sum(row.size for row in rows)
        self._stacked: list[Node] = []

    def _stand_in(self, value: Node) -> Node:
        self._count += 1
        return PLACEHOLDER.like(value, serial=-self._count)

    def _order(self) -> list[Node]:
        return walk(self._graph.roots, stop=set(self._constants))

    def _fits(self, size: Size, spare: Size = 0) -> bool:
        return self._local.isdisjoint(variables(size)) and nominal(size) <= nominal(self._room + spare)

    def multiply_rows_first(self) -> bool:
        """`row @ steady` becomes a row of `sequence @ steady`."""
        steady, rows = set(self._constants), {}
        for node in self._order():
            if node.op is MATMUL and node.inputs[0] in self._sequence_of and node.inputs[1] in steady:
                if not node["batch"] and self._fits(node.size):
                    with on_behalf_of(node):
                        whole = MATMUL(self._sequence_of[node.inputs[0]], node.inputs[1], **node.attributes)
                        rows[node] = self._stand_in(node)
                    self._sequence_of[rows[node]] = whole
            elif (
                node.op is not PLACEHOLDER
                and not isinstance(node.op, Control)
                and steady.issuperset(node.inputs)
                and self._local.isdisjoint(dims_of(node))
            ):
                steady.add(node)
        self._graph = self._graph.with_roots(
            replace(self._graph.roots, {x: x for x in self._constants} | rows)
        )
        return bool(rows)

    def summed_products(self) -> dict[int, list[Node]]:
        """The carries that only add up a product, each with the chain from that product to its term."""
        roots, found = self._graph.roots, {}
        uses = Counter([*roots, *(source for node in self._order() for source in node.inputs)])
        for at, (carry, new) in enumerate(zip(self._carries, self._graph.outputs)):
            if new.op is not ADD or carry not in new.inputs or (uses[carry], uses[new]) != (1, 1):
                continue
            chain = [new.inputs[new.inputs[0] is carry]]
            while chain[0].op is CAST or isinstance(chain[0].op, Rearrangement):
                chain.insert(0, chain[0].inputs[0])
            if (product := chain[0]).op is not MATMUL or product["batch"]:
                continue
            is_linear = all(dtypes.is_float(x.dtype) and x not in self._constants for x in chain)
            if is_linear and self._fits(sum(side.size for side in product.inputs), product.size):
                found[at] = chain
                self._stacked += [
                    x for x in map(self._untransposed, product.inputs) if x not in self._sequence_of
                ]
        return found

    def stack_of(self, product: Node) -> int | None:
        """The number of a new stack that holds this product of an old one, if the rounds work it out."""
        (stack, right), outputs = product.inputs, self._graph.outputs[len(self._carries) :]
        row = outputs[stack["number"]]
        if (
            product["inner"] > len(row.shape)
            or (own := MATMUL(row, right, **product.attributes)) not in self._order()
        ):
            return None
        self._stacked.append(own)
        return len(outputs) + len(self._stacked) - 1

    def _untransposed(self, value: Node) -> Node:
        return value.inputs[0] if value.op is TRANSPOSE and value not in self._constants else value

    def token(self) -> Node:
        graph = changed(self._graph, outputs=(*self._graph.outputs, *self._stacked))
        region = Region.over([*self._constants, *self._carries, *self._sequence_of], graph)
        attributes = self._token.attributes | {"regions": (region,)}
        return LOOP(*self._constants, *self._starts, *self._sequence_of.values(), **attributes)

    def _of_all_rounds(self, token: Node, value: Node) -> Node:
        base, first = self._untransposed(value), len(self._graph.outputs) - len(self._carries)
        whole = self._sequence_of.get(base) or result_of(token, "stack", first + self._stacked.index(base))
        return (
            whole if base is value else wrap(whole).transpose((0, *(axis + 1 for axis in value["axes"]))).node
        )

    def final(self, token: Node, carry: int, chain: Sequence[Node]) -> Node:
        """The rounds become one more axis of the product's sum."""
        product, *views = chain
        with on_behalf_of(product):
            left, right = (self._of_all_rounds(token, side) for side in product.inputs)
            inner = product["inner"] + 1
            total = MATMUL(wrap(left).moveaxis(0, -inner).node, right, batch=0, inner=inner)
            for view in views:
                total = view.with_inputs((total,))
            return ADD(self._starts[carry], total)


def _with_kept_products(graph: Graph) -> Graph:
    """A gradient works its scan's products out again. The scan itself can keep them."""
    order, scans, kept = walk(graph.roots), dict[Node, _Scan](), dict[Node, tuple[Node, int]]()
    for node in order:
        if node.op is MATMUL and not node["batch"] and node.inputs[0].attributes.get("kind") == "stack":
            (token,) = node.inputs[0].inputs
            scan = scans.get(token) or _Scan(token)
            if (number := scan.stack_of(node)) is not None:
                scans[token], kept[node] = scan, (token, number)
    rebuilt: dict[Node, Node] = {}
    for node in order:
        with on_behalf_of(node):
            if node in kept:
                rebuilt[node] = result_of(rebuilt[kept[node][0]], "stack", kept[node][1])
            else:
                new = scans[node].token() if node in scans else node
                rebuilt[node] = new.with_inputs(tuple(map(rebuilt.__getitem__, node.inputs)))
    return graph.with_roots([rebuilt[root] for root in graph.roots])


def with_batched_products(graph: Graph) -> Graph:
    finals: dict[tuple[Node, int], Node] = {}

    def batched(node: Node) -> Node:
        if node.op is RESULT_OF and node["kind"] == "final":
            return finals.get((node.inputs[0], node["number"]), node)
        if node.op is not LOOP or node["length"] is None:
            return node
        scan = _Scan(node)
        has_changed, sums = scan.multiply_rows_first(), scan.summed_products()
        if not has_changed and not sums:
            return node
        with on_behalf_of(node):
            token = scan.token()
        finals.update(((token, at), scan.final(token, at, chain)) for at, chain in sums.items())
        return token

    return pruned(_with_kept_products(graph.with_roots(transform(graph.roots, batched))))
