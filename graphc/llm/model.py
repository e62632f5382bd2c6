"""`Model`: from prompts to replies, as text."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral
from typing import Any, overload

from graphc.errors import UsageError
from graphc.llm.codec import Codec, Message
from graphc.llm.decoder import Decoder
from graphc.llm.sampling import Sampling
from graphc.llm.saving import save
from graphc.llm.settings import Settings
from graphc.llm.transformer import Transformer
from graphc.program.program import Program

MAX_TOKENS = 512


@dataclass
class Usage:
    """What one call did, over all its prompts."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0  # up to each first token
    new_tokens: int = 0  # with those that ended a text
    seconds: float = 0.0  # for the others
    endings: list[str | None] = field(default_factory=list)  # "stop", "max_tokens" or "context", for each

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - len(self.endings)) / self.seconds if self.seconds else 0.0


class _Reply:
    """Holds back as much text as may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def add(self, piece: str, is_last: bool) -> str:
        held = self._held + piece
        if found := [(at + len(stop), at) for stop in self._stops if (at := held.find(stop)) >= 0]:
            self.has_stopped = True
            return held[: min(found)[1]]
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        end = len(held) if is_last else next(starts, len(held))
        self._held = held[end:]
        return held[:end]


def _stop_strings(stop: object) -> list[str]:
    stops = [stop] if isinstance(stop, str) else () if stop is None else stop
    if not isinstance(stops, list | tuple | set) or not all(isinstance(x, str) and x for x in stops):
        raise UsageError(f"stop is a string that is not empty, or a list of them, not {stop!r:.60}")
    return list(stops)


def _sampling(options: Mapping[str, Any]) -> Sampling:
    names = [own.name for own in fields(Sampling)]
    if unknown := sorted(options.keys() - names):
        raise UsageError(f"there is no option {unknown[0]!r}; there are max_tokens, stop, {', '.join(names)}")
    return Sampling(**options)


def _is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(x, Mapping) for x in value)


class Model:
    """What `load` gives. Each method takes `max_tokens`, `stop` strings, and the options of sampling:

    `temperature` (0, the default, takes the likeliest token), `top_k`, `top_p`, `min_p`, `repetition_penalty`
    and `seed`. A text also ends at the model's own end token, or when the context is full. A chat also
    takes `variables` for its template, such as `tools` or `enable_thinking`.
    """

    def __init__(
        self, network: Transformer, decoder: Decoder, codec: Callable[[], Codec], settings: Settings
    ) -> None:
        self.network, self.decoder, self._codec, self._settings = network, decoder, codec, settings
        self.usage = Usage()  # of the last call

    @cached_property
    def codec(self) -> Codec:
        return self._codec()

    @property
    def program(self) -> Program:
        return self.decoder.program

    def save(self, path: str | os.PathLike[str]) -> None:
        """Keep a model that was loaded with `bits` in one file, tokenizer and all, which `load` opens."""
        save(self.network, self._settings, self.codec, path)

    @overload
    def generate(self, prompt: str, max_tokens: int | None = ..., **options: Any) -> str: ...

    @overload
    def generate(self, prompt: Sequence[str], max_tokens: int | None = ..., **options: Any) -> list[str]: ...

    def generate(self, prompt: Any, max_tokens: int | None = MAX_TOKENS, **options: Any) -> Any:
        """The text that continues a prompt. For a list of prompts, which are decoded together, a list."""
        if not isinstance(prompt, list | tuple):
            return self.generate([prompt], max_tokens, **options)[0]
        return self._whole([self._encoded(own) for own in prompt], True, max_tokens, **options)

    def stream(
        self, prompt: str | Sequence[Message], max_tokens: int | None = MAX_TOKENS, **options: Any
    ) -> Iterator[str]:
        """The text of `generate`, or for a list of messages that of `chat`, piece by piece as it is made."""
        is_chat = _is_conversation(prompt)
        tokens = (
            self._chat_tokens(prompt, options.pop("variables", None)) if is_chat else self._encoded(prompt)
        )
        return (piece for _, piece in self._pieces([tokens], not is_chat, max_tokens, **options))

    def chat(self, messages: Any, max_tokens: int | None = MAX_TOKENS, **options: Any) -> Any:
        """The reply to a str, or to a list of `{"role": ..., "content": ...}`. Several chats give a list."""
        if not isinstance(messages, list | tuple) or _is_conversation(messages):
            return self.chat([messages], max_tokens, **options)[0]
        variables = options.pop("variables", None)
        return self._whole(
            [self._chat_tokens(own, variables) for own in messages], False, max_tokens, **options
        )

    def _encoded(self, prompt: object) -> list[int]:
        if not isinstance(prompt, str):
            raise UsageError(f"a prompt is a str, not {prompt!r:.60}; messages go to chat")
        return self.codec.encode(prompt)

    def _chat_tokens(self, messages: Any, variables: Mapping[str, Any] | None) -> list[int]:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not (_is_conversation(messages) and all("role" in message for message in messages)):
            raise UsageError(
                f"a chat is a str, or a list of dicts with a role and a content, not {messages!r:.60}"
            )
        if not isinstance(variables, Mapping | None) or not all(isinstance(x, str) for x in variables or ()):
            raise UsageError(f"variables is a dict of names for the template, not {variables!r:.60}")
        return self.codec.encode_chat(messages, **variables or {})

    def _whole(self, prompts: Sequence[list[int]], /, *arguments: Any, **options: Any) -> list[str]:
        replies: list[list[str]] = [[] for _ in prompts]
        for number, piece in self._pieces(prompts, *arguments, **options):
            replies[number].append(piece)
        return list(map("".join, replies))

    def _pieces(
        self,
        prompts: Sequence[list[int]],
        continues: bool,
        max_tokens: int | None,
        /,
        stop: object = None,
        **options: Any,
    ) -> Iterator[tuple[int, str]]:
        """Each with its prompt's number. All arguments are checked before any runs.

        A text that `continues` its prompt is decoded after it, and so keeps the space that it starts with.
        """
        if not (max_tokens is None or (isinstance(max_tokens, Integral) and max_tokens >= 0)):
            raise UsageError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
        sampling, stops, codec = _sampling(options), _stop_strings(stop), self.codec
        texts = {
            self.decoder.text(prompt, max_tokens, sampling): (
                number,
                codec.stream(prompt if continues else ()),
                _Reply(stops),
            )
            for number, prompt in enumerate(prompts)
        }
        self.usage = usage = Usage(sum(map(len, prompts)), endings=[text.ending for text in texts])

        def pieces() -> Iterator[tuple[int, str]]:
            start = time.perf_counter()
            for text in self.decoder.run(texts, sampling):
                (number, stream, reply), token = texts[text], text.tokens[-1]
                if len(text.tokens) == text.prompt_length + 1:
                    usage.prompt_seconds += time.perf_counter() - start
                else:
                    usage.seconds += time.perf_counter() - start
                is_end = token in codec.stop
                piece, is_last = "" if is_end else stream.step(token), is_end or bool(text.ending)
                piece = reply.add(piece + stream.end() if is_last else piece, is_last)
                usage.endings[number] = text.ending = "stop" if is_end or reply.has_stopped else text.ending
                usage.new_tokens += 1
                if piece:
                    yield number, piece
                start = time.perf_counter()

        return pieces()
