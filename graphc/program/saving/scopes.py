"""A scope is a program's own graph, or one body of a loop or a branch. A file's node may stand in several."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from graphc.ir.control import RESULT_OF, SIZE, dims_of, is_step, walk_with_sizes
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import AFTER, ARGUMENT, EFFECT, LEAF, PARAMETER
from graphc.program.saving.fields import expect
from graphc.symbolic import Dim


def _in_order(roots: Sequence[Node], sizes: Sequence[Node]) -> list[Node]:
    """Each node after its inputs, and after the sizes that it uses."""
    expect(all(node.op is SIZE for node in sizes), "a list of sizes holds another op")
    defined = {node["dim"]: node for node in sizes}
    expect(len(defined) == len(sizes), "a size is defined twice")
    if not sizes:
        return walk(roots)
    order, done = walk_with_sizes([*roots, *sizes], defined.get), set[Node]()
    for node in order:
        needs = *node.inputs, *filter(None, map(defined.get, dims_of(node)))
        expect(done.issuperset(needs), "a size depends on itself")
        done.add(node)
    return order


def _nodes(roots: Sequence[Node], sizes: Sequence[Node], arguments: Collection[Node]) -> list[Node]:
    order = _in_order(roots, sizes)
    for value in (*roots, *(x for node in order if node.op is not RESULT_OF for x in node.inputs)):
        expect(not is_step(value), "a loop, a branch or a size is used as a value")
    for node in order:
        expect(node.op is not PARAMETER, "a parameter stands outside its modifier")
        expect(node.op is not ARGUMENT or node in arguments, "an argument stands outside its body")
    return order


def body_nodes(arguments: Sequence[Node], outputs: Sequence[Node], sizes: Sequence[Node]) -> list[Node]:
    """Raises unless the body is closed."""
    order = _nodes(outputs, sizes, set(arguments))
    expect(all(node.op not in (LEAF, EFFECT, AFTER) for node in order), "a body holds a leaf or an effect")
    return order


def program_nodes(roots: Sequence[Node], sizes: Sequence[Node], from_data: Collection[Dim]) -> list[Node]:
    """Raises unless it defines the sizes from data that it uses, and no call can give them a value too."""
    order, defined = _nodes(roots, sizes, ()), {node["dim"] for node in sizes}
    for node in order if from_data else ():
        used = dims_of(node).intersection(from_data)
        expect(node.op is not LEAF or not used, "an input's shape has a size from data")
        expect(used <= defined, "a size from data is used where nothing defines it")
    names = [node["storage"].name for node in order if node.op is LEAF and node["storage"].name]
    expect(len(set(names)) == len(names), "two inputs have one name")
    return order
