"""A program as a function that PyTorch's graph calls: tensors and ints in, tensors out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch

from graphc.program.program import Program
from graphc.pytorch.arrays import as_array, as_torch, on_device, row_major
from graphc.pytorch.weights import Weight, WeightedRunner
from graphc.tensors import random
from graphc.weak import when_freed

LIVING: dict[int, ref[ProgramCall]] = {}


class Input(NamedTuple):
    name: str
    order: tuple[int, ...] | None  # of its axes in memory, unless they are in order


class Output(NamedTuple):
    shape: tuple[int, ...] | None  # if the program gives its elements under another one
    order: tuple[int, ...] | None  # from the program's axes to PyTorch's
    device: Any

    def arranged(self, result: Any, permute: Callable[[Any, Any], Any]) -> Any:
        result = result if self.shape is None else result.reshape(self.shape)
        return result if self.order is None else permute(result, self.order)


class Dim(NamedTuple):
    """Dims cannot be negative, so an int that may be is two of them."""

    name: str
    sign: int


class ProgramCall:
    """It takes its weights, its inputs, and the values of the dims that no input's shape gives."""

    __name__ = "graphc_program"  # for PyTorch's generated code

    def __init__(
        self,
        program: Program,
        weights: Sequence[Weight],
        inputs: Sequence[Input],
        dims: Sequence[Dim],
        outputs: Sequence[Output],
        is_random: bool,
    ) -> None:
        self.program, self._weights, self._inputs = program, weights, inputs
        self._dims, self._outputs, self._is_random = dims, outputs, is_random
        self._stays_on_gpu = any(output.device.type == "cuda" for output in outputs)
        # Modules of one class share this. Each has its own runner, which goes with its first weight.
        self._runners: dict[int, WeightedRunner] = {}
        LIVING[id(self)] = ref(self)
        when_freed(self, LIVING.pop, id(self))

    def __call__(self, weights: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]) -> list[Any]:
        values: dict[str, Any] = {}
        for (name, order), tensor in zip(self._inputs, tensors):
            tensor = row_major(tensor, order)
            values[name] = tensor.detach() if tensor.is_cuda else as_array(tensor)
        for (name, sign), number in zip(self._dims, numbers):
            values[name] = max(number * sign, 0)
        if not self._is_random:
            return self._run(weights, values)
        # From PyTorch's generator, so that its seed and its checkpointing decide the draws.
        with random.seeded(int(torch.empty((), dtype=torch.int64, device="cpu").random_())):
            return self._run(weights, values)

    def _run(self, weights: Sequence[Any], values: dict[str, Any]) -> list[Any]:
        key = id(weights[0]) if weights else 0
        if (runner := self._runners.get(key)) is None:
            runner = self._runners[key] = WeightedRunner(self.program, self._weights)
            for first in weights[:1]:
                when_freed(first, self._runners.pop, key, None)
        results = runner.run(weights, values, fetch=not self._stays_on_gpu)
        pairs = zip(results, self._outputs)
        if self._stays_on_gpu:
            # Detached, or autograd would take it for a view that was made inside a function.
            return [
                own.arranged(on_device(x, runner.memory, own.device), torch.permute).detach()
                for x, own in pairs
            ]
        return [as_torch(own.arranged(x, np.ndarray.transpose)) for x, own in pairs]
