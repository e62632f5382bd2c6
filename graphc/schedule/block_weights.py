"""Tools for a back end's `Layouts`: any quantized weight as its fields, and as planes that one op decodes."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple

from graphc.ir import dtypes
from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node, Type
from graphc.ir.views import TRANSPOSE
from graphc.schedule.channels import ROW_MAJOR
from graphc.tensors import Tensor, shapes
from graphc.tensors.blocks import DECODE_BLOCKS, FORMATS, Fields, fields_of
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, cast, wrap
from graphc.tensors.quantized import DEQUANTIZE, RUN, unpacked

if TYPE_CHECKING:
    from graphc.codegen.builder import Builder
    from graphc.codegen.loop_ir import Value


class Coding(NamedTuple):
    bits: int
    zero: int
    table: tuple[int, ...] = ()


def quantized_side(matmul: Node) -> Node | None:
    """`weight`, if the matmul is `x @ weight.mT`, and that is one quantized matrix or a row of them."""
    right, batch = matmul.inputs[1], matmul["batch"]
    if batch > 1 or matmul["inner"] != 1 or 0 in right.shape or right.op is not TRANSPOSE:
        return None
    is_ours = right["axes"] == (*range(batch), batch + 1, batch) and right.inputs[0].op in (
        DECODE_BLOCKS,
        DEQUANTIZE,
    )
    return right.inputs[0] if is_ours else None


def as_fields(weight: Node) -> tuple[Fields, Coding] | None:
    """They are `[matrices, columns, blocks, count]`, and a block is whole runs."""
    first, *others = (x if x.ndim == 3 else x[None] for x in map(wrap, weight.inputs))
    if weight.op is DECODE_BLOCKS:
        own = FORMATS[weight["format"]]
        return fields_of(first, own), Coding(own.bits, own.zero, own.table)
    (scales, *zeros), bits, group = others, weight["bits"], weight["group"]
    if group % RUN or weight["size"] % group or scales.dtype == dtypes.float64:
        return None
    codes, scales = unpacked(first, bits).reshape(*scales.shape, group), scales[..., None]
    if not zeros:
        return Fields(codes, scales), Coding(bits, 2 ** (bits - 1))
    scales = cast(scales, dtypes.float32)
    return Fields(codes, scales, -cast(zeros[0], scales.dtype)[..., None] * scales), Coding(bits, 0)


def high_shift(number: Any, more: int) -> Any:
    """Where a word has a code's `more` high bits: in the same byte as its own word has the low ones."""
    return (number >> 1 & 3) * 8 + ((number >> 3) * 2 + (number & 1) & 8 // more - 1) * more


def _emit(k: Builder, *values: Value, coding: Coding, planes: tuple[str, ...], dtype: object) -> Value:
    own, more = dict(zip(planes, values)), coding.bits - 4
    code = k.convert(own["low"], dtypes.uint32)
    if coding.bits < 8:
        code = code >> (own["number"] & 7) * 4 & 15
    if "high" in own:
        code |= (own["high"] >> high_shift(own["number"], more) & 2**more - 1) << 4
    if coding.table:
        words = [
            k.constant(int.from_bytes(coding.table[at : at + 4], "little"), code.dtype)
            for at in range(0, 16, 4)
        ]
        word = k.select(code < 8, k.select(code < 4, *words[:2]), k.select(code < 12, *words[2:]))
        code = word >> (code & 3) * 8 & 255
    weight = (k.convert(code, dtypes.float32) - coding.zero) * factor(k, own, "scale")
    return weight + factor(k, own, "offset") if "offset" in own else weight


def factor(k: Builder, planes: dict[str, Value], name: str) -> Value:
    """A group's "scale" or "offset"."""
    own = planes.get(f"group_{name}s")
    return planes[name] if own is None else planes[name] * k.convert(own, dtypes.float32)


class _FromPlanes(Elementwise):
    """A weight, from its inputs, which `planes` names. A word of "low" has the low bits of eight codes."""

    def check(self, *inputs: Any, **attributes: Any) -> None:
        pass

    def infer(self, node: Node) -> Type:
        return node.inputs[0].shape, node["dtype"]


FROM_PLANES = _FromPlanes("from_planes", 0, (), NotImplemented, _emit, cost=8, saved=None)


def _words(codes: Tensor, shifts: list[int]) -> Tensor:
    """Of as many neighbours as there are `shifts`."""
    apart = codes.reshape(*codes.shape[:-1], int(codes.shape[-1]) // len(shifts), len(shifts))
    return reduce(or_, (cast(apart[..., at], dtypes.uint32) << shift for at, shift in enumerate(shifts)))


def with_planes(matmul: Node) -> Node | None:
    """The matmul by a weight whose codes lie along the sum in whole words, apart from their scales.

    One matrix of `DEQUANTIZE` already does.
    """
    weight = quantized_side(matmul)
    if not weight or (weight.op is DEQUANTIZE and not matmul["batch"]) or not (found := as_fields(weight)):
        return None
    (fields, coding), planes = found, {}
    *leading, size = fields.codes.shape
    runs, more = int(size) // RUN, coding.bits - 4
    planes["low"] = fields.codes if coding.bits == 8 else _words(fields.codes & 15, list(range(0, 32, 4)))
    if 0 < more < 4:
        planes["high"] = _words(
            fields.codes >> 4, [high_shift(number, more) for number in range(RUN // more)]
        )
    planes |= {name: x for name, x in fields._asdict().items() if x is not None and name != "codes"}
    shape = *leading, runs, 2, 2, 8

    def spread(plane: Tensor) -> Tensor:
        count = int(plane.shape[-1])
        own = (
            (runs, *{1: (1, 1, 1), 2: (2, 1, 1), 4: (2, 2, 1), RUN: (2, 2, 8)}[count // runs])
            if count > 1
            else (1,) * 4
        )
        return apply(ROW_MAJOR, plane.reshape(*leading, *own)).broadcast_to(shape)

    inputs = {name: spread(plane) for name, plane in planes.items()}
    if coding.bits < 8:
        inputs["number"] = cast(iota(RUN).reshape(2, 2, 8), dtypes.uint32).broadcast_to(shape)
    decoded = apply(FROM_PLANES, *inputs.values(), coding=coding, planes=tuple(inputs), dtype=weight.dtype)
    return matmul.with_inputs((matmul.inputs[0], shapes.reshape(decoded, weight.shape).mT.node))
