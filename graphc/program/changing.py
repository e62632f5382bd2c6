"""A loop that builds one graph around a changing scalar or index compiles twice, and not every round.

Once a number has been seen to change, it is passed at run time: a scalar as a leaf, and a start as a dim.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import NamedTuple

from graphc.ir.elementwise import POW
from graphc.ir.graph import walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import CONSTANT, LEAF, REQUIRE, constant_with_shape, scalar_of, value_of
from graphc.ir.structured import ASSIGN, CUSTOM_GRADIENT, DISTINCT
from graphc.ir.views import CONCAT, SLICE
from graphc.locks import fork_waits_for
from graphc.passes.algebra import SMALL_POWERS, fold_constants
from graphc.passes.engine import rewrite
from graphc.passes.views import fold_view_of_constant
from graphc.symbolic import Size, dim, variables
from graphc.tensors.operands import leaf_of, wrap
from graphc.tensors.shapes import replaced
from graphc.tensors.storage import Contents

_STRUCTURES_REMEMBERED = 256
_lock = fork_waits_for()
# For each structure, its numbers as first seen, with None for those that have changed since.
_numbers: OrderedDict[tuple[int, int], list[object]] = OrderedDict()


class _Step(NamedTuple):
    """A node, taken apart into what must stay the same from round to round and what may change."""

    inputs: tuple[Node, ...]
    attributes: tuple[Hashable, ...]
    starts: dict[int, int]  # by axis


def _slice_step(node: Node) -> _Step:
    counts = node.shape if node.op is SLICE else node.inputs[1].shape
    cuts = enumerate(zip(node["starts"], counts, node.inputs[0].shape))
    starts = {
        axis: start
        for axis, (start, length, size) in cuts
        if isinstance(start, int) and isinstance(length, int) and length not in (0, size)
    }
    fixed = tuple(None if axis in starts else start for axis, start in enumerate(node["starts"]))
    return _Step(node.inputs, (fixed, node["steps"]), starts)


def _padding_step(node: Node) -> _Step | None:
    """A slice's gradient is padding whose widths change, and which lacks a side at either end."""
    axis, fills = node["axis"], [part for part in node.inputs if part.op is CONSTANT]
    is_padding = len(fills) == len(node.inputs) - 1 and len({fill["bits"] for fill in fills}) == 1
    if not is_padding or not all(isinstance(part.shape[axis], int) for part in node.inputs):
        return None
    (inner,) = (part for part in node.inputs if part.op is not CONSTANT)
    before = sum(int(part.shape[axis]) for part in node.inputs[: node.inputs.index(inner)])
    return _Step((inner, constant_with_shape(fills[0], ())), (axis,), {axis: before})


def _step(node: Node) -> _Step:
    if node.op in (SLICE, ASSIGN):
        return _slice_step(node)
    if node.op is CONCAT and (padding := _padding_step(node)):
        return padding
    if node.op is POW:  # a small power is multiplied out, which rounds otherwise than one read at run time
        exponent = value_of(node.inputs[1])
        return _Step(node.inputs, (exponent in SMALL_POWERS and exponent,), {})
    return _Step(
        node.inputs,
        () if node.op in (LEAF, REQUIRE, DISTINCT, CUSTOM_GRADIENT) else tuple(node.attributes.values()),
        {},
    )


def _with_starts(node: Node, inputs: tuple[Node, ...], starts: dict[int, Size]) -> Node:
    if node.op is not CONCAT:
        merged = tuple(starts.get(axis, start) for axis, start in enumerate(node["starts"]))
        return node.op(*inputs, **node.attributes | {"starts": merged})
    ((axis, before),), (inner, fill) = starts.items(), inputs
    widths = before, node.shape[axis] - before - inner.shape[axis]
    left, right = (
        [wrap(fill).broadcast_to(replaced(node.shape, axis, width)).node] if width != 0 else []
        for width in widths
    )
    return CONCAT(*left, inner, *right, axis=axis)


def _changes(steps: dict[Node, _Step], roots: Sequence[Node]) -> list[bool]:
    """Which numbers have changed: for each step its constants and then its starts, and last the roots'.

    Only a hash of the structure is kept, so no data is. A collision costs only speed.
    """
    places = {node: at for at, node in enumerate(steps)}
    outline: list[Hashable] = [*map(places.get, roots)]
    numbers: list[object] = []
    for node, step in steps.items():
        outline.append((node.op, node.shape, node.dtype, *map(places.get, step.inputs), *step.attributes))
        numbers += [source["bits"] for source in step.inputs if source.op is CONSTANT]
        if step.starts:
            numbers.append(step.starts)
    numbers += [root["bits"] for root in roots if root.op is CONSTANT]
    key = len(numbers), hash(tuple(outline))
    with _lock:
        seen = _numbers.pop(key, numbers)
        seen = _numbers[key] = [old if old == new else None for old, new in zip(seen, numbers)]
        if len(_numbers) > _STRUCTURES_REMEMBERED:
            _numbers.popitem(last=False)
    return [number is None for number in seen]


def lift_changing_numbers(roots: Sequence[Node], optimize: bool) -> tuple[list[Node], dict[str, int]]:
    """The graph to compile in place of this one, and the values of the dims that it has gained."""
    order = walk(roots)
    if optimize and any(node.inputs and all(x.op is CONSTANT for x in node.inputs) for node in order):
        # A kernel's last digits may differ from those of folding.
        order = walk(roots := rewrite(roots, [fold_constants, fold_view_of_constant], []))
    steps = {node: _step(node) for node in order if node.op is not CONSTANT}
    changes = _changes(steps, roots)
    if not any(changes):
        return list(roots), {}
    has_changed, taken = iter(changes), variables(*{size for node in steps for size in node.formulas})
    unused = (name for name in (dim(f"start{at}") for at in count()) if name not in taken)
    rebuilt: dict[Node, Node] = {}
    values: dict[str, int] = {}

    def current(node: Node) -> Node:
        if node.op is not CONSTANT:
            return rebuilt[node]
        if not next(has_changed):
            return node
        return leaf_of(Contents(scalar_of(node).copy())).broadcast_to(node.shape).node

    def passed(start: int) -> Size:
        name = next(unused)
        values[str(name)] = start
        return name

    for node, step in steps.items():
        inputs, starts = tuple(map(current, step.inputs)), dict[int, Size](step.starts)
        if len(starts) > 0 and next(has_changed):
            starts = {axis: passed(start) for axis, start in step.starts.items()}
        with on_behalf_of(node):
            rebuilt[node] = _with_starts(node, inputs, starts) if starts else node.with_inputs(inputs)
    return [current(root) for root in roots], values
