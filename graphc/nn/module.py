"""`Module`: a tree of layers and their leaves, found by reading ordinary attributes."""

from __future__ import annotations

import copy
import inspect
import textwrap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from graphc.control.trees import Container
from graphc.errors import DTypeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike, as_dtype
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.nn.state import IncompatibleKeys, load_state
from graphc.tensors import Parameter, Tensor
from graphc.tensors.creation import tensor
from graphc.tensors.habits import advises_on_attributes
from graphc.tensors.operands import as_kind


def _unpacked(name: str, value: object) -> Iterator[tuple[str, object]]:
    """An attribute; or the items of a list, tuple or dict, so that no layer in one is overlooked."""
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unpacked(f"{name}.{key}", item)
    else:
        yield name, value


def _swapped(value: Any, leaves: Mapping[Tensor, Tensor]) -> Any:
    """An attribute, with other leaves in place of some."""
    if isinstance(value, Tensor):
        return leaves.get(value, value)
    if not any(isinstance(item, Tensor) and item in leaves for _, item in _unpacked("", value)):
        return value
    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update({key: _swapped(item, leaves) for key, item in value.items()})
        return changed
    rebuild = getattr(value, "_make", type(value))  # a named tuple's constructor takes its items one by one
    return rebuild(_swapped(item, leaves) for item in value)


def _first_names(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return list(first.values())


def _converted(leaf: Tensor, dtype: dtypes.DType) -> Tensor:
    values = dtypes.convert(leaf.numpy(), dtype)
    return Parameter(values, leaf.requires_grad) if isinstance(leaf, Parameter) else tensor(values)


def _in_place_of(old: Parameter, new: Any) -> Any:
    """As a parameter, so that the module that holds it still finds it."""
    if isinstance(new, np.ndarray):
        return Parameter(new, old.requires_grad)
    return as_kind(Parameter, new) if isinstance(new, Tensor) else new


def _setting(value: object) -> Hashable:
    """A parameter's value is none, and any other tensor counts by its identity."""
    if isinstance(value, Parameter | Module):
        return None
    if isinstance(value, Tensor):
        return value.node
    return value if isinstance(value, Hashable) else type(value)


@advises_on_attributes
class Module(Container):
    """The base of layers and models. Define `forward`; calling the module builds its graph.

    Attributes that are modules are its children, and those that are `Parameter`s are its parameters.
    """

    training = True
    _buffers: Mapping[str, bool] = {}  # whether each is part of the state dict
    _optional_state: ClassVar[tuple[str, ...]] = ()  # what a state dict may leave out

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise UsageError(f"{type(self).__name__} cannot be called, since it defines no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def register_buffer(self, name: str, value: object, persistent: bool = True) -> None:
        """Keep a leaf that is not trained as the attribute `name`; if `persistent`, in the state dict too."""
        self._check_name("register_buffer", name)
        is_ready = value is None or (type(value) is Tensor and value.is_leaf)
        setattr(self, name, value if is_ready else tensor(value))
        self._buffers = {**self._buffers, name: persistent}

    def add_module(self, name: str, module: Module) -> None:
        """Make `module` the child called `name`."""
        self._check_name("add_module", name)
        if not isinstance(module, Module):
            raise UsageError(f"{type(self).__name__}: it holds modules, and {module!r:.60} is not one")
        setattr(self, name, module)

    def _check_name(self, caller: str, name: str) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise UsageError(f"{caller}: a name is a string without dots that no method has, not {name!r}")

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        members = (member for name, value in vars(self).items() for member in _unpacked(name, value))
        return [(name, value) for name, value in members if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, leaf) for name in self._buffers if (leaf := vars(self).get(name)) is not None]

    def _own_state(self) -> list[tuple[str, Tensor]]:
        quantized = [pair for name, weight in self._members(QuantizedWeight) for pair in weight.state(name)]
        persistent = [pair for pair in self._own_buffers() if self._buffers[pair[0]]]
        return quantized + self._members(Parameter) + persistent

    def _tree(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Each module under every prefix that it has. A reference back to a parent is not followed."""
        yield prefix, self
        above = (*above, self)
        for name, child in self._members(Module):
            if child not in above:
                yield from child._tree(f"{prefix}{name}.", above)

    def _gathered(self, own: Callable[[Module], list[tuple[str, Any]]]) -> list[tuple[str, Any]]:
        return [(prefix + name, member) for prefix, module in self._tree() for name, member in own(module)]

    def named_children(self) -> list[tuple[str, Module]]:
        return _first_names(self._members(Module))

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, called "", and all below it."""
        return _first_names([(prefix[:-1], module) for prefix, module in self._tree()])

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """A tied weight comes once, under its first name."""
        return _first_names(self._gathered(lambda module: module._members(Parameter)))

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        return _first_names(self._gathered(lambda module: module._own_buffers()))

    def children(self) -> list[Module]:
        return [child for _, child in self.named_children()]

    def modules(self) -> list[Module]:
        return [module for _, module in self.named_modules()]

    def parameters(self) -> list[Parameter]:
        """A tied weight comes once."""
        return [leaf for _, leaf in self.named_parameters()]

    def buffers(self) -> list[Tensor]:
        return [leaf for _, leaf in self.named_buffers()]

    def state_dict(self) -> dict[str, Tensor]:
        """The live leaves of the parameters, codes and persistent buffers. Tied ones have all their names."""
        return dict(self._gathered(lambda module: module._own_state()))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Write values into the existing leaves, so that compiled programs see them.

        One error lists all that does not fit, and then nothing is written. Without `strict`, missing and
        unexpected names are only returned. A tied weight needs only one of its names.
        """
        optional = {prefix + name for prefix, module in self._tree() for name in module._optional_state}
        return load_state(self.state_dict(), state_dict, strict, optional)

    def train(self, mode: bool = True) -> Self:
        """Graphs built from now on use dropout and batch statistics."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Graphs built from now on use no dropout, and running statistics."""
        return self.train(False)

    def astype(self, dtype: DTypeLike) -> Self:
        """Replace the float parameters and buffers by new leaves. Graphs built before keep the old ones."""
        wanted = as_dtype(dtype)
        if not dtypes.is_float(wanted):
            raise DTypeError(f"astype: a module's weights must be floats, not {wanted}")
        replacements = {
            leaf: _converted(leaf, wanted)
            for leaf in (*self.parameters(), *self.buffers())
            if dtypes.is_float(leaf.dtype) and leaf.dtype != wanted
        }
        quantized = self._gathered(lambda module: module._members(QuantizedWeight))
        self._replace(replacements | {weight: weight.giving(wanted) for _, weight in quantized})
        return self

    def _replace(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Put other tensors in the place of some, under every name that they have."""
        for module in self.modules():
            vars(module).update({name: _swapped(old, replacements) for name, old in vars(module).items()})

    def _parts(self) -> dict[str, Parameter]:
        return dict(self.named_parameters())

    def _settings(self) -> Hashable:
        return tuple(
            (
                prefix,
                type(module),
                *((key, _setting(x)) for pair in vars(module).items() for key, x in _unpacked(*pair)),
            )
            for prefix, module in self._tree()
        )

    def _holding(self, parts: Sequence[Any]) -> Self:
        """A copy with these for its parameters. It shares all its other tensors."""
        shared = {id(x): x for _, x in self._gathered(lambda module: module._members(Tensor))}
        return copy.deepcopy(
            self, shared | {id(x): _in_place_of(x, new) for x, new in zip(self.parameters(), parts)}
        )

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for leaf in self.parameters():
            leaf.requires_grad = requires_grad and dtypes.is_inexact(leaf.dtype)
        return self

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module, children first."""

        def visit(module: Module, above: tuple[Module, ...]) -> None:
            if module not in above:
                for child in module.children():
                    visit(child, (*above, module))
                function(module)

        visit(self, ())
        return self

    def extra_repr(self) -> str:
        """The constructor's arguments that are kept as attributes and differ from their defaults."""
        shown = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            value = vars(self).get(name, argument.default)
            if isinstance(argument.default, bool) and isinstance(value, Tensor | None):
                value = value is not None
            if isinstance(value, int | float | str | tuple | None) and value != argument.default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def _described(self, above: tuple[Module, ...]) -> str:
        if self in above:
            return "..."
        children = [f"({name}): {child._described((*above, self))}" for name, child in self._members(Module)]
        inside = self.extra_repr()
        if children:
            inside = "\n" + textwrap.indent("\n".join(filter(None, [inside, *children])), "  ") + "\n"
        return f"{type(self).__name__}({inside})"

    def __repr__(self) -> str:
        return self._described(())
