"""Talk with a language model, one message a line."""

from __future__ import annotations

import argparse

from rich.console import Console

from graphc.cli import replies


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("message", nargs="?", help="reply to this alone")
    parser.add_argument("--system", help="the system prompt, in place of the model's own")
    replies.add_options(parser)


def run(options: argparse.Namespace, console: Console) -> None:
    replies.chat(options, options.message, "`graphc generate`")
