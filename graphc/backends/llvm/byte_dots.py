"""Sums of products of unsigned with signed bytes, four to a word, by whatever instructions a host has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import product

from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.backends.llvm.microkernels import dot
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Value
from graphc.ir.dtypes import DType, int8, int16, int32, uint8, uint32

# By the width of a vector: a feature, and with it LLVM's names for pmaddubsw, pmaddwd and pshufb.
_X86 = {
    64: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"),
    32: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"),
    16: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd", "ssse3.pshuf.b.128"),
}
# Given a step along K: the vectors of codes, side by side; or each row's word of bytes.
Operands = Callable[[int], Iterable[Value]]


def _x86_names(host: Host) -> list[str]:
    feature, *names = _X86[host.vector_bytes]
    return [f"llvm.x86.{name}" for name in names] if f"+{feature}" in host.features.split(",") else []


def _instruction(host: Host) -> DotProduct | None:
    return next((dots for dots in host.dots if dots.k_per_word == 4 and dots.words_at_once == 1), None)


def _as(k: Builder, value: Value, dtype: DType) -> Value:
    return k.pure("bitcast", value, dtype=dtype, lanes=value.lanes * value.dtype.itemsize // dtype.itemsize)


def tile_rows(host: Host) -> int:
    """Their sums fit in registers, at two vectors each."""
    return 8 if host.vector_bytes == 64 or not host.is_x86 else 4


def looked_up(k: Builder, host: Host, table: Sequence[int], words: Value) -> Value:
    """Each byte, which is below 16, as that entry of the table."""
    numbers = [int.from_bytes(table[at : at + 4], "little") for at in range(0, 16, 4)]
    quarter = k.ramp(words.lanes, uint32) & 3
    entries = reduce(
        lambda found, at: k.select(quarter.equals(at), numbers[at], found),
        (1, 2, 3),
        k.constant(numbers[0], uint32),
    )
    if names := _x86_names(host) if host.is_x86 else ["llvm.aarch64.neon.tbl1.v16i8"]:
        return _as(
            k, k.pure("intrinsic", _as(k, entries, uint8), _as(k, words, uint8), name=names[-1]), uint32
        )
    codes = _as(k, words, uint8)
    found = reduce(lambda found, at: k.select(codes.equals(at), table[at], found), range(16), codes)
    return _as(k, found, uint32)


def shift_of(host: Host, largest: int) -> int:
    """What `add_products` takes off each code, where its instruction is for signed bytes."""
    dots = _instruction(host)
    return 128 if dots and dots.left == int8 and largest > 127 else 0


def _through_shorts(
    k: Builder,
    names: Sequence[str],
    totals: list[list[Value]],
    steps: range,
    largest: int,
    codes: Operands,
    words: Operands,
) -> None:
    """Products are added up in 16 bits for as long as those cannot overflow. 8-bit codes go as two of 4."""
    count, lanes = 32767 // (2 * 127 * (15 if largest > 127 else largest)), totals[0][0].lanes
    shorts: dict[tuple[int, int], Value] = {}
    for shift, step in product((0, 4) if largest > 127 else (0,), steps):
        vectors = [(x >> shift if shift else x) & 0x0F0F0F0F if largest > 127 else x for x in codes(step)]
        for row, word in enumerate(words(step)):
            for column, vector in enumerate(vectors):
                operands = _as(k, vector, uint8), _as(k, k.splat(word, lanes), int8)
                pairs = k.pure("intrinsic", *operands, dtype=int16, lanes=2 * lanes, name=names[0])
                if (row, column) in shorts:
                    # Opaque, or LLVM adds them all at the end.
                    pairs = k.pure("opaque", shorts.pop((row, column)) + pairs)
                if (step + 1 - steps[0]) % count and step != steps[-1]:
                    shorts[row, column] = pairs
                    continue
                operands = pairs, k.constant(1 << shift, int16, 2 * lanes)
                widened = k.pure("intrinsic", *operands, dtype=int32, lanes=lanes, name=names[1])
                totals[row][column] = k.pure("opaque", totals[row][column] + widened)


def add_products(
    k: Builder,
    host: Host,
    totals: list[list[Value]],
    steps: range,
    largest: int,
    codes: Operands,
    words: Operands,
) -> None:
    """To `totals[row][vector]`. No code is above `largest`, and no row has a byte of -128."""
    dots = _instruction(host)
    if dots is None and host.is_x86 and (names := _x86_names(host)):
        return _through_shorts(k, names, totals, steps, largest, codes, words)
    for step in steps:
        vectors = [x ^ 0x80808080 if shift_of(host, largest) else x for x in codes(step)]
        for own, word in zip(totals, words(step)):
            for column, vector in enumerate(vectors):
                if dots:
                    own[column] = dot(k, dots, vector, k.splat(word, vector.lanes), own[column])
                for shift in () if dots else range(0, 32, 8):
                    byte = k.bitcast(word, int32) << 24 - shift >> 24
                    own[column] += k.bitcast(vector >> shift & 255, int32) * byte
