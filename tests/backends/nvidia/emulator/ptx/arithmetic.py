"""Instructions in which each thread works on its own registers. The approximate ones are exact here."""

import ctypes
import ctypes.util
import operator

import numpy as np

from graphc.ir.dtypes import convert

from .operands import Pair, Vector
from .table import F32, PRED, TYPES, U32, U64, opcode

_fma64 = ctypes.CDLL(ctypes.util.find_library("m")).fma
_fma64.restype, _fma64.argtypes = ctypes.c_double, [ctypes.c_double] * 3


def fma(a, b, c):
    if a.dtype == np.float64:
        return np.vectorize(_fma64, [a.dtype])(a, b, c)
    return (a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)).astype(a.dtype)


def divide(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _flushed(x):
    return np.where(np.abs(x) < np.finfo(F32).tiny, x * 0, x) if x.dtype == F32 else x


def _numbers(step, at):
    """A packed pair becomes two neighbours."""
    name, value = step.types[-1], step.read(at)
    if name.endswith("x2"):
        return np.ascontiguousarray(value).view(TYPES[name[:-2]])
    return _flushed(value) if "ftz" in step.modifiers else value


def _clamped(step, value):
    if "ftz" in step.modifiers:
        value = _flushed(value)
    if "relu" in step.modifiers:
        value = np.maximum(value, value.dtype.type(0))
    return value


_FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "div": divide,
    "rem": np.fmod,
    "fma": fma,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}


@opcode(" ".join(_FUNCTIONS), "rn ftz approx full relu NaN", threadwise=True)
def plain(step):
    function = getattr(np, f"{step.name}imum") if "NaN" in step.modifiers else _FUNCTIONS[step.name]
    value = function(*(_numbers(step, at) for at in range(1, len(step.operands))))
    step.write(0, _clamped(step, value).view(step.dtype))


@opcode("mul mad", "rn ftz lo hi wide", threadwise=True)
def multiply(step):
    a, b, dtype = _numbers(step, 1), _numbers(step, 2), step.dtype
    if a.dtype.kind not in "iu":
        value = a * b if step.name == "mul" else fma(a, b, _numbers(step, 3))
        step.write(0, _clamped(step, value).view(dtype))
        return
    wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}" if dtype.itemsize < 8 else object)
    value = a * b if "lo" in step.modifiers else a.astype(wide) * b.astype(wide)
    if "hi" in step.modifiers:
        value = (value >> 8 * dtype.itemsize).astype(dtype)
    step.write(0, value if step.name == "mul" else value + step.read(3, value.dtype))


@opcode("shl shr", threadwise=True)
def shift(step):
    count = np.minimum(step.read(2, U32), 8 * step.dtype.itemsize).astype(step.dtype)
    step.write(0, step.read(1) << count if step.name == "shl" else step.read(1) >> count)


@opcode("shf", "l r wrap clamp", threadwise=True)
def funnel_shift(step):
    both = step.read(1).astype(U64) | step.read(2).astype(U64) << 32
    count = step.read(3) & 31 if "wrap" in step.modifiers else np.minimum(step.read(3), 32)
    step.write(0, (both << count >> 32 if "l" in step.modifiers else both >> count).astype(U32))


@opcode("bfe", threadwise=True)
def extract_bits(step):
    bits = 8 * step.dtype.itemsize
    start, length = (step.read(at, U32).astype(int) & 255 for at in (2, 3))
    end = np.minimum(start + length, bits)
    field = step.read(1) << (bits - end).astype(step.dtype)
    step.write(0, np.where(length == 0, 0, field >> np.minimum(bits - end + start, bits).astype(step.dtype)))


@opcode("popc", threadwise=True)
def count_ones(step):
    step.write(0, np.bitwise_count(step.read(1)).astype(U32))


@opcode("lop3", threadwise=True)
def logic(step):
    (a, b, c), table = (step.read(at) for at in (1, 2, 3)), step.uniform(4)
    value = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            value |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    step.write(0, value)


@opcode("prmt", threadwise=True)
def permute(step):
    both = step.read(1).astype(U64) | step.read(2).astype(U64) << 32
    value = np.zeros_like(both)
    for at in range(4):
        selector = step.read(3) >> 4 * at
        byte = both >> (selector & 7) * 8 & 255
        value |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * at
    step.write(0, value.astype(U32))


@opcode("dp4a", threadwise=True)
def dot(step):
    a, b = (
        np.ascontiguousarray(step.read(at, U32)).view(TYPES[name[0] + "8"]).astype(np.int32)
        for at, name in enumerate(step.types, 1)
    )
    step.write(0, (a * b).reshape(1, -1, 4).sum(2, np.int32) + step.read(3, TYPES["s32"]))


_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": operator.ne,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


@opcode("setp", " ".join([*_COMPARISONS, "and or xor ftz"]), threadwise=True)
def compare(step):
    holds = _COMPARISONS[step.modifiers[0]](_numbers(step, 1), _numbers(step, 2))
    outcomes = [holds, ~holds]
    if len(step.operands) > 3:
        outcomes = [_FUNCTIONS[step.modifiers[1]](outcome, step.read(3, PRED)) for outcome in outcomes]
    step.write(0, outcomes[0])
    if isinstance(step.operands[0], Pair):
        step.operands[0].predicate.write(step, outcomes[1])


@opcode("selp", threadwise=True)
def select(step):
    step.write(0, np.where(step.read(3, PRED), step.read(1), step.read(2)))


def _packed(parts, dtype):
    """The first is the lowest."""
    return np.ascontiguousarray(parts.T).view(dtype).T


@opcode("mov", threadwise=True)
def move(step):
    target, source = step.operands
    if isinstance(source, Vector):
        part = np.dtype(f"u{step.dtype.itemsize // source.count(step)}")
        step.write(0, _packed(step.read(1, part), step.dtype))
    elif isinstance(target, Vector):
        part = np.dtype(f"u{step.dtype.itemsize // target.count(step)}")
        step.write(0, np.ascontiguousarray(_packed(step.read(1), part)))
    else:
        step.write(0, step.read(1))


_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@opcode("cvt", " ".join([*_ROUNDINGS, "rn rna ftz relu"]), threadwise=True)
def converted(step):
    target = step.types[0]
    value = np.concatenate([_numbers(step, at) for at in range(len(step.operands) - 1, 0, -1)])
    for name in set(step.modifiers) & set(_ROUNDINGS):
        value = _ROUNDINGS[name](value)
    if target == "tf32":
        bits = value.view(U32)
        half = 0x1000 if "rna" in step.modifiers else 0xFFF + (bits >> 13 & 1)
        value = np.where(np.isfinite(value), (bits + half & 0xFFFFE000).view(F32), value)
    value = _clamped(step, convert(value, TYPES[target.removesuffix("x2")]))
    step.write(0, _packed(value, U32) if target.endswith("x2") else value)
