"""The layouts that the CPU's products and convolutions read fastest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphc.backends.llvm.layouts.blocks import PACK_BLOCKS, with_blocks
from graphc.backends.llvm.layouts.channels import with_channels_last
from graphc.backends.llvm.layouts.direct import with_direct_convolutions
from graphc.backends.llvm.layouts.dots import with_dots
from graphc.backends.llvm.layouts.padding import with_shared_padding
from graphc.backends.llvm.layouts.panels import with_halves, with_panels
from graphc.backends.llvm.layouts.planes import with_planes
from graphc.backends.llvm.layouts.quantized import with_quantized_panels
from graphc.ir import dtypes
from graphc.ir.graph import Graph
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.schedule.target import Layouts
from graphc.symbolic import product

if TYPE_CHECKING:
    from graphc.backends.llvm.host import Host


@dataclass(frozen=True)
class PanelLayouts(Layouts):
    host: Host
    packs_updated_weights, packing_ops = True, (PACK_BLOCKS,)

    def pack(self, matmul: Node) -> Node | None:
        dtype, columns = dtypes.working(matmul.dtype), product(MATMUL.groups(matmul)[-1])
        host = self.host.for_columns(columns, dtype) if matmul.dtype == dtype else self.host
        return with_panels(matmul, host.panel_width(dtype))

    def pack_narrow(self, matmul: Node) -> Node | None:
        if (columns := product(MATMUL.groups(matmul)[-1])) == 1:  # one column is left to `sum_thin_product`
            return None
        width = self.host.panel_width(dtypes.float32)
        packed = with_blocks(matmul, self.host.lanes) or with_halves(matmul, width)
        if packed or matmul.inputs[0].shape[: matmul["batch"]] != matmul.inputs[1].shape[: matmul["batch"]]:
            return packed  # the others cannot pick matrices
        widths = {x: self.host.for_dots(x, columns).panel_width(dtypes.float32) for x in self.host.dots}
        return with_quantized_panels(matmul, width) or with_dots(matmul, widths)

    def for_convolutions(self, graph: Graph) -> Graph:
        graph = with_planes(with_direct_convolutions(graph, self.host))
        return with_shared_padding(with_channels_last(graph, self.pack))
