"""A program for `pickle` and `copy`: the document that `save` writes, and the leaves' own storages.

So a model that is copied along with its training step is still the one that the step trains.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from graphc.program.options import options_for, stored_names
from graphc.program.program import Program
from graphc.program.saving.variants import definitions_of, documents_of
from graphc.program.saving.writing import document_of
from graphc.tensors.storage import Storage


def reduced(program: Program) -> tuple[Callable[..., Program], tuple[Any, ...]]:
    options = program.device, program._optimize, program._threads, stored_names(program._switches)
    document, storages = document_of(program._definition)
    variants = documents_of(program._variants.in_use, storages)
    return _restored, (document, storages, *options, variants)


def _restored(
    document: Mapping[str, Any],
    storages: Mapping[str, Storage],
    device: str,
    optimize: bool,
    threads: int | None,
    disabled: frozenset[str],
    variants: list[Any] | None = None,
) -> Program:
    definition, *others = definitions_of(document, variants or [], storages)
    outputs, updates = definition.tensors()
    program = Program(outputs, device, optimize, updates=updates, threads=threads, **options_for(disabled))
    program._variants.in_use = others
    return program
