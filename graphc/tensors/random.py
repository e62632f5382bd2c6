"""Random tensors. Each call is a stream of its own: one value within a run, and a fresh one each run.

A stream is a leaf holding a key, which every run draws from one global counter. Element i is a hash of the
key and i, written as ordinary integer ops, so every device gives the same bits at any thread count.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, DTypeLike, as_dtype
from graphc.ir.sources import LEAF
from graphc.ir.structured import GATHER
from graphc.locks import fork_waits_for
from graphc.symbolic import product
from graphc.tensors import indexing, maths, sorting
from graphc.tensors.creation import iota
from graphc.tensors.operands import (
    Operand,
    ShapeLike,
    apply,
    as_float,
    as_int,
    as_shape,
    as_tensor,
    broadcast,
    built,
    cast,
    converted,
    is_scalar,
    promoted,
    size_if_formula,
    stretch,
    widen,
)
from graphc.tensors.storage import Storage

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

Bits = TypeVar("Bits", int, "Tensor")
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(bits: Bits) -> Bits:
    """SplitMix64's output function."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * multiplier & (2**64 - 1)
    return bits ^ (bits >> 31)


def _key(seed: int, number: int) -> int:
    return _mix((_mix(seed) + (number + 1) * _GOLDEN) % 2**64)


_lock = fork_waits_for()


class _Keys:
    """A random sequence. Its state is a seed, and how many keys have been drawn from it."""

    def __init__(self, seed: int) -> None:
        self._state = (seed, 0)

    @property
    def state(self) -> tuple[int, int]:
        return self._state

    @state.setter
    def state(self, state: tuple[int, int]) -> None:
        with _lock:
            self._state = state

    def draw(self) -> int:
        with _lock:
            seed, drawn = self._state
            self._state = (seed, drawn + 1)
        return _key(seed, drawn)


keys = _Keys(secrets.randbits(64))  # the process's
_sequence = ContextVar("sequence", default=keys)  # the one that this thread's runs draw from


class RunKeys:
    """The keys of one run's streams."""

    def __init__(self) -> None:
        self._sequence = _sequence.get()
        self._before: tuple[int, int] | None = None
        self._after: tuple[int, int] | None = None

    def draw(self, count: int) -> list[int]:
        with _lock:
            seed, drawn = self._before = self._sequence.state
            self._sequence.state = self._after = (seed, drawn + count)
        return [_key(seed, number) for number in range(drawn, drawn + count)]

    def give_back(self) -> None:
        """Unless anyone has drawn or seeded since: rewinding would then repeat their keys."""
        with _lock:
            if self._before and self._sequence.state is self._after:
                self._sequence.state = self._before


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """This thread's runs draw from a sequence of their own."""
    token = _sequence.set(_Keys(seed % 2**64))
    try:
        yield
    finally:
        _sequence.reset(token)


def branch(number: int) -> AbstractContextManager[None]:
    """`seeded`, by the process's state and `number`."""
    return seeded(_key(*keys.state) + number)


def manual_seed(seed: int) -> None:
    """Restart the random sequence, for existing programs too."""
    keys.state = (as_int(seed, "manual_seed", "the seed") % 2**64, 0)


def folded(key: Tensor, number: Tensor) -> Tensor:
    """A stream's key for one round of a loop."""
    return _mix(_mix(key) + (cast(number, dtypes.uint64) + 1) * _GOLDEN)


def _float_dtype(dtype: DTypeLike, op: str) -> DType:
    found = as_dtype(dtype)
    if not dtypes.is_float(found):
        raise DTypeError(f"{op}: it draws floats, not {found}")
    return found


def bits(shape: ShapeLike, op: str, key: Tensor | None = None) -> Tensor:
    """A stream of uint64: that of `key`, or a new one."""
    sizes = as_shape(shape, op)
    if key is None:
        key = built(LEAF(storage=Storage(random=True), shape=(), dtype=dtypes.uint64))
    return _mix(key + cast(iota(product(sizes)).reshape(sizes), dtypes.uint64) * _GOLDEN)


def _fractions(shape: ShapeLike, dtype: DType, op: str) -> Tensor:
    """Uniform in [0, 1), with as many bits as `dtype` holds exactly."""
    digits = dtypes.digits(dtype)
    wide = dtypes.working(dtype)
    return cast(cast(cast(bits(shape, op) >> (64 - digits), dtypes.signed(wide)), wide) * 2.0**-digits, dtype)


def uniform(
    shape: ShapeLike = (), low: Operand = 0.0, high: Operand = 1.0, dtype: DTypeLike = dtypes.float32
) -> Tensor:
    """Values spread evenly from `low` to `high`; by default, in [0, 1)."""
    wanted = _float_dtype(dtype, "uniform")
    fractions, low, high = promoted("uniform", widen(_fractions(shape, wanted, "uniform")), low, high)
    return cast(fractions * (high - low) + low, wanted)


def normal(
    shape: ShapeLike = (), mean: Operand = 0.0, std: Operand = 1.0, dtype: DTypeLike = dtypes.float32
) -> Tensor:
    """Normally distributed values."""
    wanted = _float_dtype(dtype, "normal")
    radial, angular = (_fractions(shape, dtypes.working(wanted), "normal") for _ in range(2))
    return cast(
        maths.sqrt(-2 * maths.log(1 - radial)) * maths.cos(2 * math.pi * angular) * std + mean, wanted
    )


def categorical(logits: Operand, axis: int = -1) -> Tensor:
    """One index along `axis`, drawn with the probabilities `softmax(logits)`."""
    scores = widen(as_float(logits, "categorical"))
    fractions = maths.maximum(_fractions(scores.shape, scores.dtype, "categorical"), 2.0**-64)
    return (scores - maths.log(-maths.log(fractions))).argmax(axis)


def below(count: Tensor, shape: ShapeLike) -> Tensor:
    """A new stream of uint64 below `count`, where 0 stands for 2**64."""
    drawn = bits(shape, "randint")
    return maths.where(count == 0, drawn, drawn % count)


def randint(
    low: Operand, high: Operand | None = None, size: ShapeLike | None = None, dtype: DTypeLike = dtypes.int64
) -> Tensor:
    """As NumPy's: integers from `low` to `high - 1`, or without `high` from 0 to `low - 1`."""
    wanted = as_dtype(dtype)
    if dtypes.is_float(wanted):
        raise DTypeError(f"randint: it draws integers, not {wanted}")
    low, high = map(size_if_formula, (0, low) if high is None else (low, high))
    # The last value, unlike `high`, fits in the dtype.
    given = [low, high - 1 if is_scalar(high) else as_tensor(high, "randint") - 1]
    if any(not isinstance(x, int) and dtypes.is_float(as_tensor(x, "randint").dtype) for x in given):
        raise DTypeError("randint: the bounds must be integers")
    if all(isinstance(x, int) for x in given) and given[0] > given[1]:
        raise ShapeError(f"randint: low must be below high, but they are {low} and {high}")
    first, last = broadcast("randint", *(converted(x, wanted, "randint") for x in given))
    shape = first.shape if size is None else as_shape(size, "randint")
    count = cast(last, dtypes.uint64) - cast(first, dtypes.uint64) + 1
    if not all(isinstance(x, int) for x in given):
        is_empty = cast(maths.less_equal(high, low), dtypes.int64)
        count += cast(
            indexing.checked(is_empty, 1, "randint, whose low is not below its high"), dtypes.uint64
        )
    count = stretch(count, shape, f"randint: bounds of shape {first.shape} do not fit the size {shape}")
    return cast(below(count, shape) + cast(first, dtypes.uint64), wanted)


def permutation(x: Operand) -> Tensor:
    """As NumPy's: `arange(x)` for a size, or else `x`, in a random order along its first axis."""
    if is_scalar(x) or isinstance(x, str) or not (x := as_tensor(x, "permutation")).ndim:
        return sorting.argsort(bits(x, "permutation"))  # type: ignore[arg-type]
    return apply(GATHER, x, permutation(x.shape[0]), axis=0, distinct=True)
