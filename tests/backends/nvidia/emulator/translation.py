"""Loop IR to Python: a coroutine that runs one warp, and yields what it waits for."""

import ctypes
import ctypes.util
import math
from contextlib import contextmanager
from functools import cache

import numpy as np

from graphc.backends.opencl.alignment import Alignment
from graphc.backends.opencl.hardware import VECTOR_BYTES
from graphc.codegen.loop_ir import Instruction, Loop, When

from . import ptx
from .memory import POISON, Fault, Layout, poisoned
from .ptx.arithmetic import divide, fma
from .threads import SHARED_WINDOW, Register

_FIRST_SHARED_BYTE = 1024  # the system keeps those before it

_EXPRESSIONS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "divide({}, {})",
    "rest": "np.fmod({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "left_shift": "{} << ({} & {top_bit})",
    "right_shift": "{} >> ({} & {top_bit})",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "select": "np.where({}, {}, {})",
    "negative": "-{}",
    "abs": "np.abs({})",
    "sqrt": "np.sqrt({})",
    "floor": "np.floor({})",
    "ceil": "np.ceil({})",
    "round": "np.rint({})",
    "fma": "fma({}, {}, {})",
    "to_half": "{}.astype(np.float16).view(np.uint16)",
    "from_half": "{}.view(np.float16).astype(np.float32)",
    "convert": "{}.astype({type})",
    "bitcast": "{}.view({type})",
    "item": "warp.items.astype({type})",
    "group": "warp.groups.astype({type})",
    "multiple_of": "{}",
    "splat": "{}.repeat({lanes}, 0)",
    "ramp": "np.arange({lanes}).astype({type})[:, None].repeat(warp.width, 1)",
    "joined": "np.concatenate([{all}])",
    "lane": "{}[{lane}, None]",
    "shuffle": "np.concatenate([{all}]).take({order}, 0)",
    "any": "{}.any(0, keepdims=True)",
    "library": "library({name!r}, {all})",
    "undefined": "undefined({lanes}, warp.width, {type})",
    "advance": "{} + {}.astype(np.int64) * {itemsize}",
}
_LIBRARY = {"native_recip": np.reciprocal, "pow": np.power, "without_sign": np.abs}


def library(name, *operands):
    if function := _LIBRARY.get(name) or getattr(np, name, None):
        return function(*operands)
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), name)
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * len(operands)
    return np.vectorize(function, [operands[0].dtype])(*operands)


@cache
def undefined(lanes, width, dtype):
    return np.full((lanes, width * np.dtype(dtype).itemsize), POISON, np.uint8).view(dtype)


def private_array(warp, nbytes):
    """Its space, and each thread's pointer."""
    layout = Layout(0)
    starts = [layout.add(nbytes, VECTOR_BYTES) for _ in range(warp.width)]
    return poisoned("private", 0, layout.limits()), np.array([starts])


def elements(space, pointer, offset, wanted, dtype, lanes, alignment, what):
    """The mask of an access, and its indices. The printer moves `alignment` bytes at once without a test."""
    addresses = pointer + offset.astype(np.int64) * dtype.itemsize
    if len(addresses) < lanes:
        addresses = addresses + np.arange(0, lanes * dtype.itemsize, dtype.itemsize)[:, None]
    wanted = np.broadcast_to(wanted, addresses.shape)
    try:
        if (together := alignment // dtype.itemsize) > 1:
            whole = wanted.reshape(lanes // together, together, -1).all(1)
            space.offsets(addresses[::together][whole], alignment, alignment)
        return wanted, space.offsets(addresses[wanted], dtype.itemsize, dtype.itemsize) // dtype.itemsize
    except Fault as fault:
        raise Fault(f"{what}: {fault}") from None


def load(space, pointer, offset, wanted, dtype, lanes, alignment, what):
    wanted, indices = elements(space, pointer, offset, wanted, dtype, lanes, alignment, what)
    result = np.zeros(wanted.shape, dtype)
    result[wanted] = space.data.view(dtype)[indices]
    return result


def store(warp, value, space, pointer, offset, wanted, dtype, lanes, alignment, what):
    wanted, indices = elements(space, pointer, offset, wanted, dtype, lanes, alignment, what)
    space.data.view(dtype)[indices] = value[wanted]
    if space is warp.shared:
        warp.group.unfenced[indices * dtype.itemsize >> 4] = True
    warp.launch.events += 1


def _leaves(statement):
    return (
        statement.op == "leave" if isinstance(statement, Instruction) else any(map(_leaves, statement.body))
    )


class Kernel:
    """Values have the printer's names. `mask0` has the active threads, `mask1` a block's, and so on."""

    def __init__(self, function):
        self.needs_warps, self.releases_next, self.shared_bytes = False, False, 0
        self._function, self._alignment = function, Alignment(function)
        self._lines, self._depth = ["def run(warp, parameters):"], 0
        self._constants, self._spaces, self._shared = {}, {}, Layout(_FIRST_SHARED_BYTE)
        self._names = {"np": np, "Register": Register}
        self._names |= {f.__name__: f for f in (divide, fma, library, undefined, private_array, load, store)}
        self._line(f"[{', '.join(map(self._name, function.parameters))}], mask0 = parameters, warp.alive")
        self._statements(function.body)
        self._line("yield from ()")
        self.shared_limits = self._shared.limits()
        self._code, self._at_width = compile("\n".join(self._lines), "<emulated kernel>", "exec"), {}

    def start(self, warp, parameters):
        if warp.width not in self._at_width:
            self._at_width[warp.width] = self._names | {
                name: np.full((value.lanes, warp.width), value.constant, value.dtype)
                for name, value in self._constants.items()
            }
            exec(self._code, self._at_width[warp.width])
        values = [
            np.full((1, warp.width), number).astype(np.int64 if value.is_pointer else value.dtype)
            for number, value in zip(parameters, self._function.parameters, strict=True)
        ]
        return self._at_width[warp.width]["run"](warp, values)

    def _name(self, value):
        if value.constant is not None:
            self._constants[f"v{value.number}"] = value
        return f"v{value.number}"

    def _object(self, thing):
        name = f"object{len(self._names)}"
        self._names[name] = thing
        return name

    def _space(self, pointer):
        return self._spaces.get(pointer.number, "warp.memory")

    @property
    def _mask(self):
        return f"mask{self._depth}"

    def _line(self, text):
        self._lines.append(" " * (self._depth + 1) + text)

    @contextmanager
    def _block(self, keyword, condition):
        """For the threads that meet the condition. Those that drop out of a loop stay out."""
        inner = f"mask{self._depth + 1}"
        self._line(f"{inner} = {self._mask}")
        self._line(f"{keyword} ({inner} := warp.narrowed({inner}, {condition})) is not None:")
        self._depth += 1
        self._line("pass")
        yield
        self._depth -= 1

    def _statements(self, body):
        for at, statement in enumerate(body):
            if isinstance(statement, Instruction):
                self._instruction(statement)
            else:
                self._construct(statement)
            if _leaves(statement):
                with self._block("if", "warp.alive"):
                    self._statements(body[at + 1 :])
                return

    def _construct(self, construct):
        alive = " & warp.alive" if _leaves(construct) else ""
        if isinstance(construct, When):
            with self._block("if", f"{self._name(construct.condition)}[0]"):
                self._statements(construct.body)
        elif isinstance(construct, Loop):
            counter, start, stop, step = map(
                self._name, (construct.counter, construct.start, construct.stop, construct.step)
            )
            self._line(f"{counter} = {start}")
            with self._block("while", f"({counter} < {stop})[0]{alive}"):
                self._statements(construct.body)
                self._line(f"{counter} = {counter} + {step}")
        else:
            with self._block("while", f"{self._name(construct.going.slot)}.get()[0]{alive}"):
                self._statements(construct.body)

    def _instruction(self, instruction):
        op, result, operands = instruction.op, instruction.result, instruction.operands
        if op not in _EXPRESSIONS:
            if not hasattr(self, f"_on_{op}"):
                raise NotImplementedError(f"the emulator lacks the loop IR's {op!r}")
            getattr(self, f"_on_{op}")(
                *([] if result is None else [result]), *operands, **instruction.attributes
            )
            return
        if result.is_pointer:
            self._spaces[result.number] = self._space(operands[0])
        names = list(map(self._name, operands))
        expression = _EXPRESSIONS[op].format(
            *names,
            all=", ".join(names),
            type=f"np.{result.dtype.name}",
            lanes=result.lanes,
            itemsize=result.dtype.itemsize,
            top_bit=8 * result.dtype.itemsize - 1,
            **instruction.attributes,
        )
        self._line(f"{self._name(result)} = {expression}")

    # One method for each remaining instruction, by name.

    def _on_get(self, result, variable):
        self._line(f"{self._name(result)} = {self._name(variable.slot)}.get()")

    def _on_set(self, value, variable, declares=False):
        slot, value = self._name(variable.slot), self._name(value)
        self._line(f"{slot} = Register({value})" if declares else f"{slot}.set({value}, warp, {self._mask})")

    def _on_unroll(self, times):
        pass

    def _on_leave(self):
        self._line(f"if warp.leave({self._mask}): return")

    def _on_barrier(self):
        self._line("yield from warp.synchronize()")

    def _on_array(self, result, space, count, alignment):
        name, nbytes = self._name(result), count * result.dtype.itemsize
        if space == "private":
            self._spaces[result.number] = f"{name}_space"
            self._line(f"{name}_space, {name} = private_array(warp, {nbytes})")
        else:
            self._spaces[result.number], self.shared_bytes = "warp.shared", self.shared_bytes + nbytes
            offset = self._shared.add(nbytes, alignment)
            self._line(f"{name} = np.full((1, warp.width), warp.shared.base + {offset})")

    def _on_address(self, result, pointer):
        window = SHARED_WINDOW if self._space(pointer) == "warp.shared" else 0
        self._line(
            f"{self._name(result)} = ({self._name(pointer)} + {window}).astype(np.{result.dtype.name})"
        )

    def _access(self, pointer, offset, mask, data, what):
        nbytes = math.gcd(data.lanes * data.dtype.itemsize, VECTOR_BYTES)
        is_promised = offset.lanes == 1 and self._alignment.of_access(pointer, offset) >= nbytes
        wanted = self._mask if mask is None else f"{self._mask} & {self._name(mask)}"
        what += f" {self._name(pointer)}[{self._name(offset)}]"
        return (
            f"{self._space(pointer)}, {self._name(pointer)}, {self._name(offset)}, {wanted}, "
            f"{self._object(data.dtype)}, {data.lanes}, {nbytes if is_promised else 1}, {what!r}"
        )

    def _on_load(self, result, pointer, offset, mask=None):
        self._line(f"{self._name(result)} = load({self._access(pointer, offset, mask, result, 'load of')})")

    def _on_store(self, pointer, offset, value, mask=None):
        self._line(
            f"store(warp, {self._name(value)}, {self._access(pointer, offset, mask, value, 'store to')})"
        )

    def _on_asm(self, *inputs, text, results, updates, touches_memory):
        block = ptx.parsed(text, len(results) + len(updates), len(inputs))
        self.needs_warps |= block.needs_warps
        self.releases_next |= "griddepcontrol.launch_dependents" in text
        registers = [
            *(f"Register({self._name(value)})" for value in results),
            *(self._name(variable.slot) for variable in updates),
            *(f"Register({self._name(value)})" for value in inputs),
        ]
        self._line(f"registers = [{', '.join(registers)}]")
        call = f"{self._object(block)}.{'resume' if block.may_wait else 'run'}(warp, registers, {self._mask})"
        self._line(f"yield from {call}" if block.may_wait else call)
        for at, value in enumerate(results):
            self._line(f"{self._name(value)} = registers[{at}].get()")
