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
    vector_bytes: int
    # A product's tile. Its sums, one row of its right side and one broadcast all fit in registers.
    tile_rows: int
    tile_vectors: int
    native_half: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def panel_bytes(self) -> int:
        return self.vector_bytes * self.tile_vectors

    @property
    def lanes(self) -> int:
        """How many elements a loop takes at once: two registers' worth, which hides most latency."""
        return self.vector_bytes // 2

    def panel_width(self, dtype: DType) -> int:
        return self.panel_bytes // dtype.itemsize


def host_for(triple: str, cpu: str, features: str) -> Host:
    has = features.split(",").__contains__
    if not triple.startswith("x86_64"):
        return Host(triple, cpu, features, vector_bytes=16, tile_rows=6, tile_vectors=4, native_half=True)
    vector_bytes = 64 if has("+avx512f") else 32 if has("+avx") else 16
    tile_rows = 12 if has("+avx512f") else 6
    return Host(triple, cpu, features, vector_bytes, tile_rows, tile_vectors=2, native_half=has("+f16c"))


@cache
def this_host() -> Host:
    return host_for(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
