"""What a call passes: values for inputs, which become buffers, and the dims that follow from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from graphc.backends import host_memory
from graphc.errors import UsageError
from graphc.ir.dtypes import Array, DType
from graphc.ir.node import place_of
from graphc.passes.trace import Trace
from graphc.runtime.binding import Binder, dim_value
from graphc.symbolic import Evaluator
from graphc.tensors.core import Tensor
from graphc.tensors.data import array_for
from graphc.tensors.storage import Memory, Storage


def _is_plain(value: object, dtype: DType) -> TypeGuard[Array]:
    """Whether kernels can read it as it is."""
    return (
        type(value) is np.ndarray
        and value.dtype is dtype
        and (flags := value.flags).c_contiguous
        and flags.aligned
    )


class Inputs:
    def __init__(self, trace: Trace, memory: Memory) -> None:
        self._trace, self._memory, self._binder = trace, memory, Binder(trace)
        storages: list[Storage] = [leaf["storage"] for leaf in trace.leaves]
        self.numbers: dict[str, int] = {}  # in the order in which they were made
        for number, storage in sorted(enumerate(storages), key=lambda pair: pair[1].serial):
            if storage.name and self.numbers.setdefault(storage.name, number) != number:
                first, second = (
                    place_of(trace.leaf_origins[at]) for at in (self.numbers[storage.name], number)
                )
                raise UsageError(f"two different inputs are called '{storage.name}':{first} and{second}")
        self._leaves = [trace.leaves[number] for number in self.numbers.values()]
        self._dtypes = [leaf.dtype for leaf in trace.leaves]
        self._written = frozenset(trace.graph.updated)
        self._updated = {storages[number] for number in self._written}

    def read(self, values: Mapping[str, Any]) -> tuple[dict[int, Any], dict[str, int]]:
        """A call's values, as buffers or host arrays by argument number, and as dims by name."""
        fed, dims = {}, {}
        for name, value in values.items():
            number = self.numbers.get(name)
            if number is None:
                if str(name) not in self._trace.dims:
                    raise UsageError(
                        f"the program has no input or dim {name!r}; "
                        f"its inputs are {sorted(self.numbers)} and its dims {sorted(self._trace.dims)}"
                    )
                dims[str(name)] = dim_value(name, value)
            elif _is_plain(value, self._dtypes[number]) and number not in self._written:
                fed[number] = value
            else:
                fed[number] = self._converted(number, value, name)
        return fed, dims

    def _converted(self, number: int, value: object, name: str) -> Any:
        dtype, written = self._dtypes[number], number in self._written
        if isinstance(value, Tensor) and value.is_leaf and value.dtype == dtype and not written:
            contents = value.storage.contents
            if contents and value.storage not in self._updated:
                return contents.on(self._memory)
        what = f"input '{name}'"
        if not isinstance(value, Tensor) and (
            buffer := self._memory.borrow(value, dtype, what, copy=written)
        ):
            return buffer
        if isinstance(value, np.ndarray):  # a broadcast or a mapped file may be far larger as a copy
            host_memory.require(value.size * dtype.itemsize, f"a row-major {dtype} copy of {what}")
        array = array_for(value, dtype, what, copy=written)
        return self._memory.upload(array) if written else array

    def sizes(self, shapes: Sequence[Any], dims: Mapping[str, int]) -> Evaluator:
        """`shapes` are the inputs', with None for one that has no value."""
        leaves = self._leaves
        if None in shapes:
            named = zip(self.numbers.items(), shapes)
            if missing := [name for (name, at), shape in named if shape is None and at in self._trace.read]:
                raise UsageError(
                    f"no value for the input {', '.join(map(repr, missing))}; pass it in the call, or use set"
                )
            leaves = [leaf for leaf, shape in zip(leaves, shapes) if shape is not None]
            shapes = [shape for shape in shapes if shape is not None]
        return self._binder.bind(leaves, shapes, dims)
