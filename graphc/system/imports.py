"""Joining in with a library if the user imports it, whether before graphc or after."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple


class _Watcher(NamedTuple):
    library: str
    follower: str

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == self.library else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                import_module(self.follower)

            spec.loader.exec_module = execute_both  # type: ignore[method-assign]
        return spec


def import_after(library: str, follower: str) -> None:
    """Imports the module `follower` as soon as the top-level package `library` has been imported."""
    if sys.modules.get(library):
        import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(library, follower))
