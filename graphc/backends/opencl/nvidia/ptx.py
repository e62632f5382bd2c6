"""PTX instructions that OpenCL C has no words for. Local memory is addressed by uint32 byte offsets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphc.backends.opencl import hardware
from graphc.backends.opencl.builder import GroupBuilder
from graphc.codegen import coefficients
from graphc.codegen.loop_ir import Operand, Value, Variable
from graphc.ir.dtypes import DType, bfloat16, float16, float32, uint16, uint32

WARP = hardware.WARP
WARP_GROUP = 128
LOG2_E = 1 / math.log(2)
TYPE_NAMES = {float16: "f16", bfloat16: "bf16", float32: "tf32"}


def word(k: GroupBuilder, operand: Operand) -> Value:
    return k.convert(operand, uint32) if isinstance(operand, Value) else k.constant(operand, uint32)


def _one(k: GroupBuilder, text: str, dtype: DType, *inputs: Value) -> Value:
    return k.asm(text, *inputs, results=[(dtype, 1)])[0]


def lanes_of(k: GroupBuilder, vector: Value) -> list[Value]:
    return [k.lane(vector, at) for at in range(vector.lanes)]


def lanewise(k: GroupBuilder, function: Callable[[Value], Value], vector: Value) -> Value:
    return k.joined([function(lane) for lane in lanes_of(k, vector)])


def exp2(k: GroupBuilder, x: Value) -> Value:
    return _one(k, "ex2.approx.ftz.f32 $0,$1;", float32, x)


def exp(k: GroupBuilder, x: Value) -> Value:
    return lanewise(k, lambda lane: exp2(k, lane * LOG2_E), x)


def sigmoid(k: GroupBuilder, x: Value) -> Value:
    """To about 1e-7 of 1, which is far inside a 16-bit float's rounding."""
    return lanewise(
        k, lambda lane: _one(k, "rcp.approx.ftz.f32 $0,$1;", float32, 1 + exp2(k, lane * -LOG2_E)), x
    )


def one_plus_erf(k: GroupBuilder, x: Value) -> Value:
    """To about 4e-7 of 1, in half the instructions that `erf` takes."""
    size, (*terms, last) = k.pure("abs", x), coefficients.LOG2_ERFC
    fitted, slope = k.library("fmin", size, coefficients.ERF_IS_ONE), k.constant(last, float32)
    for term in reversed(terms):
        slope = k.fma(slope, fitted, term)
    tail = lanewise(k, lambda lane: exp2(k, lane), slope * size)
    return k.select(x < 0, tail, 2 - tail)


def largest(k: GroupBuilder, a: Value, b: Value, c: Value) -> Value:
    """Of three integers, in a form that the assembler makes one instruction of."""
    return _one(k, "{ .reg .s32 t; max.s32 t,$1,$2; max.s32 $0,t,$3; }", a.dtype, a, b, c)


def pack_pair(k: GroupBuilder, low: Value, high: Value, dtype: DType) -> Value:
    """Two float32 values, rounded to a 16-bit float each, in one word."""
    return _one(k, f"cvt.rn.{TYPE_NAMES[dtype]}x2.f32 $0,$1,$2;", uint32, high, low)


def pack_pairs(k: GroupBuilder, values: Sequence[Value], dtype: DType) -> list[Value]:
    return [pack_pair(k, low, high, dtype) for low, high in zip(values[::2], values[1::2])]


def halves_of(k: GroupBuilder, words: Value) -> Value:
    return k.joined([k.convert(half, uint16) for pair in lanes_of(k, words) for half in (pair, pair >> 16)])


def pairwise(k: GroupBuilder, function: Callable[..., Value], *vectors: Value) -> Value:
    """16-bit lanes, from a function that takes two lanes of each vector and gives one word."""
    words = [function(*(k.part(vector, at, 2) for vector in vectors)) for at in range(0, vectors[0].lanes, 2)]
    return halves_of(k, k.joined(words))


def word_of_pair(k: GroupBuilder, pair: Value) -> Value:
    return word(k, k.lane(pair, 0)) | word(k, k.lane(pair, 1)) << 16


def byte_in_float(k: GroupBuilder, source: Value, byte: int, bits: int) -> Value:
    """The float32 with these bits, but for one byte of `source` as its second lowest."""
    return k.bitcast(_one(k, f"prmt.b32 $0,$1,{bits},{0x7604 | byte << 4};", uint32, source), float32)


def looked_up(k: GroupBuilder, table: tuple[int, ...], codes: Value) -> Value:
    """The bytes that the lowest four 4-bit `codes` name in a table of sixteen."""
    words = [int.from_bytes(table[at : at + 4], "little") for at in range(0, 16, 4)]
    low, high = (
        _one(k, f"prmt.b32 $0,{a},{b},$1;", uint32, codes & 0x7777) for a, b in (words[:2], words[2:])
    )
    return _one(k, "prmt.b32 $0,$1,$2,$3;", uint32, low, high, codes >> 1 & 0x4444 | 0x3210)


def halves_from(k: GroupBuilder, low: Value, high: Value, half: int) -> Value:
    """A word of the same half of two words."""
    return _one(k, f"prmt.b32 $0,$1,$2,{0x7632 if half else 0x5410};", uint32, low, high)


def masked_into(k: GroupBuilder, source: Value, mask: int, rest: Value) -> Value:
    """`source & mask | rest`, in one instruction."""
    return _one(k, f"lop3.b32 $0,$1,{mask},$2,0xEA;", uint32, source, rest)


def fma_of_pairs(k: GroupBuilder, dtype: DType, a: Value, b: Value, c: Value) -> Value:
    return _one(k, f"fma.rn.{TYPE_NAMES[dtype]}x2 $0,$1,$2,$3;", uint32, a, b, c)


def multiply_fragments(k: GroupBuilder, dtype: DType, sums: Variable, left: Value, right: Value) -> None:
    """Add the product of 16 rows and 8 columns of 32 bytes, which a warp holds in four words and in two."""
    name, terms = TYPE_NAMES[dtype], 32 // dtype.itemsize
    text = f"mma.sync.aligned.m16n8k{terms}.row.col.f32.{name}.{name}.f32 {{$0}},{{$1}},{{$2}},{{$0}};"
    k.asm(text, left, right, updates=[sums])


def transposed(k: GroupBuilder, pair: Value) -> Value:
    """Of the 8 x 8 elements of which each thread of a warp holds a pair."""
    return _one(k, "movmatrix.sync.aligned.m8n8.trans.b16 $0,$1;", uint32, pair)


def half_pair(k: GroupBuilder, instruction: str, *pairs: Value) -> Value:
    """Arithmetic on two float16 values at once. It rounds as going through float32 does."""
    return _one(k, f"{instruction}.rn.f16x2 $0,$1,$2;", uint32, *(word_of_pair(k, pair) for pair in pairs))


def uniform(k: GroupBuilder, value: Value) -> Value:
    """A value that is the same across the warp, in a form that tells the assembler so."""
    return k.convert(_one(k, "shfl.sync.idx.b32 $0,$1,0,31,-1;", uint32, word(k, value)), value.dtype)


def across_quad(k: GroupBuilder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Fold over the four neighbouring threads that share a row of a tile of sums."""
    for distance in (1, 2):
        value = combine(value, k.from_neighbour(value, distance))
    return value


def any_in_warp(k: GroupBuilder, condition: Value) -> Value:
    text = "{ .reg .pred p; setp.ne.u32 p,$1,0; vote.sync.any.pred p,p,-1; selp.u32 $0,1,0,p; }"
    return _one(k, text, uint32, word(k, condition)).differs(0)


def order(k: GroupBuilder, text: str, *inputs: Operand) -> None:
    """An instruction that touches memory or waits, and whose inputs are words."""
    k.asm(text, *(word(k, operand) for operand in inputs), touches_memory=True)


def sync_warp(k: GroupBuilder) -> None:
    order(k, "bar.warp.sync -1;")


def store_local(k: GroupBuilder, address: Value, words: Sequence[Value]) -> None:
    shape = f".v{len(words)}.b32 [$0],{{$1}}" if len(words) > 1 else ".b32 [$0],$1"
    k.asm(f"st.shared{shape};", word(k, address), k.joined(words), touches_memory=True)


def load_four(k: GroupBuilder, text: str, dtype: DType, *inputs: Value) -> Value:
    """An instruction that loads sixteen bytes, as four words."""
    return k.asm(text, *inputs, results=[(dtype, 4)], touches_memory=True)[0]


def load_local(k: GroupBuilder, address: Value, dtype: DType) -> Value:
    return load_four(k, "ld.shared.v4.b32 {$0},[$1];", dtype, word(k, address))
