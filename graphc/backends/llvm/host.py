"""The processor that code is generated for, and the tiles that suit it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from graphc.backends.llvm import amx
from graphc.backends.llvm.entry import enters_llvm
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.ir.dtypes import DType, bfloat16, int8, int16, int32, uint8
from graphc.symbolic import Size
from graphc.system import processor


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
    dots: tuple[DotProduct, ...]
    has_scalef: bool = False  # one instruction multiplies a vector by powers of two
    is_amd: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def needs_stream_prefetch(self) -> bool:
        """AMD's processors fetch a stream quicker alone, unless it is masked."""
        return not self.is_amd

    @property
    def has_mask_registers(self) -> bool:
        return self.vector_bytes == 64

    @property
    def narrowest_masked(self) -> int:
        """The fewest bytes in a lane of a masked load or store."""
        return 1 if "+avx512bw" in self.features else 4 if self.vector_bytes > 16 else 16

    @property
    def has_slow_masked_stores(self) -> bool:
        """Before AVX-512, AMD's take a dozen cycles each."""
        return self.is_amd and not self.has_mask_registers

    @property
    def has_row_pointers(self) -> bool:
        """Whether the integer registers can point to every row of a tile."""
        return self.tile_rows <= 6

    @property
    def panel_bytes(self) -> int:
        return self.vector_bytes * self.tile_vectors

    @property
    def lanes(self) -> int:
        """How many elements a loop takes at once: two registers' worth, which hides most latency."""
        return self.vector_bytes // 2

    @property
    def narrow(self) -> Host:
        """With tiles of 32 bytes across."""
        size = min(self.vector_bytes, 32)
        return replace(self, vector_bytes=size, tile_vectors=32 // size, tile_rows=12 if size == 32 else 6)

    def for_columns(self, columns: Size, dtype: DType) -> Host:
        """With tiles half as high, which have row pointers, and as wide as so many columns need."""
        width, lower = self.panel_width(dtype), replace(self, tile_rows=self.tile_rows // 2)
        if self.has_row_pointers:
            return self
        if not isinstance(columns, int) or columns > width:
            return replace(lower, tile_vectors=2 * self.tile_vectors)
        return lower if 2 * columns > width else replace(lower, tile_vectors=1)

    def for_dots(self, dots: DotProduct, columns: Size) -> Host:
        """A matrix unit has tiles of its own."""
        return self if dots.words_at_once > 1 else self.for_columns(columns, int32)

    def panel_width(self, dtype: DType) -> int:
        return self.panel_bytes // dtype.itemsize


_BYTES, _SHORTS, _HALVES = (uint8, int8), (int16, int16), (bfloat16, bfloat16)
# By the width of a vector: the feature that gives each instruction, the best first.
_X86_DOTS = {
    64: [
        ("amx-int8", DotProduct(*_BYTES, "tdpbusd", amx.SIDE)),
        ("amx-bf16", DotProduct(*_HALVES, "tdpbf16ps", amx.SIDE)),
        ("avx512vnni", DotProduct(*_BYTES, "x86.avx512.vpdpbusd.512")),
        ("avx512vnni", DotProduct(*_SHORTS, "x86.avx512.vpdpwssd.512")),
        ("avx512bw", DotProduct(*_SHORTS, "x86.avx512.pmaddw.d.512")),
        ("avx512bf16", DotProduct(*_HALVES, "x86.avx512bf16.dpbf16ps.512")),
    ],
    32: [
        ("avxvnni", DotProduct(*_BYTES, "x86.avx512.vpdpbusd.256")),
        ("avxvnni", DotProduct(*_SHORTS, "x86.avx512.vpdpwssd.256")),
        ("avx2", DotProduct(*_SHORTS, "x86.avx2.pmadd.wd")),
    ],
    16: [],
}
_ARM_DOTS = [
    ("dotprod", DotProduct(int8, int8, "aarch64.neon.sdot.v4i32.v16i8")),
    ("bf16", DotProduct(*_HALVES, "aarch64.neon.bfdot.v4f32.v8bf16")),
]


def host_for(triple: str, cpu: str, features: str) -> Host:
    has = features.split(",").__contains__
    is_x86 = triple.startswith("x86_64")
    vector_bytes = 64 if has("+avx512f") else 32 if has("+avx") else 16
    dots = tuple(
        dots for feature, dots in (_X86_DOTS[vector_bytes] if is_x86 else _ARM_DOTS) if has("+" + feature)
    )
    if not is_x86:
        return Host(triple, cpu, features, 16, tile_rows=6, tile_vectors=4, native_half=True, dots=dots)
    tile_rows = 12 if has("+avx512f") else 6
    return Host(
        triple,
        cpu,
        # SSE4a's shuffles have no AVX form, and each switch between the two forms takes a hundred cycles.
        features.replace("+sse4a", "-sse4a"),
        vector_bytes,
        tile_rows,
        tile_vectors=2,
        native_half=has("+f16c"),
        dots=dots,
        has_scalef=has("+avx512f"),
        is_amd=has("+sse4a"),
    )


@cache
@enters_llvm
def this_host() -> Host:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    if triple.startswith(("aarch64", "arm64")):
        features = ",".join(filter(None, [features, *(f"+{name}" for name in processor.arm_dot_features())]))
    if "+amx-tile" in features and not processor.enable_amx():
        features = features.replace("+amx", "-amx")
    return host_for(triple, llvm.get_host_cpu_name(), features)
