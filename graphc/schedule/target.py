"""What the scheduler may do, and what it needs to know about a device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from graphc.ir.graph import Graph
from graphc.ir.node import Node, Op
from graphc.tensors.attention import TILED, multiplied_inputs

# Each has a stable name, so that it can be blamed and disabled.
FUSIONS = {
    "batch_products": "a scan's products of its rows, or that it only adds up, are one product outside it",
    "hoist_invariants": "costly work that is the same in every round is done before its loop",
    "fold_views": "views become index arithmetic in their readers and writers",
    "fuse_elementwise": "chains of elementwise ops share a loop",
    "fuse_reductions": "row reductions share a kernel with the work before and after them",
    "fuse_prologue": "a product or attention computes its operands as it loads them",
    "fuse_epilogue": "elementwise work on a product or attention happens before the store",
    "tile_attention": "attention is one kernel that never holds the scores",
    "recompute_cheap_values": "a later kernel works a value out again, where that is cheaper than storing it",
    "store_channels_last": "a convolution's image and depthwise filters are laid out for it first",
    "prepare_weights": "work on weights alone, packing included, is done once",
    "bundle_small_updates": "small elementwise updates share a launch",
    "update_in_place": "updates and `at` writes reuse their buffer",
    "share_kernels": "kernels that differ only in offsets and scalars are one, with those as arguments",
}


@dataclass(frozen=True)
class Layouts:
    """A back end's own ways of laying out weights and images. These leave everything as it is."""

    packs_updated_weights: ClassVar[bool] = False  # once a run
    # Composites that stay whole until they are prepared, so that weights of one shape share one body.
    packing_ops: ClassVar[tuple[Op, ...]] = ()

    def pack(self, matmul: Node) -> Node | None:
        """The matmul, with its right side in the layout that the kernels read fastest.

        That side may have other matrices than the left has, of which a gather then picks some.
        """
        return None

    def pack_narrow(self, matmul: Node) -> Node | None:
        """The same, for weights that are multiplied as the narrow numbers that they are."""
        return None

    def for_convolutions(self, graph: Graph) -> Graph:
        return graph


@dataclass(frozen=True)
class Target:
    layouts: Layouts = Layouts()
    widest_attention: int = 0  # the largest head width that has a kernel
    has_float64: bool = True
    gains_by_winograd: bool = False
    allows_tf32: bool = False  # a program's choice, and not the device's
    buffers_for_each_kernel: int = 48
    integers_for_each_kernel: int = 64  # with the buffers, in the 1,024 bytes that every OpenCL device takes
    sum_block: int = 1 << 15  # a reduction to one value is split into blocks of this many terms
    splits_reductions: bool = False  # its kernels do that themselves, and only at sizes that need it
    folds_down_columns: bool = False  # with lanes across rows, so what a fold stores whole should lie so too
    costliest_in_a_scan: float = math.inf  # in additions, of work that would be fused without vectors
    longest_selected: int = 0  # a row whose first few places its sorting kernel finds without help
    avoids_gathers: bool = False  # see `resampling.py` and `transposing.py`

    def has_attention_kernel(self, node: Node) -> bool:
        widths = [source.shape[-1] for source in multiplied_inputs(node)] if node.op in TILED else [0]
        return all(isinstance(width, int) and 0 < width <= self.widest_attention for width in widths)
