"""Walking and rebuilding graphs, without recursion: a graph may be 100,000 nodes deep."""

from __future__ import annotations

import gc
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from threading import get_ident
from typing import TypeVar

from graphc.ir.node import Node, Op, on_behalf_of
from graphc.symbolic import Dim, Requirement
from graphc.system import forks

Item = TypeVar("Item", bound=Hashable)
_inputs_of = attrgetter("inputs")


# What a check gives when every index is in range.
NO_FAULT = -(2**63)


@dataclass(frozen=True)
class Graph:
    """Everything that one run computes, over numbered arguments. Equal structures are equal graphs."""

    outputs: tuple[Node, ...]
    updates: tuple[Node, ...] = ()  # new values for the arguments in `updated`
    updated: tuple[int, ...] = ()
    checks: tuple[Node, ...] = ()  # int64 scalars: an index that is out of range, or NO_FAULT
    sizes: tuple[Node, ...] = ()  # the `SIZE` nodes that define its dims from data
    # Those that a call cannot check before it starts, each with the place that made it.
    requirements: tuple[tuple[Requirement, str], ...] = ()

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.outputs + self.updates + self.checks + self.sizes

    @property
    def defined(self) -> dict[Dim, Node]:
        """Its dims from data, each with its `SIZE` node."""
        return {size["dim"]: size for size in self.sizes}

    def with_roots(self, roots: Sequence[Node]) -> Graph:
        first, second = len(self.outputs), len(self.outputs) + len(self.updates)
        third = second + len(self.checks)
        outputs, updates, checks, sizes = (
            tuple(roots[a:b]) for a, b in pairwise((0, first, second, third, None))
        )
        return Graph(outputs, updates, self.updated, checks, sizes, self.requirements)


def postorder(roots: Iterable[Item], needs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Everything that `roots` need, each after its own needs, depth first."""
    order: list[Item] = []
    seen: set[Item] = set()
    path: list[Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def walk(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The nodes under `roots`, inputs first. Nodes in `stop` are listed, but not what is under them."""
    return postorder(roots, (lambda node: () if node in stop else node.inputs) if stop else _inputs_of)


def transform(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Rebuild the graph from its leaves up. `change` sees each node with its inputs already changed."""
    changed: dict[Node, Node] = {}
    for node in walk(roots):
        changed[node] = change(node.with_inputs(tuple(map(changed.__getitem__, node.inputs))))
    return [changed[root] for root in roots]


def rebuild(roots: Sequence[Node], op: Op, change: Callable[[Node, Node], Node]) -> list[Node]:
    """`transform`, for a `change` that takes each node of `op` both as it was and with its inputs changed."""
    changed: dict[Node, Node] = {}
    for node in walk(roots):
        changed[node] = node.with_inputs(tuple(map(changed.__getitem__, node.inputs)))
        if node.op is op:
            with on_behalf_of(node):
                changed[node] = change(node, changed[node])
    return [changed[root] for root in roots]


def replace(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The graph with some nodes swapped for others of the same shape and dtype."""
    changed: dict[Node, Node] = {}
    for node in walk(roots, stop=replacements):
        changed[node] = replacements.get(node) or node.with_inputs(tuple(changed[x] for x in node.inputs))
    return [changed[root] for root in roots]


def readers(order: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the nodes that take it as an input, each once."""
    found: dict[Node, list[Node]] = {node: [] for node in order}
    for node in order:
        for source in dict.fromkeys(node.inputs):
            found[source].append(node)
    return found


_paused_by: set[int] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work on a whole graph. Python's cycle collector would go through all its nodes again and again."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            _paused_by.add(get_ident())
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
            _paused_by.discard(get_ident())


def _resume_collector() -> None:
    """A forked child has none of the threads that would have."""
    if _paused_by:
        gc.enable()
        _paused_by.clear()


forks.in_child(_resume_collector)
