"""Kernels that differ only in offsets and scalars become one, which takes those as integer arguments.

An unrolled loop over `x[i]` would otherwise compile a kernel for each `i`. Only what differs is lifted, as
`base + step * argument`, so a back end still knows how each address is aligned.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, FORMULA, constant
from graphc.schedule.buffers import Launch
from graphc.schedule.expressions import converted
from graphc.schedule.kernels import ALWAYS, Kernel, formula_name
from graphc.symbolic import Dim, Size, common_part, dim, invariant_part

# A few kernels compile quickly, and each runs best with its own constants.
_FEWEST_KERNELS = 4
# A scalar's bits travel in pieces, so that a GPU can keep its indices in 32 bits.
_PIECE_BITS = 28

# One offset's or scalar's value in each kernel of a group.
_Column = tuple[Size, ...]


def _is_scalar(node: Node) -> bool:
    """A bool may be a guard, which templates look at."""
    return node.op is CONSTANT and node.dtype != dtypes.bool_


def _outline(kernel: Kernel) -> tuple[Hashable, list[Size]]:
    """The kernel without its offsets and scalars, and those in the order in which `_generalized` meets them.

    Each use of a scalar counts alone, since two may be equal by chance.
    """
    numbers: list[Size] = []
    places: dict[Node, int] = {}

    def reference(node: Node) -> Hashable:
        if not _is_scalar(node):
            return places[node]
        numbers.append(node["bits"])
        return (node.dtype,)

    steps: list[Hashable] = []
    for node in (node for node in kernel.nodes if not _is_scalar(node)):
        inputs, attributes = tuple(map(reference, node.inputs)), node.attributes
        if name := formula_name(node):
            numbers.append(invariant_part(node[name]))
            attributes = attributes | {name: node[name] - numbers[-1]}
        places[node] = len(steps)
        steps.append((node.op, inputs, *attributes.items()))
    roots = tuple(map(reference, kernel.roots))
    return (kernel.with_roots([ALWAYS] * len(roots)), roots, *steps), numbers


class _Arguments:
    """What a group's launches pass. Numbers that change in step with each other share an argument."""

    def __init__(self, taken: set[Dim]) -> None:
        self._unused = (name for name in (dim(f"lifted{at}") for at in count()) if name not in taken)
        self.by_column: dict[_Column, Dim] = {}

    def _passing(self, column: _Column) -> Dim:
        if column not in self.by_column:
            self.by_column[column] = next(self._unused)
        return self.by_column[column]

    def offset(self, column: _Column) -> Size:
        base, step = common_part(column)
        return base + step * self._passing(tuple((size - base) // step for size in column)) if step else base

    def scalar(self, column: _Column, dtype: DType) -> Node:
        bits, base = dtypes.unsigned(dtype), min(map(int, column))
        step = math.gcd(*(int(number) - base for number in column))
        if not step:
            return CONSTANT(bits=base, shape=(), dtype=dtype)
        total, multiples = constant(base, bits), [(int(number) - base) // step for number in column]
        for shift in range(0, max(multiples).bit_length(), _PIECE_BITS):
            piece = self._passing(tuple((multiple >> shift) % 2**_PIECE_BITS for multiple in multiples))
            weighted = ew.MULTIPLY(converted(FORMULA(formula=piece), bits), constant(step << shift, bits))
            total = ew.ADD(total, weighted)
        return total if dtype == bits else ew.BITCAST(total, dtype=dtype)


def _generalized(kernel: Kernel, columns: Iterator[_Column], arguments: _Arguments) -> Kernel:
    rebuilt: dict[Node, Node] = {}

    def current(node: Node) -> Node:
        return arguments.scalar(next(columns), node.dtype) if _is_scalar(node) else rebuilt[node]

    for node in (node for node in kernel.nodes if not _is_scalar(node)):
        inputs, attributes = tuple(map(current, node.inputs)), node.attributes
        if name := formula_name(node):
            moving = node[name] - invariant_part(node[name])
            attributes = attributes | {name: moving + arguments.offset(next(columns))}
        rebuilt[node] = node.op(*inputs, **attributes)
    return kernel.with_roots([current(root) for root in kernel.roots])


def share_kernels(launches: Sequence[Launch], most_integers: int) -> list[Launch]:
    groups: dict[Hashable, dict[Kernel, list[Size]]] = {}
    for kernel in dict.fromkeys(launch.kernel for launch in launches):
        outline, numbers = _outline(kernel)
        groups.setdefault(outline, {})[kernel] = numbers

    shared: dict[Kernel, tuple[Kernel, dict[Dim, Size]]] = {}
    for group in (group for group in groups.values() if len(group) >= _FEWEST_KERNELS):
        arguments = _Arguments({size for kernel in group for size in kernel.dims})
        general = _generalized(next(iter(group)), zip(*group.values()), arguments)
        if len(general.dims) <= most_integers:
            for at, kernel in enumerate(group):
                shared[kernel] = general, {name: column[at] for column, name in arguments.by_column.items()}

    def relaunched(launch: Launch) -> Launch:
        if launch.kernel not in shared:
            return launch
        general, lifted = shared[launch.kernel]
        values = dict(zip(launch.kernel.dims, launch.sizes)) | lifted
        return replace(launch, kernel=general, sizes=tuple(values[size] for size in general.dims))

    return list(map(relaunched, launches))
