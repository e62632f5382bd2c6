"""Weights that a call may replace by name, as ONNX's initializers that are also inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphc.ir.graph import replace
from graphc.program.definition import Definition
from graphc.runtime.compilation import Switches
from graphc.runtime.runner import Runner
from graphc.tensors import creation


class Overrides:
    """They stay prepared weights. A call that names some gets a compilation with those as inputs."""

    def __init__(
        self, definition: Definition, runner: Runner, switches: Switches, threads: int | None
    ) -> None:
        self.definition, self._runner, self._switches, self._threads = definition, runner, switches, threads
        named = ((leaf["storage"].default_for, leaf) for leaf in runner.trace.leaves)
        self._weights = [(name, leaf) for name, leaf in named if name and name not in runner.inputs]
        self._names = {name for name, _ in self._weights}
        self._runners: dict[frozenset[str], Runner] = {}

    def replaces(self, name: str) -> bool:
        return name in self._names

    def runner_for(self, values: Mapping[str, Any]) -> Runner:
        if self._names.isdisjoint(values):
            return self._runner
        names = frozenset(self._names.intersection(values))
        if names not in self._runners:
            inputs = {
                leaf: creation.input(name, leaf.shape, leaf.dtype).node
                for name, leaf in self._weights
                if name in names
            }
            trace = self.definition.rewritten(lambda roots: replace(roots, inputs)).traced()
            self._runners[names] = Runner(trace, self._runner.device, self._switches, self._threads)
        return self._runners[names]
