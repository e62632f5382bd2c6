"""A plan on an OpenCL device. A run sends its sizes with its small inputs, enqueues all, and waits once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from graphc.backends import checked
from graphc.backends.interface import Outcome, Pause, SizedRun, Timing
from graphc.backends.opencl.compiler import source_of
from graphc.backends.opencl.guards import Guarded
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.index_width import NARROW_LIMIT, bound, is_narrow
from graphc.backends.opencl.launcher import Block, Replay
from graphc.backends.opencl.memory import DeviceArray, DeviceMemory
from graphc.backends.opencl.routes import Post, Route, SizedRoute
from graphc.backends.opencl.routines import Routines, Whereabouts
from graphc.backends.opencl.shutdown import end_daemon_at_exit
from graphc.backends.opencl.variants import Places, Variants
from graphc.backends.sweeper import SWEEPER
from graphc.backends.syncs import SYNCS
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.ir.graph import NO_FAULT
from graphc.schedule.buffers import Buffer, Home, Launch
from graphc.schedule.kernels import Attention, Kernel, Product, at_start, extent
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, Formulas, Size, product, substitute

# Multiply-adds that take one compute unit some tens of milliseconds, or the fastest GPU's a few.
_STRETCH_ON_A_GPU, _STRETCH_ON_A_CPU = 10**10, 2 * 10**8
_ELEMENT_COST = 100  # multiply-adds in the time of one step of a kernel that is no product
_NOTHING = Block(-1)


class Held(NamedTuple):
    arrays: Sequence[Any]
    blocks: list[Block]  # of the arguments that kernels take
    token: object  # which stands for these without keeping them alive


def _cost(kernel: Kernel) -> Size:
    """Roughly, in multiply-adds."""
    extents = {name: extent(axes) for name, axes in kernel.axis_groups.items()}
    if isinstance(kernel, Attention):
        pairs = extents["batch"] * extents["query"] * extents["key"]
        return pairs * (extents["depth"] + extents["second_depth"] + extents["width"])
    # A ragged row's length depends on the row.
    steps = at_start(product(extents.values()), chain(*kernel.axis_groups.values()))
    return steps * (1 if isinstance(kernel, Product) else _ELEMENT_COST)


class Executable:
    def __init__(
        self,
        plan: Plan,
        memory: DeviceMemory,
        hardware: Hardware,
        build: Callable[[DType], Routines],
        restore: Callable[[Plan, list[Whereabouts]], Executable],
    ) -> None:
        self._restore = restore
        self.plan, self.memory, self.hardware, self._build = plan, memory, hardware, build
        self.places, table = Places(plan), plan.table
        self.narrow = Variants(plan, self.places, build(dtypes.int32))
        self.compiled = self.narrow.routines.compiled
        self.stretch = hardware.units * (_STRETCH_ON_A_GPU if hardware.is_gpu else _STRETCH_ON_A_CPU)
        cost_of = cache(_cost)
        self.costs = [
            substitute(cost_of(launch.kernel), dict(zip(launch.kernel.dims, launch.sizes)))
            for launch in plan.launches
        ]
        results = [result.nbytes for result in table.results]
        arguments = [buffer.nbytes for buffer in self.places.read.values()]
        totals = [
            sum(self.costs),
            sum(arguments) + sum(results),
            sum(results),
            sum(results[: len(table.outputs)]),
        ]
        types = [result.as_result for result in table.results]
        self.totals = Formulas([*totals, *results, *(size for shape, _ in types for size in shape)])
        ends = pairwise(accumulate((len(shape) for shape, _ in types), initial=len(results)))
        self.result_types = [(slice(*pair), dtype) for pair, (_, dtype) in zip(ends, types)]
        self._shapes = {buffer.shape for launch in plan.launches for buffer in launch.buffers}
        self._cases: dict[object, Launch] = {(x.kernel, x.sizes): x for x in plan.launches}
        self._is_narrow_below = lru_cache(maxsize=256)(
            lambda names, bits: self._is_narrow(Evaluator({x: 1 << at for x, at in zip(names, bits)}))
        )

    def __reduce__(self) -> tuple[object, ...]:
        return self._restore, (self.plan, [routine.whereabouts for routine in self.narrow.routines.of_launch])

    @cached_property
    def wide(self) -> Variants:
        """Built when a run first has over 2**30 elements somewhere. Few programs ever do."""
        return Variants(self.plan, self.places, self._build(dtypes.int64))

    def _is_narrow(self, sizes: Evaluator) -> bool:
        return all(bound(product(shape), sizes) < NARROW_LIMIT for shape in self._shapes) and all(
            is_narrow(x.kernel, [bound(size, sizes) for size in x.sizes]) for x in self._cases.values()
        )

    def is_narrow(self, sizes: Evaluator) -> bool:
        """What is narrow at the next powers of two is narrow here, and that answer is likely to be known."""
        names, values = tuple(sizes.values), sizes.values.values()
        return self._is_narrow_below(names, tuple(map(int.bit_length, values))) or self._is_narrow(sizes)

    def hold(self, buffers: Sequence[Any]) -> Held:
        taken = [*buffers, *[None] * self.places.table][: self.places.table]
        return Held(buffers, [_NOTHING if buffer is None else buffer.data for buffer in taken], object())

    def at(self, sizes: Evaluator, threads: int | None) -> SizedCalls:
        return SizedCalls(self, sizes)

    def source(self, launch: int) -> str:
        stages = self.narrow.routines.of_launch[launch].lowering.stages
        return "\n".join(source_of(stage).text for stage in stages)


class SizedCalls(SizedRun):
    def __init__(self, executable: Executable, sizes: Evaluator) -> None:
        self._executable, self._memory, self._sizes = executable, executable.memory, sizes
        cost, other_bytes, self._result_bytes, self._output_bytes, *numbers = executable.totals(sizes)
        self._results = [
            (tuple(numbers[part]), dtype, nbytes)
            for (part, dtype), nbytes in zip(executable.result_types, numbers)
        ]
        if is_narrow := executable.is_narrow(sizes):
            self._choose(executable.narrow)
        if not is_narrow or (max(self._arena, default=0) >= NARROW_LIMIT and self._has_wide_workspace()):
            self._check_fit(list(map(sizes, executable.plan.table.slots)))  # before anything is built
            self._choose(executable.wide)
        if sum(self._arena) + other_bytes > self._memory.surely_fits:
            self._check_fit(self._arena)
        self._stops = self._find_stops() if cost > executable.stretch else ()
        self._packed = self._variant.packed(*self._table)
        self._routed: SizedRoute | None = None

    def _check_fit(self, arena: list[int]) -> None:
        others = [*self._executable.places.read.values(), *self._executable.plan.table.results]
        self._memory.check_fit(
            [*arena, *(self._sizes(x.nbytes) for x in others)], f"the run{self._sizes.place}"
        )

    def _choose(self, variants: Variants) -> None:
        self._variant = variant = variants.at(self._sizes)
        numbers = variant.numbers(self._sizes)
        self._table, self._arena = numbers[: variant.table_length], numbers[variant.table_length :]

    def _has_wide_workspace(self) -> bool:
        needs = (nbytes for calls in self._variant.calls for call in calls for nbytes in call.workspaces)
        return max(map(self._sizes, needs), default=0) >= NARROW_LIMIT

    @property
    def workspace_bytes(self) -> int:
        return sum(self._arena) - sum(map(self._sizes, self._executable.plan.table.slots))

    def _find_stops(self) -> tuple[int, ...]:
        """The steps before which a long run lets the device catch up, so that Ctrl-C can end it."""
        executable, stops, cost, last = self._executable, [], 0, -1
        for step, launch in enumerate(self._variant.launch_of_step):
            if launch != last:
                if cost > executable.stretch:
                    stops.append(step)
                    cost = 0
                if executable.plan.launches[launch].writes_state:
                    break
                cost, last = cost + self._sizes(executable.costs[launch]), launch
        return tuple(stops)

    def run(
        self,
        held: Held,
        fed: Mapping[int, Any],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        executable, memory = self._executable, self._memory
        if checked.enabled and timings is None:
            fed = {at: memory.upload(x) if type(x) is np.ndarray else x for at, x in fed.items()}
            return checked.run(
                executable.plan, self._sizes, memory, held.arrays, fed, fetch, self._trial, pause
            )
        with memory.turn(for_a_run=True):
            if not memory.is_idle:  # the last run was interrupted
                memory.wait()
            if fetch and timings is None and (routed := self._by_last_route(held, fed)):
                return self._run_again(routed, held, fed, pause)
            return self._run_anew(held, fed, fetch, timings, pause)

    def _route_key(self, held: Held, fed: Mapping[int, Any]) -> tuple[object, ...]:
        """Once in each round of the sweeper, a run says how much of the arena it needs."""
        return held.token, self._memory.moves, SWEEPER.rounds, self._stops, *fed, *map(type, fed.values())

    def _by_last_route(self, held: Held, fed: Mapping[int, Any]) -> SizedRoute | None:
        if (route := self._variant.route) is None or route.key != self._route_key(held, fed):
            return None
        if self._routed is None or self._routed.route is not route:
            self._routed = route.at(self._arena, fed, self._results)
        return self._routed

    def _run_again(
        self, routed: SizedRoute, held: Held, fed: Mapping[int, Any], pause: Pause | None
    ) -> Outcome:
        (route, inputs, outputs), memory = routed, self._memory
        route.inbox.host.data[: len(self._packed)] = self._packed
        for target, value in zip(inputs, fed.values()):
            target[...] = value
        memory.is_idle = False
        memory.launcher.write(route.inbox.device, route.inbox.host)
        self._enqueue(route.replays, None, pause)
        if route.outbox.host.size:
            memory.launcher.read(route.outbox.host, route.outbox.device)
        updates = [held.arrays[x.number] for x in self._executable.plan.table.updates]
        memory.wait()
        return Outcome([x.copy() for x in outputs], updates, route.faults.tolist())

    def _run_anew(
        self,
        held: Held,
        fed: Mapping[int, Any],
        fetch: bool,
        timings: list[Timing] | None,
        pause: Pause | None,
    ) -> Outcome:
        memory, plan, outbox = self._memory, self._executable.plan, self._memory.outbox
        checks, outputs = len(plan.graph.checks), len(plan.table.outputs)
        stride = self._executable.hardware.buffer_alignment
        arena = memory.arena(self._arena, self._result_bytes, self._output_bytes * fetch, self._sizes)
        key, blocks = self._route_key(held, fed), self._send(held, fed)
        outbox.start(checks * stride)
        blocks += [outbox.whole, *[outbox.take(8) for _ in range(checks)]]
        results: list[Any] = []
        for number, (shape, dtype, nbytes) in enumerate(self._results):
            if fetch and number < outputs and outbox.takes(nbytes):
                results.append(np.ndarray(shape, dtype, outbox.host, outbox.used))
                blocks.append(outbox.take(nbytes))
            else:
                results.append(memory.allocate(shape, dtype, nbytes))
                results[-1].is_shared = any(getattr(value, "is_shared", False) for value in fed.values())
                blocks.append(results[-1].data)
        self._enqueue(replays := self._bound(blocks + arena), timings, pause)
        found = results[:outputs]
        if fetch:
            found = [x if type(x) is np.ndarray else memory.fetch(x, is_result=True) for x in found]
        if outbox.used:
            memory.launcher.read(outbox.host[: outbox.used], outbox.whole)
        memory.wait()
        if fetch:
            found = [x.copy() if x is result else x for x, result in zip(found, results)]
        faults = np.ndarray(checks, np.int64, outbox.host, 0, stride)
        if len(memory.inbox.places) == 1 + len(fed) and len(outbox.places) == checks + len(results):
            posts = Post.of(memory.inbox, 1), Post.of(outbox, checks)
            self._variant.route = Route(key, replays, memory.capacities.copy(), *posts, faults)
        updates = [
            results[x.number] if x.home is Home.RESULT else fed.get(x.number) or held.arrays[x.number]
            for x in plan.table.updates
        ]
        return Outcome(found, updates, faults.tolist())

    @cached_property
    def _table_on_device(self) -> DeviceArray:
        return self._memory.upload(np.frombuffer(self._packed, np.uint8))

    def call(self, held: Held, fed: Mapping[int, Any], pause: Pause | None) -> list[DeviceArray]:
        """The device runs all in order, so nothing need wait for these."""
        memory, blocks = self._memory, held.blocks.copy()
        if checked.enabled or self._executable.plan.graph.checks:
            return self.run(held, fed, False, None, pause).outputs
        for number in self._executable.places.read.keys() & fed.keys():
            blocks[number] = fed[number].data
        end_daemon_at_exit()
        with memory.turn(for_a_run=True):
            arena = memory.arena(self._arena, self._result_bytes, 0, self._sizes)
            results = [memory.allocate(*result) for result in self._results]
            for result in results:
                result.is_shared = any(value.is_shared for value in fed.values())
            blocks += [self._table_on_device.data, _NOTHING, *(x.data for x in results), *arena]
            for replay in self._bound(blocks):
                replay.enqueue(self._table)
        return results

    def prepare(self, held: Held) -> list[DeviceArray]:
        return self.call(held, {}, None)

    def _send(self, held: Held, fed: Mapping[int, Any]) -> list[Block]:
        """The arguments and the table of sizes, on their way to the device."""
        memory, blocks, table = self._memory, held.blocks.copy(), self._packed
        inbox, read = memory.inbox, self._executable.places.read
        inbox.start(len(table))
        inbox.host.data[: len(table)] = table
        blocks.append(inbox.take(len(table)))
        for number, value in fed.items():
            if number not in read:
                continue
            if type(value) is not np.ndarray:
                blocks[number] = value.data
            elif inbox.takes(value.nbytes):
                np.ndarray(value.shape, value.dtype, inbox.host, inbox.used)[...] = value
                blocks[number] = inbox.take(value.nbytes)
            else:
                blocks[number] = memory.upload(value).data
        memory.is_idle = False
        memory.launcher.write(inbox.whole, inbox.host[: inbox.used])
        return blocks

    def _bound(self, blocks: list[Block]) -> list[Replay]:
        """One replay for each stretch of the run."""
        variant = self._variant
        variant.route = None
        if (replays := variant.replays.get(self._stops)) is None:
            ends = pairwise([0, *self._stops, len(variant.steps)])
            replays = [self._memory.launcher.replay(variant.steps[first:stop]) for first, stop in ends]
            variant.replays = {self._stops: replays} | dict(list(variant.replays.items())[:1])
        for replay in replays:
            replay.bind(blocks)
        return replays

    def _enqueue(self, replays: list[Replay], timings: list[Timing] | None, pause: Pause | None) -> None:
        if timings is not None:
            seconds = [0.0] * len(self._executable.plan.launches)
            steps = chain.from_iterable(replay.timed(self._table) for replay in replays)
            for launch, taken in zip(self._variant.launch_of_step, steps):
                seconds[launch] += taken
            timings += [Timing(*pair) for pair in enumerate(seconds)]
            return
        if self._stops:
            self._run_stretches(replays[:-1], pause)
        replays[-1].enqueue(self._table)

    def _run_stretches(self, replays: list[Replay], pause: Pause | None) -> None:
        """The host keeps one stretch ahead, so the device never waits for it."""
        launcher, wait_for_last = self._memory.launcher, None
        try:
            for replay in replays:
                replay.enqueue(self._table)
                marker = launcher.marker()
                if wait_for_last:
                    SYNCS.count += 1
                    wait_for_last()
                end_daemon_at_exit()
                if pause:
                    pause()
                wait_for_last = marker
        except BaseException:
            launcher.finish()  # the process may be about to exit
            raise

    def _trial(self, number: int, contents: Mapping[Buffer, Array], trial: int) -> dict[Buffer, Array]:
        memory, variant, launcher = self._memory, self._variant, self._memory.launcher
        calls, launch = variant.calls[number], self._executable.plan.launches[number]
        steps = [step for step, own in zip(variant.steps, variant.launch_of_step) if own == number]
        needs: dict[int, int] = {}
        for step, call in zip(steps, calls):
            for place, nbytes in zip(step.places[len(launch.buffers) :], call.workspaces):
                needs[place] = max(needs.get(place, 0), self._sizes(nbytes))
        with memory.turn():
            copies = {
                buffer: Guarded(launcher, checked.name_of(buffer, contents), data, trial)
                for buffer, data in contents.items()
            }
            spaces = {
                place: Guarded(
                    launcher, f"its workspace {at}", np.full(nbytes, checked.POISON, np.uint8), trial
                )
                for at, (place, nbytes) in enumerate(needs.items())
            }
            places, stride = self._executable.places, self._executable.hardware.buffer_alignment // 8
            no_faults = np.full(len(self._executable.plan.graph.checks) * stride, NO_FAULT, np.int64)
            blocks = [_NOTHING] * (places.arena + len(self._arena))
            blocks[places.table] = self._table_on_device.data
            blocks[places.all_checks] = memory.upload(no_faults).data
            for place, space in spaces.items():
                blocks[place] = space.data
            for step in steps[:1]:
                for place, buffer in zip(step.places, launch.buffers):
                    blocks[place] = copies[buffer].data
            replay = launcher.replay(steps)
            replay.bind(blocks)
            replay.enqueue(self._table)
            for space in spaces.values():
                space.contents()
            return {buffer: copy.contents() for buffer, copy in copies.items()}
