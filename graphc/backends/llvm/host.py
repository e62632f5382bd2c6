"""The processor that code is generated for, and the tiles that suit it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from graphc.ir.dtypes import DType


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str  # in LLVM's notation: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def native_half(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @property
    def tile_rows(self) -> int:
        """A tile's sums, one row of its right side and one broadcast must all fit in registers."""
        return 12 if self.vector_bytes == 64 else 6

    @property
    def panel_bytes(self) -> int:
        """The width of a tile. NEON has 32 registers, all narrow."""
        return self.vector_bytes * (2 if self.is_x86 else 4)

    @property
    def lanes(self) -> int:
        """How many elements a loop takes at once: two registers' worth, which hides most latency."""
        return self.vector_bytes // 2

    def panel_width(self, dtype: DType) -> int:
        return self.panel_bytes // dtype.itemsize


@cache
def this_host() -> Host:
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
