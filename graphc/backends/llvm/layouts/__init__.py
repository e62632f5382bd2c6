"""The layouts that the CPU's products and convolutions read fastest."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.backends.llvm.layouts.blocks import PACK_BLOCKS, with_blocks
from graphc.backends.llvm.layouts.channels import with_channels_last
from graphc.backends.llvm.layouts.dots import DotProduct, with_dots
from graphc.backends.llvm.layouts.panels import with_halves, with_panels
from graphc.backends.llvm.layouts.quantized import with_quantized_panels
from graphc.ir import dtypes
from graphc.ir.graph import Graph
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.schedule.target import Layouts
from graphc.symbolic import product


@dataclass(frozen=True)
class PanelLayouts(Layouts):
    panel_bytes: int  # the width of a packed weight's panels, in working precision
    dots: tuple[DotProduct, ...]  # the best first
    vector_bytes: int
    packs_updated_weights, packing_ops = True, (PACK_BLOCKS,)

    def pack(self, matmul: Node) -> Node | None:
        return with_panels(matmul, self.panel_bytes // dtypes.working(matmul.dtype).itemsize)

    def pack_narrow(self, matmul: Node) -> Node | None:
        if product(MATMUL.groups(matmul)[-1]) == 1:  # one column is left to `sum_thin_product`
            return None
        width = self.panel_bytes // 4
        packed = with_blocks(matmul, self.vector_bytes // 2) or with_halves(matmul, width)
        if packed or matmul.inputs[0].shape[: matmul["batch"]] != matmul.inputs[1].shape[: matmul["batch"]]:
            return packed  # the others cannot pick matrices
        return with_quantized_panels(matmul, width) or with_dots(matmul, self.dots, width)

    def for_convolutions(self, graph: Graph) -> Graph:
        return with_channels_last(graph)
