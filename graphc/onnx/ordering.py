"""The order in which nodes run. ONNX asks for a topological one, but not every tool writes that."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import NodeProto

from graphc.errors import FormatError


def _reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in (item.g for item in node.attribute if item.HasField("g")):
        own = {item.name for item in graph.input} | {item.name for item in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)] + [item.name for item in graph.output]
        yield from (name for name in read if name not in own)


def in_order(nodes: Sequence[NodeProto], given: Container[str]) -> Sequence[NodeProto]:
    """Each node after those that it reads. Nodes that are all in order stay as they are."""
    writers = {name: at for at, node in enumerate(nodes) for name in node.output if name not in given}
    needs = {}
    for at, node in enumerate(nodes):
        needs[at] = [writers[name] for name in _reads(node) if name in writers]
        writers.update(dict.fromkeys(node.output, at))  # a name that is written twice means its last value
    if all(writer < at for at, needed in needs.items() for writer in needed):
        return nodes
    try:
        return [nodes[at] for at in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = [repr(nodes[at].name or next(filter(None, nodes[at].output))) for at in error.args[1]]
        raise FormatError(f"the nodes form a cycle: {' -> '.join(names):.400}") from None


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)
