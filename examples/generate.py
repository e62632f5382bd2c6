"""Stream a reply from a language model, as `graphc chat` and `graphc generate` do.

    python examples/generate.py "Why is the sky blue?"
    python examples/generate.py --bits 8 --temperature 0.7       # a conversation, one message a line
    python examples/generate.py --raw "Once upon a time" --model path/to/folder

It needs the `hub` extra.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import llama
from mistakes import Mistake, mistakes_as_messages

from graphc.cli import replies


def generate(options: argparse.Namespace) -> None:
    if not options.raw:
        replies.chat(options, options.prompt, "--raw")
    elif options.prompt is None or options.system is not None:
        raise Mistake("--raw continues a text, so it needs a prompt and takes no --system")
    else:
        replies.Writer(options).write(options.prompt)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", help="a message to reply to; without one, a conversation starts")
    add("--system", help="the system prompt, in place of the model's own")
    add("--raw", action="store_true", help="continue the prompt as it stands, with no chat template")
    add("--model", default=llama.DEFAULT_MODEL, help="a hub name, a folder or a GGUF file (%(default)s)")
    replies.add_options(parser)
    with mistakes_as_messages():
        generate(parser.parse_args(arguments))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a terminal may lack a character
    main()
