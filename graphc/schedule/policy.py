"""Which values get a name. Everything else is worked out inside its readers, wherever they need it.

A named value is computed once. It goes to memory only if a reader ends up in another kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT, CONSTANT
from graphc.ir.structured import ARGSORT, ASSIGN, CUMSUM, FOURIER_PASSES, GATHER, MATMUL, SCATTER, Reduce
from graphc.ir.views import (
    BROADCAST,
    CONCAT,
    PACKED,
    RELABEL,
    RESHAPE,
    TRANSPOSE,
    WINDOW,
    Rearrangement,
    View,
    only_unit_axes_differ,
)
from graphc.schedule.block_weights import FROM_PLANES
from graphc.schedule.channels import ROW_MAJOR
from graphc.schedule.resampling import resamples
from graphc.schedule.target import Target
from graphc.symbolic import nominal
from graphc.tensors.attention import TILED, multiplied_inputs

READ_ROW_MAJOR = (ARGSORT, FOURIER_PASSES, PACKED, ROW_MAJOR)  # their last input must be stored, and plainly
LARGEST_EXPRESSION = 64
_MOST_LOADS = 12
_MOST_INLINE_PARTS = 3  # a padded axis has three
_PROLOGUE_COST = 6
_DEQUANTIZING_COST = 16  # a prologue may cost more here, since storing the result would expand the weight
_REPEATED_COST = 3  # what is cheaper to repeat than to store and load
_SMALL_WRITE = 4  # it changes at most one in this many elements
_RESHAPE_WEIGHT = 12  # each may double the size of the index formulas under it


def is_buffer(node: Node) -> bool:
    return node.op is ARGUMENT


def is_packed(node: Node) -> bool:
    """A packed weight, or some of its matrices. Only a product can read those."""
    return (node.inputs[0] if node.op is GATHER else node).op is PACKED


def only_moves(node: Node) -> bool:
    return isinstance(node.op, View) or (node.op is CONCAT and len(node.inputs) <= _MOST_INLINE_PARTS)


def joins_values(node: Node) -> bool:
    """A concatenation that is more than padding."""
    return node.op is CONCAT and sum(part.op is not CONSTANT for part in node.inputs) > 1


def scans_rows(node: Node) -> bool:
    """A running sum along its input's own last axis. Down the columns, one would have vectors."""
    if node.op is not CUMSUM:
        return False
    terms = node.inputs[0].inputs[0] if node.inputs[0].op is ew.CAST else node.inputs[0]
    return terms.op is not TRANSPOSE or terms["axes"][-1] == len(terms.shape) - 1


def _widens_codes(node: Node) -> bool:
    """Readers of the wide integers are better served by storing the narrow ones."""
    return node.op is ew.CAST and node.inputs[0].dtype in dtypes.BYTES and node.dtype == dtypes.int32


def is_inlinable(node: Node) -> bool:
    """Whether any one element can be had from a few elements of its inputs."""
    return (
        isinstance(node.op, ew.Elementwise)
        or node.op in (GATHER, ROW_MAJOR)
        or only_moves(node)
        or not node.inputs
    )


def inlinable_steps(node: Node, stops_at: Callable[[Node], bool]) -> list[Node]:
    """What a kernel could work out in place to have the node, and the values that it would start from."""
    return postorder([node], lambda x: x.inputs if is_inlinable(x) and not stops_at(x) else ())


def _is_implicit(node: Node) -> bool:
    """Views that are part of how an op takes its operands, rather than ops that a user wrote."""
    return node.op in (BROADCAST, RELABEL, WINDOW) or (node.op is RESHAPE and only_unit_axes_differ(node))


@dataclass
class _Demand:
    """How a value is read, looking through the views over it."""

    readers: int = 0
    repeated: bool = False  # one reader takes each element many times
    by_product: bool = False
    by_reduction: bool = False
    by_join: bool = False
    by_scan: bool = False

    @property
    def would_gather(self) -> bool:
        """Whether a resampled value would be gathered: within a concatenation or a reduction."""
        return self.by_join or self.by_reduction


@dataclass(frozen=True)
class Expression:
    """What working a value out in place involves, down to named values."""

    size: int = 1
    cost: int = 0
    loads: int = 0
    follows_a_kernel: bool = False  # it could be the tail of the kernel that computes one of its inputs
    reads_codes: bool = False  # an argument of 8-bit integers
    is_resampled: bool = False  # see `resampling.py`
    stands_alone: bool = False  # no reduction joins its kernel
    is_row_major: bool = False  # it must be stored as its axes stand


def _demands(
    order: Sequence[Node], readers: Mapping[Node, Sequence[Node]], roots: Collection[Node]
) -> dict[Node, _Demand]:
    demands: dict[Node, _Demand] = {}
    for node in reversed(order):
        demand = demands[node] = _Demand()
        for reader in readers[node]:
            if (only_moves(reader) or _widens_codes(reader)) and reader not in roots:
                above = demands[reader]
                demand.readers += above.readers
                demand.repeated |= above.repeated
                demand.by_product |= above.by_product
                demand.by_reduction |= above.by_reduction
                demand.by_scan |= above.by_scan
            else:
                demand.readers += 1
                demand.by_product |= reader.op in (MATMUL, *TILED) and node in multiplied_inputs(reader)
                demand.by_reduction |= isinstance(reader.op, Reduce)
                demand.by_scan |= scans_rows(reader)
            demand.by_join |= joins_values(reader)
            if reader.op in (BROADCAST, WINDOW, GATHER):
                demand.repeated |= reader.size != node.size
            elif reader.op is SCATTER and node in reader.inputs[2:]:
                demand.repeated |= reader.inputs[1].size != node.size
    return demands


def _is_worth_naming(node: Node, expression: Expression, demand: _Demand, fusions: Collection[str]) -> bool:
    if is_packed(node) or node.op in (FROM_PLANES, ROW_MAJOR):
        return False
    if expression.size > LARGEST_EXPRESSION or expression.loads > _MOST_LOADS:
        return True
    if only_moves(node):
        return "fold_views" not in fusions and not _is_implicit(node)
    if "fuse_elementwise" not in fusions:
        return True
    if (demand.by_product and "fuse_prologue" not in fusions) or (
        demand.by_reduction and "fuse_reductions" not in fusions
    ):
        return True
    only_widens = (
        node.op is ew.CAST and expression.cost == 1 and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    )
    if only_widens or (not expression.loads and expression.cost <= _PROLOGUE_COST):
        return False
    affordable = _DEQUANTIZING_COST if expression.reads_codes else _PROLOGUE_COST
    if demand.by_product and (expression.cost > affordable or expression.follows_a_kernel):
        return True
    return demand.readers > 1 or (demand.repeated and expression.cost + expression.loads - 1 > _REPEATED_COST)


def _keeps_a_write_in_place(node: Node, readers: Sequence[Node], named: Collection[Node]) -> bool:
    """Whether it is a few new values made from the old. Worked out inside the write, they force a copy."""
    return any(
        reader.op in (ASSIGN, SCATTER)
        and node in reader.inputs[1:]
        and nominal(node.size) * _SMALL_WRITE <= nominal(reader.size)
        and (is_buffer(base := reader.inputs[0]) or base in named)
        and base in walk([node], stop=named)
        for reader in readers
    )


def name_values(
    order: Sequence[Node],
    readers: Mapping[Node, Sequence[Node]],
    roots: Collection[Node],
    fusions: Collection[str],
    target: Target,
) -> dict[Node, Expression]:
    """The values to compute once, in dependency order, each with what it holds inline."""
    demands, in_place = _demands(order, readers, roots), "update_in_place" in fusions
    named: dict[Node, Expression] = {}
    seen_as: dict[Node, Expression] = {}
    for node in order:
        if is_buffer(node):
            seen_as[node] = Expression(loads=1, reads_codes=node.dtype in dtypes.BYTES)
            continue
        parts = [seen_as[source] for source in dict.fromkeys(node.inputs)]
        weight = _RESHAPE_WEIGHT if node.op is RESHAPE and not _is_implicit(node) else 1
        expression = Expression(
            weight + sum(part.size for part in parts),
            (node.op.cost if isinstance(node.op, ew.Elementwise) else 0) + sum(part.cost for part in parts),
            sum(part.loads for part in parts),
            isinstance(node.op, ew.Elementwise | Rearrangement)
            and any(part.follows_a_kernel for part in parts),
            node.op is FROM_PLANES or any(part.reads_codes for part in parts),
            target.avoids_gathers and (resamples(node) or any(part.is_resampled for part in parts)),
        )
        if expression.is_resampled and expression.loads and demands[node].would_gather:
            expression = replace(expression, stands_alone=True)
        must_be_stored = node in roots or any(
            reader.op in READ_ROW_MAJOR and reader.inputs[-1] is node for reader in readers[node]
        )
        if (
            must_be_stored
            or expression.stands_alone
            or (demands[node].by_scan and expression.cost > target.costliest_in_a_scan)
            or not is_inlinable(node)
            or (node.inputs and in_place and _keeps_a_write_in_place(node, readers[node], named))
            or (node.inputs and _is_worth_naming(node, expression, demands[node], fusions))
        ):
            named[node] = replace(expression, is_row_major=True) if must_be_stored else expression
            expression = Expression(loads=1, follows_a_kernel=True)
        seen_as[node] = expression
    return named
