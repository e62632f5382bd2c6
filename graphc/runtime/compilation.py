"""A graph structure compiled for a device. It holds no data, so programs of one structure share it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, cast
from weakref import ref

from graphc.backends.interface import Device, Executable, LaunchError
from graphc.errors import DeviceError
from graphc.ir.control import Region, deep_walk
from graphc.ir.dtypes import is_complex
from graphc.ir.graph import Graph, walk
from graphc.ir.node import UNKNOWN, Node, Op, Origin, place_of
from graphc.ir.origins import Origins
from graphc.ir.sources import ARGUMENT
from graphc.ir.verify import verify
from graphc.locks import cached_property
from graphc.passes.complex_numbers import split_complex
from graphc.passes.engine import Firing
from graphc.passes.fast_math import with_fast_math
from graphc.passes.loop_products import with_batched_products
from graphc.passes.loops import views_weights_through_dims, with_better_edges
from graphc.passes.pipeline import RULES, simplify, to_primitives
from graphc.passes.prepare import Preparation, pack_weights, split_preparations
from graphc.passes.trace import Trace
from graphc.runtime.binding import OverflowGuard
from graphc.runtime.compilation_cache import cached
from graphc.runtime.stepping import Callee, OnEntry, SteppedExecutable
from graphc.schedule.plan import Plan
from graphc.schedule.stepped_plan import SteppedPlan
from graphc.schedule.steps import Loop, Step, Stretch, has_steps, steps_of
from graphc.schedule.target import FUSIONS
from graphc.symbolic import Evaluator
from graphc.tensors.storage import Contents

# Programs of one structure share a compilation, so its origins are positions in a walk of the traced graph.
_TRACED = "<traced node>"
_DERIVED_KEPT = 4  # for each weight
_WORTH_CACHING = 256  # nodes; a smaller graph keeps only its machine code on disk
# Everything that `disable` can name. With all of it off, a program is unoptimized.
OPTIMIZATIONS = frozenset({*(rule.name for rule in RULES), *FUSIONS})


class Switches(NamedTuple):
    """Which of graphc's own optimizations a compilation gets, by name."""

    disabled: frozenset[str] = frozenset()  # of `OPTIMIZATIONS`
    fast_math: frozenset[str] = frozenset()  # those that are allowed


UNOPTIMIZED = Switches(OPTIMIZATIONS)


@dataclass(frozen=True)
class Recipe:
    """Everything that decides what is compiled."""

    graph: Graph
    device: Device
    arguments: int
    frozen: frozenset[int] = frozenset()  # arguments that no call passes and no run writes
    disabled: frozenset[str] = frozenset()
    fast_math: frozenset[str] = frozenset()


class _Parts(NamedTuple):
    firings: list[Firing]
    origins: Origins
    plan: Plan
    executable: Executable
    preparations: list[tuple[Compilation, tuple[int, ...]]]  # each with the arguments that it reads


def _passes(recipe: Recipe, firings: list[Firing]) -> tuple[Graph, list[Preparation]]:
    device, disabled = recipe.device, recipe.disabled
    tiled = "tile_attention" not in disabled
    layouts = device.target.layouts
    weights = {*recipe.frozen, *(recipe.graph.updated if layouts.packs_updated_weights else ())}

    def opened(graph: Graph, whole: Collection[Op]) -> Graph:
        def stays(node: Node) -> bool:
            return node.op in whole or (tiled and device.target.has_attention_kernel(node))

        has_float64, longest = device.target.has_float64, device.target.longest_selected
        return to_primitives(graph, disabled, stays, has_float64, firings, longest_selected=longest)

    graph = simplify(split_complex(recipe.graph), disabled, firings)
    if "prepare_weights" not in disabled:
        graph = pack_weights(graph, weights, layouts.pack_narrow, narrow=True)
    graph = opened(graph, layouts.packing_ops if recipe.frozen else ())
    if "prepare_weights" not in disabled:
        pack = layouts.pack if device.target.gains_by_winograd else None
        graph = with_fast_math(graph, recipe.fast_math, recipe.frozen, pack, firings)
    if "store_channels_last" not in disabled:
        graph = layouts.for_convolutions(graph)
    preparations: list[Preparation] = []
    if "prepare_weights" not in disabled:
        graph = pack_weights(graph, weights, layouts.pack)
        graph, preparations = split_preparations(graph, recipe.frozen, recipe.arguments)
    if any(node.op in layouts.packing_ops for node in walk(graph.roots)):  # of a weight that runs update
        graph = opened(graph, ())
    verify(graph.roots)
    return graph, preparations


def _positions(graph: Graph) -> Origins:
    return Origins({node: (_TRACED, at) for at, node in enumerate(deep_walk(graph.roots))})


def _through(graph: Graph, origins: Origins) -> Callable[[Origin], Origin]:
    """From the origins of a compilation of `graph` to those that its nodes have."""
    order = deep_walk(graph.roots)
    return lambda origin: origins.of(order[int(origin[1])]) if origin[0] == _TRACED else origin


def _steps_of(recipe: Recipe) -> list[Step]:
    prepared = frozenset() if "prepare_weights" in recipe.disabled else recipe.frozen
    graph = recipe.graph if "batch_products" in recipe.disabled else with_batched_products(recipe.graph)
    graph = with_better_edges(graph, prepared, "hoist_invariants" not in recipe.disabled)
    return steps_of(graph, recipe.arguments, prepared)


class _SteppedParts:
    """Each region is compiled as a graph of its own. Their weights and reports are gathered here."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._positions = recipe, _positions(recipe.graph)
        self._firings, self._origins = list[Firing](), Origins()
        self._preparations: list[tuple[Compilation, tuple[int, ...]]] = []
        self._arguments, self._compiled = recipe.arguments, False

    def _matrices_to_pack(self, region: Region, step: Step) -> set[int]:
        """No round changes a loop's constants, so its body may take them for weights, as when it trains."""
        if not isinstance(step, Loop) or not self._recipe.device.target.layouts.packs_updated_weights:
            return set()
        return {
            at for at, x in enumerate(region.arguments[: len(step.steady)]) if x.shape[1:] and not x.formulas
        }

    def _add(self, region: Region, step: Step) -> tuple[Plan, Callee]:
        recipe, line = self._recipe, _through(region.graph, self._positions)
        sources = {at: register for at, register in enumerate(step.steady) if register in recipe.frozen}
        count, matrices = len(region.arguments), self._matrices_to_pack(region, step) - sources.keys()
        frozen, disabled = frozenset({*sources, *matrices}), recipe.disabled
        # Weights are prepared before any step runs, and so before a step's requirements are checked.
        if not has_steps(region.graph) and views_weights_through_dims(region.graph, frozen):
            disabled |= {"prepare_weights"}
        try:
            own = compiled(Recipe(region.graph, recipe.device, count, frozen, disabled, recipe.fast_math))
        except LaunchError as error:
            error.origin = line(error.origin)
            raise
        self._compiled |= own.claim()
        self._firings += [Firing(firing.rule, line(firing.origin)) for firing in own._firings]
        self._origins.update((node, line(origin)) for node, origin in own._origins.items())
        places, on_entry = list(map(sources.get, range(count))), []
        for preparation, read in own._preparations:
            outputs = len(preparation.recipe.graph.outputs)
            if matrices.isdisjoint(read):
                self._preparations.append((preparation, tuple(map(sources.__getitem__, read))))
                places += range(self._arguments, self._arguments + outputs)
                self._arguments += outputs
            else:
                on_entry.append(OnEntry(preparation.executable, read, len(places)))
                places += [None] * outputs
        callee = Callee(own.executable, OverflowGuard(region.graph), places, on_entry if matrices else None)
        return own.plan, callee

    def parts(self) -> _Parts:
        recipe = self._recipe
        steps = self._positions.following(_steps_of, recipe)
        added = [[self._add(region, step) for region in step.regions] for step in steps]
        self._origins.update(
            (x.node, self._positions.of(x.node)) for x in steps if not isinstance(x, Stretch)
        )
        plans = [(step, [plan for plan, _ in own]) for step, own in zip(steps, added)]
        plan = SteppedPlan(recipe.graph, recipe.device.target, frozenset(FUSIONS) - recipe.disabled, plans)
        callees = [[callee for _, callee in own] for own in added]
        executable = SteppedExecutable(plan, callees, recipe.device.memory, self._compiled)
        return _Parts(self._firings, self._origins, plan, executable, self._preparations)


def _parts_of(recipe: Recipe) -> _Parts:
    device, disabled, firings = recipe.device, recipe.disabled, list[Firing]()
    origins = _positions(recipe.graph)
    graph, preparations = origins.following(_passes, recipe, firings)
    origins = origins.only(
        walk([*graph.roots, *(root for step in preparations for root in step.graph.roots)])
    )
    complex_roots = frozenset(at for at, root in enumerate(recipe.graph.roots) if is_complex(root.dtype))
    target = replace(device.target, allows_tf32="tf32" in recipe.fast_math)
    plan = Plan(graph, target, frozenset(FUSIONS) - disabled, complex_roots=complex_roots)
    try:
        steps = [
            (
                compiled(replace(recipe, graph=step.graph, arguments=len(step.sources), frozen=frozenset())),
                step.sources,
            )
            for step in preparations
        ]
        return _Parts(firings, origins, plan, device.build(plan), steps)
    except LaunchError as error:
        error.origin = origins.of(error.node) if error.node else UNKNOWN
        raise


def _lines(trace: Trace) -> Callable[[Origin], Origin]:
    """From a compilation's origins to one program's."""
    return _through(trace.graph, trace.origins)


def located(error: LaunchError, trace: Trace, compilation: Compilation | None = None) -> DeviceError:
    """`error`, with its line in the program that `trace` is of. Without a `compilation`, none came about."""
    origin = compilation.origins(trace).of(error.node) if compilation and error.node else error.origin
    return DeviceError(f"{error}{place_of(_lines(trace)(origin))}")


class Compilation:
    def __init__(self, recipe: Recipe, parts: _Parts | None = None) -> None:
        self.recipe = recipe
        self._firings, self._origins, self.plan, self.executable, self._preparations = parts or _parts_of(
            recipe
        )
        self._unreported = self.executable.compiled | any([step.claim() for step, _ in self._preparations])

    def __reduce__(self) -> tuple[object, ...]:
        return Compilation, (
            self.recipe,
            _Parts(self._firings, self._origins, self.plan, self.executable, self._preparations),
        )

    def origins(self, trace: Trace) -> Origins:
        """The lines of the compiled graph's nodes, in the program that `trace` is of."""
        line = _lines(trace)
        return Origins({node: line(origin) for node, origin in self._origins.items()})

    def firings(self, trace: Trace) -> list[Firing]:
        """The rules that fired, at the lines of the program that `trace` is of."""
        line = _lines(trace)
        return [Firing(firing.rule, line(firing.origin)) for firing in self._firings]

    def claim(self) -> bool:
        """True, for the first to ask, if building this ran a native compiler."""
        unreported, self._unreported = self._unreported, False
        return unreported

    @property
    def prepared_bytes(self) -> int:
        return sum(step._output_bytes for step, _ in self._preparations)

    @cached_property
    def _output_bytes(self) -> int:
        return sum(int(output.nbytes) for output in self.recipe.graph.outputs)

    @cached_property
    def arguments_read(self) -> frozenset[int]:
        """By a run. The others, if by anything, are read by preparations."""
        graph = self.plan.graph
        return frozenset([*(x["number"] for x in walk(graph.roots) if x.op is ARGUMENT), *graph.updated])

    def prepared(self, contents: Sequence[Contents | None], threads: int | None) -> list[Any]:
        """The further arguments that this reads, made from the frozen arguments' `contents`."""
        made, steps = {}, self._preparations
        # The largest first, while there is the most room for its source.
        for number in sorted(range(len(steps)), key=lambda at: -steps[at][0]._output_bytes):
            step, sources = steps[number]
            made[number] = step._derive([value for at in sources if (value := contents[at])], threads)
        return [buffer for number in range(len(steps)) for buffer in made[number]]

    def _derive(self, sources: Sequence[Contents], threads: int | None) -> list[Any]:
        """The outputs, kept with the first source so that programs share them and a write drops them."""
        versions = [ref(source) for source in sources]
        derived = sources[0].derived
        kept_versions, buffers = derived.pop(self.recipe, (None, None))
        if kept_versions != versions:
            held = self.executable.hold([source.once_on(self.recipe.device.memory) for source in sources])
            buffers = self.executable.at(Evaluator({}), threads).prepare(held)
        derived[self.recipe] = versions, buffers
        for stale in list(derived)[:-_DERIVED_KEPT]:  # programs that still use one hold it themselves
            derived.pop(stale, None)
        return cast(list[Any], buffers)


@lru_cache(maxsize=128)
def compiled(recipe: Recipe) -> Compilation:
    if has_steps(recipe.graph):
        return Compilation(recipe, _SteppedParts(recipe).parts())
    identity = recipe.device.identity
    if identity is None or len(walk(recipe.graph.roots)) < _WORTH_CACHING:
        return Compilation(recipe)
    # A set's order differs from process to process.
    fields = [sorted(value) if isinstance(value, frozenset) else value for value in vars(recipe).values()]
    return Compilation(recipe, cached((fields, identity), lambda: _parts_of(recipe)))
