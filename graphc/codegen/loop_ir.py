"""The loop IR: typed scalars and vectors, pointers, variables, and structured control flow.

Values are float32, float64, integers or bool. A 16-bit float travels as its bits, in a uint16.
Instructions are the machine's, with none of a tensor op's special cases:

    add subtract multiply divide rest     integers wrap, and divide toward zero; no division may trap
    and or xor left_shift right_shift     shift counts are below the width
    negative abs sqrt floor ceil round fma    floats only, each correctly rounded
    equal not_equal less less_equal select
    convert bitcast to_half from_half     a float that is converted to an integer fits in it
    splat ramp shuffle lane any           vectors
    advance load store prefetch           a vector of offsets gathers or scatters; a mask leaves lanes out
    as_pointer                            the same address, for elements of another dtype
    library invoke                        the platform's maths library, lane by lane; another Function
    get set                               variables

A back end may add instructions of its own, for its own printer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from graphc.ir.dtypes import DType

if TYPE_CHECKING:
    from graphc.codegen.builder import Builder

Operand: TypeAlias = "Value | float"


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.binary(op, *((other, self) if reflected else (self, other)))


class Value:
    """The result of an instruction, a parameter, a loop counter or a `constant`."""

    __slots__ = ("builder", "constant", "depth", "dtype", "is_pointer", "lanes", "number")

    def __init__(
        self, builder: Builder, dtype: DType, lanes: int = 1, depth: int = 0, is_pointer: bool = False
    ) -> None:
        self.builder, self.dtype, self.lanes, self.is_pointer = builder, dtype, lanes, is_pointer
        self.depth = depth  # of the block that defines it
        self.number = next(builder.numbers)
        self.constant: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    equals, differs = _operator("equal"), _operator("not_equal")

    def __floordiv__(self, divisor: Operand) -> Value:
        """For indices, which are not negative."""
        return self.builder.divide_index("divide", self, divisor)

    def __mod__(self, divisor: Operand) -> Value:
        """For indices, which are not negative."""
        return self.builder.divide_index("rest", self, divisor)

    def __neg__(self) -> Value:
        return self.builder.pure("negative", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use select or when")


@dataclass(eq=False)
class Variable:
    """What a loop or a branch carries out of itself."""

    slot: Value  # never an operand: it gives the variable its number and type

    def get(self) -> Value:
        return self.slot.builder.effect("get", like=self.slot, variable=self)

    def set(self, value: Operand) -> None:
        builder = self.slot.builder
        builder.statement(
            "set", builder.splat(builder.typed(value, self.slot.dtype), self.slot.lanes), variable=self
        )


@dataclass(eq=False)
class Instruction:
    op: str
    result: Value | None
    operands: tuple[Value, ...]
    attributes: dict[str, Any]


@dataclass(eq=False)
class Loop:
    counter: Value
    start: Value
    stop: Value
    step: Value  # positive
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class While:
    """Runs its body for as long as the variable is true."""

    going: Variable
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class When:
    condition: Value
    body: list[Statement] = field(default_factory=list)


Statement: TypeAlias = Instruction | Loop | While | When


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Value] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
