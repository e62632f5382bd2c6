"""Running a compilation on its leaves: take the call's values, run, raise for faults, commit the updates."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from graphc.backends.interface import Device, SizedRun, Timing
from graphc.errors import IndexRangeError, UsageError
from graphc.ir.dtypes import uint64
from graphc.ir.graph import NO_FAULT
from graphc.passes.trace import Trace
from graphc.runtime.binding import bind_dims, dim_value
from graphc.runtime.compilation import Recipe, compiled
from graphc.runtime.interrupts import interrupts_deferred
from graphc.symbolic import Evaluator
from graphc.tensors import random
from graphc.tensors.core import Tensor
from graphc.tensors.data import array_for
from graphc.tensors.storage import Contents, Storage

_SIZES_KEPT = 256


class _Held(NamedTuple):
    """The leaves' values as of one write, in the form that the executable takes."""

    as_of: object
    contents: list[Contents | None]
    buffers: list[Any]
    arguments: Any


class Runner:
    def __init__(self, trace: Trace, device: Device, disabled: frozenset[str], threads: int | None) -> None:
        self.trace, self.device, self._threads = trace, device, threads
        self._storages: list[Storage] = [leaf["storage"] for leaf in trace.leaves]
        self.inputs: dict[str, int] = {}
        for number, storage in enumerate(self._storages):
            if storage.name and self.inputs.setdefault(storage.name, number) != number:
                first, second = (trace.leaves[at].place for at in (self.inputs[storage.name], number))
                raise UsageError(f"two different inputs are called '{storage.name}':{first} and{second}")
        self._streams = [number for number, storage in enumerate(self._storages) if storage.random]
        self._updated = [self._storages[number] for number in trace.graph.updated]
        self._locking_order = sorted(self._updated, key=id)
        changing = {*self.inputs.values(), *self._streams, *trace.graph.updated}
        frozen = frozenset(range(len(trace.leaves))) - changing
        self.compilation = compiled(Recipe(trace.graph, device, len(trace.leaves), frozen, disabled))
        self._held = _Held(None, [], [], None)
        self._sized: dict[object, tuple[Evaluator, SizedRun]] = {}

    def run(
        self,
        values: Mapping[str, Any],
        fetch: bool,
        *,
        commit: bool = True,
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        """The outputs for these inputs and dims. Without `commit`, no leaf is written."""
        if not self._updated:
            return self._run(values, fetch, commit, timings)
        taken = []
        try:
            for storage in self._locking_order:
                storage.update_lock.acquire()
                taken.append(storage.update_lock)
            return self._run(values, fetch, commit, timings)
        finally:
            for lock in taken:
                lock.release()

    def sizes(self, values: Mapping[str, Any]) -> Evaluator:
        """The dims that a call with `values` would run at."""
        return self._size(*self._read(values), self._hold())[0]

    def _run(
        self, values: Mapping[str, Any], fetch: bool, commit: bool, timings: list[Timing] | None
    ) -> list[Any]:
        fed, dims = self._read(values)
        held = self._hold()
        sizes, sized = self._size(fed, dims, held)
        memory, random_state = self.device.memory, random.keys.state
        for number in self._streams:
            fed[number] = memory.upload(np.array(random.keys.draw(), uint64))
        if not commit:
            for number in self.trace.graph.updated:
                if number not in fed and (contents := held.contents[number]):
                    fed[number] = memory.upload(contents.to_numpy())
        with interrupts_deferred() if commit and self._updated else nullcontext():
            outputs, updates, faults = sized.run(held.arguments, fed, fetch, timings)
            if commit and all(index == NO_FAULT for index in faults):
                for storage, buffer in zip(self._updated, updates):
                    storage.write(Contents(buffer, memory))
        if timings is not None:
            random.keys.state = random_state
        for check, index in zip(self.trace.checks, faults):
            if index != NO_FAULT:
                random.keys.state = random_state
                size = sizes(check.size)
                valid = (
                    f"valid ones go from {-size * check.wrap} to {size - 1}" if size else "the axis is empty"
                )
                raise IndexRangeError(f"{check.caller}: index {index} is out of range; {valid}{check.place}")
        return outputs

    def _read(self, values: Mapping[str, Any]) -> tuple[dict[int, Any], dict[str, int]]:
        """A call's values, as buffers by argument number and as dims by name."""
        fed, dims = {}, {}
        for name, value in values.items():
            number = self.inputs.get(name)
            if number is not None:
                fed[number] = self._buffer(number, value, name)
            elif str(name) in self.trace.dims:
                dims[str(name)] = dim_value(name, value)
            else:
                raise UsageError(
                    f"the program has no input or dim {name!r}; "
                    f"its inputs are {sorted(self.inputs)} and its dims {sorted(self.trace.dims)}"
                )
        return fed, dims

    def _buffer(self, number: int, value: object, name: str) -> Any:
        dtype, written = self.trace.leaves[number].dtype, number in self.trace.graph.updated
        if isinstance(value, Tensor) and value.is_leaf and value.dtype == dtype and not written:
            contents = value.storage.contents
            if contents and value.storage not in self._updated:
                return contents.on(self.device.memory)
        return self.device.memory.upload(array_for(value, dtype, f"input '{name}'", copy=written))

    def _hold(self) -> _Held:
        held, now = self._held, Storage.last_write
        if held.as_of is not now:
            contents = [storage.contents for storage in self._storages]
            buffers = [value and value.on(self.device.memory) for value in contents]
            buffers += self.compilation.prepared(contents, self._threads)
            # Updates in place leave every buffer where it was.
            is_unmoved = held.arguments is not None and all(map(operator.is_, buffers, held.buffers))
            arguments = held.arguments if is_unmoved else self.compilation.executable.hold(buffers)
            held = self._held = _Held(now, contents, buffers, arguments)
        return held

    def _size(
        self, fed: Mapping[int, Any], dims: Mapping[str, int], held: _Held
    ) -> tuple[Evaluator, SizedRun]:
        shapes = tuple(
            [getattr(fed.get(at, held.contents[at]), "shape", None) for at in self.inputs.values()]
        )
        key = (shapes, *dims.items())
        found = self._sized.get(key)
        if found is None:
            named = list(zip(self.inputs.items(), shapes))
            if missing := [name for (name, at), shape in named if shape is None and at in self.trace.read]:
                raise UsageError(
                    f"no value for the input {', '.join(map(repr, missing))}; pass it in the call, or use set"
                )
            known = [(self.trace.leaves[at], shape) for (_, at), shape in named if shape is not None]
            sizes = bind_dims(self.trace, known, dims)
            if len(self._sized) >= _SIZES_KEPT:
                self._sized.clear()
            found = self._sized[key] = sizes, self.compilation.at(sizes, self._threads)
        return found
