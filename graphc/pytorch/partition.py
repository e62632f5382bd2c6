"""From an ATen graph to one that calls programs. PyTorch keeps what graphc lacks, and views of results."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable

import torch
from torch.fx import Node

from graphc.importing.refusals import UnsupportedError
from graphc.pytorch.examples import example_of, formula_of, is_dense, is_number
from graphc.pytorch.interpreter import is_arithmetic
from graphc.pytorch.segments import Compiled, Segment, Source, Surroundings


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


def _rearranges(view: Node, base: Node) -> bool:
    own, whole = example_of(view), example_of(base)
    return is_dense(own) and formula_of(own.numel()) == formula_of(whole.numel())


class Partition:
    def __init__(self, around: Surroundings, is_training: bool) -> None:
        self._around, self._graph, self._is_training = around, around.module.graph, is_training
        self._steps: list[Segment | Node] = [Segment(around)]
        self._segment_of: dict[Node, Segment] = {}
        self._needed: set[Node] = set()  # by PyTorch, or by a later segment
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

    def _earlier_source(self, node: Node) -> Source | None:
        """Of a number, so that no program gives a tensor only for its size."""
        source = self._around.sources.get(formula_of(example_of(node))) if is_arithmetic(node) else None
        return source if source and source.node < node else None

    def _need(self, nodes: Iterable[Node]) -> None:
        waiting = list(nodes)
        while waiting:
            if (node := waiting.pop()) not in self._needed:
                self._needed.add(node)
                if source := self._earlier_source(node):
                    waiting.append(source.node)
                elif node not in self._segment_of or is_number(node):
                    waiting += node.all_input_nodes

    def _results(self, segment: Segment) -> list[Node]:
        """The members that its program gives. PyTorch makes the other needed ones from those, as views."""
        remade: set[Node] = set()
        while True:
            wanted = [
                x for x in segment.members if x in self._needed and not is_number(x) and x not in remade
            ]
            sharing = Counter(map(_base_of, [*wanted, *remade]))
            views = [x for x in wanted if _viewed(x) and self._is_remade(x, sharing[_base_of(x)] > 1)]
            if not views:
                return wanted
            remade.update(views)
            self._need(source for view in views for source in view.all_input_nodes)

    def _is_remade(self, view: Node, is_shared: bool) -> bool:
        """A program writes a view that is alone more cheaply, but then the rest of its memory is missing."""
        base, own = _base_of(view), self._segment_of[view].members
        if base not in own or not isinstance(example_of(view), torch.Tensor):
            return True
        if is_shared or not is_dense(example_of(base)):
            return is_dense(example_of(base))
        is_stretched = any(isinstance(step, int) and not step for step in example_of(view).stride())
        is_only_returned = not self._is_training and all(x.op == "output" or x in own for x in view.users)
        return not _rearranges(view, base) and (is_stretched or not is_only_returned)

    def module(self) -> torch.fx.GraphModule:
        calls: dict[Segment, Compiled] = {}
        self._need([self._graph.output_node()])
        for step in reversed(self._steps):
            if not isinstance(step, Segment):
                self._need([step])
            elif (results := self._results(step)) or step.asserts:
                own = calls[step] = step.compiled(results)
                self._need([*own.weights, *own.inputs, *(source.node for source in own.dims)])
        return self._written(calls)

    def _written(self, calls: dict[Segment, Compiled]) -> torch.fx.GraphModule:
        graph = torch.fx.Graph()
        made = {node: graph.node_copy(node) for node in self._graph.find_nodes(op="placeholder")}

        def value(node: Node) -> Node:
            if node not in made:
                assert node not in self._segment_of or is_number(node) or _viewed(node), node
                source = self._earlier_source(node)
                made[node] = number(source) if source else graph.node_copy(node, value)
            return made[node]

        def number(source: Source) -> Node:
            x = value(source.node)
            return x if source.axis is None else graph.call_method("size", (x, source.axis))

        for step in self._steps:
            if not isinstance(step, Segment):
                value(step)
            elif own := calls.get(step):
                arguments = [*map(value, own.weights)], [*map(value, own.inputs)], [*map(number, own.dims)]
                returned = graph.call_function(own.call, arguments)
                for at, node in enumerate(own.results):
                    made[node] = graph.call_function(operator.getitem, (returned, at))
        value(self._graph.output_node())
        return torch.fx.GraphModule(self._around.module, graph)
