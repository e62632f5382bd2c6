"""Changing the graph that a user holds, with its bodies and its sizes from data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace as changed

from graphc.control.regions import placeholder
from graphc.errors import UsageError
from graphc.ir.control import BRANCH, DEFINITIONS, LOOP, SIZE, Region, dims_of, walk_with_sizes
from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import AFTER, EFFECT, LEAF
from graphc.passes.renaming import Renamer
from graphc.symbolic import Dim, Size

Change = Callable[[Node], Node]


def deep_transform(
    roots: Sequence[Node],
    change: Change,
    final: Collection[Node] = (),
    size_of: Callable[[Dim], Node | None] = DEFINITIONS.size_of,
    names: Mapping[Dim, Size] | None = None,
    into_bodies: bool = True,
) -> list[Node]:
    """`transform`, down to the `final` nodes, with `names` for some dims.

    A size whose data has changed becomes a new dim.
    """
    done, names = {node: node for node in final}, dict(names or {})
    settled = set[Dim]().union(*map(dims_of, final))

    def own_size(variable: Dim) -> Node | None:
        return None if variable in settled else size_of(variable)

    order = (
        walk_with_sizes(roots, own_size, done.__contains__) if DEFINITIONS.exist else walk(roots, stop=final)
    )
    for node in order:
        if node in done:
            continue
        inputs = tuple(map(done.__getitem__, node.inputs))
        with on_behalf_of(node):
            if names and not names.keys().isdisjoint(dims_of(node)):
                renamed = Renamer(names).renamed
                new = node.op(*inputs, **{name: renamed(x) for name, x in node.attributes.items()})
            else:
                new = node.with_inputs(inputs)
            if node.op is SIZE and new is not DEFINITIONS.size_of(node["dim"]) and size_of(node["dim"]):
                names[node["dim"]] = DEFINITIONS.dim_for(
                    inputs[0], new["name"], new["most"], origin=node.origin
                )
        done[node] = change(
            _with_changed_bodies(new, change) if into_bodies and new.op in (LOOP, BRANCH) else new
        )
    return [done[root] for root in roots]


def opened(region: Region, values: Sequence[Node]) -> list[Node]:
    """A body's outputs over these values, as if the user had built them outside it."""
    graph = region.inlined(values)
    return deep_transform(graph.outputs, lambda node: node, values, graph.defined.get)


def _changed_body(region: Region, stand_ins: Sequence[Node], change: Change) -> Graph:
    graph = region.inlined(stand_ins)
    # Its own sizes are among its roots, so they follow their data under the same dims.
    graph = graph.with_roots(deep_transform(graph.roots, change, size_of=lambda variable: None))
    known = region.dims.union(graph.defined)
    order = walk_with_sizes(graph.roots, lambda x: None if x in known else DEFINITIONS.size_of(x))
    return changed(graph, sizes=tuple(node for node in order if node.op is SIZE))


def _with_changed_bodies(token: Node, change: Change) -> Node:
    """Leaves that the change brings in become further arguments."""
    stand_ins = [placeholder(x.shape, x.dtype).node for x in token["regions"][0].arguments]
    graphs = [_changed_body(region, stand_ins, change) for region in token["regions"]]
    order = walk(root for graph in graphs for root in graph.roots)
    leaves = [node for node in order if node.op is LEAF]
    if any(node.op is EFFECT for node in order) or (
        token.op is LOOP and any(leaf["storage"].random for leaf in leaves)
    ):
        raise UsageError(f"a rule cannot bring random draws or a layer's statistics into a body{token.place}")
    if any(node.op is AFTER for node in order):
        raise UsageError(f"a rule cannot bring a print or a NaN check into a body{token.place}")
    attributes = token.attributes | {"regions": tuple(Region.over([*leaves, *stand_ins], x) for x in graphs)}
    with on_behalf_of(token):
        if token.op is LOOP:
            return LOOP(
                *leaves, *token.inputs, **attributes | {"constants": token["constants"] + len(leaves)}
            )
        return token.op(token.inputs[0], *leaves, *token.inputs[1:], **attributes)
