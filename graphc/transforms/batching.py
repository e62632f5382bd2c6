"""From a graph for one example to one for a batch. A batched value has a further first axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphc.control.branches import branch
from graphc.control.loops import loop
from graphc.control.regions import Body, placeholder
from graphc.errors import ShapeError, UsageError
from graphc.ir.control import (
    BRANCH,
    DEFINITIONS,
    HOST_CALL,
    LOOP,
    RESULT_OF,
    SIZE,
    Region,
    loop_parts,
    result_of,
    types_given,
    walk_with_sizes,
)
from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.host import HOST_FUNCTIONS
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import EFFECT, MARKERS, PARAMETER
from graphc.ir.structured import CUSTOM_GRADIENT, Composite
from graphc.symbolic import Size
from graphc.tensors import Tensor, maths
from graphc.tensors.operands import wrap
from graphc.transforms.batching_rules import Mapped, rule_for
from graphc.transforms.tracing import reopened

Results = dict[tuple[str, int], Mapped]  # of a loop or a branch, by kind and number


class _MoreCarries(Exception):
    """A round has made a batched value of a carry that was not one."""


def _per_example(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (like.ndim - 1))


class Batcher(NamedTuple):
    size: Size
    live: Tensor | None = None  # the examples whose results count, so that the others cannot fail

    def run(
        self,
        roots: Sequence[Node],
        given: Mapping[Node, Mapped],
        is_outside: Callable[[Node], bool] | None = None,
    ) -> list[Mapped]:
        def is_leaf(node: Node) -> bool:
            return node in given or bool(is_outside and node.op is not SIZE and is_outside(node))

        done, results = dict(given), dict[Node, Results]()
        for node in walk_with_sizes(roots, DEFINITIONS.size_of, is_leaf):
            if is_leaf(node):
                done.setdefault(node, Mapped(wrap(node), False))
                continue
            if node.op is RESULT_OF and node.inputs[0] in results:
                done[node] = results[node.inputs[0]][node["kind"], node["number"]]
                continue
            inputs = [done[source] for source in node.inputs]
            may_fail = self.live is not None and node.op in (CHECK_INDEX, LOOP, BRANCH, HOST_CALL)
            with on_behalf_of(node):
                if not may_fail and not any(x.is_batched for x in inputs) and node.op is not SIZE:
                    done[node] = Mapped(wrap(node.with_inputs(tuple(x.value.node for x in inputs))), False)
                elif node.op in (LOOP, BRANCH):
                    results[node] = (self._loop if node.op is LOOP else self._branch)(node, inputs)
                elif node.op is HOST_CALL:
                    results[node] = self._host_call(node, inputs)
                else:
                    done[node] = self._node(node, inputs)
        return [done[root] for root in roots]

    def _node(self, node: Node, inputs: list[Mapped]) -> Mapped:
        op, first = node.op, inputs[0]
        if op is SIZE:
            if first.value.node is not node.inputs[0]:
                raise ShapeError(
                    f"vmap: the size from {node['name']} may differ between the examples{node.place}; "
                    "use gc.where, or gc.scan over the examples"
                )
            return first
        if op is EFFECT and inputs[2].is_batched:
            raise UsageError(
                f"vmap: each example would write its own value to a layer's statistics{node.place}; "
                "call eval() on the layer, or give it the whole batch"
            )
        if op in MARKERS:
            return first._replace(value=wrap(op(*(x.value.node for x in inputs), **node.attributes)))
        if op is CHECK_INDEX and self.live is not None:
            index = first.whole(self.size)
            inputs = [Mapped(maths.where(_per_example(self.live, index), index, 0), True)]
        if op is CUSTOM_GRADIENT:
            tensors = (x.whole(self.size).node for x in inputs)
            return Mapped(wrap(op(*tensors, rule=_for_each(node["rule"]))), True)
        if rule := rule_for(node, inputs):
            return Mapped(rule(node, self.size, *inputs), True)
        if not isinstance(op, Composite):
            raise UsageError(f"vmap: {op.name} has no batching rule{node.place}")
        stand_ins = [PARAMETER.like(x, number=at) for at, x in enumerate(node.inputs)]
        return self.run([op.body(node.with_inputs(tuple(stand_ins)))], dict(zip(stand_ins, inputs)))[0]

    def _host_call(self, token: Node, inputs: list[Mapped]) -> Results:
        first, *others = (x.whole(self.size) for x in inputs)
        if self.live is not None:
            harmless = HOST_FUNCTIONS[token["function"]].harmless(first)
            first = maths.where(_per_example(self.live, first), first, harmless)
        call = HOST_CALL(first.node, *(x.node for x in others), **token.attributes)
        numbers = range(len(types_given(call)))
        return {("final", at): Mapped(wrap(result_of(call, "final", at)), True) for at in numbers}

    def _region(self, body: Body, region: Region, values: Sequence[Mapped]) -> list[Mapped]:
        own = [placeholder(x.value.shape[1:], x.value.dtype) if x.is_batched else x.value for x in values]
        nodes = [x.node for x in own]
        return self.run(reopened(body, region, nodes), dict(zip(nodes, values)))

    def _within(self, mask: Tensor) -> Batcher:
        return Batcher(self.size, mask if self.live is None else self.live & mask)

    def _branch(self, token: Node, inputs: list[Mapped]) -> Results:
        (condition, is_batched), *values = inputs
        bodies, sides = (Body(), Body()), []
        if is_batched:  # both sides run, and each example takes its own
            for region, mask in zip(token["regions"], (condition, ~condition)):
                sides.append([x.whole(self.size) for x in self._within(mask)._region(Body(), region, values)])
            chosen = (maths.where(_per_example(condition, a), a, b) for a, b in zip(*sides))
            return {("final", at): Mapped(x, True) for at, x in enumerate(chosen)}
        outputs = []
        for body, region in zip(bodies, token["regions"]):
            with body:
                outputs.append(self._region(body, region, values))
        flags = [a.is_batched or b.is_batched for a, b in zip(*outputs)]
        for body, own in zip(bodies, outputs):
            with body:
                body.results = [(x.whole(self.size) if flag else x.value).node for x, flag in zip(own, flags)]
        return {("final", at): Mapped(*x) for at, x in enumerate(zip(branch(condition, bodies), flags))}

    def _loop(self, token: Node, inputs: list[Mapped]) -> Results:
        constants, carries, sequences = loop_parts(token, inputs)
        flags = [x.is_batched for x in carries]
        while token["length"] is not None or not (flags[0] or self.live is not None):
            try:
                return self._shared_loop(token, constants, carries, sequences, flags)
            except _MoreCarries:
                continue
        return self._loop_until_all_end(token, constants, carries)

    def _shared_loop(
        self,
        token: Node,
        constants: list[Mapped],
        carries: list[Mapped],
        sequences: list[Mapped],
        flags: list[bool],
    ) -> Results:
        """Every example takes the same rounds. `flags` says which carries are batched, and may grow."""
        count, stacked = len(carries), list[Mapped]()

        def step(body: Body, before: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            history = list(map(Mapped, before, flags))
            own = [Mapped(row, x.is_batched) for row, x in zip(rows, sequences)]
            outputs = self._region(body, token["regions"][0], [*constants, *history, *own])
            if any(x.is_batched > flag for x, flag in zip(outputs, flags)):
                flags[:] = (x.is_batched or flag for x, flag in zip(outputs, flags))
                raise _MoreCarries
            stacked.extend([] if token["length"] is None else history + outputs[count:])
            after = [x.whole(self.size) if flag else x.value for x, flag in zip(outputs, flags)]
            return after, [x.value for x in stacked]

        starts = [x.whole(self.size) if flag else x.value for x, flag in zip(carries, flags)]
        rows = [x.value.swapaxes(0, 1) if x.is_batched else x.value for x in sequences]
        finals, stacks = loop(step, starts, rows, token["length"], token["reverse"], token["most"])
        results: Results = {("final", at): Mapped(*x) for at, x in enumerate(zip(finals, flags))}
        for at, (stack, (_, is_batched)) in enumerate(zip(stacks, stacked)):
            key = ("history", at) if at < count else ("stack", at - count)
            results[key] = Mapped(stack.swapaxes(0, 1) if is_batched else stack, is_batched)
        return results

    def _loop_until_all_end(self, token: Node, constants: list[Mapped], carries: list[Mapped]) -> Results:
        """An example whose condition is false keeps its carries."""

        def step(body: Body, before: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            going, own = before[1], [Mapped(x, True) for x in before[1:]]
            outputs = Batcher(self.size, going)._region(body, token["regions"][0], [*constants, *own])
            after = [
                maths.where(_per_example(going, old), x.value, old) for x, old in zip(outputs, before[1:])
            ]
            return [after[0].any(), *after], []

        starts = [x.whole(self.size) for x in carries]
        starts[0] = starts[0] if self.live is None else starts[0] & self.live
        finals, _ = loop(step, [starts[0].any(), *starts], most=token["most"])
        return {("final", at): Mapped(x, True) for at, x in enumerate(finals[1:])}


def _for_each(rule: Callable[..., Sequence[Tensor | None]]) -> Callable[..., list[Any]]:
    """A custom gradient's rule, on batches."""

    def mapped(*tensors: Tensor) -> list[Any]:
        size, examples = tensors[0].shape[0], [placeholder(x.shape[1:], x.dtype) for x in tensors]
        parts = rule(*examples)
        given = {example.node: Mapped(x, True) for example, x in zip(examples, tensors)}
        found = iter(Batcher(size).run([part.node for part in parts if part is not None], given))
        return [None if part is None else next(found).whole(size) for part in parts]

    return mapped
