"""A program's definition as a JSON document, and the leaves' values that go with it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.errors import UsageError
from graphc.ir.control import DEFINITIONS, SIZE, Control, Region, deep_walk
from graphc.ir.dtypes import is_complex
from graphc.ir.forms import Kind
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node, Origin
from graphc.ir.origins import Origins
from graphc.ir.sources import LEAF
from graphc.ir.structured import Composite
from graphc.program.definition import Definition
from graphc.program.saving.fields import ERRORS
from graphc.program.saving.formulas import FormulaWriter, Guard
from graphc.symbolic import Dim, Requirement
from graphc.tensors.blocks import DECODE_BLOCKS
from graphc.tensors.cumulative import RUNNING
from graphc.tensors.encodings import ENCODED
from graphc.tensors.fourier import FOURIER
from graphc.tensors.quantized import ROUND_TO_BYTES
from graphc.tensors.storage import Storage

_NEWER_OPS = (FOURIER, DECODE_BLOCKS, ROUND_TO_BYTES, ENCODED, RUNNING)  # than version 1
_ERROR_NAMES = {error: name for name, error in ERRORS.items()}


def _held_by(node: Node) -> list[Node]:
    return [value for value in node.attributes.values() if isinstance(value, Node)]


def _with_held_graphs(known: Origins, roots: Sequence[Node]) -> Origins:
    """A graph in an attribute has the line of the first node that holds it."""
    origins = Origins(known)
    for node in deep_walk(roots):
        for step in walk(_held_by(node)):
            origins.setdefault(step, origins.of(node))
    return origins


class _Writer:
    def __init__(self, from_data: Mapping[Dim, str], keeps_hints: bool) -> None:
        self.formulas, self._keeps_hints = FormulaWriter(from_data), keeps_hints
        self.places: dict[Origin, int] = {}
        self.nodes: list[Any] = []
        self.numbers: dict[Node, int] = {}
        self.storages: dict[str, Storage] = {}
        self._bodies: dict[Node, Node] = {}  # what is written in a node's place
        self._encoders: dict[Kind, Callable[[Any], Any]] = {
            "flag": bool,
            "count": int,
            "counts": lambda counts: list(map(int, counts)),
            "bits": int,
            "real": float,
            "text": str,
            "texts": list,
            "places": lambda origins: [self.places.setdefault(x, len(self.places)) for x in origins],
            "dtype": str,
            "size": self.formulas.size,
            "sizes": lambda sizes: list(map(self.formulas.size, sizes)),
            "optional size": lambda size: None if size is None else self.formulas.size(size),
            "regions": lambda regions: list(map(self._region, regions)),
            "node": self.numbers.__getitem__,
            "storage": self._storage,
            "requirement": self._requirement,
        }

    def add(self, roots: Sequence[Node]) -> None:
        for node in postorder(roots, self._needs):
            if node in self._bodies:
                self.numbers[node] = self.numbers[self._bodies[node]]
                continue
            assert node.op.saved
            kinds, hints = node.op.saved.attributes, node.op.saved.hints
            attributes = {
                name: value if name in hints else self._encoders[kinds[name]](value)
                for name, value in node.attributes.items()
                if self._keeps_hints or name not in hints
            }
            inputs = [self.numbers[source] for source in node.inputs]
            self.numbers[node] = len(self.nodes)
            place = self.places.setdefault(node.origin, len(self.places))
            self.nodes.append([node.op.name, inputs, attributes, place])

    def _needs(self, node: Node) -> Sequence[Node]:
        if isinstance(node.attributes.get("requirement"), Guard):
            return [self._bodies.setdefault(node, node.inputs[0])]
        if isinstance(node.op, Control):
            return [*node.inputs, *(x for own in node["regions"] for x in (*own.arguments, *own.graph.roots))]
        if node.op.saved:
            return [*node.inputs, *_held_by(node)]
        if not isinstance(node.op, Composite):
            raise UsageError(f"save: the format has no op {node.op.name!r}{node.place}")
        return [self._bodies.setdefault(node, node.op.body(node))]

    def _region(self, region: Region) -> Any:
        parts = {"arguments": region.arguments, "outputs": region.graph.outputs, "sizes": region.graph.sizes}
        return {name: [self.numbers[node] for node in nodes] for name, nodes in parts.items()}

    def _storage(self, storage: Storage) -> Any:
        self.storages[str(len(self.nodes))] = storage
        return {"name": storage.name, "random": storage.random}

    def _requirement(self, fact: Requirement) -> Any:
        left, right = map(self.formulas.size, (fact.left, fact.right))
        return [left, fact.relation, right, self.formulas.message(fact.complaint), _ERROR_NAMES[fact.error]]


def _structure(outputs: Any) -> Any:
    if isinstance(outputs, int):
        return outputs
    if not isinstance(outputs, dict):
        kind, items = type(outputs), list(map(_structure, outputs))
        if hasattr(kind, "_fields"):
            return {"named_tuple": [kind.__name__, list(kind._fields), items]}
        return {"list" if isinstance(outputs, list) else "tuple": items}
    if odd := [key for key in outputs if not isinstance(key, str | int)]:
        raise UsageError(f"save: the keys of a dict of outputs must be strings or integers, not {odd[0]!r}")
    return {"dict": [[key, _structure(item)] for key, item in outputs.items()]}


def document_of(definition: Definition) -> tuple[dict[str, Any], dict[str, Storage]]:
    """The document, and the leaves' storages under their nodes' numbers."""
    roots = [*definition.roots, *definition.updates]
    sizes = DEFINITIONS.sizes_under(roots)
    roots += sizes
    nodes = deep_walk(roots)
    is_newer = bool(sizes) or any(
        isinstance(node.op, Control) or node.op in _NEWER_OPS or is_complex(node.dtype) for node in nodes
    )
    writer = _Writer({node["dim"]: node["name"] for node in nodes if node.op is SIZE}, keeps_hints=is_newer)
    # Inputs come first, so that the reader makes them in their order.
    inputs = (node for node in walk(roots) if node.op is LEAF and node["storage"].name)
    in_order = [*sorted(inputs, key=lambda leaf: leaf["storage"].serial), *roots]
    _with_held_graphs(definition.origins, roots).following(writer.add, in_order)
    number = writer.numbers.__getitem__
    document = {
        "formulas": writer.formulas.table,
        # A file that is passed on should not tell how its author's disk is laid out.
        "places": [[os.path.basename(source).strip("<>"), line] for source, line in writer.places],
        "nodes": writer.nodes,
        "outputs": _structure(definition.assemble(map(number, definition.outputs))),
        "updates": [[number(leaf), number(new)] for leaf, new in definition.updates.items()],
    }
    if is_newer:
        document["sizes"] = list(map(number, sizes))
    return document, writer.storages
