"""From an ATen graph to one that calls programs. PyTorch keeps what graphc lacks, and views of results."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from graphc.importing.refusals import UnsupportedError
from graphc.pytorch.examples import example_of, is_dense, is_number
from graphc.pytorch.interpreter import is_arithmetic
from graphc.pytorch.segments import Segment, Source, Surroundings


def _viewed(node: Node) -> Node | None:
    """The node whose memory this one shares."""
    if node.target is operator.getitem:
        return node.args[0] if _viewed(node.args[0]) else None
    is_view = isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
    return node.args[0] if is_view or node.target is torch.ops.aten._unsafe_view.default else None


def _base_of(node: Node) -> Node:
    while viewed := _viewed(node):
        node = viewed
    return node


class Partition:
    def __init__(self, around: Surroundings, is_training: bool) -> None:
        self._around, self._graph, self._is_training = around, around.module.graph, is_training
        self._steps: list[Segment | Node] = [Segment(around)]
        self._segment_of: dict[Node, Segment] = {}
        self.refusals: list[tuple[Node, UnsupportedError]] = []
        for node in self._graph.nodes:
            if node.op == "call_function" and not is_arithmetic(node):
                self._place(node)
            if node not in self._segment_of or node.meta.get("unbacked_bindings") or not node.all_input_nodes:
                around.note_symbols_of(node)

    def _place(self, node: Node) -> None:
        if node.target is operator.getitem:
            segment = self._segment_of.get(node.args[0])
        else:
            if not isinstance(self._steps[-1], Segment):
                self._steps.append(Segment(self._around))
            segment = self._steps[-1]
        try:
            if segment:
                segment.add(node)
                self._segment_of[node] = segment
        except UnsupportedError as error:
            self.refusals.append((node, error))
            self._steps.append(node)

    def _results(self, segment: Segment, needed: set[Node]) -> list[Node]:
        """The members that its program gives. PyTorch makes the other needed ones from those, as views."""
        wanted = [node for node in segment.members if node in needed]
        sharing = Counter(map(_base_of, wanted))
        for node in wanted:
            base = _base_of(node)
            if base is not node and base in segment.members and is_dense(example_of(base)):
                # A program writes a view that is alone more cheaply than all that it is a view of.
                is_plain = is_dense(example_of(node)) or self._is_only_returned(node)
                if sharing[base] > 1 or not is_plain:
                    needed.add(base)
        return [
            node
            for node in segment.members
            if node in needed
            and not is_number(node)
            and (
                (base := _base_of(node)) is node or (base in segment.members and not _is_remade(base, needed))
            )
        ]

    def _is_only_returned(self, node: Node) -> bool:
        """Then no op depends on its strides."""
        is_stretched = any(isinstance(step, int) and not step for step in example_of(node).stride())
        own = self._segment_of[node].members
        return not (self._is_training or is_stretched) and all(
            x.op == "output" or x in own for x in node.users
        )

    def module(self) -> torch.fx.GraphModule:
        needed: set[Node] = set()
        calls: dict[Segment, tuple[Any, ...]] = {}

        def need(nodes: Iterable[Node]) -> None:
            waiting = list(nodes)
            while waiting:
                if (node := waiting.pop()) not in needed:
                    needed.add(node)
                    if node not in self._segment_of or is_number(node):
                        waiting += node.all_input_nodes

        need([self._graph.output_node()])
        for step in reversed(self._steps):
            if not isinstance(step, Segment):
                need([step])
                continue
            results = self._results(step, needed)
            need(
                base for x in list(needed) if x in step.members and (base := _base_of(x)) not in step.members
            )
            if results or step.asserts:
                calls[step] = results, *step.compiled(results)
                _, _, weights, inputs, sources = calls[step]
                need([*weights, *inputs, *(source.node for source in sources)])
        return self._written(calls)

    def _written(self, calls: dict[Segment, tuple[Any, ...]]) -> torch.fx.GraphModule:
        graph = torch.fx.Graph()
        made = {node: graph.node_copy(node) for node in self._graph.find_nodes(op="placeholder")}

        def value(node: Node) -> Node:
            if node not in made:
                made[node] = graph.node_copy(node, value)
            return made[node]

        def number(source: Source) -> Node:
            x = value(source.node)
            return x if source.axis is None else graph.call_method("size", (x, source.axis))

        for step in self._steps:
            if not isinstance(step, Segment):
                value(step)
            elif step in calls:
                results, call, weights, inputs, sources = calls[step]
                arguments = [*map(value, weights)], [*map(value, inputs)], [*map(number, sources)]
                returned = graph.call_function(call, arguments)
                for at, node in enumerate(results):
                    made[node] = graph.call_function(operator.getitem, (returned, at))
        value(self._graph.output_node())
        return torch.fx.GraphModule(self._around.module, graph)


def _is_remade(base: Node, needed: set[Node]) -> bool:
    return base in needed and is_dense(example_of(base))
