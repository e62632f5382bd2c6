"""Matrix products: `matmul` and `einsum`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, MATMUL
from graphc.symbolic import Size, nominal, product
from graphc.tensors import reductions, shapes
from graphc.tensors.creation import positions
from graphc.tensors.operands import Operand, apply, cast, common_shape, fit, promoted, simplest, stretch

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

Labelled = tuple["Tensor", Sequence[str]]


def contract(left: Tensor, right: Tensor, *, batch: int, inner: int) -> Tensor:
    """The matmul primitive, on operands that already agree. With no `inner` axis, an outer product."""
    if not inner:
        rows = left.reshape(left.shape + (1,) * (right.ndim - batch))
        return rows * shapes.expand_dims(right, range(batch, left.ndim))
    if dtypes.is_float(left.dtype) or left.dtype.itemsize >= 4:
        return apply(MATMUL, left, right, batch=batch, inner=inner)
    # Narrow integers wrap the same whether they are narrowed at each step or at the end.
    wide = contract(cast(left, dtypes.int32), cast(right, dtypes.int32), batch=batch, inner=inner)
    return cast(wide, left.dtype)


def matmul(x: Operand, y: Operand) -> Tensor:
    """`x @ y`, as NumPy's: vectors and broadcast batches included."""
    x, y = promoted("matmul", x, y)
    described = f"{x.shape} @ {y.shape}"
    if not x.ndim or not y.ndim:
        raise ShapeError(f"matmul: each side needs at least one axis: {described}")
    right_axis = max(y.ndim - 2, 0)
    inner = simplest([x.shape[-1], y.shape[right_axis]])
    complaint = f"matmul: inner sizes differ: {described}"
    x = fit(x, (*x.shape[:-1], inner), complaint)
    y = fit(y, shapes.replaced(y.shape, right_axis, inner), complaint)
    if y.ndim <= 2:
        return contract(x, y, batch=0, inner=1)  # all of x's leading axes are rows of one product
    batch = common_shape([x.shape[:-2], y.shape[:-2]])
    complaint = f"matmul: batch sizes do not broadcast: {described}"
    x, y = (stretch(side, batch + side.shape[-2:], complaint) for side in (x, y))
    return contract(x, y, batch=len(batch), inner=1)


def _labels(term: str, rank: int | None, ellipsis_rank: int) -> list[str]:
    """A term's axis labels. Those that '...' stands for are numbered from the right."""
    before, dots, after = term.partition("...")
    covered = ellipsis_rank if rank is None else rank - len(before + after)
    if (
        not re.fullmatch("[A-Za-z]*", before + after)
        or covered < 0
        or (rank is not None and covered and not dots)
    ):
        raise ShapeError(
            f"einsum: '{term}' does not label " + ("a result" if rank is None else f"{rank} axes")
        )
    return [*before, *(f"...{at}" for at in range(covered * bool(dots), 0, -1)), *after]


def _arranged(operand: Labelled, order: Sequence[str]) -> Tensor:
    """The operand with the axes in `order`; it is summed over its others."""
    x, labels = operand
    summed = [at for at, label in enumerate(labels) if label not in order]
    if summed:
        x = reductions.sum(x, summed, dtype=x.dtype)
    kept = [label for label in labels if label in order]
    return shapes.transpose(x, [kept.index(label) for label in order])


def _diagonals(x: Tensor, labels: list[str]) -> Labelled:
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    shape = tuple(x.shape[labels.index(label)] for label in distinct)
    grid = (positions(shape, [distinct.index(label)]).broadcast_to(shape) for label in labels)
    return apply(GATHER, x, *grid, axis=0), distinct


def _multiplied(left: Labelled, right: Labelled, wanted: set[str]) -> Labelled:
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = ([label for label in shared if (label in wanted) == kept] for kept in (True, False))
    rows, columns = ([label for label in side[1] if label in wanted - set(shared)] for side in (left, right))
    x, y = _arranged(left, batch + rows + inner), _arranged(right, batch + inner + columns)
    return contract(x, y, batch=len(batch), inner=len(inner)), batch + rows + columns


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """As NumPy's. Operands are multiplied two at a time, the pair with the smallest result first."""
    tensors = promoted("einsum", *operands)
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(left.split(",")) != len(tensors):
        raise ShapeError(f"einsum: '{subscripts}' does not name {len(tensors)} operands")
    terms = [_labels(term, x.ndim, 0) for term, x in zip(left.split(","), tensors)]
    counts = Counter(label for term in terms for label in term)
    implicit = "..." + "".join(sorted(label for label, count in counts.items() if count == len(label) == 1))
    result = _labels(right if arrow else implicit, None, sum(len(label) > 1 for label in counts))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ShapeError(f"einsum: each label of the result of '{subscripts}' must be an operand's, once")

    sizes: dict[str, Size] = {}
    for x, term in zip(tensors, terms):
        for label, size in zip(term, x.shape):
            (sizes[label],) = common_shape([(sizes.get(label, 1),), (size,)])
    complaint = f"einsum: sizes do not match in '{subscripts}': {', '.join(str(x.shape) for x in tensors)}"
    pending = [
        _diagonals(stretch(x, tuple(sizes[label] for label in term), complaint), term)
        for x, term in zip(tensors, terms)
    ]

    def surviving(pair: tuple[int, int]) -> set[str]:
        elsewhere = {label for at, (_, term) in enumerate(pending) if at not in pair for label in term}
        return {label for at in pair for label in pending[at][1]} & (elsewhere | set(result))

    while len(pending) > 1:
        pairs = [(a, b) for b in range(len(pending)) for a in range(b)]
        a, b = min(pairs, key=lambda pair: nominal(product(sizes[label] for label in surviving(pair))))
        pending[a] = _multiplied(pending[a], pending[b], surviving((a, b)))
        del pending[b]
    return _arranged(pending[0], result)
