"""Modules that hold other modules."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, overload

from graphc.nn.module import Module


class _Ordered(Module):
    """Children in order, named by their positions unless they were given names."""

    def _named(self) -> list[tuple[str, Module]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def append(self, module: Module) -> Self:
        # A slice keeps its children's names, so the next position's name may be taken.
        names = map(str, itertools.count(len(self)))
        self.add_module(next(name for name in names if name not in vars(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._named())

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._named())

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._named()[index][0], module)


class ModuleList(_Ordered):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> ModuleList: ...
    def __getitem__(self, index: int | slice) -> Module:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]


class Sequential(_Ordered):
    """Modules applied one after another. Pass them as arguments, or as one dict that names them."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Module:
        return Sequential(dict(self._named()[index])) if isinstance(index, slice) else list(self)[index]

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
