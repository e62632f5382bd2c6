"""Sums of products of unsigned with signed bytes, four to a word, by whatever instructions a host has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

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
# The word of a row's bytes that goes with the vector of this number.
Words = Callable[[int], Value]


def _x86_names(host: Host) -> list[str]:
    feature, *names = _X86[host.vector_bytes]
    return [f"llvm.x86.{name}" for name in names] if f"+{feature}" in host.features.split(",") else []


def _instruction(host: Host) -> DotProduct | None:
    return next((dots for dots in host.dots if dots.k_per_word == 4 and dots.words_at_once == 1), None)


def _as(k: Builder, value: Value, dtype: DType) -> Value:
    return k.pure("bitcast", value, dtype=dtype, lanes=value.lanes * value.dtype.itemsize // dtype.itemsize)


def tile_rows(host: Host) -> int:
    """Their float sums fit in registers beside a run's decoded weights."""
    return 12 if host.vector_bytes == 64 or not host.is_x86 else 6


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
    """What `sums` takes off each code, where its instruction is for signed bytes."""
    dots = _instruction(host)
    return 128 if dots and dots.left == int8 and largest > 127 else 0


def _through_shorts(
    k: Builder, names: Sequence[str], vectors: Sequence[Value], largest: int, words: Words
) -> list[Value]:
    """Pairs of products are added up in 16 bits for as long as those cannot overflow."""
    halves = [(vectors, 1)]
    if largest > 127:
        halves = [([x >> shift & 0x0F0F0F0F for x in vectors], 1 << shift) for shift in (0, 4)]
        largest = 15
    terms, count, lanes = [], 32767 // (2 * 127 * largest), vectors[0].lanes
    for own, weight in halves:
        pairs = [
            k.pure(
                "intrinsic",
                _as(k, vector, uint8),
                _as(k, k.splat(words(at), lanes), int8),
                dtype=int16,
                lanes=2 * lanes,
                name=names[0],
            )
            for at, vector in enumerate(own)
        ]
        for first in range(0, len(pairs), count):
            operands = reduce(add, pairs[first : first + count]), k.constant(weight, int16, 2 * lanes)
            terms.append(k.pure("intrinsic", *operands, dtype=int32, lanes=lanes, name=names[1]))
    return terms


def sums(
    k: Builder, host: Host, vectors: Sequence[Value], largest: int, rows: Sequence[tuple[Words, Value]]
) -> list[Value]:
    """For each row: its start, plus its words' products with the `vectors` of codes. It has no -128."""
    totals, dots = [k.splat(start, vectors[0].lanes) for _, start in rows], _instruction(host)
    if dots is None and host.is_x86 and (names := _x86_names(host)):
        return [
            reduce(add, _through_shorts(k, names, vectors, largest, words), total)
            for (words, _), total in zip(rows, totals)
        ]
    for at, vector in enumerate(vectors):
        if shift_of(host, largest):
            vector ^= 0x80808080
        for row, (words, _) in enumerate(rows):
            word = words(at)
            if dots:
                totals[row] = dot(k, dots, vector, k.splat(word, vector.lanes), totals[row])
                continue
            for shift in range(0, 32, 8):
                totals[row] += k.bitcast(vector >> shift & 255, int32) * (
                    k.bitcast(word, int32) << 24 - shift >> 24
                )
    return totals
