"""The model that a command is about: opened and compiled."""

from __future__ import annotations

import argparse
import importlib.util
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import graphc as gc
from graphc.backends import open_device
from graphc.cli.fixing import Fixed, loaded
from graphc.cli.inputs import Arguments
from graphc.cli.options import check_targets, path
from graphc.cli.terminal import note, step
from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.weights import foreign


def _paths(outputs: Any, prefix: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(outputs, int):
        yield ".".join(prefix) or "output"
    elif isinstance(outputs, Mapping) or hasattr(outputs, "_asdict"):
        for key, item in (outputs if isinstance(outputs, Mapping) else outputs._asdict()).items():
            yield from _paths(item, (*prefix, str(key)))
    else:
        for at, item in enumerate(outputs):
            yield from _paths(item, (*(prefix or ["output"]), str(at)))


def _external_data(message: Any) -> Iterator[str]:
    """The files that a part of an ONNX model keeps its tensors in."""
    if hasattr(message, "external_data"):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_data(part)


def _sources(options: argparse.Namespace) -> Iterator[Path]:
    yield options.model
    # Until the inputs' names are known, a path may begin after any "=".
    yield from (
        path(text.split("=", cut)[-1]) for text in options.input for cut in range(text.count("=") + 1)
    )
    if _is_onnx(options.model) and importlib.util.find_spec("onnx"):  # loading says how to install it
        from graphc.onnx.reading import Source

        yield from (options.model.parent / name for name in set(_external_data(Source(options.model).model)))


def _is_onnx(model: Path) -> bool:
    return model.suffix != ".graphc" and not foreign.is_safetensors(foreign.start_of(model))


def _check_paths(options: argparse.Namespace) -> None:
    if options.model.is_dir():
        files = [
            f"\n  {file}" for kind in ("*.onnx", "*.graphc") for file in sorted(options.model.glob(kind))
        ]
        raise UsageError(f"{options.model} is a folder; name a model's file{''.join(files[:9])}")
    check_targets(options, _sources(options))


def _compiled(
    options: argparse.Namespace, arguments: Arguments, is_onnx: bool
) -> tuple[gc.Program, list[str], Fixed]:
    """The program, its inputs' names in the file's order, and what had to be fixed."""
    file, device, threads = options.model, options.device, options.threads
    disable = options.disable and [name for names in options.disable for name in names.split(",")]
    if not is_onnx:
        with step(f"loading and compiling {file.name}"):
            program = gc.load(file, device, options.optimize, threads=threads, disable=disable)
        return program, [*program.inputs], Fixed()
    with step(f"reading {file.name}"):
        model, fixed = loaded(options, arguments)
    if fixed.dims or fixed.values:
        note(f"the model needs fixed values, so the program is only for {fixed}")
    with step("compiling"):
        program = gc.compile(
            model.outputs, device, options.optimize is None, threads=threads, disable=disable or ()
        )
    return program, [name for name in model.inputs if name in program.inputs], fixed


class Subject:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, file = options, options.model
        _check_paths(options)
        open_device(options.device)  # a wrong name fails before the long work
        gc.manual_seed(options.seed)
        self.is_onnx = _is_onnx(file)
        self.arguments = Arguments(options.input)
        begin = time.perf_counter()
        self.program, names, self.fixed = _compiled(options, self.arguments, self.is_onnx)
        self.seconds = time.perf_counter() - begin
        self.facts = {"model": str(file), "device": self.program.device}
        self.trace = self.program._runner.trace
        self.inputs = {name: self.trace.leaves[self.program._runner.inputs[name]] for name in names}

    @property
    def output_names(self) -> list[str]:
        definition = self.program._definition
        names = list(_paths(definition.assemble(iter(range(len(definition.outputs))))))
        return names if len(set(names)) == len(names) else list(definition.names)

    def run(self, values: Mapping[str, Any]) -> dict[str, Array]:
        return dict(zip(self.output_names, self.program._run(values, fetch=True)[1]))
