"""The operands of an instruction. Each is read as an array of shape (registers, threads)."""

import re

import numpy as np

from ..memory import Fault
from ..threads import WARP
from .table import PRED, S64

_SPECIAL = {
    "%tid.x": lambda warp: warp.items,
    "%ntid.x": lambda warp: warp.launch.group_size,
    "%ctaid.x": lambda warp: warp.groups,
    "%nctaid.x": lambda warp: warp.launch.groups,
    "%laneid": lambda warp: warp.items % WARP,
    "%warpid": lambda warp: warp.items // WARP,
    "%lanemask_lt": lambda warp: (1 << warp.items % WARP) - 1,
    "%smid": lambda warp: warp.groups % warp.launch.units,
    "%nsmid": lambda warp: warp.launch.units,
    "%cluster_ctarank": lambda warp: warp.groups % warp.launch.cluster_size,
    "%cluster_ctaid.x": lambda warp: warp.groups % warp.launch.cluster_size,
    "%cluster_nctarank": lambda warp: warp.launch.cluster_size,
    "%cluster_nctaid.x": lambda warp: warp.launch.cluster_size,
    "%clusterid.x": lambda warp: warp.groups // warp.launch.cluster_size,
    "%nclusterid.x": lambda warp: warp.launch.groups // warp.launch.cluster_size,
}


def as_type(value, dtype):
    """The same bits. A wider register is cut short, and a narrower value is extended."""
    if value.dtype == dtype:
        return value
    if dtype == PRED or value.dtype == PRED:
        return value.astype(dtype)
    if value.itemsize != dtype.itemsize:
        bits = value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
        value = bits.astype(f"u{dtype.itemsize}")
    return value.view(dtype)


class Slot:
    """A register: `$0`, or one that the text declares."""

    def __init__(self, index, is_writable):
        self.index, self._is_writable = index, is_writable

    def raw(self, step):
        return step.registers[self.index].get()

    def count(self, step):
        return len(step.registers[self.index].value)

    def read(self, step, dtype):
        return as_type(step.registers[self.index].get(), dtype)

    def write(self, step, value):
        register = step.registers[self.index]
        if not self._is_writable:
            raise Fault(f"it writes ${self.index}, which is an input")
        if len(value) != len(register.value):
            raise Fault(f"it writes {len(value)} registers to an operand of {len(register.value)}")
        register.set(as_type(value, register.value.dtype), step.warp, step.mask)


class Immediate:
    def __init__(self, text):
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
            nbytes = 4 if text[1] in "fF" else 8
            self.number = np.array(int(text[2:], 16), f"u{nbytes}").view(f"f{nbytes}")
        else:
            self.number = np.array(float(text) if "." in text else int(text.rstrip("U"), 0))
        self._arrays = {}

    def raw(self, step):
        return self.read(step, S64)

    def count(self, step):
        return 1

    def read(self, step, dtype):
        key = dtype, step.warp.width
        if key not in self._arrays:
            is_bits = self.number.dtype.kind == "f" and dtype.kind in "iu"
            number = as_type(self.number, dtype) if is_bits else self.number.astype(dtype)
            self._arrays[key] = np.full((1, step.warp.width), number)
        return self._arrays[key]


class Special:
    def __init__(self, name):
        self._value = _SPECIAL[name]

    def read(self, step, dtype):
        return np.broadcast_to(self._value(step.warp), (1, step.warp.width)).astype(dtype)


class Sink:
    def count(self, step):
        return 1

    def write(self, step, value):
        pass


class Negated:
    def __init__(self, predicate):
        self._predicate = predicate

    def read(self, step, dtype):
        return ~self._predicate.read(step, PRED)


class Pair:
    """A result and a predicate, as in `d|p`."""

    def __init__(self, result, predicate):
        self.write, self.predicate = result.write, predicate


class Vector:
    def __init__(self, parts):
        self.parts = parts

    def count(self, step):
        return sum(part.count(step) for part in self.parts)

    def read(self, step, dtype):
        if len(self.parts) == 1:
            return self.parts[0].read(step, dtype)
        return np.concatenate([part.read(step, dtype) for part in self.parts])

    def write(self, step, value):
        if len(value) != self.count(step):
            raise Fault(f"it writes {len(value)} registers to an operand of {self.count(step)}")
        for part in self.parts:
            count = part.count(step)
            part.write(step, value[:count])
            value = value[count:]


class Address:
    """`[base + offset]`, or a tensor map's `[base, {coordinates}]`."""

    def __init__(self, base, offset, coordinates):
        self._base, self._offset, self.coordinates = base, offset, coordinates

    def address(self, step):
        base = self._base.raw(step)[0]
        if base.itemsize == 4:
            return (base.astype(np.int64) + self._offset) & 0xFFFFFFFF
        return base.astype(np.int64) + self._offset
