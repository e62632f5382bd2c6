"""Have a language model continue a text."""

from __future__ import annotations

import argparse

from rich.console import Console

from graphc.cli import replies


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("prompt", help="as it stands; `graphc chat` puts it in the model's chat template")
    replies.add_options(parser)


def run(options: argparse.Namespace, console: Console) -> None:
    replies.Writer(options).write(options.prompt)
