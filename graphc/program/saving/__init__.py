"""A program as one safetensors file: its graph as JSON, and its leaves' values. See docs/formats.md."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import FormatError, GraphcError, UsageError
from graphc.ir.dtypes import Array, uint8
from graphc.program.definition import Definition
from graphc.program.options import options_for, stored_names
from graphc.program.program import Program
from graphc.program.rules import UserRule
from graphc.program.saving import fields
from graphc.program.saving.variants import definitions_of, documents_of, parts_of
from graphc.program.saving.writing import document_of
from graphc.tensors.storage import HOST, between_updates
from graphc.weights import container, file, foreign
from graphc.weights.atomic import replacing
from graphc.weights.kinds import PROGRAM_KEY, Kind

VERSION = 2
_DOCUMENT, _VARIANTS = "program", "variants"


def _version_of(document: object) -> int:
    """The oldest that can hold it. Only a program that needs version 2 has `sizes`."""
    return 2 if isinstance(document, dict) and "sizes" in document else 1


def _encoded(document: object) -> Array:
    return np.frombuffer(json.dumps(document, separators=(",", ":")).encode(), uint8)


def _decoded(array: Array, path: Path) -> Any:
    try:
        return json.loads(array.tobytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the file is damaged: its graph is not JSON ({error})") from None


def write(document: object, values: Mapping[str, Array], path: Path) -> None:
    arrays = {**values, _DOCUMENT: _encoded(document)}
    with replacing(path, [Kind.PROGRAM]) as draft:
        container.write(arrays, {PROGRAM_KEY: str(_version_of(document))}, draft, path)


def _check_version(metadata: Mapping[str, str], path: Path) -> None:
    if PROGRAM_KEY not in metadata:
        raise FormatError(f"{path}: it is not a saved program: it holds weights, but no graph")
    file.check_version(metadata[PROGRAM_KEY], VERSION, path)


def read(path: Path) -> tuple[Any, dict[str, Array]]:
    if path.suffix == ".onnx" and not foreign.is_safetensors(foreign.start_of(path)):
        raise FormatError(f"{path}: it is not a saved program; gc.onnx.load reads an ONNX model")
    arrays, metadata = container.read(path, "a saved program", _check_version)
    if _DOCUMENT not in arrays or container.CHECKSUM_KEY not in metadata:
        raise FormatError(f"{path}: the file is damaged: its graph or its checksum is missing")
    document = _decoded(arrays.pop(_DOCUMENT), path)
    if _version_of(document) > max(int(metadata[PROGRAM_KEY]), 1):
        raise FormatError(f"{path}: the file is damaged: its graph is newer than its version")
    return document, arrays


def save(program: Program, path: str | os.PathLike[str]) -> None:
    if Path(path).is_dir():
        raise UsageError(f"save: {path} is a folder; a program is one file")
    document, storages = document_of(program._definition)
    variants = documents_of(program._variants.in_use, storages)
    document["options"] = {
        "optimize": program._optimize,
        "disable": sorted(stored_names(program._switches)) if program._optimize else [],
        "threads": program._threads and int(program._threads),
    }
    with between_updates(storages.values()):
        values = {
            name: np.asarray(storage.contents.on(HOST), order="C")
            for name, storage in storages.items()
            if storage.contents
        }
        try:
            definitions_of(document, variants, values)
        except GraphcError as error:
            raise UsageError(f"save: the file could not be loaded again: {error}") from None
        write(document, values | {_VARIANTS: _encoded(variants)} if variants else values, Path(path))


def _saved_options(value: object) -> dict[str, Any]:
    saved = fields.record(value, ["optimize", "disable", "threads"])
    threads = None if saved["threads"] is None else fields.integer(saved["threads"], range(1, 2**63))
    return {
        "optimize": fields.typed(saved["optimize"], bool),
        **options_for(set(map(fields.text, fields.items(saved["disable"])))),
        "threads": threads and min(threads, os.cpu_count() or 1),
    }


def _read_definitions(path: Path) -> tuple[list[Definition], dict[str, Any]]:
    """What a file computes, with its variants, and the options that it was compiled with."""
    document, values = read(path)
    variants = _decoded(values.pop(_VARIANTS), path) if _VARIANTS in values else []
    try:
        options = _saved_options(fields.record(document, (*parts_of(document), "options"))["options"])
        return definitions_of(document, variants, values), options
    except (GraphcError, OverflowError, RecursionError) as error:  # the last two, from proofs about sizes
        raise FormatError(f"{path}: the file is damaged: {error}") from None


def load(
    path: str | os.PathLike[str],
    device: str | None = None,
    optimize: bool | None = None,
    *,
    threads: int | None = None,
    disable: Iterable[str] | None = None,
    rules: Iterable[UserRule] = (),
    math: str | None = None,
) -> Program:
    """The program that `Program.save` wrote, compiled for `device`, with weights and state of its own.

    The options are `compile`'s. Those that are left out are as they were saved, but for the device.
    """
    (definition, *variants), options = _read_definitions(Path(path))
    given = {"optimize": optimize, "threads": threads, "disable": disable, "math": math}
    options |= {name: value for name, value in given.items() if value is not None}
    outputs, updates = definition.tensors()
    program = Program(outputs, device, updates=updates, rules=rules, **options)
    program._variants.in_use = variants
    return program
