"""`Model`: what an import gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NoReturn

from graphc.errors import DTypeError, UsageError
from graphc.nn.module import Module
from graphc.tensors import Parameter, Tensor
from graphc.tensors.creation import tensor
from graphc.tensors.data import array_for
from graphc.tensors.operands import fit

# Imports the graph once more: its outputs, from its inputs and its weights, all by name.
Build = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], dict[str, Tensor]]


def _like(value: object, declared: Tensor, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        return tensor(array_for(value, declared.dtype, what))
    if value.dtype != declared.dtype:
        raise DTypeError(f"{what} is {declared.dtype}, but the tensor is {value.dtype}; use astype")
    return value


@dataclass(eq=False, repr=False)
class Model(Module):
    """An imported graph. Compile its `outputs`, or call it on tensors as any module.

    `inputs` and `outputs` are by name, in the source's order. `weights` has its parameters and buffers.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    _: KW_ONLY
    weights: dict[str, Tensor] = field(default_factory=dict)
    _build: Build | None = None
    _transient: frozenset[str] = frozenset()  # the buffers that are no part of the state dict

    def forward(self, /, *tensors: Any, **named: Any) -> dict[str, Tensor]:
        """The outputs for these inputs, given in order or by name."""
        given = dict(zip(self.inputs, tensors))
        if len(tensors) + len(named) != len(self.inputs) or {*given, *named} != {*self.inputs}:
            raise UsageError(
                f"the model takes {list(self.inputs)}, but got {len(tensors)} in order and {list(named)}"
            )
        given |= named
        return self._built({name: self._input(name, given[name]) for name in self.inputs}, self.weights)

    def _input(self, name: str, value: object) -> Tensor:
        declared = self.inputs[name]
        x = _like(value, declared, f"input {name!r}")
        shape = [own if isinstance(own, int) else size for own, size in zip(declared.shape, x.shape)]
        complaint = f"input {name!r} has shape {declared.shape}, but the value has shape {x.shape}"
        return fit(x, tuple(shape) if x.ndim == declared.ndim else declared.shape, complaint)

    def _built(self, inputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._build is None:
            raise UsageError("only a model from gc.onnx.load or gc.from_torch can be built again")
        return self._build(inputs, weights)

    def with_weights(self, weights: Mapping[str, Tensor]) -> Model:
        """A model that has these tensors in place of some weights, and shares the others.

        A tensor may be a formula, such as LoRA's `weight + a @ b`. A tied weight changes under all its names.
        """
        changed = {}
        for name, value in weights.items():
            if name not in self.weights:
                raise UsageError(f"with_weights: the model has no weight {name!r}; see its state_dict()")
            old, what = self.weights[name], f"with_weights: {name!r}"
            new = _like(value, old, what)
            changed[old] = fit(new, old.shape, f"{what} has shape {old.shape}, but the value has {new.shape}")
        merged = {name: changed.get(old, old) for name, old in self.weights.items()}
        return replace(self, outputs=self._built(self.inputs, merged), weights=merged)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        """The copy's outputs are of its own weights."""
        inputs, weights = deepcopy((self.inputs, self.weights), memo)
        return replace(self, inputs=inputs, outputs=self._built(inputs, weights), weights=weights)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, weight) for name, weight in self.weights.items() if isinstance(weight, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, x) for name, x in self.weights.items() if x.is_leaf and not isinstance(x, Parameter)]

    def _own_state(self) -> list[tuple[str, Tensor]]:
        return [(name, x) for name, x in self.weights.items() if name not in self._transient]

    def _replace(self, replacements: Mapping[Tensor, Tensor]) -> NoReturn:
        raise UsageError("an imported model's weights keep their dtypes; convert the model before its import")

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={self.outputs}"
