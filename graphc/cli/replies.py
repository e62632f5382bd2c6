"""What `chat` and `generate` share: their options, and printing a model's text as it is written."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields

from graphc import llm
from graphc.backends import open_device
from graphc.cli.options import positive
from graphc.cli.terminal import note, printable, step
from graphc.errors import UsageError
from graphc.llm.codec import Message
from graphc.llm.model import MAX_TOKENS
from graphc.llm.sampling import Sampling
from graphc.llm.sources import located, open_source
from graphc.system.signals import END_OF_INPUT

_LOADING = ("device", "bits", "head_bits", "calibration", "context", "threads")


def add_options(parser: argparse.ArgumentParser) -> None:
    """All but the model and the prompt."""
    add = parser.add_argument
    add("--bits", type=int, choices=(8, 4), help="quantize the weights")
    add(
        "--head-bits", type=int, choices=(8, 4), help="for the embeddings and the head; by default, as --bits"
    )
    add("--calibration", metavar="FILE", help="a text, by which --bits rounds with less loss")
    add("--max-tokens", type=int, default=MAX_TOKENS, help="in one reply; by default %(default)s")
    add("--context", type=int, help="tokens of prompt and reply together; by default, the model's limit")
    add("--temperature", type=float, default=0.0, help="the default, 0, always takes the likeliest token")
    add("--top-k", type=positive, help="draw only from this many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, help="draw only from the likeliest tokens that hold this share")
    add(
        "--min-p",
        type=float,
        default=0.0,
        help="draw no token under this share of the likeliest one's chance",
    )
    add("--repetition-penalty", type=float, default=1.0, help="above 1, makes tokens less likely to recur")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--device", help="one of `graphc devices`; by default $GRAPHC_DEVICE, or else cpu")
    add("--threads", type=int, help="on the CPU; by default, the cores that this process may use")


def _sampling(options: argparse.Namespace) -> dict[str, object]:
    for name in ("max_tokens", "context", "threads"):
        if (count := getattr(options, name)) is not None and count < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {count}")
    if "" in (options.stop or ()):
        raise UsageError("--stop must not be empty")
    settings = {own.name: getattr(options, own.name) for own in fields(Sampling)}
    try:
        Sampling(**settings)
    except UsageError as error:  # it starts with the option's name
        raise UsageError(f"--{str(error).replace('_', '-', 1)}") from None
    return settings


def _lines() -> Iterator[str]:
    """The user's, up to the end of the input."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # as in arguments, which the codec refuses by name
    if at_terminal := sys.stdin.isatty():
        note(f"[Ctrl-C stops a reply, and {END_OF_INPUT} ends the chat]")
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
    with suppress(EOFError):
        while True:
            if line := input("> " if at_terminal else "").strip():
                yield line


class Writer:
    def __init__(self, options: argparse.Namespace, without_template: str | None = None) -> None:
        """For a chat, `without_template` names what to use with a model that has none."""
        self._max_tokens, self._options = options.max_tokens, _sampling(options) | {"stop": options.stop}
        # What can be refused is, before the long waits. A download has its own bar.
        open_device(options.device)
        path = located(options.model)
        with step("loading" if options.calibration is None else "calibrating", "{}%") as advance:
            codec = open_source(path).codec()
            if without_template and not codec.template:
                raise UsageError(
                    f"{options.model} has no chat template; have it continue a text with {without_template}"
                )
            settings = {name: value for name in _LOADING if (value := getattr(options, name)) is not None}
            self.model = llm.load(path, progress=lambda share: advance(int(100 * share), 100), **settings)
        self.model.codec = codec

    def write(self, prompt: str | Sequence[Message]) -> str:
        """A note then gives the speed, and the limit that cut the text off, if one did."""
        pieces = []
        for piece in self.model.stream(prompt, self._max_tokens, **self._options):
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            pieces.append(piece)
        print(flush=True)
        usage = self.model.usage
        text = f"{usage.prompt_tokens} tokens of prompt in {usage.prompt_seconds:.2f} s"
        if usage.seconds:
            text += f", then {usage.tokens_per_second:.1f} tokens/s"
        if usage.endings != ["stop"]:
            text += f"; cut off by --{str(usage.endings[0]).replace('_', '-')}"
        note(f"[{text}]")
        return "".join(pieces)

    def _reply(self, system: list[Message], turns: list[Message]) -> str:
        """The oldest of the `turns` are left out where they would crowd the reply."""
        context = self.model.decoder.context
        for first in range(0, len(turns), 2):
            tokens = self.model.codec.encode_chat(system + turns[first:])
            if len(tokens) <= context - min(self._max_tokens, context // 4):
                break
        if first:
            note(f"[the first {first} messages no longer fit the context]")
        return self.write(system + turns[first:])

    def converse(self, system_prompt: str | None, message: str | None) -> None:
        """Reply to the message, or without one, to each of the user's lines."""
        system: list[Message] = (
            [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        )
        turns: list[Message] = []
        for line in _lines() if message is None else [message]:
            asked = [*turns, {"role": "user", "content": line}]
            try:
                turns = [*asked, {"role": "assistant", "content": self._reply(system, asked)}]
            except (UsageError, KeyboardInterrupt) as reason:
                if message is not None or not sys.stdin.isatty():
                    raise
                note(f"\n[{str(reason) or 'stopped'}; that message is forgotten]")


def chat(options: argparse.Namespace, message: str | None, without_template: str) -> None:
    if message is not None and not message.strip():
        raise UsageError("the prompt is empty; leave it out to have a conversation")
    if message is None and sys.stdin is None:
        raise UsageError("standard input is closed, so give a message to reply to")
    Writer(options, without_template).converse(options.system, message)
