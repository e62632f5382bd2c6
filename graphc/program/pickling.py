"""A program for `pickle` and `copy`: the document that `save` writes, and the leaves' own storages.

So a model that is copied along with its training step is still the one that the step trains.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from graphc.program.program import Program
from graphc.program.saving.reading import definition_of
from graphc.program.saving.writing import document_of
from graphc.runtime.compilation import OPTIMIZATIONS
from graphc.tensors.storage import Storage


def reduced(program: Program) -> tuple[Callable[..., Program], tuple[Any, ...]]:
    options = program.device, program._optimize, program._threads, program._disabled
    return _restored, (*document_of(program._definition), *options)


def _restored(
    document: Mapping[str, Any],
    storages: Mapping[str, Storage],
    device: str,
    optimize: bool,
    threads: int | None,
    disabled: frozenset[str],
) -> Program:
    outputs, updates = definition_of(document, storages).tensors()
    return Program(
        outputs, device, optimize, updates=updates, threads=threads, disable=disabled & OPTIMIZATIONS
    )
