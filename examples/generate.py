"""Stream a chat reply from a model of the Llama family, which llama.py defines in gc.nn.

    python examples/generate.py "Why is the sky blue?"
    python examples/generate.py --bits 8 --temperature 0.7       # a conversation, one message a line
    python examples/generate.py --raw "Once upon a time" --model path/to/folder

It needs the `hub` extra. One compile serves every prompt length and position.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence

import llama
from chat import Codec, Message
from mistakes import Mistake, mistakes_as_messages
from model_files import model_folder
from rich.console import Console

import graphc as gc

notes = Console(stderr=True, style="dim", markup=False, highlight=False, soft_wrap=True)


class Writer:
    """Prints what the model writes, as it is written."""

    def __init__(self, options: argparse.Namespace) -> None:
        folder = model_folder(options.model, llama.FILES)
        llama.read_config(folder).context(options.context)  # a wrong one is refused before the slow part
        self.codec, self.max_tokens = Codec(folder), options.max_tokens
        if not (options.raw or self.codec.template):
            raise Mistake(f"{options.model} has no chat template; have it continue a text with --raw")
        with notes.status("Loading") if notes.is_terminal else contextlib.nullcontext():
            self.decoder = llama.Decoder(
                llama.load(folder, options.bits, options.head_bits),
                options.context,
                options.temperature,
                options.top_p,
                device=options.device,
                threads=options.threads,
            )
        if options.seed is not None:
            gc.manual_seed(options.seed)

    def write(self, prompt: Sequence[int], continues: bool = False) -> str:
        """What follows the prompt, up to a stop token. A note gives the speed, and what cut it short."""
        pieces, times, stopped = [], [time.perf_counter()], False

        def goes_on(token: int) -> bool:
            nonlocal stopped
            times.append(time.perf_counter())
            stopped = token in self.codec.stop
            return not stopped

        tokens = itertools.takewhile(
            goes_on, itertools.islice(self.decoder.generate(prompt), self.max_tokens)
        )
        for piece in self.codec.pieces(tokens, after=prompt if continues else ()):
            print(piece, end="", flush=True)
            pieces.append(piece)
        print(flush=True)
        start, first, *others = times
        note = f"{len(prompt)} tokens of prompt in {first - start:.2f} s"
        if others:
            note += f", then {len(others) / (others[-1] - first):.1f} tokens/s"
        if not stopped:
            note += "; cut off by " + ("--max-tokens" if len(others) + 1 == self.max_tokens else "--context")
        notes.print(f"[{note}]")
        return "".join(pieces)

    def reply(self, system: list[Message], turns: list[Message]) -> str:
        """The oldest of the `turns` are left out where they would crowd the reply."""
        room = self.decoder.context - min(self.max_tokens, self.decoder.context // 4)
        for first in range(0, len(turns), 2):
            prompt = self.codec.encode_chat(system + turns[first:])
            if len(prompt) <= room:
                break
        if first:
            notes.print(f"[the first {first} messages no longer fit the context]")
        return self.write(prompt)


def messages() -> Iterator[str]:
    """The user's lines, up to the end of the input."""
    if at_terminal := sys.stdin.isatty():
        notes.print("[Ctrl-C stops a reply, and Ctrl-D ends the chat]")
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if at_terminal else "").strip():
                yield line


def converse(writer: Writer, system: list[Message]) -> None:
    turns: list[Message] = []
    for line in messages():
        asked = [*turns, {"role": "user", "content": line}]
        try:
            turns = [*asked, {"role": "assistant", "content": writer.reply(system, asked)}]
        except (Mistake, KeyboardInterrupt) as reason:
            if not sys.stdin.isatty():
                raise
            notes.print(f"\n[{str(reason) or 'stopped'}; that message is forgotten]")


def check(options: argparse.Namespace) -> None:
    for name in ("max_tokens", "context", "threads"):
        if (count := getattr(options, name)) is not None and count < 1:
            raise Mistake(f"--{name.replace('_', '-')} must be at least 1, not {count}")
    if not 0 <= options.temperature < math.inf:
        raise Mistake(f"--temperature must be 0 or more, not {options.temperature}")
    if not 0 < options.top_p <= 1:
        raise Mistake(f"--top-p must be above 0 and at most 1, not {options.top_p}")
    if options.prompt is not None and not options.prompt.strip():
        raise Mistake("the prompt is empty; leave it out to have a conversation")
    if options.raw and (options.prompt is None or options.system is not None):
        raise Mistake("--raw continues a text, so it needs a prompt and takes no --system")


def generate(options: argparse.Namespace) -> None:
    check(options)
    writer = Writer(options)
    system: list[Message] = [] if options.system is None else [{"role": "system", "content": options.system}]
    if options.raw:
        writer.write(writer.codec.encode(options.prompt), continues=True)
    elif options.prompt is not None:
        writer.reply(system, [{"role": "user", "content": options.prompt}])
    else:
        converse(writer, system)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", help="a message to reply to; without one, a conversation starts")
    add("--system", help="the system prompt, in place of the model's own")
    add("--raw", action="store_true", help="continue the prompt as it stands, with no chat template")
    add("--model", default=llama.DEFAULT_MODEL, help="a folder or a hub name (%(default)s)")
    add("--bits", type=int, choices=(8, 4), help="quantize the weights, which are otherwise float32")
    add("--head-bits", type=int, choices=(8, 4), help="for the embeddings and the head (as --bits)")
    add("--max-tokens", type=int, default=512, help="in one reply (%(default)s)")
    add("--context", type=int, help=f"tokens of prompt and reply together (up to {llama.DEFAULT_CONTEXT})")
    add("--temperature", type=float, default=0.0, help="the default, 0, always takes the likeliest token")
    add("--top-p", type=float, default=1.0, help="draw only from the likeliest tokens that hold this share")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--device", help="one of `graphc devices`")
    add("--threads", type=int, help="on the CPU (all cores)")
    with mistakes_as_messages():
        generate(parser.parse_args(arguments))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a terminal may lack a character
    main()
