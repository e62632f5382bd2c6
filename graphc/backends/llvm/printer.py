"""Loop IR to LLVM IR text, in SSA form, so that LLVM needs no pass before it selects instructions.

Besides the loop IR's instructions, it has these of its own:

    intrinsic command                     a function of LLVM's or C's, by `name`, with a result and without
    multiply_add                          a * b + c, fused where the host can
    permute                               a vector's lanes, at the places that another holds
    mask_bits                             a mask as an integer, with its first lane lowest
    address_of opaque                     a pointer as an integer; a value that LLVM may not see through
    zeros stack                           pointers to constant zeros, and to room in the function's frame
    atomic_load atomic_store atomic_add compare_exchange    with an `ordering`, by LLVM's name for it
    evaluate_address invoke_address       a call through a pointer, with a result and without
    return                                a function's result, as its last statement
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from graphc.codegen.loop_ir import Function, Instruction, Loop, Statement, Value, Variable, When, While
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

# For floats, signed integers, and the rest.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "rest": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "left_shift": ("", "shl", "shl"),
    "right_shift": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "fma": "fma",
    "multiply_add": "fmuladd",  # fused where the host can, which on the others saves a call
}


def _element(dtype: DType) -> str:
    if dtype == dtypes.bfloat16:
        return "bfloat"
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == dtypes.bool_ else f"i{8 * dtype.itemsize}"


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(value: Value) -> str:
    return "ptr" if value.is_pointer else _vector(_element(value.dtype), value.lanes)


def _suffix(value: Value) -> str:
    element = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _literal(value: Value) -> str:
    if value.dtype.kind == "f":
        text = "0x" + struct.pack(">d", value.constant).hex()
    else:
        text = str(value.constant).lower()
    return text if value.lanes == 1 else f"splat ({_element(value.dtype)} {text})"


def _listed(element: str, numbers: Iterable[int]) -> str:
    return "<" + ", ".join(f"{element} {number}" for number in numbers) + ">"


def _assigned(body: Sequence[Statement]) -> Iterable[Variable]:
    for statement in body:
        if not isinstance(statement, Instruction):
            yield from _assigned(statement.body)
        elif statement.op == "set":
            yield statement.attributes["variable"]


class Printer:
    """Prints one function. Afterwards `callees` holds the functions that it calls."""

    def __init__(self, function: Function) -> None:
        self.callees: dict[str, Function] = {}
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._aliases: dict[int, str] = {}
        self._current: dict[Variable, str] = {}
        self._names = count()
        self._block, self._result_type, self._last_line = "entry", "void", "  ret void"
        self._statements(function.body)
        parameters = ", ".join(map(self._typed, function.parameters))
        head = [
            *self._declarations,
            f"define {self._result_type} @{function.name}({parameters}) #0 {{",
            "entry:",
        ]
        # Without these, LLVM splits 512-bit vectors in two on processors that it thinks prefer 256.
        attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
        self.text = "\n".join([*head, *self._lines, self._last_line, "}", attributes, ""])

    def _name(self, value: Value) -> str:
        return (
            self._aliases.get(value.number, f"%v{value.number}")
            if value.constant is None
            else _literal(value)
        )

    def _typed(self, value: Value) -> str:
        return f"{_type(value)} {self._name(value)}"

    def _emit(self, text: str) -> str:
        name = f"%t{next(self._names)}"
        self._lines.append(f"  {name} = {text}")
        return name

    def _call(self, result: str, name: str, *arguments: str) -> str:
        """Each argument is its type, a space, and a name or a scalar or `splat` literal."""
        types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments)
        self._declarations[f"declare {result} @{name}({', '.join(types)})"] = None
        return f"call {result} @{name}({', '.join(arguments)})"

    def _label(self, name: str) -> None:
        self._lines.append(f"{name}:")
        self._block = name

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Instruction):
                self._instruction(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, When):
                self._branch(self._name(statement.condition), statement.body, None)
            else:
                self._while(statement)

    def _branch(
        self,
        entered: str,
        body: Sequence[Statement],
        again: Callable[[], str] | None,
        counted: Loop | None = None,
    ) -> None:
        """`body`, if `entered`; and once more for as long as `again` gives true at its end."""
        number, before = next(self._names), self._block
        inside, after = f"body{number}", f"after{number}"
        initial = {
            variable: self._current[variable] for variable in _assigned(body) if variable in self._current
        }
        self._lines.append(f"  br i1 {entered}, label %{inside}, label %{after}")
        self._label(inside)
        top = len(self._lines)
        carried = {variable: f"%t{next(self._names)}" for variable in initial} if again else {}
        self._current |= carried
        self._statements(body)
        self._lines.append(
            f"  br i1 {again()}, label %{inside}, label %{after}" if again else f"  br label %{after}"
        )

        def phi(value: Value, first: str, last: str) -> str:
            return f"phi {_type(value)} [{first}, %{before}], [{last}, %{self._block}]"

        merged = {
            variable: phi(variable.slot, first, self._current[variable])
            for variable, first in initial.items()
        }
        phis = [f"  {name} = {merged[variable]}" for variable, name in carried.items()]
        if counted:
            counter = self._name(counted.counter)
            phis.append(f"  {counter} = {phi(counted.counter, self._name(counted.start), counter + '.next')}")
        self._lines[top:top] = phis
        self._label(after)
        self._current |= {variable: self._emit(text) for variable, text in merged.items()}

    def _loop(self, loop: Loop) -> None:
        def again() -> str:
            following = self._name(loop.counter) + ".next"
            self._lines.append(
                f"  {following} = add nsw {self._typed(loop.counter)}, {self._name(loop.step)}"
            )
            return self._emit(f"icmp slt {_type(loop.counter)} {following}, {self._name(loop.stop)}")

        self._branch(
            self._emit(f"icmp slt {self._typed(loop.start)}, {self._name(loop.stop)}"), loop.body, again, loop
        )

    def _while(self, loop: While) -> None:
        self._branch(self._current[loop.going], loop.body, lambda: self._current[loop.going])

    def _instruction(self, instruction: Instruction) -> None:
        op, result, operands = instruction.op, instruction.result, instruction.operands
        if result is None:
            getattr(self, f"_{op}")(*operands, **instruction.attributes)
            return
        if op in _BINARY:
            name = _BINARY[op][{"f": 0, "i": 1}.get(operands[0].dtype.kind, 2)]
            text = f"{name} {self._typed(operands[0])}, {self._name(operands[1])}"
        elif op in _INTRINSICS:
            text = self._call(
                _type(result), f"llvm.{_INTRINSICS[op]}.{_suffix(result)}", *map(self._typed, operands)
            )
        else:
            text = getattr(self, f"_{op}")(result, *operands, **instruction.attributes)
        if text[0].isalpha() and " " in text and not text.startswith("splat"):
            self._lines.append(f"  %v{result.number} = {text}")
        else:  # no instruction, only another name for a value or a literal
            self._aliases[result.number] = text

    # One method for each remaining instruction, by name.

    def _get(self, result: Value, variable: Variable) -> str:
        return self._current[variable]

    def _set(self, value: Value, variable: Variable, declares: bool = False) -> None:
        self._current[variable] = self._name(value)

    def _negative(self, result: Value, value: Value) -> str:
        return f"fneg {self._typed(value)}"

    def _select(self, result: Value, *operands: Value) -> str:
        return "select " + ", ".join(map(self._typed, operands))

    def _convert(self, result: Value, value: Value) -> str:
        source, target = value.dtype, result.dtype
        widens = source == dtypes.bool_ or target.itemsize > source.itemsize
        if source.kind == "f":
            name = {"f": "fpext" if widens else "fptrunc", "i": "fptosi", "u": "fptoui"}[target.kind]
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif widens:
            name = "sext" if source.kind == "i" else "zext"
        else:
            name = "trunc" if target.itemsize < source.itemsize else "bitcast"
        converted = f"{name} {self._typed(value)} to {_type(result)}"
        if name in ("fptosi", "fptoui") and target.itemsize <= 2:
            # Clamped to 0, it would become a saturating conversion to no bits, on which LLVM aborts.
            return f"freeze {_type(result)} {self._emit(converted)}"
        return converted

    def _bitcast(self, result: Value, value: Value) -> str:
        return (
            self._name(value)
            if _type(value) == _type(result)
            else f"bitcast {self._typed(value)} to {_type(result)}"
        )

    def _to_half(self, result: Value, value: Value) -> str:
        half = _vector("half", value.lanes)
        return f"bitcast {half} {self._emit(f'fptrunc {self._typed(value)} to {half}')} to {_type(result)}"

    def _from_half(self, result: Value, value: Value) -> str:
        half = _vector("half", value.lanes)
        return f"fpext {half} {self._emit(f'bitcast {self._typed(value)} to {half}')} to {_type(result)}"

    def _splat(self, result: Value, value: Value) -> str:
        vector = _type(result)
        first = self._emit(f"insertelement {vector} poison, {self._typed(value)}, i32 0")
        return f"shufflevector {vector} {first}, {vector} poison, <{result.lanes} x i32> zeroinitializer"

    def _ramp(self, result: Value) -> str:
        return _listed(_element(result.dtype), range(result.lanes))

    def _shuffle(self, result: Value, first: Value, second: Value, order: Sequence[int]) -> str:
        lanes = f"<{len(order)} x i32> {_listed('i32', order)}"
        return f"shufflevector {self._typed(first)}, {self._typed(second)}, {lanes}"

    def _permute(self, result: Value, source: Value, places: Value) -> str:
        """LLVM makes one instruction of these, where the machine has one."""
        vector, element = "poison", _element(result.dtype)
        for lane in range(result.lanes):
            place = self._emit(self._lane(places, places, lane))
            value = self._emit(f"extractelement {self._typed(source)}, i32 {place}")
            vector = self._emit(f"insertelement {_type(result)} {vector}, {element} {value}, i32 {lane}")
        return vector

    def _lane(self, result: Value, value: Value, lane: int) -> str:
        return self._name(value) if value.lanes == 1 else f"extractelement {self._typed(value)}, i32 {lane}"

    def _any(self, result: Value, mask: Value) -> str:
        return f"icmp ne i{mask.lanes} {self._emit(f'bitcast {self._typed(mask)} to i{mask.lanes}')}, 0"

    def _mask_bits(self, result: Value, mask: Value) -> str:
        bits = self._emit(f"bitcast {self._typed(mask)} to i{mask.lanes}")
        return bits if mask.lanes == 64 else f"zext i{mask.lanes} {bits} to i64"

    def _library(self, result: Value, *operands: Value, name: str) -> str:
        element, vector = _element(result.dtype), "poison"
        name += "f" if result.dtype == dtypes.float32 else ""
        if result.lanes == 1:
            return self._call(element, name, *map(self._typed, operands))
        for lane in range(result.lanes):
            arguments = [f"{element} {self._emit(self._lane(result, operand, lane))}" for operand in operands]
            value = self._emit(self._call(element, name, *arguments))
            vector = self._emit(f"insertelement {_type(result)} {vector}, {element} {value}, i32 {lane}")
        return vector

    def _intrinsic(self, result: Value, *operands: Value, name: str) -> str:
        return self._call(_type(result), name, *map(self._typed, operands))

    def _command(self, *operands: Value, name: str) -> None:
        self._lines.append("  " + self._call("void", name, *map(self._typed, operands)))

    def _zeros(self, result: Value, nbytes: int) -> str:
        self._declarations[f"@zeros{nbytes} = internal global [{nbytes} x i8] zeroinitializer, align 64"] = (
            None
        )
        return f"@zeros{nbytes}"

    def _as_pointer(self, result: Value, value: Value) -> str:
        return self._name(value) if value.is_pointer else f"inttoptr {self._typed(value)} to ptr"

    def _address_of(self, result: Value, pointer: Value) -> str:
        return f"ptrtoint {self._typed(pointer)} to i64"

    def _opaque(self, result: Value, value: Value) -> str:
        """The same value, about which LLVM then knows nothing."""
        return f"freeze {self._typed(value)}"

    def _advance(self, result: Value | None, pointer: Value, offset: Value) -> str:
        return f"getelementptr {_element(pointer.dtype)}, {self._typed(pointer)}, {self._typed(offset)}"

    def _access(
        self, pointer: Value, offset: Value, data: Value, mask: Value | None, verbs: tuple[str, str]
    ) -> tuple[str, list[str]]:
        """A masked access's intrinsic, and its arguments other than the data.

        `verbs` are for neighbouring elements and for a vector of offsets.
        """
        scattered = offset.lanes > 1
        verb, pointers = (verbs[1], f"v{data.lanes}p0") if scattered else (verbs[0], "p0")
        name = f"llvm.masked.{verb}.{_suffix(data)}.{pointers}"
        address = f"{_vector('ptr', offset.lanes)} {self._emit(self._advance(None, pointer, offset))}"
        lanes = f"<{data.lanes} x i1> splat (i1 true)" if mask is None else self._typed(mask)
        return name, [address, f"i32 {data.dtype.itemsize}", lanes]

    def _load(self, result: Value, pointer: Value, offset: Value, mask: Value | None = None) -> str:
        if mask is None and offset.lanes == 1:
            address = self._emit(self._advance(None, pointer, offset))
            return f"load {_type(result)}, ptr {address}, align {result.dtype.itemsize}"
        name, where = self._access(pointer, offset, result, mask, ("load", "gather"))
        return self._call(_type(result), name, *where, f"{_type(result)} zeroinitializer")

    def _store(self, pointer: Value, offset: Value, value: Value, mask: Value | None = None) -> None:
        if mask is None and offset.lanes == 1:
            address = self._emit(self._advance(None, pointer, offset))
            self._lines.append(f"  store {self._typed(value)}, ptr {address}, align {value.dtype.itemsize}")
        else:
            name, where = self._access(pointer, offset, value, mask, ("store", "scatter"))
            self._lines.append("  " + self._call("void", name, self._typed(value), *where))

    def _prefetch(self, pointer: Value, offset: Value, level: int) -> None:
        address = self._emit(self._advance(None, pointer, offset))
        self._lines.append(
            "  "
            + self._call("void", "llvm.prefetch.p0", f"ptr {address}", "i32 0", f"i32 {4 - level}", "i32 1")
        )

    def _invoke(self, *arguments: Value, function: Function) -> None:
        self.callees[function.name] = function
        self._lines.append("  " + self._call("void", function.name, *map(self._typed, arguments)))

    def _invoke_address(self, function: Value, *arguments: Value) -> None:
        self._lines.append(f"  call void {self._name(function)}({', '.join(map(self._typed, arguments))})")

    def _evaluate_address(self, result: Value, function: Value, *arguments: Value) -> str:
        return f"call {_type(result)} {self._name(function)}({', '.join(map(self._typed, arguments))})"

    def _return(self, value: Value) -> None:
        self._result_type, self._last_line = _type(value), f"  ret {self._typed(value)}"

    def _stack(self, result: Value, count: int) -> str:
        return f"alloca {_element(result.dtype)}, i32 {count}"

    def _atomic_load(self, result: Value, pointer: Value, ordering: str) -> str:
        return (
            f"load atomic {_type(result)}, {self._typed(pointer)} {ordering}, align {result.dtype.itemsize}"
        )

    def _atomic_store(self, pointer: Value, value: Value, ordering: str) -> None:
        operands = f"{self._typed(value)}, {self._typed(pointer)}"
        self._lines.append(f"  store atomic {operands} {ordering}, align {value.dtype.itemsize}")

    def _atomic_add(self, pointer: Value, value: Value, ordering: str) -> None:
        self._emit(f"atomicrmw add {self._typed(pointer)}, {self._typed(value)} {ordering}")

    def _compare_exchange(self, result: Value, pointer: Value, old: Value, new: Value, ordering: str) -> str:
        """Whether `old` was there, and so has been replaced."""
        pair = self._emit(f"cmpxchg {', '.join(map(self._typed, (pointer, old, new)))} {ordering} monotonic")
        return f"extractvalue {{ {_type(old)}, i1 }} {pair}, 1"
