"""Which powers of two are known to divide a function's integers and addresses."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.backends.opencl.hardware import VECTOR_BYTES
from graphc.codegen.loop_ir import Function, Instruction, Loop, Statement, Value


class Alignment:
    """Factors go up to `VECTOR_BYTES`, which is all that an access can use. A pointer's is in bytes."""

    def __init__(self, function: Function) -> None:
        self._factors = {value.number: VECTOR_BYTES for value in function.parameters if value.is_pointer}
        self._visit(function.body)

    def of_access(self, pointer: Value, offset: Value) -> int:
        return min(self._factor(pointer), self._factor(offset) * pointer.dtype.itemsize)

    def _factor(self, value: Value) -> int:
        if isinstance(value.constant, int):
            return min(value.constant & -value.constant or VECTOR_BYTES, VECTOR_BYTES)
        return self._factors.get(value.number, 1)

    def _visit(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                self._factors[statement.counter.number] = min(
                    map(self._factor, (statement.start, statement.step))
                )
            if not isinstance(statement, Instruction):
                self._visit(statement.body)
            elif (result := statement.result) is not None and (
                result.is_pointer or result.dtype.kind in "iu"
            ):
                self._factors[result.number] = min(self._of_result(statement), VECTOR_BYTES)

    def _of_result(self, instruction: Instruction) -> int:
        factors = [self._factor(operand) for operand in instruction.operands]
        match instruction.op:
            case "add" | "subtract" | "rest" | "or" | "xor" | "bitcast" | "convert":
                return min(factors)
            case "select":
                return min(factors[1:])
            case "and":
                return max(factors)
            case "multiply":
                return factors[0] * factors[1]
            case "left_shift":
                return factors[0] << int(instruction.operands[1].constant or 0)
            case "advance":
                return self.of_access(*instruction.operands)
            case "multiple_of":
                return max(factors[0], int(instruction.attributes["factor"]))
            case "array":
                return int(instruction.attributes["alignment"])
        return 1
