"""A language model at the level of tokens. `graphc.llm` does the work, and also takes text and batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from graphc.llm import decoder
from graphc.llm.checkpoint import Checkpoint, Precision
from graphc.llm.config import Config
from graphc.llm.sampling import Sampling
from graphc.llm.sources import open_source
from graphc.llm.transformer import Transformer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "*.jinja", "model*.safetensors*")
DEFAULT_CONTEXT = 4096


def load(folder: Path, bits: int | None = None, head_bits: int | None = None) -> Transformer:
    """The model in a folder of the hub's layout. `head_bits` sets the embeddings and the head apart."""
    source, precision = open_source(folder), Precision(bits=bits, head_bits=head_bits)
    return Transformer(Checkpoint(Config.from_dict(source.settings), source.weights, precision))


class Decoder:
    """One program, for prompts and single tokens alike. Only a token's id comes back from the device."""

    def __init__(
        self,
        model: Transformer,
        context: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        **options: Any,
    ) -> None:
        """`context` is the most tokens that a text may have. The other options are `gc.compile`'s."""
        self.context = context or min(model.config.positions, DEFAULT_CONTEXT)
        self._sampling = Sampling(temperature, top_p=top_p)
        self._decoder = decoder.Decoder(model, self.context, **options)
        self.program = self._decoder.program

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """The tokens that follow, until the context is full. What the cache holds is not run again."""
        return self._decoder.generate(prompt, self._sampling)
