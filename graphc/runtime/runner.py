"""Running a compilation on its leaves: take the call's values, run, raise for faults, commit the updates."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import compress
from operator import attrgetter, is_, is_not
from typing import Any, TypeGuard

import numpy as np

from graphc.backends import host_memory
from graphc.backends.interface import Device, Executable, Gain, LaunchError, SizedRun, Timing
from graphc.errors import IndexRangeError, LimitError, ShapeError, UsageError
from graphc.interrupts import Deferral
from graphc.ir.dtypes import Array, DType, uint64
from graphc.ir.graph import NO_FAULT, collector_paused
from graphc.ir.node import place_of
from graphc.passes.trace import Trace
from graphc.runtime.binding import Binder, dim_value
from graphc.runtime.compilation import Recipe, compiled, located
from graphc.runtime.stepping import SizeAtFault
from graphc.schedule.stepped_plan import SteppedPlan
from graphc.symbolic import Evaluator, dim, substitute
from graphc.tensors import random
from graphc.tensors.core import Tensor
from graphc.tensors.data import array_for
from graphc.tensors.storage import Contents, Storage

_SIZES_KEPT = 256
_RLock: Any = type(threading.RLock())
_contents_of, _lock_of, _has_dependants = map(attrgetter, ("contents", "update_lock", "has_dependants"))


def _is_plain(value: object, dtype: DType) -> TypeGuard[Array]:
    """Whether kernels can read it as it is."""
    return (
        type(value) is np.ndarray
        and value.dtype is dtype
        and (flags := value.flags).c_contiguous
        and flags.aligned
    )


class _Held:
    """The leaves' values as of one write. Once a run has needed them, also as the executable takes them."""

    __slots__ = ("arguments", "as_of", "buffers", "contents", "updated_buffers", "updated_contents")

    def __init__(self, as_of: object, contents: list[Contents | None]) -> None:
        self.as_of, self.contents = as_of, contents
        self.arguments: Any = None
        self.buffers: list[Any] = []
        self.updated_buffers: list[Any] = []
        self.updated_contents: list[Contents | None] = []


# A call that only handed arrays to the kernels: the leaves' values, each input's name, number, shape and
# dtype, and what ran.
_Repeat = tuple[_Held, list[tuple[str, int, tuple[int, ...], DType]], SizedRun]


class Runner:
    @collector_paused()
    def __init__(self, trace: Trace, device: Device, disabled: frozenset[str], threads: int | None) -> None:
        self.trace, self.device, self._threads = trace, device, threads
        self._storages: list[Storage] = [leaf["storage"] for leaf in trace.leaves]
        self.inputs: dict[str, int] = {}  # in the order in which they were made
        for number, storage in sorted(enumerate(self._storages), key=lambda pair: pair[1].serial):
            if storage.name and self.inputs.setdefault(storage.name, number) != number:
                first, second = (
                    place_of(trace.leaf_origins[at]) for at in (self.inputs[storage.name], number)
                )
                raise UsageError(f"two different inputs are called '{storage.name}':{first} and{second}")
        self._input_leaves = [trace.leaves[number] for number in self.inputs.values()]
        self._streams = [number for number, storage in enumerate(self._storages) if storage.random]
        self._updated = [self._storages[number] for number in trace.graph.updated]
        self._locking_order = sorted(self._updated, key=id)
        self._written = frozenset(trace.graph.updated)
        self._frozen = frozenset(range(len(trace.leaves))) - {*self.inputs.values(), *self._streams}
        self._frozen -= self._written
        self._dtypes, self._binder = [leaf.dtype for leaf in trace.leaves], Binder(trace)
        self._no_faults = [NO_FAULT] * len(trace.checks)
        try:
            self.compilation = compiled(
                Recipe(trace.graph, device, len(trace.leaves), self._frozen, disabled)
            )
        except LaunchError as error:
            raise located(error, trace) from None
        self._held = _Held(None, [None] * len(trace.leaves))
        self._sized: OrderedDict[object, tuple[Evaluator, SizedRun]] = OrderedDict()
        self._last_sized: SizedRun | None = None
        self._repeat: _Repeat | None = None

    def repeated(self, values: Mapping[str, Any]) -> list[Any] | None:
        """The outputs, by a shorter way, if this call is like the last two and its leaves are unchanged."""
        if (repeat := self._repeat) is None:
            return None
        held, inputs, sized = repeat
        if len(values) != len(inputs):
            return None
        if held.as_of is not Storage.last_write and self._current() is not held:
            return None
        fed = {}
        for name, number, shape, dtype in inputs:
            fed[number] = value = values.get(name)
            if not _is_plain(value, dtype) or value.shape != shape:
                return None
        return sized.repeat(held.arguments, fed)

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
            return self._run(values, fetch, None, timings)
        locks, deferral = list(map(_lock_of, self._locking_order)), Deferral()
        taken: list[bool] = []
        releases = map(_RLock.release, compress(locks, taken))
        try:
            # One call each way, so that no signal comes between a lock and the note of it.
            taken.extend(map(_RLock.acquire, locks))
            return self._run(values, fetch, deferral if commit else None, timings)
        finally:
            list(releases)
            deferral.end()

    def tune(self, values: Mapping[str, Any]) -> list[Gain]:
        def timed(executable: Executable) -> list[Timing]:
            trial, timings = copy(self), list[Timing]()
            trial.compilation, trial._sized = copy(self.compilation), OrderedDict()
            trial.compilation.executable = executable
            trial.run(values, fetch=False, commit=False, timings=timings)
            return timings

        if isinstance(self.compilation.plan, SteppedPlan):
            raise UsageError("tune: it cannot time the kernels of loops, branches or sizes from data")
        gains = self.device.tune(self.compilation.plan, self.sizes(values), timed)
        if any(gain.choice for gain in gains):
            compiled.cache_clear()
        return gains

    def sizes(self, values: Mapping[str, Any]) -> Evaluator:
        """The dims that a call with `values` would run at."""
        return self._size(*self._read(values), self._current())[0]

    def _run(
        self, values: Mapping[str, Any], fetch: bool, deferral: Deferral | None, timings: list[Timing] | None
    ) -> list[Any]:
        """Updates are committed if there is a `deferral` to do it under."""
        fed, dims = self._read(values)
        held = self._held if self._held.as_of is Storage.last_write else self._current()
        # Sizes come first: preparing weights runs kernels, which trust that every requirement holds.
        sizes, sized = self._size(fed, dims, held)
        if held.arguments is None:
            try:
                self._hold(held)
            except LaunchError as error:
                raise located(error, self.trace, self.compilation) from None
        if self._updated and not deferral:
            for number in self._written:
                if number not in fed and (contents := held.contents[number]):
                    fed[number] = self.device.memory.upload(contents.to_numpy())
        keys, counts = random.RunKeys() if self._streams else None, False
        try:
            if keys:
                for number, key in zip(self._streams, keys.draw(len(self._streams))):
                    fed[number] = np.array(key, uint64)
            if deferral:
                deferral.begin()
            outputs, updates, faults = sized.run(
                held.arguments, fed, fetch, timings, deferral.pause if deferral else None
            )
            if faults != self._no_faults:
                raise self._index_error(faults, sizes)
            if deferral:
                self._commit(updates, held)
            counts = timings is None
        except LaunchError as error:
            raise located(error, self.trace, self.compilation) from None
        except (ShapeError, LimitError) as error:
            if not isinstance(cause := error.__cause__, SizeAtFault):
                raise
            raise type(error)(f"{error}{self.compilation.origins(self.trace).place(cause.node)}") from None
        finally:
            if keys and not counts:  # a profile or a failed run leaves later draws as they were
                keys.give_back()
        self._repeat = self._repeat_of(values, fed, held, sized)
        self._last_sized = sized
        return outputs

    def _repeat_of(
        self, values: Mapping[str, Any], fed: Mapping[int, Any], held: _Held, sized: SizedRun
    ) -> _Repeat | None:
        if sized is not self._last_sized or self._updated or self._streams or self._no_faults:
            return None
        if not sized.can_repeat:
            return None
        if not all(fed.get(self.inputs.get(name, -1)) is value for name, value in values.items()):
            return None
        inputs = [(name, self.inputs[name], value.shape, value.dtype) for name, value in values.items()]
        return held, inputs, sized

    def _index_error(self, faults: Sequence[int], sizes: Evaluator) -> IndexRangeError:
        check, index = next(pair for pair in zip(self.trace.checks, faults) if pair[1] != NO_FAULT)
        size = substitute(check.size, {dim(name): value for name, value in sizes.values.items()})
        valid = f"valid ones go from {-size * check.wrap} to {size - 1}" if size != 0 else "the axis is empty"
        return IndexRangeError(f"{check.caller}: index {index} is out of range; {valid}{check.place}")

    def _commit(self, updates: Sequence[Any], held: _Held) -> None:
        """A leaf that was written in place keeps its `Contents`, unless something has been made from them."""
        old_buffers, old_contents = held.updated_buffers, held.updated_contents
        is_current = held.as_of is Storage.last_write
        if is_current and all(map(is_, updates, old_buffers)) and not any(map(_has_dependants, old_contents)):
            return
        for storage, buffer, old in zip(self._updated, updates, old_contents):
            if not (old and old is storage.contents and old.is_only(buffer)):
                storage.write(Contents(buffer, self.device.memory))

    def _read(self, values: Mapping[str, Any]) -> tuple[dict[int, Any], dict[str, int]]:
        """A call's values, as buffers or host arrays by argument number, and as dims by name."""
        fed, dims = {}, {}
        for name, value in values.items():
            number = self.inputs.get(name)
            if number is None:
                if str(name) not in self.trace.dims:
                    raise UsageError(
                        f"the program has no input or dim {name!r}; "
                        f"its inputs are {sorted(self.inputs)} and its dims {sorted(self.trace.dims)}"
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
                return contents.on(self.device.memory)
        what = f"input '{name}'"
        if not isinstance(value, Tensor) and (
            buffer := self.device.memory.borrow(value, dtype, what, copy=written)
        ):
            return buffer
        if isinstance(value, np.ndarray):  # a broadcast or a mapped file may be far larger as a copy
            host_memory.require(value.size * dtype.itemsize, f"a row-major {dtype} copy of {what}")
        array = array_for(value, dtype, what, copy=written)
        return self.device.memory.upload(array) if written else array

    def _current(self) -> _Held:
        """The last run's, if the writes since then were all to other programs' leaves."""
        held, now = self._held, Storage.last_write
        contents = list(map(_contents_of, self._storages))
        if contents != held.contents:
            return _Held(now, contents)
        held.as_of = now
        return held

    def _hold(self, held: _Held) -> None:
        """Only what has changed since the last run is done again."""
        last, contents = self._held, held.contents
        is_first = last.arguments is None
        changed = list(compress(range(len(contents)), map(is_not, contents, last.contents)))
        buffers = [None] * len(contents) if is_first else last.buffers.copy()
        for number in range(len(contents)) if is_first else changed:
            if value := contents[number]:
                value.has_dependants |= number in self._frozen  # weights may be prepared from it
                buffers[number] = value.on(self.device.memory)
        if is_first or not self._frozen.isdisjoint(changed):
            buffers[len(contents) :] = self.compilation.prepared(contents, self._threads)
        held.buffers = buffers
        held.updated_contents = [contents[number] for number in self.trace.graph.updated]
        held.updated_buffers = [buffers[number] for number in self.trace.graph.updated]
        is_unmoved = not is_first and all(map(is_, buffers, last.buffers))
        held.arguments = last.arguments if is_unmoved else self.compilation.executable.hold(buffers)
        self._held = held

    def _size(
        self, fed: Mapping[int, Any], dims: Mapping[str, int], held: _Held
    ) -> tuple[Evaluator, SizedRun]:
        shapes: list[Any] = []
        for at in self.inputs.values():
            value = fed.get(at, held.contents[at])
            shapes.append(None if value is None else value.shape)
        key = (*shapes, *dims.items())
        found = self._sized.get(key)
        if found is None:
            leaves = self._input_leaves
            if None in shapes:
                named = zip(self.inputs.items(), shapes)
                if missing := [
                    name for (name, at), shape in named if shape is None and at in self.trace.read
                ]:
                    raise UsageError(
                        f"no value for the input {', '.join(map(repr, missing))}; "
                        "pass it in the call, or use set"
                    )
                leaves = [leaf for leaf, shape in zip(leaves, shapes) if shape is not None]
                shapes = [shape for shape in shapes if shape is not None]
            sizes = self._binder.bind(leaves, shapes, dims)
            if len(self._sized) >= _SIZES_KEPT:
                self._sized.popitem(last=False)
            found = self._sized[key] = sizes, self.compilation.executable.at(sizes, self._threads)
        return found
