"""Sizes in a file: an integer, or `{"formula": n}` for entry n of a table of formulas."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from graphc.ir.checks import in_int64, not_zero
from graphc.ir.control import DEFINITIONS
from graphc.ir.graph import postorder
from graphc.program.saving import fields
from graphc.symbolic import Dim, Fact, Requirement, Size, dim, product
from graphc.symbolic.evaluation import ON_FORMULAS
from graphc.symbolic.polynomial import collect, terms_of

# A few bytes can spell a formula that takes for ever to multiply out, or too many frames to evaluate.
_MOST_TERMS, _MOST_BITS, _MOST_DEPTH = 1024, 4096, 100
# A size from data has a serial in its name, which means nothing to another process. A file's messages have
# the formula's number in its place.
_FROM_DATA = re.compile(r"\w+@\d+")


class Guard(Requirement):
    """A fact that the reader has worked out. It is never written, since every reader does that anew."""


def _parts(formula: Dim) -> list[Dim]:
    if formula.atom:
        return [part for part in formula.atom.args if isinstance(part, Dim)]
    return [atom.size for atom in formula.atoms]


def arithmetic_facts(formula: Dim) -> Iterator[Fact]:
    """Those with which a kernel's 64-bit arithmetic agrees with Python's."""
    for part in postorder([formula], _parts):
        if part.atom and not part.atom.is_variable:
            left, right = part.atom.args
            yield from (*in_int64(left), *in_int64(right))
            if part.atom.op in ("//", "%"):
                yield not_zero(right)


class FormulaWriter:
    def __init__(self, from_data: Mapping[Dim, str]) -> None:
        """`from_data` names the op that made each size from data."""
        self._from_data, self._by_name = from_data, {str(size): size for size in from_data}
        self.table: list[Any] = []
        self._numbers: dict[Dim, int] = {}

    def size(self, size: Size) -> Any:
        if not isinstance(size, Dim):
            return int(size)
        for part in postorder([size], lambda formula: () if formula in self._numbers else _parts(formula)):
            if part not in self._numbers:
                self._numbers[part] = len(self.table)
                self.table.append(self._entry(part))
        return self._known(size)

    def message(self, text: str) -> str:
        def numbered(name: re.Match[str]) -> str:
            size = self._by_name.get(name[0])
            return name[0] if size is None else f"{self._from_data[size]}@{self.size(size)['formula']}"

        return _FROM_DATA.sub(numbered, text)

    def _known(self, size: Size) -> Any:
        return {"formula": self._numbers[size]} if isinstance(size, Dim) else size

    def _entry(self, formula: Dim) -> list[Any]:
        if formula in self._from_data:
            return ["data", self._from_data[formula]]
        if atom := formula.atom:
            return [atom.op, atom.name] if atom.is_variable else [atom.op, *map(self._known, atom.args)]
        terms = ([factor, *(self._known(atom.size) for atom in atoms)] for atoms, factor in formula.terms)
        return ["sum", *terms]


def check_product(sizes: Iterable[Size]) -> None:
    terms = math.prod(len(terms_of(size)) for size in sizes)
    fields.expect(terms <= _MOST_TERMS, f"a product of sizes has more than {_MOST_TERMS} terms")


class _Formula(NamedTuple):
    size: Size
    bits: int  # that its value may take
    depth: int


class FormulaReader:
    """Builds each formula by the algebra's own operators, so that it has a form that proofs may rely on."""

    def __init__(self, table: object) -> None:
        self._formulas: list[_Formula] = []
        self.from_data: dict[Dim, str] = {}  # new in this process, each with the name of its op
        self._names: dict[str, str] = {}
        self._of_calls: list[Dim] = []
        for entry in fields.items(table):
            formula = self._formula(entry)
            is_modest = formula.bits <= _MOST_BITS and formula.depth <= _MOST_DEPTH
            fields.expect(is_modest, "a formula is too large, or nested too deeply")
            self._formulas.append(formula)
        for size in self._of_calls:
            is_taken = DEFINITIONS.defines(size) or (self.from_data and re.search(r"[@#]\d+$", str(size)))
            fields.expect(not is_taken, f"the dim {str(size)!r:.60} is named like a size from data")

    def message(self, value: object) -> str:
        return _FROM_DATA.sub(lambda name: self._names.get(name[0], name[0]), fields.text(value))

    def size(self, value: object) -> Size:
        return self._operand(value).size

    def _operand(self, value: object) -> _Formula:
        if isinstance(value, dict):
            return fields.earlier(fields.record(value, ["formula"])["formula"], self._formulas)
        # A bound on uint64 is larger than any size, and stands only in requirements.
        number = fields.integer(value, range(-(2**64), 2**64))
        return _Formula(number, number.bit_length(), 0)

    def _formula(self, entry: object) -> _Formula:
        kind, *rest = fields.items(entry) or [None]
        if kind == "dim":
            self._of_calls.append(dim(fields.text(*fields.items(rest, 1))))
            return _Formula(self._of_calls[-1], 62, 1)
        if kind == "data":
            size = DEFINITIONS.new_dim(name := fields.text(*fields.items(rest, 1)))
            self.from_data[size], self._names[f"{name}@{len(self._formulas)}"] = name, str(size)
            return _Formula(size, 62, 1)
        if kind == "sum":
            return self._sum([list(map(self._operand, fields.items(term))) for term in rest])
        combine = fields.named(kind, ON_FORMULAS, "kind of formula")
        left, right = map(self._operand, fields.items(rest, 2))
        fields.expect(kind in ("min", "max") or right.size != 0, "a size's formula divides by 0")
        bits, depth = max(left.bits, right.bits), max(left.depth, right.depth)
        return _Formula(combine(left.size, right.size), bits, depth + 1)

    def _sum(self, terms: list[list[_Formula]]) -> _Formula:
        bits = max((sum(max(part.bits, 1) for part in term) for term in terms), default=0)
        count = sum(math.prod(len(terms_of(part.size)) for part in term[:_MOST_BITS]) for term in terms)
        fields.expect(bits <= _MOST_BITS and count <= _MOST_TERMS, "a formula is too large")
        total = collect(item for term in terms for item in terms_of(product(part.size for part in term)))
        depth = max((part.depth for term in terms for part in term), default=0)
        return _Formula(total, bits + len(terms).bit_length(), depth)
