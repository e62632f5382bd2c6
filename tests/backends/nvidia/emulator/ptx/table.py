"""The table of opcodes, and what their functions are given."""

import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..memory import Fault

_KINDS = {"b": "uint", "u": "uint", "s": "int"}
TYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        **{f"{letter}{bits}": f"{kind}{bits}" for letter, kind in _KINDS.items() for bits in (8, 16, 32, 64)},
        **{"pred": bool, "f16": "float16", "f32": "float32", "f64": "float64", "tf32": "float32"},
        **{"bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
        **{"f16x2": "uint32", "bf16x2": "uint32"},
    }.items()
}
PRED, U16, U32, U64, S32, S64, F32 = (
    TYPES[name] for name in ("pred", "u16", "u32", "u64", "s32", "s64", "f32")
)

# Modifiers that several opcodes take. Memory is sequentially consistent here, so orderings change nothing.
ORDERINGS = "weak relaxed acquire release acq_rel sc volatile cta cluster gpu sys"
SHARED = "shared shared::cta shared::cluster"


class Opcode(NamedTuple):
    function: Callable
    modifiers: re.Pattern
    is_threadwise: bool  # no thread can tell which others run with it
    may_wait: bool


OPCODES = {}


def opcode(names, modifiers="", threadwise=False):
    """`modifiers` are patterns for all that the function understands, beside types. Any other is refused.

    The function takes a `Step`. One that may have to wait is a generator, and yields what it waits for.
    """

    def add(function):
        pattern = re.compile("|".join(modifiers.split()))
        for name in names.split():
            OPCODES[name] = Opcode(function, pattern, threadwise, inspect.isgeneratorfunction(function))
        return function

    return add


class Step:
    """One instruction, as the active threads of one warp execute it."""

    __slots__ = ("instruction", "mask", "modifiers", "name", "operands", "registers", "types", "warp")

    def __init__(self, instruction, warp, registers, mask):
        self.instruction, self.warp, self.registers, self.mask = instruction, warp, registers, mask
        self.name, self.modifiers = instruction.name, instruction.modifiers
        self.types, self.operands = instruction.types, instruction.operands

    @property
    def dtype(self):
        return TYPES[self.types[-1]]

    def read(self, at, dtype=None):
        return self.operands[at].read(self, self.dtype if dtype is None else dtype)

    def write(self, at, value):
        self.operands[at].write(self, value)

    def address(self, at):
        """Each thread's."""
        return self.operands[at].address(self)

    def uniform(self, at, dtype=U32):
        """An operand that all the active threads must agree on."""
        values = self.read(at, dtype)[0][self.mask]
        if np.count_nonzero(values != values[0]):
            raise Fault(f"operand {at} differs between the threads of a warp")
        return values[0].item()

    def threads(self):
        return self.mask.nonzero()[0].tolist()

    def require_whole_warp(self):
        if self.mask is not self.warp.everyone:
            raise Fault(f"it needs the whole warp, but only threads {self.threads()} are active")

    def later(self, function):
        """`function`, with this instruction named in its faults."""

        def named(*arguments):
            try:
                return function(*arguments)
            except Fault as fault:
                raise Fault(f"`{self.instruction.text}` of {self.warp}, as it completes: {fault}") from None

        return named
