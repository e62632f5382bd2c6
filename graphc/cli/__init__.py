"""The `graphc` command. A command's module has `add_options`, and `answer` or, to print as it goes, `run`."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from enum import IntEnum
from pathlib import Path

from rich.console import Console

from graphc import DeviceError, FormatError, GraphcError, __version__
from graphc.cli import (
    bench,
    cache,
    chat,
    compare,
    compile,
    demo,
    devices,
    diff,
    explain,
    generate,
    profile,
    run,
    tune,
)
from graphc.cli.options import targets
from graphc.cli.terminal import as_json, note, printable
from graphc.weights.atomic import write_text

_COMMANDS = (chat, generate, run, compare, bench, profile, tune, explain, compile, diff, cache, devices, demo)


class Exit(IntEnum):
    DIFFERENT = 1  # results fail their check
    MISTAKE = 2  # in the command or its inputs; argparse's own code
    BAD_FILE = 3  # damaged, of another kind, or unsupported
    MACHINE = 4  # a device, or memory
    BUG = 70
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "graphc",
        description="A lazy graph-compiling tensor framework.",
        epilog="Exit codes: 1 results differ, 2 a mistake, 3 an unusable file, 4 a device or memory.",
    )
    parser.add_argument("--version", action="version", version=f"graphc {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(module=module, json=False, report=None)
        if hasattr(module, "add_options"):
            module.add_options(command)
        if hasattr(module, "answer"):
            command.add_argument(
                "--json", action="store_true", help="print one JSON object, and nothing else"
            )
    return parser


def _is_standard_output(file: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(file.stat(), os.fstat(sys.stdout.fileno()))
    return False


def _carry_out(options: argparse.Namespace) -> bool:
    if not hasattr(options.module, "answer"):
        options.module.run(options, Console(markup=False, highlight=False))
        return True
    stream = sys.stderr if any(map(_is_standard_output, targets(options))) else sys.stdout
    with redirect_stdout(sys.stderr):  # whatever a library or a user's own cases print
        answer = options.module.answer(options)
    text = as_json({"ok": answer.ok, **answer.facts}) if options.json else printable(answer.text)
    if options.report:
        write_text(options.report, text + "\n")
    print(text, file=stream, flush=True)
    return bool(answer.ok)


def _verdict(error: Exception) -> tuple[Exit, str]:
    if isinstance(error, OSError):
        return Exit.MISTAKE, f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, DeviceError | MemoryError):
        return Exit.MACHINE, str(error) or "out of memory"
    if isinstance(error, GraphcError):
        return Exit.BAD_FILE if isinstance(error, FormatError) else Exit.MISTAKE, str(error)
    traceback.print_exception(error)
    return Exit.BUG, f"a fault in graphc itself: {error!r}"


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal cannot spell
    try:
        if not _carry_out(options):
            sys.exit(Exit.DIFFERENT.value)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED.value)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush would complain
        sys.exit(Exit.CLOSED_PIPE.value)
    except Exception as error:
        code, message = _verdict(error)
        note(f"error: {message}")
        if options.json:
            print(as_json({"ok": False, "error": message}))
        sys.exit(code.value)
