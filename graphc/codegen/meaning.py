"""An elementwise node in the loop IR: its op's own meaning, between the conversions of its dtypes."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.codegen.builder import Builder
from graphc.codegen.conversions import cast, decode, encode, in_registers
from graphc.codegen.loop_ir import Value
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import HALVES
from graphc.ir.node import Node

_SIGN = 0x8000  # of a 16-bit float


def emit(k: Builder, node: Node, operands: Sequence[Value]) -> Value:
    """Rounded to its dtype. The first ops work on values as they are stored."""
    op = node.op
    assert isinstance(op, ew.Elementwise)
    if op is ew.BITCAST:
        return k.bitcast(operands[0], in_registers(node.dtype))
    if op is ew.CAST:
        return cast(k, operands[0], node.inputs[0].dtype, node.dtype)
    if op is ew.WHERE:
        return op.emit(k, *operands)
    if op in (ew.ABS, ew.NEGATIVE) and node.dtype in HALVES:
        return operands[0] & _SIGN - 1 if op is ew.ABS else operands[0] ^ _SIGN
    working = [decode(k, value, source.dtype) for value, source in zip(operands, node.inputs)]
    return encode(k, op.emit(k, *working, **node.attributes), node.dtype)
