"""From a module and its examples to a functional ATen graph, leaving the module as it was."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from graphc.errors import UsageError
from graphc.importing.refusals import UnsupportedError
from graphc.pytorch.decompositions import decompositions
from graphc.pytorch.gradient_stops import GradientStops
from graphc.pytorch.nesting import mapped, tensors_in
from graphc.pytorch.ops.recurrent import WholeRecurrentLayers

_DEEPEST_STATE = 4  # enough for a cache that a module keeps


def _example(value: Any) -> Any:
    """An array or a list of numbers is one tensor."""
    if isinstance(value, int | float | str | None) or tensors_in(value):
        return value
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        if isinstance(value, dict):
            return {key: _example(item) for key, item in value.items()}
        return [_example(item) for item in value] if isinstance(value, list | tuple) else value


def _with_tensors(arguments: dict[str, Any], tensors: Sequence[Any]) -> Any:
    """A module may change an object that it is passed, as it does a cache, so each call gets its own."""
    own, given = copy.deepcopy(arguments, {id(x): x for x in tensors_in(arguments).values()}), iter(tensors)
    return mapped(own, "", lambda *_: next(given))


class Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes the examples' tensors in order, and gives every tensor that the module returns."""

    def __init__(self, module: Any, inputs: Mapping[str, Any], in_order: int | None = None) -> None:
        """The first `in_order` inputs are passed by position. By default all are, or none."""
        super().__init__()
        self.module = module
        arguments = {name: _example(value) for name, value in inputs.items()}
        self.examples = partial(tensors_in, arguments)  # export would take a tensor in an attribute for state
        self._arguments = partial(_with_tensors, arguments)
        parameters = inspect.signature(module.forward).parameters
        takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        named = [
            name in parameters and parameters[name].kind is not inspect.Parameter.POSITIONAL_ONLY
            for name in inputs
        ]
        by_name = all(named) or (takes_any and (any(named) or len(parameters) == 1))
        self._in_order = in_order if in_order is not None else 0 if by_name else len(inputs)

    def results(self, tensors: Sequence[Any]) -> dict[str, Any]:
        pairs = list(self._arguments(tensors).items())
        in_order, by_name = pairs[: self._in_order], pairs[self._in_order :]
        return tensors_in(self.module(*(value for _, value in in_order), **dict(by_name)))

    def forward(self, *tensors: Any) -> dict[str, Any]:
        """What is traced."""
        buffers = [(part, name, x) for part in self.modules() for name, x in part._buffers.items()]
        with GradientStops() as stops:
            results = self.results(tensors)
        return _assignments_as_writes(buffers, {name: stops.outside(x) for name, x in results.items()})


def _assignments_as_writes(
    buffers: Sequence[tuple[Any, str, Any]], results: dict[str, Any]
) -> dict[str, Any]:
    """Export misses `self.total = self.total + x` in a submodule. `buffers` are from before the call."""
    names = Counter(id(old) for _, _, old in buffers)
    assigned = [
        (part, name, old, new.detach().clone())
        for part, name, old in buffers
        if old is not None and (new := part._buffers.get(name)) is not None and new is not old
        if names[id(old)] == 1
        and new.dtype == old.dtype
        and statically_known_true(sym_eq(new.shape, old.shape))
    ]
    if assigned:
        results = {name: x.clone() for name, x in results.items()}  # one may be an old value
    for part, name, old, new in assigned:
        part._buffers[name] = old.copy_(new)
    return results


@contextlib.contextmanager
def borrowed(module: Any, written: Collection[int] = ()) -> Iterator[None]:
    """The module in evaluation mode, on copies of its state. Parameters are copied only if `written`."""
    copies: dict[int, Any] = {}

    def copied(path: str, tensor: Any) -> Any:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter and id(tensor) not in written:
            return tensor
        own = tensor.detach().clone()
        return copies.setdefault(id(tensor), torch.nn.Parameter(own, False) if is_parameter else own)

    before = {part: dict(vars(part)) for part in module.modules()}
    try:
        for part, attributes in before.items():
            for name, value in attributes.items():
                if "hook" not in name and name != "meta":
                    own = copy.copy(value) if type(value) in (list, dict, set, deque) else value
                    vars(part)[name] = mapped(own, name, copied, _DEEPEST_STATE)
        with contextlib.suppress(NotImplementedError):  # an exported program has no modes
            module.eval()
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng([]):
            yield
    finally:
        for part, attributes in before.items():
            vars(part).clear()
            vars(part).update(attributes)


def exported(flat: Flat, axes: Mapping[str, Collection[int]]) -> Any:
    tensors = tuple(x.detach().clone().contiguous() for x in flat.examples().values())
    free = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in flat.examples())
    composites = {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}
    try:
        # Otherwise PyTorch assumes, with no guard, that every dynamic size is at least 2.
        with torch.inference_mode(False), borrowed(flat), symbolic_config.patch(backed_size_oblivious=True):
            with WholeRecurrentLayers(), torch.enable_grad():
                program = torch.export.export(flat, tensors, dynamic_shapes=(free,) if free else None)
            program = program.run_decompositions(composites | decompositions())
    except Exception as error:  # its stages have no error type in common
        reason = str(error).strip().partition("\n\n")[0]
        raise UnsupportedError(f"from_torch: PyTorch cannot export this module: {reason}") from error
    if not program.graph_signature.user_outputs:
        raise UsageError("from_torch: the module returns no tensor")
    return program
