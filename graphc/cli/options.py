"""The options that several commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from graphc.errors import UsageError
from graphc.weights.atomic import check_replaceable


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected an NMSE of 0 or more, not {text!r}")


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a size from 0 up, as in seq=128, not {text!r}")
    return name, int(size)


def path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/file as it is."""
    return Path(os.path.expanduser(text))


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="of made-up inputs and random ops; by default 0")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=path, help="an ONNX file or a saved program")
    add(
        "--input",
        "-i",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="from a .npy or JSON file, or inline: ids=[[1,2]]. Without a name, all of a file's arrays",
    )
    add(
        "--dim", action="append", default=[], type=_dim, metavar="NAME=SIZE", help="a dim, for made-up inputs"
    )
    add_seed(parser)
    add("--device", help="one of `graphc devices`; by default $GRAPHC_DEVICE, or else cpu")
    add("--threads", type=positive, help="on the CPU; by default, the cores that this process may use")
    add("--disable", action="append", metavar="NAME", help="a rule or fusion to leave out")
    add("--no-optimize", dest="optimize", action="store_false", default=None, help="one kernel for each op")


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", "-o", dest="report", type=path, metavar="FILE", help="write what is printed here too"
    )


def add_checks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance", type=_tolerance, metavar="NMSE", help="by default, that of each output's dtype"
    )
    parser.add_argument(
        "--no-onnxruntime", dest="peer", action="store_false", help="leave it out, though it is installed"
    )


def targets(options: argparse.Namespace) -> list[Path]:
    """The files that the command will write."""
    return [file for name in ("output", "report", "html", "trace") if (file := getattr(options, name, None))]


def check_targets(options: argparse.Namespace, sources: Iterable[Path]) -> None:
    """Before the long work: what the command writes takes the place of nothing that it reads or writes."""
    files = [file for file in targets(options) if file.is_file() or not file.exists()]  # not pipes
    if len(set(map(os.path.realpath, files))) < len(files):
        raise UsageError(f"{files[-1]} is named for two outputs; give each a file of its own")
    existing = [file for file in files if file.exists()]
    for source in filter(os.path.exists, sources) if existing else ():
        if clashes := [file for file in existing if file.samefile(source)]:
            raise UsageError(f"{clashes[0]} is one of the command's own inputs; write to another file")
    for file in targets(options):
        check_replaceable(file, options.saves if file == getattr(options, "output", None) else ())
