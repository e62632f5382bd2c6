"""Running a compilation on its leaves: take the call's values, run, raise for faults, commit the updates."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from graphc.backends.interface import (
    Argument,
    Device,
    Executable,
    Gain,
    LaunchError,
    Repeater,
    SizedRun,
    Timing,
)
from graphc.errors import IndexRangeError, LimitError, LinAlgError, ShapeError
from graphc.interrupts import Deferral
from graphc.ir.dtypes import uint64
from graphc.ir.graph import NO_FAULT, collector_paused
from graphc.passes.trace import Trace
from graphc.runtime.compilation import Recipe, Switches, compiled, located
from graphc.runtime.inputs import Inputs
from graphc.runtime.state import Held, State
from graphc.runtime.stepping import StepAtFault, SteppedExecutable, with_part
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, dim, substitute
from graphc.tensors import random
from graphc.tensors.storage import Storage

_SIZES_KEPT = 256
_RLock: Any = type(threading.RLock())
_lock_of, _shape_of = map(attrgetter, ("update_lock", "shape"))


class Repeat:
    """A call that only handed arrays to the kernels, which can be made again with others like them."""

    def __init__(self, held: Held, sized: SizedRun, inputs: dict[str, Argument]) -> None:
        self.held, self.sized, self.inputs, self.names = held, sized, inputs, list(inputs)

    @cached_property
    def _repeater(self) -> Repeater:
        return self.sized.repeater(self.held.arguments, list(self.inputs.values()))

    def run(self, values: Sequence[Any]) -> list[Any] | None:
        """The outputs; or None if the values are of other kinds, or a leaf may have been written."""
        return self._repeater(values) if self.held.as_of is Storage.last_write else None


class Runner:
    @collector_paused()
    def __init__(self, trace: Trace, device: Device, switches: Switches, threads: int | None) -> None:
        self.trace, self.device, self._switches, self._threads = trace, device, switches, threads
        self._inputs, self._state = Inputs(trace, device.memory), State(trace, device.memory)
        self.inputs, self._streams = self._inputs.numbers, self._state.streams
        self._locking_order = sorted(self._state.updated, key=id)
        self._no_faults = [NO_FAULT] * len(trace.graph.checks)
        try:
            self.compilation = compiled(
                Recipe(trace.graph, device, len(trace.leaves), self._state.frozen, *switches)
            )
        except LaunchError as error:
            raise located(error, trace) from None
        self._sized: OrderedDict[object, tuple[Evaluator, SizedRun]] = OrderedDict()
        self._last_sized: SizedRun | None = None
        self.repeat: Repeat | None = None  # of the last call, if the one before was like it

    def with_storages(self, storages: Mapping[Storage, Storage]) -> Runner:
        """The same compilation, with other storages in place of some."""
        leaves = tuple(
            x.op(**x.attributes | {"storage": storages.get(x["storage"], x["storage"])})
            for x in self.trace.leaves
        )
        return Runner(replace(self.trace, leaves=leaves), self.device, self._switches, self._threads)

    def repeated(self, values: Mapping[str, Any]) -> list[Any] | None:
        """The outputs, by a shorter way, if this call is like the last two and its leaves are unchanged."""
        if (repeat := self.repeat) is None or [*values] != repeat.names:
            return None
        if repeat.held.as_of is not Storage.last_write:
            self._state.current()  # which renews it, if only other programs' leaves were written
        return repeat.run([*values.values()])

    def _can_repeat(self, sized: SizedRun) -> bool:
        return sized.can_repeat and not (self._state.updated or self._streams)

    def bare_run(self) -> SizedRun | None:
        """The last run's kernels, if they need nothing but the leaves' arrays."""
        sized, needs_more = (
            self._last_sized,
            self._no_faults or self.trace.dims or self.compilation.prepared_bytes,
        )
        return sized if sized and self._can_repeat(sized) and not needs_more else None

    def run(
        self,
        values: Mapping[str, Any],
        fetch: bool,
        *,
        commit: bool = True,
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        """The outputs for these inputs and dims. Without `commit`, no leaf is written."""
        if not self._state.updated:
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

    def _timed(self, executable: Executable, values: Mapping[str, Any]) -> list[Timing]:
        trial, timings = copy(self), list[Timing]()
        trial.compilation, trial._sized = copy(self.compilation), OrderedDict()
        trial.compilation.executable = executable
        trial.run(values, fetch=False, commit=False, timings=timings)
        return [timing for timing in timings if not timing.host_call]

    def _tune_part(
        self, values: Mapping[str, Any], launches: range, plan: Plan, part: Executable, sizes: Evaluator
    ) -> list[Gain]:
        def timed(trial: Executable) -> list[Timing]:
            timings = self._timed(with_part(self.compilation.executable, part, trial), values)
            return [replace(x, launch=x.launch - launches.start) for x in timings if x.launch in launches]

        return [replace(x, launch=launches[x.launch]) for x in self.device.tune(plan, sizes, timed)]

    def tune(self, values: Mapping[str, Any]) -> list[Gain]:
        """Each straight part that this call reaches, inside the whole run, at the sizes that it first has."""
        plan, whole, gains = self.compilation.plan, self.compilation.executable, list[Gain]()
        reached = {x.launch: x.sizes for x in reversed(self._timed(whole, values))}
        for first, own, part in (
            whole.straight_parts() if isinstance(whole, SteppedExecutable) else [(0, plan, whole)]
        ):
            launches = range(first, first + len(own.launches))
            if found := [reached[launch] for launch in launches if launch in reached]:
                gains += self._tune_part(values, launches, own, part, found[0] or self.sizes(values))
        if any(gain.choice for gain in gains):
            compiled.cache_clear()
        return gains

    def sizes(self, values: Mapping[str, Any]) -> Evaluator:
        """The dims that a call with `values` would run at."""
        return self._size(*self._inputs.read(values), self._state.current())[0]

    def shapes_and_dims(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
        """The shapes of the inputs that have a value in such a call, and the dims that it gives."""
        (fed, dims), held = self._inputs.read(values), self._state.current()
        found = ((name, fed.get(at, held.contents[at])) for name, at in self.inputs.items())
        return {name: value.shape for name, value in found if value is not None}, dims

    def _run(
        self, values: Mapping[str, Any], fetch: bool, deferral: Deferral | None, timings: list[Timing] | None
    ) -> list[Any]:
        """Updates are committed if there is a `deferral` to do it under."""
        fed, dims = self._inputs.read(values)
        if (held := self._state.held).as_of is not Storage.last_write:
            held = self._state.current()
        # Sizes come first: preparing weights runs kernels, which trust that every requirement holds.
        sizes, sized = self._size(fed, dims, held)
        if held.arguments is None:
            try:
                self._state.hold(held, self.compilation, self._threads)
            except LaunchError as error:
                raise located(error, self.trace, self.compilation) from None
        if self._state.updated and not deferral:
            for number in self.trace.graph.updated:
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
                self._state.commit(updates, held)
            counts = timings is None
        except LaunchError as error:
            raise located(error, self.trace, self.compilation) from None
        except (ShapeError, LimitError, LinAlgError) as error:
            if not isinstance(cause := error.__cause__, StepAtFault):
                raise
            raise type(error)(f"{error}{self.compilation.origins(self.trace).place(cause.node)}") from None
        finally:
            if keys and not counts:  # a profile or a failed run leaves later draws as they were
                keys.give_back()
        self.repeat = self._repeat_of(values, fed, held, sized)
        self._last_sized = sized
        return outputs

    def _repeat_of(
        self, values: Mapping[str, Any], fed: Mapping[int, Any], held: Held, sized: SizedRun
    ) -> Repeat | None:
        if sized is not self._last_sized or not self._can_repeat(sized):
            return None
        if not all(fed.get(self.inputs.get(name, -1)) is value for name, value in values.items()):
            return None
        inputs = {name: Argument(self.inputs[name], x.shape, x.dtype) for name, x in values.items()}
        return Repeat(held, sized, inputs)

    def _index_error(self, faults: Sequence[int], sizes: Evaluator) -> IndexRangeError:
        check, index = next(pair for pair in zip(self.trace.checks, faults) if pair[1] != NO_FAULT)
        size = substitute(check.size, {dim(name): value for name, value in sizes.values.items()})
        valid = f"valid ones go from {-size * check.wrap} to {size - 1}" if size != 0 else "the axis is empty"
        return IndexRangeError(f"{check.caller}: index {index} is out of range; {valid}{check.place}")

    def _size(
        self, fed: Mapping[int, Any], dims: Mapping[str, int], held: Held
    ) -> tuple[Evaluator, SizedRun]:
        if held.input_shapes is None:
            own = (held.contents[at] for at in self.inputs.values())
            held.input_shapes = tuple(None if value is None else value.shape for value in own)
        key = (held.input_shapes, *fed, *map(_shape_of, fed.values()), *dims.items())
        found = self._sized.get(key)
        if found is None:
            shapes = [
                fed[at].shape if at in fed else x for at, x in zip(self.inputs.values(), held.input_shapes)
            ]
            sizes = self._inputs.sizes(shapes, dims)
            if len(self._sized) >= _SIZES_KEPT:
                self._sized.popitem(last=False)
            found = self._sized[key] = sizes, self.compilation.executable.at(sizes, self._threads)
        return found
