"""The tokens that follow prompts. One program runs a prompt, a single token, or one for each of a batch."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from graphc.errors import NaNError, UsageError
from graphc.llm.cache import Cache
from graphc.llm.sampling import NO_TOKEN, Sampling, chosen, likeliest
from graphc.llm.transformer import Transformer
from graphc.program.program import Program
from graphc.symbolic import round_up
from graphc.tensors import creation, random

_CHUNK = 1024  # tokens of a prompt in one call, which bounds its memory
_KEY_STEP = 256  # so that most calls have the sizes of the one before
_ROOM_AHEAD = 512  # tokens beyond the prompts for which the cache has room at first
_GREEDY = Sampling()


class Text:
    """A prompt and what has followed it. Setting `ending` stops it."""

    def __init__(self, prompt: Sequence[int], most: int, seed: int | None) -> None:
        self.tokens, self.prompt_length, self.most = list(map(int, prompt)), len(prompt), int(most)
        self.ending: str | None = None  # "max_tokens", "context", or a caller's own
        self.key = random.keys.draw() if seed is None else int(seed) % 2**64

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class _Slot:
    def __init__(self) -> None:
        self.tokens: list[int] = []  # whose keys and values it holds
        self.text: Text | None = None  # of which those are a start
        self.is_long = False  # they were turned for a text beyond longrope's short length


class Decoder:
    def __init__(
        self, model: Transformer, context: int | None = None, batch: int = 32, **options: Any
    ) -> None:
        """At most `batch` texts run at once, of at most `context` tokens. The options are `gc.compile`'s."""
        self.context, self._batch, self._options = model.config.context(context), batch, options
        self._vocabulary, self._cache = model.config.vocabulary, Cache()
        self._short_length = max((x.rotary.short_length for x in model.config.layers if x.rotary), default=0)
        logits = model(creation.input("ids", ("texts", "tokens"), "int64"), self._cache, only_last=True)[:, 0]
        self._logits = self._cache.keeping(logits)
        self.program = Program(likeliest(logits), updates=self._cache.updates, **options)
        self._samplers: dict[frozenset[str], Program] = {}
        self._slots: list[_Slot] = []
        self._claims: dict[object, list[int]] = {}  # the slots of each run that has not ended
        self._lock = threading.RLock()

    def warm_up(self) -> None:
        """A first run packs or uploads the weights."""
        with self._lock:
            self.make_room(1, 1)
            self._call({0: Text([0], 1, seed=0)}, 1)
            self.forget()

    def text(
        self, prompt: Sequence[int], max_tokens: int | None = None, sampling: Sampling = _GREEDY
    ) -> Text:
        if not len(prompt):
            raise UsageError("the prompt is empty")
        if len(prompt) >= self.context:
            raise UsageError(f"the prompt has {len(prompt)} tokens, and the context only {self.context}")
        if not 0 <= min(prompt) <= max(prompt) < self._vocabulary:
            raise UsageError(f"the prompt has a token that is not one of the model's {self._vocabulary}")
        text = Text(
            prompt,
            self.context if max_tokens is None else max_tokens,
            sampling.seed if sampling.temperature else 0,
        )
        text.ending = None if text.most else "max_tokens"
        return text

    def generate(self, prompt: Sequence[int], sampling: Sampling = _GREEDY) -> Iterator[int]:
        """The tokens that follow, until the context is full."""
        return (text.tokens[-1] for text in self.run([self.text(prompt, None, sampling)], sampling))

    def run(self, texts: Iterable[Text], sampling: Sampling = _GREEDY) -> Iterator[Text]:
        """Each text, whenever it has gained a token. As one ends, a waiting one takes its slot."""
        waiting, running = deque(text for text in texts if not text.ending), dict[int, Text]()
        wanted = max((len(text.tokens) + min(text.most, _ROOM_AHEAD) for text in waiting), default=0)
        with self._claimed(len(waiting)) as slots:
            while (running := {slot: text for slot, text in running.items() if not text.ending}) or waiting:
                for slot in slots:
                    if waiting and slot not in running:
                        running[slot] = waiting.popleft()
                with self._lock:
                    self.make_room(slots[-1] + 1, max(wanted, *(len(x.tokens) for x in running.values())))
                    stepped = self._step(running, sampling.steps)
                yield from stepped

    @contextmanager
    def _claimed(self, count: int) -> Iterator[list[int]]:
        """Slots that no other run has. With none free it shares one, whose texts then run anew in turn."""
        owner = object()
        try:
            with self._lock:
                taken = set().union(*self._claims.copy().values())
                free = list(islice((slot for slot in range(self._batch) if slot not in taken), count))
                self._claims[owner] = slots = free or [0]
            yield slots
        finally:
            self._claims.pop(owner, None)

    def make_room(self, slots: int, length: int) -> None:
        """A cache that grows starts empty. Its length doubles, so texts are seldom run again."""
        cache = self._cache
        if slots > cache.slots or min(length, self.context) > cache.length:
            if len(self._claims) > 1:  # or the runs would take turns at undoing each other's room
                slots, length = max(slots, cache.slots), max(length, cache.length)
            self._slots = []
            cache.allocate(slots, min(max(1 << (length - 1).bit_length(), _KEY_STEP), self.context))
        self._slots += (_Slot() for _ in range(cache.slots - len(self._slots)))

    def forget(self) -> None:
        """Later prompts run whole, whatever they have in common with earlier texts."""
        with self._lock:
            self._slots = [_Slot() for _ in self._slots]

    def _lacking(self, number: int, text: Text) -> int:
        """How many of its tokens must run. The slot keeps what it has in common with an earlier text."""
        slot, length = self._slots[number], len(text.tokens)
        is_long = 0 < self._short_length < length
        if slot.text is not text or slot.is_long != is_long:
            pairs = zip(slot.tokens if slot.is_long == is_long else (), text.tokens[:-1])
            same = [old == new for old, new in pairs]
            del slot.tokens[[*same, False].index(False) :]
            slot.text, slot.is_long = text, is_long
        if len(slot.tokens) >= length:  # after an interrupt
            del slot.tokens[length - 1 :]
        return length - len(slot.tokens)

    def _step(self, running: dict[int, Text], steps: dict[str, float]) -> list[Text]:
        """A token for one text that has a prompt to run, or else for all."""
        behind = next((slot for slot, text in running.items() if self._lacking(slot, text) > 1), None)
        if behind is None:
            rows = {slot: running.get(slot) for slot in range(min(running), max(running) + 1)}
            tokens = self._call(rows, 1)
        else:
            rows = {behind: running[behind]}
            while lacking := len(running[behind].tokens) - len(self._slots[behind].tokens):
                tokens = self._call(rows, min(lacking, _CHUNK))
        tokens = self._sampled(rows, steps) if steps else tokens
        stepped = {text: token for text, token in zip(rows.values(), tokens.tolist()) if text}
        for text, token in stepped.items():
            if token == NO_TOKEN:
                self._cache.slots = 0  # so it is made anew: a NaN may spread even from a masked key's value
                raise NaNError(
                    f"the model's logits hold NaN or infinity after {len(text.tokens)} tokens of a text: "
                    "its weights are damaged, or its activations overflow their dtype"
                )
            text.tokens.append(token)
            if len(text.tokens) >= text.prompt_length + text.most:
                text.ending = "max_tokens"
            elif len(text.tokens) >= self.context:
                text.ending = "context"
        return list(stepped)

    def _call(self, rows: dict[int, Text | None], count: int) -> Any:
        """Run the next `count` tokens of each. Slots between them are idle."""
        past = [len(self._slots[slot].tokens) if text else -1 for slot, text in rows.items()]
        ids = [text.tokens[at : at + count] if text else [0] for at, text in zip(past, rows.values())]
        keys = min(round_up(max(past) + count, _KEY_STEP), self._cache.length)
        values = {
            "ids": np.array(ids, np.int64),
            "past": np.array(past),
            "first": next(iter(rows)),
            "keys": keys,
        }
        if self._short_length:
            values["lengths"] = np.array([len(text.tokens) if text else 0 for text in rows.values()])
        tokens = self.program(values)
        for (slot, text), own in zip(rows.items(), ids):
            self._slots[slot].tokens += own if text else ()
        return tokens

    def _sampled(self, rows: dict[int, Text | None], steps: dict[str, float]) -> Any:
        if (names := frozenset(steps)) not in self._samplers:
            self._samplers[names] = Program(chosen(self._logits, names), **self._options)
        values: dict[str, Any] = {name: np.array(value, np.float32) for name, value in steps.items()}
        if "repetition_penalty" in steps:
            histories = [text.tokens if text else [0] for text in rows.values()]
            length = round_up(max(map(len, histories)), _KEY_STEP)
            values["history"] = np.array([np.resize(history, length) for history in histories])
        if "temperature" in steps:
            seeds = ([text.key, len(text.tokens)] if text else 0 for text in rows.values())
            values["key"] = np.array(
                [np.random.SeedSequence(seed).generate_state(1, np.uint64) for seed in seeds]
            )
        return self._samplers[names](values | {"first": next(iter(rows)), "texts": len(rows)})
