"""Checking `grad` against finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphc.autodiff import grad
from graphc.errors import DTypeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.ir.graph import transform
from graphc.ir.node import Node
from graphc.ir.sources import EFFECT, LEAF
from graphc.program.program import Program
from graphc.tensors import Tensor, creation
from graphc.tensors.data import read_array
from graphc.tensors.operands import as_int, rebuilt

_DIRECTIONS = 4


@dataclass(frozen=True)
class GradientReport:
    """What `check_grad` found: a line for each input and order whose gradient is wrong."""

    failures: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self.failures) or "the gradients agree with finite differences"


def check_grad(
    function: Callable[..., Tensor],
    inputs: Sequence[object],
    *,
    order: int = 1,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    device: str | None = None,
    seed: int = 0,
) -> GradientReport:
    """Compare the gradients of `function(*inputs)`, up to `order`, with central differences in float64.

    The result may have any shape: it is summed with random weights. Each float input is moved along a few
    random directions, so the number of runs does not grow with its size. Other inputs stay as they are.
    """
    if as_int(order, "check_grad", "the order") < 1 or not step > 0:
        raise UsageError(f"check_grad: order and step must be above 0, not {order} and {step}")
    if not isinstance(inputs, list | tuple):
        raise UsageError("check_grad: inputs is a list, with one array for each argument of the function")
    arrays = [read_array(value, "check_grad") for value in inputs]
    values = {
        f"input {at}": dtypes.convert(array, dtypes.float64) if dtypes.is_float(array.dtype) else array
        for at, array in enumerate(arrays)
    }
    leaves = {name: creation.input(name, array.shape, array.dtype) for name, array in values.items()}
    varied = {name: leaf for name, leaf in leaves.items() if leaf.dtype == dtypes.float64}
    if not varied:
        raise DTypeError("check_grad: no input is a float, so there is nothing to differentiate by")
    result = function(*leaves.values())
    if not isinstance(result, Tensor) or result.dtype != dtypes.float64:
        raise DTypeError(f"check_grad: the function must give a float64 Tensor, not {result!r}")

    rng = np.random.default_rng(seed)
    results, losses, gradients = [_repeatable(result, rng)], [], []
    for _ in range(order):
        terms = [(x * rng.standard_normal(tuple(map(int, x.shape)))).sum() for x in results]
        losses.append(sum(terms[1:], terms[0]))
        results = grad(losses[-1], list(varied.values()))
        gradients.append(dict(zip(varied, results)))
    program = Program((losses, gradients), device)
    values = {name: value for name, value in values.items() if name in program.inputs}

    failures = []
    at_inputs = program(values)[1]
    for name in varied:
        directions = rng.standard_normal((_DIRECTIONS, *values[name].shape))
        measured = np.array([_slopes(program, values, name, direction, step) for direction in directions])
        for level, found in enumerate(at_inputs):
            claimed = np.array([np.vdot(found[name], direction) for direction in directions])
            expected = measured[:, level]
            error, size = np.abs(claimed - expected).max(), np.abs(expected).max()
            if not (math.isfinite(error) and error <= atol + rtol * size):
                failures.append(
                    f"{name}, order {level + 1}: along random directions grad gives the slopes {claimed}, "
                    f"but finite differences give {expected}"
                )
    return GradientReport(tuple(failures))


def _slopes(program: Program, values: Mapping[str, Array], name: str, direction: Array, step: float) -> Array:
    """How fast each of the program's losses changes as one input moves."""
    ahead, behind = (program({**values, name: values[name] + move * direction})[0] for move in (step, -step))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.subtract(ahead, behind) / (2 * step))


def _repeatable(result: Tensor, rng: np.random.Generator) -> Tensor:
    """`result` with the same random draws in every run, and without its writes to state."""

    def pinned(node: Node) -> Node:
        if node.op is LEAF and node["storage"].random:
            return creation.tensor(rng.integers(2**64, size=(), dtype=np.uint64)).node
        return node.inputs[0] if node.op is EFFECT else node

    return rebuilt([result], lambda: transform([result.node], pinned))[0]
