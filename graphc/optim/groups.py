"""Parameters that share hyperparameters, and the leaves through which programs read those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from graphc.errors import UsageError
from graphc.ir.dtypes import DType
from graphc.tensors import Tensor
from graphc.tensors.creation import tensor

Check = Callable[[Mapping[str, Any]], None]


def ordered(params: object, caller: str) -> list[Any]:
    if isinstance(params, Tensor | set | Mapping) or not isinstance(params, Iterable):
        raise UsageError(
            f"{caller}: it takes a list of parameters, such as model.parameters(), "
            f"not a {type(params).__name__}"
        )
    return list(params)


def parameter_list(params: Iterable[Tensor], caller: str) -> list[Tensor]:
    found = ordered(params, caller)
    for item in found:
        if not isinstance(item, Tensor) or not item.is_leaf or item.name:
            raise UsageError(f"{caller}: it trains gc.Parameter leaves, and {item!r:.80} is not one")
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class Group(Mapping[str, Any]):
    """One entry of `optimizer.param_groups`: "params", and settings that can be assigned to.

    Numbers, and tuples of them, are read at run time. Switches shape the graph, so they cannot change.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        defaults: Mapping[str, Any],
        own: Mapping[str, Any],
        owner: str,
        check: Check,
    ) -> None:
        self._params = parameter_list(params, owner)
        self._owner, self._check = owner, check
        self._leaves: dict[tuple[str, DType], list[Tensor]] = {}
        self._left_out: set[str] = set()
        self.initial_lr: float | None = None  # what schedules start from
        self.settings = dict(defaults)
        self.settings = {name: self._converted(name, value) for name, value in {**defaults, **own}.items()}
        check(self.settings)

    def __getitem__(self, name: str) -> Any:
        return list(self._params) if name == "params" else self.settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self.settings])

    def __len__(self) -> int:
        return 1 + len(self.settings)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __setitem__(self, name: str, value: object) -> None:
        self.assign(self.checked({name: value}))

    def _converted(self, name: str, value: Any) -> Any:
        if name not in self.settings:
            raise UsageError(f"{self._owner}: it has no setting {name!r}, only {', '.join(self.settings)}")
        like = self.settings[name]
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(like, bool):
            return bool(value)
        if isinstance(like, tuple):
            if isinstance(value, tuple | list) and len(value) == len(like) and all(map(_is_number, value)):
                return tuple(map(float, value))
            raise UsageError(f"{self._owner}: {name} must be {len(like)} finite numbers, not {value!r}")
        if not _is_number(value):
            raise UsageError(f"{self._owner}: {name} must be a finite number, not {value!r}")
        return float(value)

    def checked(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The settings with `changes` made, if those are allowed."""
        settings = self.settings | {name: self._converted(name, value) for name, value in changes.items()}
        for name, old in self.settings.items():
            if settings[name] != old and (isinstance(old, bool) or name in self._left_out):
                raise UsageError(
                    f"{self._owner}: {name}={old} shapes the update's graph, so it cannot become "
                    f"{settings[name]}; make the optimizer with that value"
                )
        self._check(settings)
        return settings

    def assign(self, settings: dict[str, Any]) -> None:
        for (name, _), leaves in self._leaves.items():
            if settings[name] != self.settings[name]:
                for leaf, number in zip(leaves, np.atleast_1d(settings[name])):
                    leaf.set(number)
        self.settings = settings

    def in_graph(self, name: str, dtype: DType) -> Any:
        """A setting as an update sees it: a switch as it is, and each number as a scalar leaf."""
        value = self.settings[name]
        if isinstance(value, bool):
            return value
        if (name, dtype) not in self._leaves:
            self._leaves[name, dtype] = [tensor(number, dtype) for number in np.atleast_1d(value)]
        leaves = self._leaves[name, dtype]
        return tuple(leaves) if isinstance(value, tuple) else leaves[0]

    def leaves_out(self, name: str) -> bool:
        """Whether the setting is 0, so that a graph can go without its term. It then has to stay 0."""
        if self.settings[name] == 0 and not any(name == used for used, _ in self._leaves):
            self._left_out.add(name)
        return name in self._left_out
