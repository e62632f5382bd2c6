"""What kernels take for granted about each op, beyond what `ir/verify.py` checks. They test no bounds.

Each function takes an op's inputs and attributes before its node is made. It raises for what is wrong at
every size, and returns the facts that depend on sizes, which are checked before each launch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, LEAF, PARAMETER
from graphc.ir.verify import verify
from graphc.program.saving.fields import expect
from graphc.program.saving.formulas import Fact, in_int64, not_zero
from graphc.symbolic import Shape, Size, ceil_div, product, smallest
from graphc.tensors.storage import Storage

_MODIFIER_STEPS = 256


def _alike(*nodes: Node) -> None:
    expect(len({(node.shape, node.dtype) for node in nodes}) == 1, "its inputs differ in shape or dtype")


def _has_axes(x: Node, count: int) -> None:
    expect(count <= len(x.shape), f"its input {x.shape} has too few axes")


def nothing(*inputs: Node, **attributes: Any) -> None:
    pass


# Sources and markers


def leaf(storage: Storage, shape: Shape, dtype: DType) -> None:
    value = storage.contents
    if storage.random:
        expect(
            (shape, dtype, storage.name, value) == ((), dtypes.uint64, None, None), "it is no stream's key"
        )
    elif value is None:
        expect(storage.name, "its value is missing")
    else:
        # A call binds an input's dims to its value's sizes.
        sizes = (
            own == wanted or (storage.name and not isinstance(wanted, int))
            for own, wanted in zip(value.shape, shape)
        )
        fits = (len(value.shape), value.dtype) == (len(shape), dtype) and all(sizes)
        expect(fits, f"it is {dtype}{shape}, but its value is {value.dtype}{value.shape}")


def constant(bits: int, shape: Shape, dtype: DType) -> None:
    expect(
        bits.bit_length() <= (1 if dtype == dtypes.bool_ else 8 * dtype.itemsize), f"its bits are no {dtype}"
    )


def scalar(formula: Size) -> None:
    expect(not isinstance(formula, int), "its formula is a number")


def update(target: Node, new: Node) -> None:
    expect(target.op is LEAF and not target["storage"].random, "it overwrites what is no leaf")
    _alike(target, new)


def effect(value: Node, target: Node, new: Node) -> None:
    update(target, new)


# Elements


def bitcast(x: Node, dtype: DType) -> None:
    expect(x.dtype.itemsize == dtype.itemsize and dtypes.bool_ not in (x.dtype, dtype), "the widths differ")


def check_index(x: Node, size: Size, wrap: bool, caller: str) -> Iterator[Fact]:
    yield 0, "<=", size
    yield from in_int64(size)


def floats(x: Node) -> None:
    expect(dtypes.is_float(x.dtype), f"it is not defined for {x.dtype}")


def numbers(x: Node) -> None:
    expect(x.dtype != dtypes.bool_, "it is not defined for bool")


def gelu(x: Node, approximate: str) -> None:
    floats(x)
    expect(approximate in ("none", "tanh"), f"there is no approximation {approximate!r:.60}")


def clip(x: Node, low: Node, high: Node) -> None:
    _alike(x, low, high)


# Views


def reshape(x: Node, shape: Shape) -> Iterator[Fact]:
    yield x.size, "==", product(shape)


def relabel(x: Node, shape: Shape) -> Iterator[Fact]:
    return ((own, "==", size) for own, size in zip(x.shape, shape))


def transpose(x: Node, axes: Sequence[int]) -> None:
    _has_axes(x, max(axes, default=-1) + 1)


def region(x: Node, starts: Shape, steps: Shape, shape: Shape) -> Iterator[Fact]:
    """Along each axis, the first and the last element lie inside, if there are any."""
    expect(len(x.shape) == len(starts) == len(steps) == len(shape), "its ranks differ")
    for size, start, step, count in zip(x.shape, starts, steps, shape):
        yield not_zero(step)
        yield from (*in_int64(start), *in_int64(step))
        for end in (start, start + (count - 1) * step):
            yield 0, "<=", smallest(count, 1) * end
            yield smallest(count, 1) * (end + 1), "<=", size


def assign(base: Node, values: Node, starts: Shape, steps: Shape) -> Iterator[Fact]:
    return region(base, starts, steps, values.shape)


def window(x: Node, axis: int, size: Size, step: int, dilation: int, count: Size) -> Iterator[Fact]:
    _has_axes(x, axis + 1)
    expect(step and dilation, "it does not move")
    reach = (count - 1) * step + (size - 1) * dilation + 1
    yield smallest(count, 1) * smallest(size, 1) * reach, "<=", x.shape[axis]


def concat(*parts: Node, axis: int) -> None:
    for part in parts:
        _has_axes(part, axis + 1)


# Folds and indexing


def fold(x: Node, axes: Sequence[int], **attributes: Any) -> None:
    expect(list(axes) == sorted(set(axes)), "its axes are out of order")
    _has_axes(x, max(axes, default=-1) + 1)


def fold_numbers(x: Node, axes: Sequence[int]) -> None:
    numbers(x)
    fold(x, axes)


def fold_floats(x: Node, axes: Sequence[int], **attributes: Any) -> None:
    floats(x)
    fold(x, axes)


def along_rows(x: Node) -> None:
    numbers(x)
    _has_axes(x, 1)


def matmul(left: Node, right: Node, batch: int, inner: int) -> None:
    expect(dtypes.is_float(left.dtype) or left.dtype.itemsize >= 4, f"it is not defined for {left.dtype}")
    for side in (left, right):
        _has_axes(side, batch + inner)


def gather(table: Node, *indices: Node, axis: int) -> None:
    """Wherever the indices point: kernels do test those."""
    _has_axes(table, axis + len(indices))


def scatter(table: Node, values: Node, *indices: Node, axis: int, add: bool) -> None:
    gather(table, *indices, axis=axis)
    if add:
        numbers(table)


# Layers


def norm(x: Node, eps: Node, *affine: Node, has_weight: bool) -> None:
    floats(x)
    _has_axes(x, 1)
    _alike(x, *affine)
    expect((eps.shape, eps.dtype) == ((), dtypes.working(x.dtype)), "its eps is no scalar")
    expect(len(affine) - has_weight in (0, 1), "its weight and bias are miscounted")


def dequantize(
    codes: Node, scales: Node, *zeros: Node, bits: int, group: int, size: int, dtype: DType
) -> None:
    floats(scales)
    _has_axes(scales, 1)
    expect(codes.dtype == dtypes.uint8 and bits in (4, 8) and group, "its codes are no 4 or 8 bits")
    groups = ceil_div(size, group)
    rows, (nbytes, spare) = scales.shape[:-1], divmod(groups * group * bits, 8)
    fits = all(part.shape == (*rows, groups) for part in (scales, *zeros))
    expect(
        fits and groups and not spare and codes.shape == (*rows, nbytes), "its groups do not fit its codes"
    )


def _scores(pairs: Sequence[tuple[Node, Node]], extras: Sequence[Node], modifier: Node) -> None:
    """`modifier` is a scalar function of each pair's product, and of `extras`."""
    q, k = pairs[0]
    floats(q)
    _has_axes(q, 2)
    _has_axes(k, 2)
    batch, queries, keys, working = q.shape[:-2], q.shape[-2], k.shape[-2], dtypes.working(q.dtype)
    for left, right in pairs:
        wanted = [((*batch, rows, *left.shape[-1:]), q.dtype) for rows in (queries, keys)]
        expect([(side.shape, side.dtype) for side in (left, right)] == wanted, "its queries and keys differ")
    expect(all(extra.shape == (*batch, queries, keys) for extra in extras), "a mask does not fit its scores")
    arguments = dict(enumerate([working] * len(pairs) + [extra.dtype for extra in extras]))
    steps = walk([modifier])
    expect(len(steps) <= _MODIFIER_STEPS and modifier.dtype == working, "its modifier gives no score")
    for step in steps:
        if step.op is PARAMETER:
            expect(arguments.get(step["number"]) == step.dtype, "its modifier takes what it is not given")
        else:
            is_plain = isinstance(step.op, ew.Elementwise) and step.op is not ew.CHECK_INDEX
            expect(is_plain or step.op is CONSTANT, f"its modifier holds a {step.op.name}")
        expect(not step.shape, "its modifier is no scalar function")
    verify([modifier])


def _values(k: Node, v: Node) -> None:
    expect((v.shape[:-1], v.dtype) == (k.shape[:-1], k.dtype), "its keys and values differ")


def attention(q: Node, k: Node, v: Node, *extras: Node, modifier: Node, **options: bool) -> None:
    _scores([(q, k)], extras, modifier)
    _values(k, v)


def attention_statistic(
    result: Node, q: Node, k: Node, *extras: Node, modifier: Node, name: str, **options: bool
) -> None:
    expect(name in ("top", "normaliser"), f"there is no statistic {name!r:.60}")
    _scores([(q, k)], extras, modifier)


def attention_gradient(
    q: Node, k: Node, v: Node, *rest: Node, modifier: Node, paired: bool, **options: bool
) -> None:
    expect(len(rest) >= 2 * paired, "its second product is missing")
    _scores([(q, k), (rest[0], rest[1])] if paired else [(q, k)], rest[2 * paired :], modifier)
    _values(k, v)
