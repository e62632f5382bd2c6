"""From a PyTorch module to its ONNX export, and from there to graphc."""

from __future__ import annotations

import contextlib
import inspect
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from graphc.errors import ShapeError, UsageError
from graphc.importing.model import Model
from graphc.importing.refusals import UnsupportedError
from graphc.onnx.importer import imported
from graphc.onnx.reading import Source
from graphc.symbolic import Size, dim
from graphc.tensors.operands import as_axis


def _is_option(value: object) -> bool:
    return isinstance(value, int | float | str | None)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes tensors in order, and gives every tensor that the module returns. Notes their names."""

    def __init__(self, module: torch.nn.Module, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self.names = module, list(inputs)
        self.options = {name: value for name, value in inputs.items() if _is_option(value)}
        parameters = inspect.signature(module.forward).parameters
        takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        named = [
            name in parameters and parameters[name].kind is not inspect.Parameter.POSITIONAL_ONLY
            for name in inputs
        ]
        self.by_name = all(named) or (takes_any and (any(named) or len(parameters) == 1))

    def results(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        given = iter(tensors)
        arguments = {name: self.options[name] if name in self.options else next(given) for name in self.names}
        result = self.module(**arguments) if self.by_name else self.module(*arguments.values())
        return dict(_tensors_in(result, ""))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.results(*tensors).values())


def _tensors_in(result: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif hasattr(result, "_asdict"):
        yield from _tensors_in(result._asdict(), name)
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _tensors_in(item, f"{name}.{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for at, item in enumerate(result):
            yield from _tensors_in(item, f"{name or 'output'}_{at}")


@contextlib.contextmanager
def _quietly_evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        module.eval()
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logger.setLevel(level)
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def _open_lengths(module: torch.nn.Module, axes: Mapping[str, Mapping[int, str]]) -> Iterator[None]:
    """PyTorch traces an LSTM or a GRU as a loop only in its first stage. The next would fix the length."""
    with contextlib.ExitStack() as stack:
        if any(axes.values()) and any(isinstance(x, torch.nn.LSTM | torch.nn.GRU) for x in module.modules()):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                op._dispatch_cache.clear()  # of the unrolling kernel that an earlier export left
                stack.callback(op._dispatch_cache.clear)
        yield


def _dynamic_axes(
    examples: Mapping[str, torch.Tensor], dynamic: Mapping[str, Mapping[int, str]]
) -> dict[str, dict[int, str]]:
    if not isinstance(dynamic, Mapping) or not all(isinstance(axes, Mapping) for axes in dynamic.values()):
        raise UsageError('from_torch: dynamic names each axis, as in {"ids": {0: "batch", 1: "seq"}}')
    if unknown := sorted(dynamic.keys() - examples.keys()):
        raise UsageError(f"from_torch: dynamic names {unknown[0]!r}, but the inputs are {list(examples)}")
    return {
        name: {
            as_axis(axis, x.ndim, "from_torch"): str(label) for axis, label in dynamic.get(name, {}).items()
        }
        for name, x in examples.items()
    }


def _example(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"from_torch: the example {name!r} is a {type(value).__name__} that is not one tensor; "
            "wrap the module in one whose forward takes each tensor by itself"
        ) from None


def converted(module: Any, inputs: Mapping[str, Any], dynamic: Mapping[str, Mapping[int, str]]) -> Model:
    if not isinstance(module, torch.nn.Module) or not isinstance(inputs, Mapping):
        raise UsageError("from_torch: it takes a torch.nn.Module, and a dict from names to example inputs")
    examples = {name: _example(name, value) for name, value in inputs.items() if not _is_option(value)}
    axes = _dynamic_axes(examples, dynamic)
    tensors = tuple(x.clone() for x in examples.values())  # one tensor given twice would become one input
    flat = _Flat(module, inputs)
    with _quietly_evaluating(module), tempfile.TemporaryDirectory() as folder:
        output_names, path = list(flat.results(*tensors)), Path(folder, "model.onnx")
        if not output_names:
            raise UsageError("from_torch: the module returns no tensor")
        free = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
        try:
            with _open_lengths(module, axes):
                torch.onnx.export(
                    flat.eval(),
                    tensors,
                    path,
                    input_names=list(examples),
                    dynamic_shapes=(free,),
                    verbose=False,
                )
        except Exception as error:  # its stages have no error type in common
            reason = str(error.__cause__ or error).strip().partition("\n\n")[0]
            raise UnsupportedError(f"from_torch: PyTorch cannot export this module: {reason}") from error
        source = Source(path)
        source.name = type(module).__name__
        shapes: dict[str, list[Size]] = {}
        for info, (name, x) in zip(source.model.graph.input, examples.items()):
            for axis in (axis for axis in axes[name] if not info.type.tensor_type.shape.dim[axis].dim_param):
                raise ShapeError(f"from_torch: the module takes only one size for axis {axis} of {name!r}")
            shapes[name] = [
                dim(axes[name][at]) if at in axes[name] else size for at, size in enumerate(x.shape)
            ]
        model = imported(source, shapes=shapes)
    return Model(model.inputs, dict(zip(output_names, model.outputs.values(), strict=True)))
