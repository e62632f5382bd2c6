"""The native half of a repeated call. It checks the arrays and takes their addresses.

It is a built-in function, `repeat(record, bases, *arrays)`, whose first two arguments are int64 arrays. It
gives False if an array is not as the record describes it, or if an index check has failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from graphc.backends.interface import Argument
from graphc.backends.llvm.abi import FIRST_CHECK, Header, Word, load_record
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Value
from graphc.ir.dtypes import Array, bool_, int32, int64
from graphc.ir.graph import NO_FAULT
from graphc.system import cpython

_LEADING = 2  # arguments, before the arrays


class _Record(NamedTuple, Generic[Word]):
    """Each array's place in the bases follows it. Then each of the last has its dtype, rank and shape."""

    table: Word
    walk: Word
    unchecked: Word  # how many arrays come first, which are the run's own
    array_type: Word
    call: Word  # these five are Python's C functions
    release: Word
    leave_python: Word
    enter_python: Word
    as_bool: Word


_FUNCTIONS = (
    "PyObject_CallNoArgs",
    "Py_DecRef",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
)


def record_of(table: int, walk: int, places: Sequence[int], expected: Sequence[Argument]) -> Array:
    """It holds the dtypes' addresses, so `expected` must outlive it."""
    functions = map(cpython.address_of_function, _FUNCTIONS)
    start = _Record(table, walk, len(places) - len(expected), id(np.ndarray), *functions)
    kinds = (word for own in expected for word in (id(own.dtype), len(own.shape), *own.shape))
    return np.array([*start, *places, *kinds], int64)


def _word(array: Value, field: int) -> Value:
    return array.builder.load(array.builder.as_pointer(array + field, int64), 0)


def _int(array: Value, field: int) -> Value:
    k = array.builder
    return k.convert(k.load(k.as_pointer(array + field, int32), 0), int64)


def _call(function: Value, *arguments: Value) -> Value:
    k = function.builder
    return k.effect("evaluate_address", k.as_pointer(function, int64), *arguments, like=function)


def _are_as_expected(arrays: Value, first: Value, end: Value, array_type: Value, kinds: Value) -> Value:
    """No field is read before the type is known, and no size before the rank is."""
    k, fields = arrays.builder, cpython.ARRAY_FIELDS
    holds, read = k.variable(k.constant(True, bool_)), k.variable(k.index(0))
    with k.loop(first, end) as at:
        array, kind = k.load(arrays, at), k.advance(kinds, read.get())
        rank = k.load(kind, 1)
        holds.set(holds.get() & _word(array, fields.type).equals(array_type))
        with k.when(holds.get()):
            is_plain = (_int(array, fields.flags) & cpython.PLAIN_FLAGS).equals(cpython.PLAIN_FLAGS)
            is_alike = _word(array, fields.dtype).equals(k.load(kind, 0)) & _int(array, fields.rank).equals(
                rank
            )
            holds.set(is_plain & is_alike)
        with k.when(holds.get()), k.loop(0, rank) as axis:
            size = _word(_word(array, fields.shape) + int64.itemsize * axis, 0)
            holds.set(holds.get() & size.equals(k.load(kind, 2 + axis)))
        read.set(read.get() + 2 + rank)
    return holds.get()


def repeater() -> Function:
    """The object that it is bound to is called before each walk, to wake the workers and to hear Ctrl-C."""
    k, data = Builder("repeat"), cpython.ARRAY_FIELDS.data
    wake, arguments, count = k.parameter(int64), k.parameter(int64, pointer=True), k.parameter(int64)
    words, bases = (k.as_pointer(_word(k.load(arguments, at), data), int64) for at in range(_LEADING))
    record, arrays, count = load_record(_Record, words), k.advance(arguments, _LEADING), count - _LEADING
    places = k.advance(words, len(_Record._fields))
    holds = k.variable(
        _are_as_expected(arrays, record.unchecked, count, record.array_type, k.advance(places, count))
    )
    woken = k.variable(wake)  # 0 after an exception
    with k.when(holds.get()):
        with k.loop(0, count) as at:
            k.store(bases, k.load(places, at), _word(k.load(arrays, at), data))
        with k.repeat(k.constant(True, bool_)) as is_paused:
            woken.set(_call(record.call, wake))
            is_paused.set(False)
            with k.when(woken.get().differs(0)):
                _call(record.release, woken.get())
                thread = _call(record.leave_python)
                is_paused.set(_call(record.walk, record.table, k.address_of(bases)).differs(0))
                _call(record.enter_python, thread)
        with k.loop(0, load_record(Header, k.as_pointer(record.table, int64)).checks) as check:
            holds.set(holds.get() & k.load(bases, FIRST_CHECK + check).equals(NO_FAULT))
    result = k.variable(k.index(0))
    with k.when(woken.get().differs(0)):
        result.set(_call(record.as_bool, k.convert(holds.get(), int64)))
    k.statement("return", result.get())
    return k.function
