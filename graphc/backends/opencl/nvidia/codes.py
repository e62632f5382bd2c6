"""Quantized weights that a thread decodes between its loads and the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.runs import depends_on, has_aligned_runs
from graphc.codegen.conversions import decode
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, FORMULA, constant, value_of
from graphc.schedule.block_weights import FROM_PLANES, factor, high_shift
from graphc.schedule.kernels import ALWAYS, LOAD, Axes, loads_in

# With a byte in the second lowest place, this is the float 32768 + byte. Converting is far slower.
_BIAS, _BIAS_BITS = 32768, 0x47000000


class Codes(NamedTuple):
    """Weights are `(code - zero) * scale`, rounded to `dtype`. 16 bytes of codes share a zero and a scale."""

    load: Node
    bits: int
    zero: Node
    scale: Node
    dtype: DType

    @property
    def run(self) -> int:
        return 128 // self.bits

    @property
    def small_loads(self) -> list[tuple[Node, int]]:
        """What a run needs beside its codes, and how far into the run."""
        return [(load, 0) for load in loads_in([self.zero, self.scale])]

    def decoded(self, place: Scope, words: Value, small: Sequence[Value], is_inside: Value) -> list[Value]:
        """Pairs of weights, or zeros unless `is_inside`."""
        k = place.k
        place.known.update(zip((load for load, _ in self.small_loads), small))
        assert isinstance(k, GroupBuilder)
        if self._goes_in_pairs:
            return self._decoded_in_pairs(
                k, words, k.select(is_inside, ptx.word(k, place.value(self.scale.inputs[0])), 0)
            )
        codes, zero, scale = [], place.value(self.zero), k.select(is_inside, place.value(self.scale), 0)
        for word in ptx.lanes_of(k, words):
            sources = [word] if self.bits == 8 else [word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F]
            codes += [
                ptx.byte_in_float(k, source, byte, _BIAS_BITS) for byte in range(4) for source in sources
            ]
        if self._has_exact_offset:
            weights = [k.fma(code, scale, -(zero + _BIAS) * scale) for code in codes]
        else:
            weights = [(code - _BIAS - zero) * scale for code in codes]
        return ptx.pack_pairs(k, weights, self.dtype)

    def _decoded_in_pairs(self, k: GroupBuilder, words: Value, scale: Value) -> list[Value]:
        """A word's codes i and i + 4 go in the last bits of two floats whose last bit is worth 1."""

        def twice(number: float) -> Value:
            return ptx.word(k, constant(number, self.dtype)["bits"] * 0x10001)

        bias, scales = 2 ** (dtypes.digits(self.dtype) - 1), scale * 0x10001
        biased = (
            ptx.masked_into(k, word >> shift, 0x000F000F, twice(bias))
            for word in ptx.lanes_of(k, words)
            for shift in range(0, 16, 4)
        )
        centred = (ptx.fma_of_pairs(k, self.dtype, pair, twice(1), twice(-bias - 8)) for pair in biased)
        return [ptx.fma_of_pairs(k, self.dtype, pair, scales, twice(-0.0)) for pair in centred]

    def in_order(self, k: GroupBuilder, words: Value) -> list[Value]:
        """Eight elements of the other side, paired as `decoded` pairs the weights."""
        pairs = ptx.lanes_of(k, words)
        if not self._goes_in_pairs:
            return pairs
        return [ptx.halves_from(k, pairs[at // 2], pairs[at // 2 + 2], at % 2) for at in range(4)]

    @property
    def _goes_in_pairs(self) -> bool:
        """The product of a small integer and a scale of the weights' own type is rounded once either way."""
        return self.bits == 4 and self._has_exact_offset and self.scale.inputs[0].dtype == self.dtype

    @property
    def _has_exact_offset(self) -> bool:
        """Whether `(bias + zero) * scale` fits a float32, so that one multiply-add gives the same weight."""
        is_middle = self.zero.op is CONSTANT and value_of(self.zero) == 2 ** (self.bits - 1)
        return is_middle and self.scale.op is ew.CAST and self.scale.inputs[0].dtype in dtypes.HALVES


class Planes:
    """As `Codes`, for a `FROM_PLANES`."""

    def __init__(self, node: Node) -> None:
        self._coding, self._dtype, planes = node["coding"], node.dtype, dict(zip(node["planes"], node.inputs))
        self.load, self.run = planes.pop("low"), 16 if self._coding.bits == 8 else 32
        self._planes = {name: x for name, x in planes.items() if name != "number"}
        # Only with 6 bits do the halves of a run differ in their high words and their groups.
        self._starts = (0, 16) if self._coding.bits == 6 else (0,)
        self.small_loads = [(load, start) for start in self._starts for load in self._planes.values()]

    def _bytes(
        self, k: GroupBuilder, word: Value, number: int, high: Value | None
    ) -> list[tuple[Value, int]]:
        """For each code of the run's word of this `number`: a word that has its value, and in which byte."""
        bits, table = self._coding.bits, self._coding.table
        if bits == 8:
            return [(word, byte) for byte in range(4)]
        if table:
            halves = [ptx.looked_up(k, table, word), ptx.looked_up(k, table, word >> 16)]
            return [(half, byte) for half in halves for byte in range(4)]
        sources = [word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F]
        for odd in (0, 1) if high is not None else ():
            assert high is not None
            down = high_shift(8 * number + odd, bits - 4) - 4
            sources[odd] |= (high >> down if down > 0 else high << -down) & (2 ** (bits - 4) - 1) * 0x10101010
        return [(source, byte) for byte in range(4) for source in sources]

    def decoded(self, place: Scope, words: Value, small: Sequence[Value], is_inside: Value) -> list[Value]:
        k, values, weights = place.k, iter(small), []
        assert isinstance(k, GroupBuilder)
        halves = [
            {name: decode(k, next(values), x.dtype) for name, x in self._planes.items()} for _ in self._starts
        ]
        for number, word in enumerate(ptx.lanes_of(k, words)):
            own = halves[number * len(halves) // 4]
            scale = k.select(is_inside, factor(k, own, "scale"), 0)
            offset = k.select(is_inside, factor(k, own, "offset"), 0) if "offset" in own else None
            for source, byte in self._bytes(k, word, number, own.get("high")):
                value = ptx.byte_in_float(k, source, byte, _BIAS_BITS) - (_BIAS + self._coding.zero)
                weights.append(value * scale if offset is None else k.fma(value, scale, offset))
        return ptx.pack_pairs(k, weights, self._dtype)

    def in_order(self, k: GroupBuilder, words: Value) -> list[Value]:
        return ptx.lanes_of(k, words)


def _inputs_of(node: Node, op: object) -> tuple[Node, ...]:
    return node.inputs if node.op is op else ()


def codes_in(value: Node, inner: Axes) -> Codes | Planes | None:
    """Recognises what `dequantize` becomes in a kernel, and `with_planes`."""
    # A gather gives 0 for a matrix that there is not, as the loads under it do.
    node = value.inputs[1] if value.op is ew.WHERE else value
    if node.op is FROM_PLANES:
        return Planes(node) if node.inputs[0].op is LOAD else None
    try:
        (product,) = _inputs_of(value, ew.CAST)
        difference, scale = _inputs_of(product, ew.MULTIPLY)
        widened, zero = _inputs_of(difference, ew.SUBTRACT)
        (load,) = _inputs_of(widened, ew.CAST)
        bits, within = 8, inner[-1:]
        if load.op is ew.AND and len(inner) > 1 and inner[-1].extent == 2:
            shifted, mask = load.inputs
            load, shift = _inputs_of(shifted, ew.RIGHT_SHIFT)
            nibble = ew.CAST(
                ew.MULTIPLY(FORMULA(formula=inner[-1]), constant(4, dtypes.int64)), dtype=load.dtype
            )
            if shift is not nibble or mask is not constant(15, load.dtype) or depends_on(load, inner[-1]):
                return None
            bits, within = 4, inner[-2:]
    except ValueError:
        return None
    if (
        load.op is not LOAD
        or load.inputs != (ALWAYS,)
        or (load.dtype, product.dtype) != (dtypes.uint8, dtypes.float32)
    ):
        return None
    if not has_aligned_runs(load, within[:1]) or depends_on(zero, *within) or depends_on(scale, *within):
        return None
    return Codes(load, bits, zero, scale, value.dtype)
