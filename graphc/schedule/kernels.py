"""The families of kernel. Each takes its fused work as scalar expressions over loop variables.

A scalar expression is an ordinary node without axes: elementwise ops over constants, formulas and the ops
below. A kernel names no buffer and no node of the graph, so equal work in two places is one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self, TypeAlias

from graphc.ir import dtypes, graph
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import transform, walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import Source, constant
from graphc.ir.structured import SUM, Reduce
from graphc.locks import cached_property
from graphc.symbolic import Dim, Evaluator, Size, product, ravel, substitute, variables

# (guard, *lookups): the element at `offset` of the buffer in `slot`; unspecified where the guard is false.
LOAD = Source("load")
# (index): gives its `variable` that value, in the formulas of the nodes that take this one as an input.
LOOKUP = Op("lookup")
# (term): the `reduce` of the term over the kernel's inner axes.
FOLD = Op("fold")
# What the kernel itself works out, in working precision: a product, a score, an attention row, a running sum.
RESULT = Source("result")

# Attention's further results, by `name`: the "second" product, and each query's "row_max" and "normaliser".
SIDE = Source("side")

ALWAYS = constant(True, dtypes.bool_)
SHUFFLED_STRIDES = (-1, 2, 3, 4, 5, 6)  # beyond these, a gather is as quick

# Loop variables that are run through together, in row-major order. There is always at least one.
Axes: TypeAlias = tuple[Dim, ...]


def extent(axes: Axes) -> Size:
    return product(axis.extent for axis in axes)


def flat_index(axes: Axes) -> Size:
    """How many steps through `axes` have gone before."""
    return ravel(axes, tuple(axis.extent for axis in axes))


def at_start(formula: Size, axes: Iterable[Dim]) -> Size:
    return substitute(formula, dict.fromkeys(axes, 0))


def formula_of(node: Node) -> Size:
    """A scalar node's offset or formula; 0 if it has neither."""
    return node.attributes.get("offset", node.attributes.get("formula", 0))  # type: ignore[no-any-return]


def variables_under(*roots: Node) -> frozenset[Dim]:
    """Those of every offset and formula that `roots` need."""
    return variables(*map(formula_of, walk(roots)))


def formula_name(node: Node) -> str | None:
    """The attribute that `formula_of` reads."""
    return next((name for name in ("offset", "formula") if name in node.attributes), None)


def with_formulas(roots: Sequence[Node], change: Callable[[Size], Size]) -> list[Node]:
    def changed(node: Node) -> Node:
        name = formula_name(node)
        return node.op(*node.inputs, **node.attributes | {name: change(node[name])}) if name else node

    return transform(roots, changed)


@dataclass(frozen=True)
class Store:
    place: Node  # a LOAD, which says where
    value: Node
    per_row: bool = False  # written once for each outer index, after the inner loops


@dataclass(frozen=True)
class Kernel:
    """Within one iteration every load comes before every store, so an update may write what it read."""

    slots: tuple[DType, ...]
    stores: tuple[Store, ...]

    @property
    def axis_groups(self) -> dict[str, Axes]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type == "Axes"}

    @property
    def operands(self) -> dict[str, Node]:
        """The expressions other than the stores'."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Node)}

    @property
    def written_slots(self) -> list[int]:
        return [store.place["slot"] for store in self.stores]

    @property
    def element_stores(self) -> list[Store]:
        return [store for store in self.stores if not store.per_row]

    @property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if store.per_row]

    @property
    def roots(self) -> list[Node]:
        return [
            *self.operands.values(),
            *(node for store in self.stores for node in (store.place, store.value)),
        ]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.roots)

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        """The sizes that a launch passes: every variable that the kernel does not set itself."""
        own = {axis for axes in self.axis_groups.values() for axis in axes}
        used = variables(*map(formula_of, self.nodes), *(axis.extent for axis in own))
        return tuple(
            sorted(used - own - {node["variable"] for node in self.nodes if node.op is LOOKUP}, key=str)
        )

    @cached_property
    def named_dims(self) -> dict[str, int]:
        """Where in `dims` those stand that its extents and offsets may hold."""
        return {str(dim): at for at, dim in enumerate(self.dims) if dim.atom and dim.atom.op == "dim"}

    def sizes_at(self, values: Sequence[int]) -> Evaluator:
        """Evaluates its extents, given the values of its `dims`."""
        return Evaluator({name: values[at] for name, at in self.named_dims.items()})

    def with_roots(self, roots: Iterable[Node], **groups: Axes) -> Self:
        each = iter(roots)
        operands = {name: next(each) for name in self.operands}
        stores = tuple(Store(next(each), next(each), store.per_row) for store in self.stores)
        return replace(self, stores=stores, **operands, **groups)  # type: ignore[arg-type]

    def with_formulas(self, change: Callable[[Size], Size], groups: dict[str, Axes]) -> Self:
        return self.with_roots(with_formulas(self.roots, change), **groups)


@dataclass(frozen=True)
class Loops(Kernel):
    """Elementwise work and row reductions. Outer indices are independent; FOLDs run over the inner ones."""

    outer: Axes
    inner: Axes

    @property
    def is_ragged(self) -> bool:
        """Whether the rows' length depends on the row, as that of a long sum's last block does."""
        return not variables(extent(self.inner)).isdisjoint(self.outer)


@dataclass(frozen=True)
class Serial(Kernel):
    """Scatter and scan: each row's inner indices in order. RESULT is the running fold of `term`."""

    outer: Axes
    inner: Axes
    term: Node | None = None
    reduce: Reduce = SUM

    def start(self, dtype: DType) -> float:
        """Of a scan. A sum keeps the sign of a zero."""
        return -0.0 if self.reduce is SUM else self.reduce.identity(dtype)


@dataclass(frozen=True)
class Sort(Kernel):
    """The stable order of each row. Its slots are the keys, the order and a spare; all row-major."""

    outer: Axes
    inner: Axes
    needed: int | None = None  # see ARGSORT

    @property
    def written_slots(self) -> list[int]:
        return [1, 2]


@dataclass(frozen=True)
class Fourier(Kernel):
    """Each row's transform. In the stores, RESULT is its real part and the SIDE "imag" the other.

    Slot 0 is room to work in: for each row, `PLANES` of `pitch` numbers. Slot 1 has the roots of unity.
    """

    outer: Axes
    inner: Axes  # exactly one
    real: Node
    imag: Node

    PLANES: ClassVar[int] = 4

    @staticmethod
    def pitch(length: Size) -> Size:
        """Planes a power of two apart would share the cache's sets."""
        return length + 16

    @property
    def written_slots(self) -> list[int]:
        return [0, *super().written_slots]


@dataclass(frozen=True)
class Product(Kernel):
    """RESULT is the sum of `left * right`, in working precision. Rows, inner and columns are M, K and N."""

    batch: Axes
    rows: Axes
    inner: Axes
    columns: Axes
    left: Node
    right: Node | None  # None where the right side is the buffer in slot `packed`, in the target's layout
    packed: int | None = None
    layout: Hashable = None  # what that back end's `Layouts` noted about the packed buffer
    matrix: Node | None = None  # which of the packed matrices a batch takes, if not that of its own number
    allows_tf32: bool = False

    @property
    def transposed(self) -> Product:
        """With its sides exchanged. Each sum has the same terms in the same order."""
        assert self.right is not None
        return replace(self, rows=self.columns, columns=self.rows, left=self.right, right=self.left)

    @property
    def as_reduction(self) -> Loops:
        assert self.right is not None
        total = FOLD(MULTIPLY(self.left, self.right), reduce=SUM)
        values = graph.replace(
            [store.value for store in self.stores], {RESULT(shape=(), dtype=total.dtype): total}
        )
        stores = tuple(Store(store.place, value, per_row=True) for store, value in zip(self.stores, values))
        axes = self.batch + self.rows + self.columns
        return Loops(
            self.slots, stores, tuple(axis for axis in axes if axis.extent != 1) or axes[:1], self.inner
        )


@dataclass(frozen=True)
class Attention(Kernel):
    """In `score`, RESULT is `q * k` summed over `depth`; in the stores, `softmax(score) * v` over `key`.

    A gradient has no softmax: `score` is the weight itself. It may take a second product too.
    All groups but the batch have exactly one axis, and the depths and `width` have fixed sizes.
    """

    batch: Axes
    query: Axes
    key: Axes
    depth: Axes
    second_depth: Axes
    width: Axes
    q: Node
    k: Node
    v: Node
    score: Node
    causal: bool
    zero_if_masked: bool = False
    is_gradient: bool = False
    transposed: bool = False  # queries and keys have swapped roles, so a causal mask keeps the upper triangle
    second_q: Node | None = None
    second_k: Node | None = None
    diagonal: Node | None = None  # the key that lines up with a batch's first query, where data says so
    heads: int = 1  # so many neighbouring queries stand at one position
    window: int = 0  # the score hides all but this many keys up to the diagonal, so others may be skipped

    @property
    def pairs(self) -> list[tuple[Node, Node, Axes]]:
        """The operands of each product that `score` takes, and the axes that it sums over."""
        second = (
            [(self.second_q, self.second_k, self.second_depth)] if self.second_q and self.second_k else []
        )
        return [(self.q, self.k, self.depth), *second]


def loads_in(roots: Sequence[Node]) -> list[Node]:
    return [node for node in walk(roots) if node.op is LOAD]
