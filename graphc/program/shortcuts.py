"""A small graph like one that has run before, over other leaves, goes straight to that one's kernels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from graphc.backends.interface import Argument, Device, Repeater
from graphc.ir.node import Node
from graphc.ir.sources import LEAF
from graphc.runtime.runner import Runner
from graphc.tensors.storage import HOST

_MOST_NODES, _KEPT = 32, 256
# By outline: what to run, and each argument's place among the nodes. Neither holds any data.
_known: dict[Hashable, tuple[Repeater, list[int]]] = {}


class Outline:
    """A graph without its leaves' values. It has no `key` if it is large, or reads more than plain data."""

    __slots__ = ("key", "nodes")

    def __init__(self, roots: Sequence[Node], device: Device, optimize: bool) -> None:
        self.key: Hashable = None
        self.nodes = nodes = list(dict.fromkeys(roots))
        places = {node: at for at, node in enumerate(nodes)}
        parts: list[object] = [device, optimize, *map(places.get, roots)]
        for node in nodes:  # it grows meanwhile
            if node.op is LEAF:
                storage = node.attributes["storage"]
                if storage.contents is None or storage.name or storage.random:
                    return
                parts += node.op, node.shape, node.dtype
                continue
            parts += node.op, *node.attributes.items()
            for source in node.inputs:
                parts.append(at := places.setdefault(source, len(nodes)))
                if at == len(nodes):
                    nodes.append(source)
            if len(nodes) > _MOST_NODES:
                return
        self.key = tuple(parts)

    def run(self) -> list[Any] | None:
        if (found := _known.get(self.key)) is None:
            return None
        repeat, places = found
        return repeat([self.nodes[at].attributes["storage"].contents.on(HOST) for at in places])

    def remember(self, runner: Runner) -> None:
        """After a run. A graph whose numbers were lifted has leaves of its own, which no later one has."""
        leaves = runner.trace.leaves
        if self.key is None or (sized := runner.bare_run()) is None or not set(leaves) <= set(self.nodes):
            return
        if len(_known) >= _KEPT:
            _known.clear()
        held = runner.compilation.executable.hold([None] * len(leaves))
        expected = [Argument(at, tuple(map(int, x.shape)), x.dtype) for at, x in enumerate(leaves)]
        _known[self.key] = sized.repeater(held, expected), list(map(self.nodes.index, leaves))
