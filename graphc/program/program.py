"""`compile` and `Program`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from graphc.backends import open_device
from graphc.backends.interface import Gain, Timing
from graphc.backends.syncs import SYNCS
from graphc.errors import ShapeError, UsageError
from graphc.program.codecs import Codecs, decoded
from graphc.program.definition import define
from graphc.program.memory import MemoryUse, memory_use
from graphc.program.options import check_threads, chosen
from graphc.program.overrides import Overrides
from graphc.program.ports import Port
from graphc.program.rules import UserRule, apply_rules
from graphc.program.variants import Variants
from graphc.report import explain, page, profile
from graphc.runtime.binding import dim_value
from graphc.runtime.runner import Runner
from graphc.symbolic import Size, dim, substitute
from graphc.tensors.core import Tensor
from graphc.tensors.operands import Operand, leaf_of
from graphc.tensors.storage import Contents
from graphc.weights.atomic import write_text

if TYPE_CHECKING:
    import networkx


@dataclass
class Stats:
    """What a program costs, in counts that do not depend on the machine's load."""

    _runner: Runner
    compilations: int  # native compiles that this program has caused; 0 after a cache hit
    syncs: int = 0  # host waits in the last run

    @property
    def kernels(self) -> int:
        """Launches in one run."""
        return len(self._runner.compilation.plan.launches)

    def __repr__(self) -> str:
        return f"Stats(kernels={self.kernels}, syncs={self.syncs}, compilations={self.compilations})"


class Program:
    """A graph compiled once for every size. Call it with its inputs, in order or by name. See `compile`."""

    def __init__(
        self,
        outputs: object,
        device: str | None = None,
        optimize: bool = True,
        *,
        updates: Mapping[Tensor, Operand] | None = None,
        threads: int | None = None,
        disable: Iterable[str] = (),
        rules: Iterable[UserRule] = (),
        math: str = "default",
    ) -> None:
        check_threads(threads)
        self._optimize, self._threads = bool(optimize), threads
        self._choice = chosen(optimize, disable, rules, math)
        self._switches = self._choice.switches
        self._written = define(outputs, updates)
        self._codecs = Codecs(self._written)
        self._definition, self._firings = apply_rules(self._written, self._choice.active_rules)
        self._runner = Runner(self._definition.traced(), open_device(device), self._switches, threads)
        self._overrides = Overrides(self._definition, self._runner, self._switches, threads)
        self.stats = Stats(self._runner, compilations=int(self._runner.compilation.claim()))
        self._variants = Variants(self._written)

    @property
    def device(self) -> str:
        return self._runner.device.name

    @property
    def inputs(self) -> list[Port]:
        """The names of the inputs, in the order in which they were made. Each has `shape` and `dtype`."""
        leaves = self._runner.trace.leaves
        return [Port(name, leaves[at].shape, leaves[at].dtype) for name, at in self._runner.inputs.items()]

    @property
    def outputs(self) -> list[Port]:
        """The names of the outputs, each with `shape` and `dtype`: a dict's keys, or such as "output[0]"."""
        definition = self._definition
        structure = definition.assemble(iter(range(len(definition.outputs))))
        items = structure.items() if isinstance(structure, dict) else ()
        keys = {at: key for key, at in items if isinstance(at, int) and isinstance(key, str)}
        named = enumerate(zip(definition.names, definition.outputs))
        return [Port(keys.get(at, name), node.shape, node.dtype) for at, (name, node) in named]

    @property
    def dims(self) -> list[str]:
        """The names of the dynamic dims."""
        return sorted(self._runner.trace.dims)

    def _by_name(self, values: Any, more: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        if not more and (values is None or (type(values) is not ndarray and isinstance(values, Mapping))):
            return {**(values or {}), **named}
        if len(more) >= len(self._runner.inputs):
            raise UsageError(f"the program takes the inputs {self.inputs}, but got {1 + len(more)} in order")
        given = dict(zip(self._runner.inputs, (values, *more)))
        if named and (twice := [name for name in given if name in named]):
            raise UsageError(f"the input {twice[0]!r} is given both in order and by name")
        return given | named

    def _run_variant(self, values: Mapping[str, Any], **options: Any) -> tuple[Runner, list[Any]] | None:
        own = {name: x for name, x in values.items() if not self._overrides.replaces(name)}
        for variant in self._variants.candidates(self._runner, own):
            if variant.compiled is None:
                definition, _ = apply_rules(variant.written, self._choice.active_rules)
                runner = Runner(definition.traced(), self._runner.device, self._switches, self._threads)
                self.stats.compilations += runner.compilation.claim()
                variant.compiled = Overrides(definition, runner, self._switches, self._threads)
            with suppress(ShapeError):  # of a size from data
                runner = variant.compiled.runner_for(values)
                results = runner.run(values, **options)
                self._variants.note_use(variant)
                return runner, results
        return None

    def _run(self, values: Mapping[str, Any], **options: Any) -> tuple[Runner, list[Any]]:
        """The runner that took the call, and its results."""
        before, runner = SYNCS.count, self._overrides.runner_for(values)
        try:
            found = runner, runner.run(values, **options)
        except ShapeError:
            if (other := self._run_variant(values, **options)) is None:
                raise
            found = other
        self.stats.syncs = SYNCS.count - before
        return found

    def __call__(self, values: Any = None, /, *more: Any, **named: Any) -> Any:
        """Run, and return NumPy arrays in the outputs' structure. Arguments hold for this call alone.

        Inputs come in the order of `inputs`, as keywords or as one dict. Dims come in the last two ways.
        """
        if values is not None or more:
            named = (
                values if type(values) is dict and not (named or more) else self._by_name(values, more, named)
            )
        if self._codecs.are_needed:
            unknown: dict[str, int] = {}
            codes = self._run(self._codecs.encoded(named, unknown), fetch=True)[1]
            return self._definition.assemble(iter(decoded(self._written.outputs, codes, unknown)))
        results = self._runner.repeated(named)
        if results is None:
            results = self._run(named, fetch=True)[1]
        return self._definition.assemble(iter(results))

    def realize(self, values: Any = None, /, *more: Any, **named: Any) -> Any:
        """The same call, with the results left on the device as new leaves."""
        runner, buffers = self._run(self._codecs.encoded(self._by_name(values, more, named), {}), fetch=False)
        return self._definition.assemble(leaf_of(Contents(x, runner.device.memory)) for x in buffers)

    def _given_dims(
        self, caller: str, values: Mapping[str, int] | None, named: dict[str, int]
    ) -> dict[str, int]:
        if not isinstance(values, Mapping | None):
            raise UsageError(f"{caller} takes dims by name, as keywords or a dict; they are {self.dims}")
        given = {str(name): size for name, size in {**(values or {}), **named}.items()}
        if unknown := sorted(given.keys() - self._runner.trace.dims):
            raise UsageError(f"{caller}: the program has no dim {unknown[0]!r}; its dims are {self.dims}")
        return {name: dim_value(name, size) for name, size in given.items()}

    def peak_memory(self, values: Mapping[str, int] | None = None, /, **named: int) -> Size:
        """Bytes of intermediates and outputs, without running. Dims that are left out stay in the formula."""
        given = self._given_dims("peak_memory", values, named)
        sizes: dict[Any, Size] = {dim(name): size for name, size in given.items()}
        return substitute(self._runner.compilation.plan.peak_memory, sizes)

    def memory(self, values: Mapping[str, int] | None = None, /, **named: int) -> MemoryUse:
        """All the bytes that a run at these dims holds on the device, without running.

        The record has `weights`, `state`, `inputs`, `outputs`, `arena`, `workspaces` and their `total`.
        """
        given = self._given_dims("memory", values, named)
        if missing := sorted(self._runner.trace.dims - given.keys()):
            raise UsageError(
                f"memory: give every dim a size, as in memory({missing[0]}=...); they are {self.dims}"
            )
        return memory_use(self._runner, given, self._threads)

    def explain(self, *, source: int | None = None, html: str | os.PathLike[str] | None = None) -> str:
        """The kernels, what each fused, the rules that fired and the memory; or one kernel's `source`.

        With `html`, it also writes a page to that path, with the graph before and after.
        """
        if not isinstance(html, str | os.PathLike | None):
            raise UsageError(f"explain: html is the path of the page to write, not {html!r}")
        trace, compilation = self._runner.trace, self._runner.compilation
        if html is not None:
            written, names = self._written.traced(), self._definition.names
            write_text(html, page.as_html(written, trace, compilation, names, self._firings))
        if source is not None:
            return explain.source(compilation, source)
        return explain.as_text(trace, compilation, self._firings)

    def profile(self, values: Any = None, /, *more: Any, **named: Any) -> profile.Profile:
        """Time each kernel of one run, after another that warms up. No leaf is written."""
        given, timings = self._codecs.encoded(self._by_name(values, more, named), {}), list[Timing]()
        # Its results are dropped, so that the timed run finds their memory and waits for no fresh pages.
        runner = self._run(given, fetch=False, commit=False, timings=[])[0]
        runner.run(given, fetch=False, commit=False, timings=timings)
        return profile.measured(runner.compilation.plan, runner.sizes(given), timings)

    def tune(self, values: Any = None, /, *more: Any, **named: Any) -> list[Gain]:
        """Time the candidate tiles of each product on a GPU at this call's sizes. No leaf is written.

        The fastest are kept in the cache, for programs that are compiled from now on.
        """
        given = self._codecs.encoded(self._by_name(values, more, named), {})
        return self._run(given, fetch=False, commit=False, timings=[])[0].tune(given)

    def to_networkx(self) -> networkx.DiGraph[int]:
        """The launches as numbered nodes, with an edge from each writer of a buffer to its readers.

        A node's `within` lists the loops and branches around it. An edge also leads from a condition or a
        size to the first launch that waits for it, and none from one round to the next.
        """
        return explain.as_networkx(self._runner.trace, self._runner.compilation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and its weights to one file, which `gc.load` runs on any device."""
        from graphc.program import saving  # which builds programs

        saving.save(self, path)

    def __reduce__(self) -> tuple[Callable[..., Program], tuple[Any, ...]]:
        """Pickling and copying keep what `save` keeps, and the device."""
        from graphc.program import pickling  # which builds programs

        return pickling.reduced(self)

    def __repr__(self) -> str:
        return f"Program(device={self.device!r}, inputs={self.inputs}, dims={self.dims})"


def compile(
    outputs: object,
    device: str | None = None,
    optimize: bool = True,
    *,
    updates: Mapping[Tensor, Operand] | None = None,
    threads: int | None = None,
    disable: Iterable[str] = (),
    rules: Iterable[UserRule] = (),
    math: str = "default",
) -> Program:
    """Compile a tensor, or a tuple, list or dict of them, once for every size.

    `device` is one of `gc.devices()`; by default `$GRAPHC_DEVICE`, or else "cpu". `optimize=False` runs one
    kernel for each op, and `disable` turns off single rules and fusions by name. Each run overwrites the
    leaves in `updates` together, from their old values. `threads` defaults to the cores this process may use.
    `rules` are rewrites made with `gc.rule`, which come before graphc's own. `math="fast"` allows Winograd's
    convolution, folded batch norms and TF32, which round otherwise.
    """
    return Program(
        outputs, device, optimize, updates=updates, threads=threads, disable=disable, rules=rules, math=math
    )
