"""The `graphc` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console

from graphc import GraphcError, __version__
from graphc.cli import demo, devices


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("graphc", description="A lazy graph-compiling tensor framework.")
    parser.add_argument("--version", action="version", version=f"graphc {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in (("demo", demo), ("devices", devices)):
        commands.add_parser(name, help=module.__doc__, description=module.__doc__).set_defaults(
            run=module.run
        )
    commands.choices["demo"].add_argument("--device", help="by default, every compiled device that works")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        options.run(options, Console(markup=False, highlight=False))
    except GraphcError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
