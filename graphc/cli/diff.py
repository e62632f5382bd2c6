"""Check ops on every device against the NumPy reference."""

from __future__ import annotations

import argparse
import runpy
import traceback
from dataclasses import asdict
from pathlib import Path

import graphc as gc
from graphc.cli.options import add_report, add_seed, check_targets, path
from graphc.cli.terminal import Answer, step
from graphc.errors import UsageError
from graphc.testing.cases import CASES


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="by default, all")
    add("--list", action="store_true", help="only name the ops")
    add("--device", action="append", help="by default, every compiled device")
    add("--dtype", action="append", help="by default, each op's own")
    add(
        "--cases",
        action="append",
        default=[],
        type=path,
        metavar="FILE",
        help="a Python file with more, under @gc.testing.case",
    )
    add_seed(parser)
    add_report(parser)


def _add_cases(script: Path) -> None:
    script.read_bytes()  # Python's own errors for a file that cannot be opened
    try:
        runpy.run_path(str(script))
    except Exception as error:
        lines = [
            f":{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(script)
        ]
        raise UsageError(f"{script}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None


def answer(options: argparse.Namespace) -> Answer:
    check_targets(options, options.cases)
    for script in options.cases:
        _add_cases(script)
    if options.list:
        return Answer("\n".join(CASES), {"ops": list(CASES)})
    with step("checking ops") as progress:
        report = gc.testing.diff_cases(
            options.ops, devices=options.device, dtypes=options.dtype, seed=options.seed, progress=progress
        )
    rows = [asdict(row) | {"ran": row.ran, "ok": row.ok} for row in report.rows]
    return Answer(str(report), {"rows": rows}, report.ok)
