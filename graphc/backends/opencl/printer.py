"""Loop IR to OpenCL C 1.2. Each lane of a vector is a scalar of its own; only accesses are wide."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count

import numpy as np

from graphc.backends.opencl.alignment import Alignment
from graphc.backends.opencl.hardware import VECTOR_BYTES
from graphc.codegen.loop_ir import Function, Instruction, Loop, Statement, Value, Variable, When
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

PREAMBLE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef POCL_DEVICE_ADDRESS_BITS  // PoCL's own give anything for a constant that is NaN or huge
#define ROUNDING(name, x) __builtin_choose_expr(sizeof(x) == 4, __builtin_##name##f(x), __builtin_##name(x))
#else
#define ROUNDING(name, x) name(x)
#endif
static inline float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }
#ifdef ON_A_CPU  // inlined, it makes PoCL 3.1 store wrong values from some kernels with barriers
__attribute__((noinline))
#else
static inline
#endif
ushort to_half(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
// Left to widen a choice between bfloat16 values, NVIDIA's compiler makes a float32 maximum of it. That sets
// all the low bits of a NaN, which belong to its neighbour in the word. So the choice is kept in 16 bits.
static inline ushort kept_short(ushort bits) {
#ifdef ON_NVIDIA
  __asm__("mov.b16 %0,%1;" : "=h"(bits) : "h"(bits));
#endif
  return bits;
}
#ifdef ON_NVIDIA
// NVIDIA's assembler holds `abs.f32` to be at least 0, even of NaN, and so decides comparisons beforehand.
static inline float without_sign(float x) {
  __asm__("and.b32 %0,%1,0x7fffffff;" : "=f"(x) : "f"(x));
  return x;
}
#endif
"""

_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "left_shift": "<<"}
_EXPRESSIONS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in _WRAPPING.items()},
    "divide": "{} / {}",
    "rest": "{} % {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "right_shift": "{} >> {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "select": "{} ? {} : {}",
    "negative": "-{}",
    "abs": "fabs({})",
    "sqrt": "sqrt({})",
    "floor": "ROUNDING(floor, {})",
    "ceil": "ROUNDING(ceil, {})",
    "round": "ROUNDING(rint, {})",
    "fma": "fma({}, {}, {})",
    "to_half": "to_half({})",
    "from_half": "from_half({})",
    "convert": "({type}){}",
    "bitcast": "as_{type}({})",
    "address": "({type})(size_t){}",
    "item": "get_local_id(0)",
    "group": "get_group_id(0)",
}


@cache
def _type(dtype: DType) -> str:
    if dtype == dtypes.bool_:
        return "bool"
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return "u" * (dtype.kind == "u") + {1: "char", 2: "short", 4: "int", 8: "long"}[dtype.itemsize]


def _literal(number: float, dtype: DType) -> str:
    if dtype == dtypes.bool_:
        return str(number).lower()
    if dtype.kind == "f" and not math.isfinite(number):
        bits = dtypes.unsigned(dtype)
        return f"as_{_type(dtype)}({_literal(np.array(number, dtype).view(bits).item(), bits)})"
    if dtype.kind == "f":
        text = repr(number) + "f" * (dtype == dtypes.float32)
    elif dtype.itemsize < 4:
        return f"(({_type(dtype)}){number})"
    else:
        suffix = "U" * (dtype.kind == "u") + "L" * (dtype.itemsize == 8)
        is_lowest = number < 0 and number == dtypes.limits(dtype)[0]  # its magnitude is no literal
        text = f"{number + 1}{suffix} - 1" if is_lowest else f"{number}{suffix}"
    return f"({text})" if text[0] == "-" else text


def _constraint(value: Value) -> str:
    """The class of register that inline PTX takes the value in."""
    if value.is_pointer:
        return "l"
    return (
        {4: "f", 8: "d"}[value.dtype.itemsize]
        if value.dtype.kind == "f"
        else {2: "h", 8: "l"}.get(value.dtype.itemsize, "r")
    )


def _carrier(dtype: DType, lanes: int) -> tuple[str, int]:
    """The vector type that moves these lanes, and how many share each of its components."""
    if dtype.itemsize < 4 and lanes * dtype.itemsize >= 8:  # compilers split up vectors of short elements
        return f"uint{lanes * dtype.itemsize // 4}", 4 // dtype.itemsize
    return f"{_type(dtype)}{lanes}", 1


class Printer:
    """Prints one function: its `parameters`, and the lines of its `body`."""

    def __init__(self, function: Function, read_only: Collection[Value], unrolls: bool) -> None:
        self.body: list[str] = []
        self._unrolls, self._alignment = unrolls, Alignment(function)
        self._names: dict[int, list[str]] = {}
        self._spaces: dict[int, str] = {}
        self._temporaries, self._depth = count(), 1
        self.parameters = [self._parameter(value, value in read_only) for value in function.parameters]
        self._statements(function.body)

    def _parameter(self, value: Value, read_only: bool) -> str:
        if not value.is_pointer:
            return f"{_type(value.dtype)} {self._name(value)}"
        self._spaces[value.number] = "global const" if read_only else "global"
        return f"{self._pointer_type(value)}{'restrict ' * read_only}{self._name(value)}"

    def _pointer_type(self, pointer: Value, element: str | None = None) -> str:
        return f"{self._spaces[pointer.number]} {element or _type(pointer.dtype)} *"

    def _lanes(self, value: Value) -> list[str]:
        if value.constant is not None:
            return [_literal(value.constant, value.dtype)] * value.lanes
        if value.number not in self._names:
            name = f"v{value.number}"
            self._names[value.number] = (
                [name] if value.lanes == 1 else [f"{name}_{at}" for at in range(value.lanes)]
            )
        return self._names[value.number]

    def _name(self, value: Value) -> str:
        return self._lanes(value)[0]

    def _line(self, text: str) -> None:
        self.body.append("  " * self._depth + text)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _define(self, result: Value, expressions: Sequence[str]) -> None:
        """Lanes with one expression share one name."""
        if result.lanes == 1:
            return self._line(f"{_type(result.dtype)} {self._name(result)} = {expressions[0]};")
        names: dict[str, str] = {}
        for name, expression in zip(self._lanes(result), expressions):
            names.setdefault(expression, name)
        self._line(f"{_type(result.dtype)} {', '.join(f'{name} = {text}' for text, name in names.items())};")
        self._names[result.number] = [names[expression] for expression in expressions]

    def _declare(self, value: Value, initial: Sequence[str]) -> None:
        pairs = zip(self._lanes(value), initial)
        self._line(f"{_type(value.dtype)} {', '.join(f'{name} = {text}' for name, text in pairs)};")

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Instruction):
                self._instruction(statement)
                continue
            if isinstance(statement, Loop):
                head = self._loop_head(statement)
            elif isinstance(statement, When):
                head = f"if ({self._name(statement.condition)})"
            else:
                head = f"while ({self._name(statement.going.slot)})"
            with self._block(head):
                self._statements(statement.body)

    def _loop_head(self, loop: Loop) -> str:
        for statement in loop.body:
            if self._unrolls and isinstance(statement, Instruction) and statement.op == "unroll":
                self._line(f"#pragma unroll {statement.attributes['times'] or ''}".rstrip())
        counter, start, stop, step = map(self._name, (loop.counter, loop.start, loop.stop, loop.step))
        return (
            f"for ({_type(loop.counter.dtype)} {counter} = {start}; {counter} < {stop}; {counter} += {step})"
        )

    def _instruction(self, instruction: Instruction) -> None:
        op, result, operands = instruction.op, instruction.result, instruction.operands
        if result is None:
            getattr(self, f"_{op}")(*operands, **instruction.attributes)
        elif (
            op in _WRAPPING
            and dtypes.is_integer(result.dtype)
            and result.dtype not in (dtypes.uint32, dtypes.uint64)
        ):
            # In C, signed overflow is undefined, and short operands are promoted to signed ones.
            wide = "ulong" if result.dtype.itemsize == 8 else "uint"
            self._lanewise(result, operands, f"({wide}){{}} {_WRAPPING[op]} ({wide}){{}}")
        elif op == "select" and result.dtype == dtypes.uint16:
            self._lanewise(result, operands, f"kept_short({_EXPRESSIONS[op]})")
        elif op in _EXPRESSIONS:
            self._lanewise(result, operands, _EXPRESSIONS[op])
        else:
            getattr(self, f"_{op}")(result, *operands, **instruction.attributes)

    def _lanewise(self, result: Value, operands: Sequence[Value], form: str) -> None:
        rows = zip(*map(self._lanes, operands)) if operands else [()]
        self._define(result, [form.format(*row, type=_type(result.dtype)) for row in rows])

    # One method for each remaining instruction, by name.

    def _library(self, result: Value, *operands: Value, name: str) -> None:
        self._lanewise(result, operands, f"{name}({', '.join(['{}'] * len(operands))})")

    def _get(self, result: Value, variable: Variable) -> None:
        self._define(result, self._lanes(variable.slot))

    def _set(self, value: Value, variable: Variable, declares: bool = False) -> None:
        if declares:
            self._declare(variable.slot, self._lanes(value))
        else:
            self._line(
                " ".join(f"{a} = {b};" for a, b in zip(self._lanes(variable.slot), self._lanes(value)))
            )

    def _undefined(self, result: Value) -> None:
        self._line(f"{_type(result.dtype)} {', '.join(self._lanes(result))};")

    def _splat(self, result: Value, value: Value) -> None:
        self._names[result.number] = self._lanes(value) * result.lanes

    def _ramp(self, result: Value) -> None:
        self._names[result.number] = [
            _literal(result.dtype.type(at).item(), result.dtype) for at in range(result.lanes)
        ]

    def _joined(self, result: Value, *parts: Value) -> None:
        self._names[result.number] = [name for part in parts for name in self._lanes(part)]

    def _shuffle(self, result: Value, first: Value, second: Value, order: Sequence[int]) -> None:
        both = self._lanes(first) + self._lanes(second)
        self._names[result.number] = [both[at] for at in order]

    def _lane(self, result: Value, value: Value, lane: int) -> None:
        self._names[result.number] = [self._lanes(value)[lane]]

    def _multiple_of(self, result: Value, value: Value, factor: int) -> None:
        self._names[result.number] = self._lanes(value)

    def _any(self, result: Value, mask: Value) -> None:
        self._define(result, [" | ".join(dict.fromkeys(self._lanes(mask)))])

    def _unroll(self, times: int) -> None:
        """Printed with the head of its loop."""

    def _leave(self) -> None:
        self._line("return;")

    def _barrier(self) -> None:
        self._line("barrier(CLK_LOCAL_MEM_FENCE);")

    def _array(self, result: Value, space: str, count: int, alignment: int) -> None:
        self._spaces[result.number] = space
        self._line(
            f"{space} {_type(result.dtype)} {self._name(result)}[{count}] "
            f"__attribute__((aligned({alignment})));"
        )

    def _advance(self, result: Value, pointer: Value, offset: Value) -> None:
        self._spaces[result.number] = self._spaces[pointer.number]
        target, base, step = map(self._name, (result, pointer, offset))
        self._line(f"{self._pointer_type(result)}{target} = {base} + {step};")

    def _asm(
        self,
        *inputs: Value,
        text: str,
        results: Sequence[Value],
        updates: Sequence[Variable],
        touches_memory: bool,
    ) -> None:
        written = [*(("=", value) for value in results), *(("+", variable.slot) for variable in updates)]
        read, numbers = [("", value) for value in inputs], count()
        registers = [",".join(f"%{next(numbers)}" for _ in range(value.lanes)) for _, value in written + read]
        text = re.sub(r"\$(\d+)", lambda found: registers[int(found[1])], text.replace("%", "%%"))
        lists = [
            ", ".join(
                f'"{mode}{_constraint(value)}"({name})' for mode, value in side for name in self._lanes(value)
            )
            for side in (written, read)
        ]
        clobbers = ' : "memory"' * touches_memory
        self._line(f'__asm__ volatile("{text}" : {lists[0]} : {lists[1]}{clobbers});')

    def _load(self, result: Value, pointer: Value, offset: Value, mask: Value | None = None) -> None:
        names = self._lanes(result)

        def wide(place: str, lanes: range) -> str:
            (kind, sharing), whole = _carrier(result.dtype, len(lanes)), f"t{next(self._temporaries)}"
            shifts = [f" >> {at * 32 // sharing}" if at else "" for at in range(sharing)]
            parts = (
                f"{names[lane]} = {whole}.s{at // sharing}{shifts[at % sharing]};"
                for at, lane in enumerate(lanes)
            )
            return f"{kind} {whole} = {place}; {' '.join(parts)}"

        self._declare(result, ["0"] * result.lanes)
        self._access(pointer, offset, mask, result, wide, lambda place, lane: f"{names[lane]} = {place};")

    def _store(self, pointer: Value, offset: Value, value: Value, mask: Value | None = None) -> None:
        names = self._lanes(value)

        def wide(place: str, lanes: range) -> str:
            kind, sharing = _carrier(value.dtype, len(lanes))
            parts = [names[lane] for lane in lanes]
            if sharing > 1:
                bits = _type(dtypes.unsigned(value.dtype))
                shifted = [
                    f"(uint)({bits}){part} << {at % sharing * 32 // sharing}" for at, part in enumerate(parts)
                ]
                parts = [" | ".join(shifted[at : at + sharing]) for at in range(0, len(parts), sharing)]
            return f"{place} = ({kind})({', '.join(parts)});"

        self._access(pointer, offset, mask, value, wide, lambda place, lane: f"{place} = {names[lane]};")

    def _access(
        self,
        pointer: Value,
        offset: Value,
        mask: Value | None,
        data: Value,
        wide: Callable[[str, range], str],
        narrow: Callable[[str, int], str],
    ) -> None:
        """Neighbours move as one vector where all are wanted and they are aligned, and else one by one."""
        base, offsets = self._name(pointer), self._lanes(offset)
        wanted = [""] * data.lanes if mask is None else self._lanes(mask) * (data.lanes // mask.lanes)

        def one_by_one(lanes: range) -> str:
            places = (
                f"{base}[{offsets[lane]}]"
                if offset.lanes == data.lanes
                else f"({base} + {offsets[0]})[{lane}]"
                for lane in lanes
            )
            return " ".join(
                f"if ({wanted[lane]}) " * bool(wanted[lane]) + narrow(place, lane)
                for lane, place in zip(lanes, places)
            )

        width = math.gcd(data.lanes, VECTOR_BYTES // data.dtype.itemsize)
        if offset.lanes > 1 or width == 1:
            self._line(one_by_one(range(data.lanes)))
            return
        nbytes = width * data.dtype.itemsize
        is_aligned = self._alignment.of_access(pointer, offset) >= nbytes
        vectors = f"(({self._pointer_type(pointer, _carrier(data.dtype, width)[0])})({base} + {offsets[0]}))"
        for first in range(0, data.lanes, width):
            lanes = range(first, first + width)
            tests = [test for test in dict.fromkeys(wanted[first : first + width]) if test]
            is_all_or_none = is_aligned and len(tests) <= 1
            tests += [] if is_aligned else [f"!((size_t)({base} + {offsets[0]}) & {nbytes - 1})"]
            moved = wide(f"{vectors}[{first // width}]", lanes)
            self._line(f"if ({' & '.join(tests)}) {{ {moved} }}" if tests else moved)
            if not is_all_or_none:
                self._line(f"else {{ {one_by_one(lanes)} }}")
