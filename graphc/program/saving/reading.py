"""A document that nobody vouches for, as a definition that is as safe to run as one built in Python."""

from __future__ import annotations

import re
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphc.errors import FormatError, GraphcError
from graphc.ir import dtypes
from graphc.ir.control import DEFINITIONS, SIZE, Control, Region
from graphc.ir.dtypes import Array
from graphc.ir.forms import Kind
from graphc.ir.graph import Graph
from graphc.ir.node import OPS, Node
from graphc.ir.origins import Origins
from graphc.ir.sources import LEAF, REQUIRE, check_update
from graphc.passes.renaming import Renamer
from graphc.program.definition import Definition, define
from graphc.program.saving import fields, scopes
from graphc.program.saving.formulas import FormulaReader, Guard, arithmetic_facts, check_product
from graphc.symbolic import Dim, Fact, Requirement, Shape
from graphc.tensors.operands import wrap
from graphc.tensors.storage import Contents, Storage

_MOST_AXES = 64  # as NumPy
_MOST_NESTING = 32  # of outputs, and of bodies
_DTYPES = {str(dtype): dtype for dtype in dtypes.WITH_COMPLEX}


def _count(value: object) -> int:
    return fields.integer(value, range(2**63))


class _Reader:
    def __init__(self, document: Mapping[str, Any], arrays: Mapping[str, Array | Storage]) -> None:
        self._arrays, self._formulas = arrays, FormulaReader(document["formulas"])
        self._has_hints = "sizes" in document
        places = (fields.items(place, 2) for place in fields.items(document["places"]))
        # In brackets, as Python names source that is no file here: a report must not quote one of that name.
        self._places: list[Any] = [(f"<{fields.text(source)}>", _key(line)) for source, line in places]
        self._decoders: dict[Kind, Callable[[Any], Any]] = {
            "flag": lambda value: fields.typed(value, bool),
            "count": _count,
            "counts": lambda value: tuple(map(_count, fields.items(value))),
            "bits": lambda value: fields.integer(value, range(2**128)),
            "real": lambda value: fields.typed(value, float),
            "text": fields.text,
            "texts": lambda value: tuple(map(fields.text, fields.items(value))),
            "places": lambda value: tuple(fields.earlier(x, self._places) for x in fields.items(value)),
            "dtype": lambda value: fields.named(value, _DTYPES, "dtype"),
            "size": self._formulas.size,
            "sizes": self._sizes,
            "optional size": lambda value: None if value is None else self._formulas.size(value),
            "regions": lambda value: tuple(map(self._region, fields.items(value))),
            "node": self.node,
            "storage": self._storage,
            "requirement": self._requirement,
        }
        self.nodes: list[Node] = []
        self.origins = Origins()
        self.from_data = self._formulas.from_data
        self._guards: dict[Fact, Guard | None] = {}  # None for what holds at every size
        self._guards_of_formula: dict[Dim, list[Guard]] = {}
        self._guards_of_node: dict[Node, list[Guard]] = {}
        self._depths: dict[Region, int] = {}
        for entry in fields.items(document["nodes"]):
            try:
                self.nodes.append(self._next_node(entry))
            except GraphcError as error:
                raise FormatError(f"node {len(self.nodes)}: {error}") from None

    def node(self, value: object) -> Node:
        return fields.earlier(value, self.nodes)

    def listed(self, value: object) -> tuple[Node, ...]:
        return tuple(map(self.node, fields.items(value)))

    def _next_node(self, value: object) -> Node:
        name, sources, attributes, place = fields.items(value, 4)
        op = fields.named(name, OPS, "op")
        if op.saved is None:
            raise FormatError(f"there is no op {name!r}")
        counts, kinds = op.saved.inputs, op.saved.attributes
        inputs = self.listed(sources)
        fields.expect(len(inputs) in counts, f"{name} cannot take {len(inputs)} inputs")
        if self._has_hints:
            kinds = kinds | {
                hint: "flag" for hint in op.saved.hints if hint in fields.typed(attributes, dict)
            }
        decoded = {
            key: self._decoders[kinds[key]](item) for key, item in fields.record(attributes, kinds).items()
        }
        op.check(*inputs, **decoded)
        facts = list(op.bounds(*inputs, **decoded))
        node = op(*inputs, **decoded)
        self.origins[node] = fields.earlier(place, self._places)
        self._check_shape(node.shape)
        fields.expect(op is not SIZE or node["dim"] in self.from_data, "it defines a dim that calls give")
        guards = [guard for formula in node.formulas for guard in self._arithmetic_guards(formula)]
        guards += self._open(
            ((0, "<=", size) for size in node.shape), f"{name}: the shape {node.shape} has a negative size"
        )
        if facts and isinstance(op, Control):
            guards += self._open(facts, f"{name}: its length is negative or overflows")
        elif facts:
            guards += self._open(facts, f"{name}: {node.shape} does not fit in its input {inputs[0].shape}")
        self._guards_of_node[node] = guards
        return node

    def _open(self, facts: Iterable[Fact], complaint: str) -> list[Guard]:
        """Guards for those that hold only at some sizes."""
        guards = []
        for fact in facts:
            if fact not in self._guards:
                guard = Guard(*fact, complaint)
                self._guards[fact] = guard if guard.is_open() else None
            guards.append(self._guards[fact])
        return list(filter(None, guards))

    def _arithmetic_guards(self, formula: Dim) -> list[Guard]:
        if formula not in self._guards_of_formula:
            complaint = "a size's formula divides by 0 or overflows"
            self._guards_of_formula[formula] = self._open(arithmetic_facts(formula), complaint)
        return self._guards_of_formula[formula]

    def guarded(self, roots: Sequence[Node], scope: Iterable[Node]) -> tuple[Node, ...]:
        """On the last root, so that the author's own requirements, which say more, are checked first.

        Each scope has its own, so a branch that is not taken cannot fail.
        """
        guarded = list(roots)
        guards = dict.fromkeys(guard for node in scope for guard in self._guards_of_node[node])
        for guard in guards if roots else ():
            guarded[-1] = REQUIRE(guarded[-1], requirement=guard)
        return tuple(guarded)

    def _region(self, value: object) -> Region:
        parts = fields.record(value, names := ["arguments", "outputs", "sizes"])
        arguments, outputs, sizes = (self.listed(parts[name]) for name in names)
        scope = scopes.body_nodes(arguments, outputs, sizes)
        inner = (region for node in scope if isinstance(node.op, Control) for region in node["regions"])
        depth = 1 + max(map(self._depths.__getitem__, inner), default=0)
        fields.expect(depth <= _MOST_NESTING, f"loops and branches nest more than {_MOST_NESTING} deep")
        # Passes move work across a body's edge, so no dim may have one value inside it and another outside.
        own = {size["dim"]: DEFINITIONS.new_dim(self.from_data[size["dim"]]) for size in sizes}
        region = Region(arguments, Graph(self.guarded(outputs, scope), sizes=sizes))
        if own:
            region = self.origins.following(Renamer(own).renamed, region)
        self._depths[region] = depth
        return region

    def _check_shape(self, shape: Shape) -> Shape:
        fields.expect(len(shape) <= _MOST_AXES, f"a shape has more than {_MOST_AXES} axes")
        check_product(shape)
        return shape

    def _sizes(self, value: object) -> Shape:
        return self._check_shape(tuple(map(self._formulas.size, fields.items(value))))

    def _storage(self, value: object) -> Storage:
        """A leaf's array has the leaf's number, so no two leaves share one."""
        stored, array = fields.record(value, ["name", "random"]), self._arrays.get(str(len(self.nodes)))
        if isinstance(array, Storage):  # from a copy of a program
            return array
        if array is not None and array.dtype == dtypes.bool_:
            fields.expect(array.view(dtypes.uint8).max(initial=0) <= 1, "a bool is neither 0 nor 1")
        return Storage(
            None if array is None else Contents(array),
            name=None if stored["name"] is None else fields.text(stored["name"]),
            random=fields.typed(stored["random"], bool),
        )

    def _requirement(self, value: object) -> Requirement:
        left, relation, right, complaint, error = fields.items(value, 5)
        fields.expect(relation in ("==", "<="), "a requirement's relation is unknown")
        fact = self._formulas.size(left), relation, self._formulas.size(right)
        raised = fields.named(error, fields.ERRORS, "kind of error")
        return Requirement(*fact, self._formulas.message(complaint), raised)

    def structure(self, value: object, depth: int = 0) -> Any:
        """The outputs as tensors, in their tuples, lists and dicts."""
        if not isinstance(value, dict):
            return wrap(self.node(value))
        fields.expect(
            depth < _MOST_NESTING and len(value) == 1, "the outputs are malformed, or nested too deeply"
        )
        ((kind, items),) = value.items()
        if kind == "dict":
            pairs = (fields.items(pair, 2) for pair in fields.items(items))
            return {_key(key): self.structure(item, depth + 1) for key, item in pairs}
        if kind == "named_tuple":
            title, names, items = fields.items(items, 3)
            build = _named_tuple(title, fields.items(names, len(fields.items(items))))
        else:
            build = fields.named(kind, {"tuple": tuple, "list": list}, "kind of output")
        return build(self.structure(item, depth + 1) for item in fields.items(items))


def _key(value: object) -> str | int:
    return value if isinstance(value, int) else fields.text(value)


def _named_tuple(title: object, names: list[object]) -> Callable[[Iterable[Any]], Any]:
    """`namedtuple` writes its names into source, so only plain words reach it. Others go by position."""
    words = [
        name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else "_" for name in map(fields.text, names)
    ]
    kind: Any = namedtuple("Outputs", words, rename=True)  # type: ignore[misc]
    kind.__name__ = kind.__qualname__ = fields.text(title).replace("\0", "")
    return kind._make


def definition_of(
    document: Mapping[str, Any],
    arrays: Mapping[str, Array | Storage],
    storages: dict[str, Storage] | None = None,
) -> Definition:
    """Raises a `GraphcError` for whatever is wrong with it. `storages` gains the leaves', by number."""
    reader = _Reader(document, arrays)
    if storages is not None:
        storages |= {str(at): node["storage"] for at, node in enumerate(reader.nodes) if node.op is LEAF}
    updates = [tuple(map(reader.node, fields.items(pair, 2))) for pair in fields.items(document["updates"])]
    for leaf, new in updates:
        check_update(leaf, new)
    definition = define(
        reader.structure(document["outputs"]), {wrap(leaf): wrap(new) for leaf, new in updates}
    )
    sizes = reader.listed(document.get("sizes", []))
    scope = scopes.program_nodes([*definition.roots, *definition.updates], sizes, reader.from_data)
    for size in sizes:
        DEFINITIONS.define(size, reader.origins[size])
    return replace(definition, origins=reader.origins).with_roots(reader.guarded(definition.roots, scope))
