"""Sizes from data get their names from their order, so that equal programs are equal graphs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from graphc.ir.control import SIZE, Region, deep_walk
from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.symbolic import Dim, Requirement, Size, dim, substitute


class Renamer:
    def __init__(self, names: Mapping[Dim, Size], done: Mapping[Node, Node] | None = None) -> None:
        self._names, self._nodes = names, dict(done or {})
        self._texts = {str(old): str(new) for old, new in names.items()}

    def _node(self, root: Node) -> Node:
        for node in walk([root], stop=self._nodes):
            if node not in self._nodes:
                attributes = {name: self.renamed(value) for name, value in node.attributes.items()}
                with on_behalf_of(node):
                    self._nodes[node] = node.op(*map(self._nodes.__getitem__, node.inputs), **attributes)
        return self._nodes[root]

    def renamed(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, Dim):
            return substitute(value, self._names)
        if isinstance(value, str):
            return re.sub(r"\w+@\d+", lambda name: self._texts.get(name[0], name[0]), value)
        if isinstance(value, Graph | Region | Requirement):
            return replace(value, **{x.name: self.renamed(getattr(value, x.name)) for x in fields(value)})
        return tuple(map(self.renamed, value)) if type(value) is tuple else value


def with_plain_names(graph: Graph) -> Graph:
    sizes = {node["dim"]: node["name"] for node in deep_walk(graph.roots) if node.op is SIZE}
    names: dict[Dim, Size] = {old: dim(f"{name}#{at}") for at, (old, name) in enumerate(sizes.items())}
    return Renamer(names).renamed(graph) if names else graph
