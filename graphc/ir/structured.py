"""Primitives whose elements depend on many of their inputs', or on where indices point."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from graphc.ir import checks, dtypes
from graphc.ir import elementwise as ew
from graphc.ir.checks import expect
from graphc.ir.dtypes import Array, DType
from graphc.ir.forms import ALONG_AXES, Saved, Signature, at_least
from graphc.ir.gradients import Gradients, to_first, widened
from graphc.ir.node import Fields, Node, Op, Type, on_behalf_of
from graphc.ir.origins import Origins
from graphc.ir.sources import IOTA
from graphc.ir.views import SLICE, TRANSPOSE, WINDOW, View, region
from graphc.symbolic import Evaluator, Fact, Shape, Size, axes_of

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor


def _wide(values: Array) -> Array:
    """The reference adds floats up in float64."""
    return values.astype(dtypes.float64) if dtypes.is_float(values.dtype) else values


class Reduce(Op):
    """Folds the sorted `axes` away with `combine`. An empty fold gives its identity."""

    saved, signature = Saved(1, axes="counts"), ALONG_AXES

    def __init__(
        self,
        name: str,
        combine: ew.Elementwise,
        numpy: np.ufunc,
        identity: Callable[[DType], float],
        **fields: Unpack[Fields],
    ) -> None:
        super().__init__(name, **fields)
        self.combine, self.numpy, self.identity = combine, numpy, identity

    def check(self, x: Node, axes: Sequence[int]) -> None:
        expect(self.combine.is_defined_for(x.dtype), "it is not defined for its input's dtype")
        checks.along_axes(x, axes)

    def infer(self, node: Node) -> Type:
        (source,) = node.inputs
        return tuple(size for at, size in enumerate(source.shape) if at not in node["axes"]), source.dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        terms = _wide(values[0])
        total = self.numpy.reduce(terms, node["axes"], terms.dtype, initial=self.identity(node.dtype))
        return dtypes.convert(np.asarray(total), node.dtype)


def _extreme_gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    """Equal extremes share the gradient. In a pool's window the first takes it all, as in PyTorch."""
    g = g.expand_dims(axes)
    if x.node.op is WINDOW and y.node.op is MAX:
        return [t.where(t.positions(x.shape, axes) == t.argmax(x, axes=axes).expand_dims(axes), g, 0)]
    chosen = (x == y.expand_dims(axes)) | x.isnan()
    return [t.where(chosen, t.widen(g) / chosen.sum(axes, keepdims=True), 0)]


SUM = Reduce(
    "sum",
    ew.ADD,
    np.add,
    identity=lambda dtype: 0,
    gradient=lambda t, g, y, x, axes: [g.expand_dims(axes).broadcast_to(x.shape)],
    takes_complex=True,
)
PROD = Reduce(
    "prod",
    ew.MULTIPLY,
    np.multiply,
    identity=lambda dtype: 1,
    gradient=widened(lambda t, g, y, x, axes: [g.expand_dims(axes) * t.product_of_others(x, axes=axes)]),
)
MAX = Reduce("max", ew.MAXIMUM, np.maximum, lambda dtype: dtypes.limits(dtype)[0], gradient=_extreme_gradient)
MIN = Reduce("min", ew.MINIMUM, np.minimum, lambda dtype: dtypes.limits(dtype)[1], gradient=_extreme_gradient)


def _matmul_arguments(node: Node) -> dict[str, Any] | None:
    batch, rows, inner, columns = MATMUL.groups(node)
    is_plain = len(inner) == 1 and (len(rows) == len(columns) == 1 if batch else len(columns) <= 1)
    return dict(zip("xy", node.inputs)) if is_plain else None


class _Matmul(Op):
    """`[batch..., rows..., inner...] x [batch..., inner..., columns...] -> [batch..., rows..., columns...]`.

    `batch` and `inner` count axes. With whole groups of axes, convolution and einsum need no reshape.
    """

    saved, takes_complex = Saved(2, batch="count", inner="count"), True
    signature = Signature(("x", "y"), arguments=_matmul_arguments)

    def check(self, left: Node, right: Node, batch: int, inner: int) -> None:
        expect(
            dtypes.is_float(left.dtype) or left.dtype.itemsize >= 4, "it is not defined for narrow integers"
        )
        for side in (left, right):
            checks.has_axes(side, batch + inner)
        shared = left.shape[:batch] + left.shape[len(left.shape) - inner :]
        expect((shared, left.dtype) == (right.shape[: batch + inner], right.dtype), "its sides do not fit")

    def groups(self, node: Node) -> tuple[Shape, Shape, Shape, Shape]:
        """The sizes of the batch, row, inner and column axes."""
        left, right = (operand.shape for operand in node.inputs)
        batch, inner = node["batch"], node["inner"]
        return (
            left[:batch],
            left[batch : len(left) - inner],
            right[batch : batch + inner],
            right[batch + inner :],
        )

    def infer(self, node: Node) -> Type:
        batch, rows, _, columns = self.groups(node)
        return batch + rows + columns, node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        batch, rows, inner, columns = (math.prod(sizes.shape(group)) for group in self.groups(node))
        result = _wide(values[0]).reshape(batch, rows, inner) @ _wide(values[1]).reshape(
            batch, inner, columns
        )
        return dtypes.convert(result.reshape(sizes.shape(node.shape)), node.dtype)

    def gradient(
        self, t: Toolkit, g: Tensor, y: Tensor, left: Tensor, right: Tensor, batch: int, inner: int
    ) -> Gradients:
        _, rows, _, columns = map(len, self.groups(y.node))
        to_left = t.contract(g, _groups_swapped(right, batch, inner), batch=batch, inner=columns)
        if (batch, inner) == (0, 1) and _is_transposed_matrix(right.node):
            # Made the way round that the weight is stored, so that an optimizer's update runs along its rows.
            return to_left, t.contract(_groups_swapped(g, batch, rows), left, batch=batch, inner=rows).T
        return to_left, t.contract(_groups_swapped(left, batch, rows), g, batch=batch, inner=rows)


def _is_transposed_matrix(x: Node) -> bool:
    source = x.inputs[0] if x.op is ew.CAST else x
    return source.op is TRANSPOSE and len(x.shape) == 2


def _groups_swapped(x: Tensor, batch: int, first: int) -> Tensor:
    """`x` with the `first` axes after the batch moved to the end."""
    return x.moveaxis(range(batch, batch + first), range(x.ndim - first, x.ndim))


class _Cumsum(Op):
    """Running sums along the last axis. A graph of primitives may name another way to `reduce`."""

    saved, takes_complex = Saved(1), True

    def check(self, x: Node, reduce: Reduce = SUM) -> None:
        checks.numbers(x)
        checks.has_axes(x, 1)

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        terms, reduce = _wide(values[0]), node.attributes.get("reduce", SUM)
        return dtypes.convert(reduce.numpy.accumulate(terms, -1, terms.dtype), node.dtype)

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [g.flip(-1).cumsum(-1).flip(-1)]


class _Argsort(Op):
    """The stable order of integer keys along the last axis.

    An optimized graph may say that only so many places are `needed`. The rest of a row holds anything.
    """

    saved = Saved(1)

    def check(self, keys: Node, needed: int | None = None) -> None:
        expect(dtypes.is_integer(keys.dtype), "its keys are no integers")
        checks.has_axes(keys, 1)

    def infer(self, node: Node) -> Type:
        return node.inputs[0].shape, dtypes.int64

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.argsort(values[0], -1, kind="stable").astype(dtypes.int64)


class _FourierPasses(Op):
    """`(real, imag, roots)`: the discrete Fourier transform along the last axis, as `[..., 2, n]`.

    `roots` must be the two parts of `exp(-2 pi i k / n)`, as `[2, n]`. So only `FOURIER` makes this.
    """

    def infer(self, node: Node) -> Type:
        real, _, roots = node.inputs
        return real.shape[:-1] + roots.shape, real.dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        numbers = dtypes.from_pairs(_wide(np.stack(values[:2], -1).copy()))
        spectrum = np.fft.fft(numbers) if numbers.size else numbers
        return dtypes.convert(np.stack([spectrum.real, spectrum.imag], -2), node.dtype)


def _selectors(node: Node, indices: Sequence[Array], table: Array) -> tuple[Any, Any]:
    """NumPy's indices for the elements that point into `table`: on the values' side, and on the table's."""
    sizes = table.shape[node["axis"] :]
    valid = np.asarray(np.all([(at >= 0) & (at < size) for at, size in zip(indices, sizes)], axis=0))
    leading = (slice(None),) * node["axis"]
    return (*leading, valid), (*leading, *(at[valid] for at in indices))


class _Gather(Op):
    """`(table, *indices)`: int64 indices of one shape, for the axes from `axis` on. Outside, it reads 0.

    With the hint `distinct`, no place in the table is named twice.
    """

    saved, takes_complex = Saved(at_least(2), ("distinct",), axis="count"), True

    def check(self, table: Node, *indices: Node, axis: int, distinct: bool = False) -> None:
        """Wherever the indices point: kernels do test those."""
        checks.has_axes(table, axis + len(indices))
        checks.alike(*indices)
        expect(indices[0].dtype == dtypes.int64, "its indices are not int64")

    def infer(self, node: Node) -> Type:
        table, *indices = node.inputs
        before, after = table.shape[: node["axis"]], table.shape[node["axis"] + len(indices) :]
        return before + indices[0].shape + after, table.dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        valid, picked = _selectors(node, values[1:], values[0])
        result = np.zeros(sizes.shape(node.shape), node.dtype)
        result[valid] = values[0][picked]
        return result

    def gradient(
        self, t: Toolkit, g: Tensor, y: Tensor, table: Tensor, *indices: Tensor, **where: Any
    ) -> Gradients:
        to_table = t.apply(SCATTER, t.zeros(table.shape, table.dtype), g, *indices, add=True, **where)
        return [to_table, *[None] * len(indices)]


class _Scatter(Op):
    """`(table, values, *indices)`: gather's mirror. It writes, or with `add` adds, in the indices' order.

    With the hint `distinct`, no place in the table is named twice, so any order will do.
    A graph of primitives may name an extreme to `reduce` with, in place of writing.
    """

    saved, takes_complex = Saved(at_least(3), ("distinct",), axis="count", add="flag"), True

    def check(
        self,
        table: Node,
        values: Node,
        *indices: Node,
        axis: int,
        add: bool,
        distinct: bool = False,
        reduce: Reduce | None = None,
    ) -> None:
        GATHER.check(table, *indices, axis=axis)
        checks.alike(values, GATHER(table, *indices, axis=axis))
        if add:
            checks.numbers(table)

    def colliding_axes(self, node: Node) -> list[int]:
        """Of the indices: those along which a place may repeat. None does where an index is the position."""
        here = axes_of(node.inputs[2].shape)
        apart: set[Size] = set(here) if node.attributes.get("distinct") else set()
        for source in node.inputs[2:]:
            at = here
            while source.op is ew.CHECK_INDEX or isinstance(source.op, View):
                at = source.op.source_index(source, at) if isinstance(source.op, View) else at
                source = source.inputs[0]
            apart.update(at if source.op is IOTA else ())
        return [number for number, at in enumerate(here) if at not in apart]

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        valid, picked = _selectors(node, values[2:], values[0])
        if reduce := SUM if node["add"] else node.attributes.get("reduce"):
            result = _wide(values[0]).copy()
            reduce.numpy.at(result, picked, _wide(values[1])[valid])
        else:
            result = values[0].copy()
            result[picked] = values[1][valid]
        return dtypes.convert(result, node.dtype)

    def gradient(
        self,
        t: Toolkit,
        g: Tensor,
        y: Tensor,
        table: Tensor,
        values: Tensor,
        *indices: Tensor,
        add: bool,
        **where: Any,
    ) -> Gradients:
        to_table, to_values = g, t.apply(GATHER, g, *indices, **where)
        if not add:
            to_table = t.apply(self, g, t.zeros(values.shape, values.dtype), *indices, add=False, **where)
        if not add and not where.get("distinct"):
            axis, end = where["axis"], where["axis"] + len(indices)
            survives = _is_last_write(t, indices, table.shape[axis:end])
            to_values = t.where(survives.reshape(survives.shape + (1,) * (table.ndim - end)), to_values, 0)
        return [to_table, to_values, *[None] * len(indices)]


def _is_last_write(t: Toolkit, indices: tuple[Tensor, ...], places: Shape) -> Tensor:
    """Every write leaves its own number; those that read it back were not overwritten."""
    numbers = t.iota(indices[0].node.size).reshape(indices[0].shape)
    written = t.apply(SCATTER, t.zeros(places, dtypes.int64), numbers, *indices, axis=0, add=False)
    return t.apply(GATHER, written, *indices, axis=0) == numbers


class _Assign(Op):
    """`(base, values)`: slice's mirror. `base`, with `values` written from `starts`, `steps` apart."""

    saved, takes_complex = Saved(2, starts="sizes", steps="sizes"), True

    def check(self, base: Node, values: Node, starts: Shape, steps: Shape) -> None:
        SLICE.check(base, starts, steps, values.shape)
        expect(base.dtype == values.dtype, "its inputs differ in dtype")

    def bounds(self, base: Node, values: Node, starts: Shape, steps: Shape) -> Iterator[Fact]:
        return SLICE.bounds(base, starts, steps, values.shape)

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        result = values[0].copy()
        result[region(node, node.inputs[1].shape, sizes)] = values[1]
        return result

    def gradient(
        self, t: Toolkit, g: Tensor, y: Tensor, base: Tensor, values: Tensor, starts: Shape, steps: Shape
    ) -> Gradients:
        return (
            t.apply(self, g, t.zeros(values.shape, values.dtype), starts=starts, steps=steps),
            t.region(g, starts, steps, values.shape),
        )


_TYPES_KEPT = 256


class Composite(Op):
    """A name over a body of other ops. Rules and gradients see the name; everything else may use the body.

    Without a saved form or a gradient rule of its own, it is saved or differentiated as its body.
    """

    def __init__(self, name: str, build: Callable[..., Node], **fields: Unpack[Fields]) -> None:
        super().__init__(name, **fields)
        self._build = build
        self._types: dict[object, Type] = {}

    def body(self, node: Node) -> Node:
        with on_behalf_of(node):
            return self._build_body(node)

    def _build_body(self, node: Node) -> Node:
        return self._build(*node.inputs, **node.attributes)

    def infer(self, node: Node) -> Type:
        """Layers repeat, so the body is built once for each kind of input."""
        key = (*((source.shape, source.dtype) for source in node.inputs), *node.attributes.items())
        found = self._types.get(key)
        if found is None:
            if len(self._types) >= _TYPES_KEPT:
                self._types.clear()
            body = Origins().following(self._build_body, node)  # no part of any program
            found = self._types[key] = body.shape, body.dtype
        return found

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Any:
        raise AssertionError(f"{self.name} must be expanded before it is evaluated")

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, *inputs: Any, **attributes: Any) -> Gradients:
        return t.through_body(y.node, g)


MATMUL = _Matmul("matmul")
CUMSUM = _Cumsum("cumsum")
ARGSORT = _Argsort("argsort")
MOST_SELECTED = 128  # where more places are needed, a kernel sorts the whole row
FOURIER_PASSES = _FourierPasses("fourier_passes")
GATHER = _Gather("gather")
SCATTER = _Scatter("scatter")
ASSIGN = _Assign("assign")
# Its input, told from equal tensors by a `serial` number, so that each has a gradient of its own.
DISTINCT = Composite("distinct", lambda value, serial: value, gradient=to_first, takes_complex=True)
# (value, *arguments): `value`. `rule(g, *arguments)` gives the arguments' gradients.
CUSTOM_GRADIENT = Composite(
    "custom_gradient",
    lambda value, *arguments, rule: value,
    gradient=lambda t, g, y, value, *arguments, rule: [g, *rule(g, *arguments)],
    takes_complex=True,
)
