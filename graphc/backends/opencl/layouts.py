"""The layouts of every OpenCL device."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir.node import Node
from graphc.schedule.block_weights import with_planes
from graphc.schedule.target import Layouts


@dataclass(frozen=True)
class PlaneLayouts(Layouts):
    def pack_narrow(self, matmul: Node) -> Node | None:
        return with_planes(matmul)
