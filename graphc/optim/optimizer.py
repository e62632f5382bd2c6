"""The base of optimizers: it keeps the state and the settings, so that a subclass is only its formula."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.nn.state import check_is_state, check_names, load_state
from graphc.optim.gradients import as_reals, paired_gradients, zeros_for
from graphc.optim.groups import Group, ordered
from graphc.tensors import Tensor, complex_parts
from graphc.tensors.creation import tensor
from graphc.tensors.habits import refuse_attribute
from graphc.tensors.operands import cast, widen

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class _State(dict[str, Tensor]):
    """One parameter's state during `update`. A name that is new starts as zeros."""

    def __init__(self, parameter: Tensor, leaves: dict[str, Tensor]) -> None:
        self._parameter, self._leaves = parameter, leaves

    def __missing__(self, name: str) -> Tensor:
        if name not in self._leaves:
            self._leaves[name] = zeros_for(as_reals(self._parameter))
        return self._leaves[name]

    def written(self) -> dict[Tensor, Tensor]:
        return {self.__missing__(name): value for name, value in self.items()}


class Optimizer:
    """Subclass it, pass the hyperparameters as `defaults`, and define `update`.

    `params` is a list of parameters, or of dicts that each hold "params" and settings of their own.
    A hyperparameter is also an attribute: `optimizer.lr = 1e-4` takes effect at the next run.
    """

    _optional_terms: ClassVar[tuple[str, ...]] = ()  # settings that `update` gets as None while they are 0

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        self.param_groups: list[Group] = []
        self._defaults = dict(defaults)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        # Parameters that have always been trained together share a count, and so the work on it.
        self._counts: dict[Tensor, Tensor] = {}
        self._counts_in_use: set[Tensor] = set()
        self._first_count = tensor(0)
        listed = ordered(params, type(self).__name__)
        for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)
        if not self._counts:
            raise UsageError(f"{type(self).__name__}: the list of parameters is empty")

    def update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        settings: Mapping[str, Any],
        step: Tensor,
    ) -> Tensor:
        """The parameter's new value. Read and assign `state[name]`: each has its shape, and starts as zeros.

        `settings` holds the numbers as scalar tensors, and `step` counts from 1. All are float32 or wider.
        A complex parameter comes as floats, with a last axis for its two parts.
        """
        raise UsageError(f"{type(self).__name__} defines no update method")

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raise if these values make no sense. It sees them at the start, and at every change."""
        for name in ("lr", "eps", "momentum", "weight_decay"):
            if settings.get(name, 0) < 0:
                what = "the learning rate lr" if name == "lr" else name
                raise UsageError(
                    f"{type(self).__name__}: {what} cannot be negative, but it is {settings[name]}"
                )

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Train further parameters in the updates that are built from now on."""
        name = type(self).__name__
        if not isinstance(group, Mapping) or "params" not in group:
            raise UsageError(f"{name}: a group is a dict with the key 'params', not {group!r:.80}")
        own = {key: value for key, value in group.items() if key != "params"}
        params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        added = Group(params, self._defaults, own, name, self.check)
        if len({*self._counts, *added["params"]}) < len(self._counts) + len(added["params"]):
            raise UsageError(f"{name}: a parameter is listed twice, so it would be updated twice")
        self.param_groups.append(added)
        self._counts |= dict.fromkeys(added["params"], self._first_count)

    def parameters(self) -> list[Tensor]:
        """Every group's parameters in order, frozen ones included."""
        return list(self._counts)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_defaults", ()):
            refuse_attribute("Optimizer", name, f"{type(self).__name__!r} object")
        values = {group[name] for group in self.param_groups}
        if len(values) > 1:
            raise UsageError(f"{type(self).__name__}: the groups differ in {name}; read it from param_groups")
        return values.pop()

    def __setattr__(self, name: str, value: object) -> None:
        if name not in vars(self).get("_defaults", ()):
            return super().__setattr__(name, value)
        for group, settings in [(group, group.checked({name: value})) for group in self.param_groups]:
            group.assign(settings)

    def updates(
        self, loss: Tensor | None = None, *, grads: Iterable[Tensor | None] | None = None
    ) -> dict[Tensor, Tensor]:
        """One step, as `updates` for `gc.compile`: from a loss, or from gradients in the parameters' order.

        A parameter that is frozen now, or whose gradient is None, is left alone.
        """
        gradients = paired_gradients(self.parameters(), loss, grads, type(self).__name__)
        self._part_counts(gradients)
        written: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            for parameter in filter(gradients.__contains__, group["params"]):
                wide, count = as_reals(widen(parameter)), self._counts[parameter]
                settings = {
                    name: None
                    if name in self._optional_terms and group.leaves_out(name)
                    else group.in_graph(name, wide.dtype)
                    for name in group.settings
                }
                state = _State(parameter, self._state.setdefault(parameter, {}))
                gradient = as_reals(cast(gradients[parameter], dtypes.working(parameter.dtype)).conj())
                new = self.update(wide, gradient, state, settings, cast(count + 1, wide.dtype))
                if dtypes.is_complex(parameter.dtype):
                    new = complex_parts.complex(new[..., 0], new[..., 1])
                written |= {count: count + 1, **state.written(), parameter: cast(new, parameter.dtype)}
        return written

    def _part_counts(self, trained: Mapping[Tensor, Tensor]) -> None:
        """Those that stay behind go on with a copy of the count that they shared with the `trained`."""
        moving = {self._counts[parameter] for parameter in trained}
        copies = {count: tensor(count) for count in moving}
        for parameter in self._counts.keys() - trained.keys():
            self._counts[parameter] = copies.get(self._counts[parameter], self._counts[parameter])
        self._counts_in_use |= moving
        self._first_count = tensor(0)

    def _settings_by_name(self) -> dict[str, Any]:
        return {
            f"groups.{number}.{name}": np.asarray(value)
            for number, group in enumerate(self.param_groups)
            for name, value in group.settings.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """The settings, each parameter's step count, and the live leaves of the state."""
        leaves = {
            f"state.{number}.{name}": leaf
            for number, parameter in enumerate(self._counts)
            for name, leaf in self._state.get(parameter, {}).items()
        }
        steps = np.array([count.item() for count in self._counts.values()], dtypes.int64)
        return {**self._settings_by_name(), "steps": steps, **leaves}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Write into the existing leaves, so that compiled programs go on from there. All of it, or none."""
        owner = type(self).__name__
        check_is_state(state_dict)
        places = {f"state.{number}": parameter for number, parameter in enumerate(self._counts)}
        given = {name: value for name, value in state_dict.items() if name.startswith("state.")}
        check_names([*self._settings_by_name(), "steps", *given], state_dict, owner)
        counts = self._counts_for(np.asarray(state_dict["steps"]))
        settings = [
            group.checked({name: state_dict[f"groups.{number}.{name}"] for name in group.settings})
            for number, group in enumerate(self.param_groups)
        ]
        state = {parameter: dict(self._state.get(parameter, {})) for parameter in self._counts}
        for key in given:
            place, _, name = key.rpartition(".")
            if place in places and name not in state[places[place]]:
                state[places[place]][name] = zeros_for(as_reals(places[place]))
        leaves = {f"{place}.{name}": leaf for place, at in places.items() for name, leaf in state[at].items()}
        untrained = {name: zeros_for(leaf) for name, leaf in leaves.items() if name not in given}
        load_state(leaves, untrained | given, strict=True, owner=owner)
        for group, checked in zip(self.param_groups, settings):
            group.assign(checked)
        self._state, self._first_count = state, tensor(0)
        self._counts = {parameter: count.set(steps) for parameter, (count, steps) in counts.items()}

    def _counts_for(self, steps: dtypes.Array) -> dict[Tensor, tuple[Tensor, int]]:
        """Each parameter's count, and its new value. Sharers part if their values differ."""
        owner = type(self).__name__
        if steps.shape != (len(self._counts),):
            raise ShapeError(
                f"{owner}: it has {len(self._counts)} parameters, but the state is for {steps.size}"
            )
        pairs = list(zip(self._counts.values(), map(int, steps)))
        last = dict(pairs)
        parted = {(count, value): tensor(0) for count, value in set(pairs) if value != last[count]}
        if any(count in self._counts_in_use for count, _ in parted):
            raise UsageError(
                f"{owner}: its parameters were trained for different numbers of steps, "
                "so load the state before building the updates"
            )
        return {at: (parted.get(pair, pair[0]), pair[1]) for at, pair in zip(self._counts, pairs)}
