"""Intel's AMX: a tile of 32 by 32 sums in four of its registers, and two each for the operands."""

from __future__ import annotations

from functools import cache

from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Operand, Value
from graphc.ir import dtypes

SIDE = 16  # a register's rows, and the words in each


def _run(k: Builder, name: str, *operands: Value) -> None:
    k.statement("command", *operands, name=f"llvm.x86.{name}")


def configure(k: Builder, scratch: Value) -> None:
    """Give all eight registers their full size. `scratch` has room for 16 words."""
    palette, row_bytes, rows = [1, 0, 0, 0], [0x00400040] * 4 + [0] * 4, [0x10101010] * 2 + [0] * 2
    for at, word in enumerate(palette + row_bytes + rows):
        k.store(scratch, at, k.constant(word, scratch.dtype))
    _run(k, "ldtilecfg", scratch)


def release(k: Builder) -> None:
    _run(k, "tilerelease")


@cache
def multiply_tile(instruction: str, a_row: int, c_row: int) -> Function:
    """As `microkernels.multiply_tile`, in words. It always writes 32 rows, and K is a multiple of 16."""
    k = Builder(f"multiply_tile_{instruction}_{a_row}_{c_row}")
    a, b, c = (k.parameter(dtypes.uint32, pointer=True) for _ in range(3))
    k_size, add, _, prefetch, prefetch_stride = (k.parameter(dtypes.int64) for _ in range(5))
    register, width = [k.constant(number, dtypes.uint8) for number in range(8)], 2 * SIDE
    corners = [row * SIDE * c_row + column * SIDE for row in range(2) for column in range(2)]

    def move(name: str, number: int, pointer: Value, offset: Operand, row: int) -> None:
        _run(k, name, register[number], k.advance(pointer, offset), k.index(4 * row))

    for number, corner in enumerate(corners):
        with k.when(add.equals(0)):
            _run(k, "tilezero", register[number])
        with k.when(add.differs(0)):
            move("tileloadd64", number, c, corner, c_row)
    with k.loop(0, k_size, SIDE) as k_step:
        for half in range(2):
            move("tileloadd64", 4 + half, a, k_step + half * SIDE * a_row, a_row)
            move("tileloadd64", 6 + half, b, k_step * width + half * SIDE, width)
        for number in range(4):
            _run(k, instruction, register[number], register[4 + number // 2], register[6 + number % 2])
        with k.loop(0, prefetch_stride * (SIDE // 4), SIDE) as line:
            k.statement("prefetch", b, prefetch + k_step // 4 * prefetch_stride + line, level=2)
    for number, corner in enumerate(corners):
        move("tilestored64", number, c, corner, c_row)
    return k.function
