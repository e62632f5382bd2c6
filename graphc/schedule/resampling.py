"""Values whose neighbours along a row do not come from neighbours: resized or interleaved ones.

A CPU has quick ways to store them, but has to gather them within a reduction or a concatenation.
"""

from __future__ import annotations

from graphc.ir.node import Node
from graphc.ir.structured import GATHER
from graphc.ir.views import BROADCAST, CONCAT, RESHAPE, TRANSPOSE
from graphc.symbolic import product
from graphc.tensors.operands import before_broadcast

_PHASES = range(2, 9)


def _picks_columns(gather: Node) -> bool:
    """The same ones from every row."""
    table, *indices = gather.inputs
    if not 0 < gather["axis"] == len(table.shape) - len(indices):
        return False
    return len(indices[-1].shape) == len(indices) and before_broadcast(indices[-1]).size == gather.shape[-1]


def _interleaves(reshape: Node) -> bool:
    """Whether it ends an axis with a few phases, which lie apart in memory or are the same."""
    (source,), ends = reshape.inputs, {product(reshape.shape[:at]) for at in range(len(reshape.shape) + 1)}
    rank = len(source.shape)
    if source.op is TRANSPOSE:  # groups of channels may follow the phases
        phases = [at for at in range(1, rank)[-3:] if source["axes"][at] != source["axes"][at - 1] + 1]
    else:
        is_repeat = source.op is BROADCAST and source.inputs[0].shape[-1:] == (1,)
        phases = [rank - 1] if is_repeat or (source.op is CONCAT and source["axis"] == rank - 1) else []
    return any(
        source.shape[at] in _PHASES
        and product(source.shape[:at]) not in ends
        and product(source.shape[: at + 1]) in ends
        for at in phases
    )


def resamples(node: Node) -> bool:
    return (node.op is GATHER and _picks_columns(node)) or (node.op is RESHAPE and _interleaves(node))
