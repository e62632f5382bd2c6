"""Rank sentences by their similarity to a query, with all-MiniLM-L6-v2 defined in gc.nn.

    python examples/embed.py "How do I bake bread?" "Knead the dough well." "The train is late."
    python examples/embed.py "How do I bake bread?" --file sentences.txt --top 5

It needs the `hub` extra. One compile serves every batch size and sentence length.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mistakes import Mistake, mistakes_as_messages, read_text
from model_files import model_folder, read_settings, read_tokenizer
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

import graphc as gc
from graphc import nn

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Config:
    """A BERT encoder's sizes, named as in its config.json. The defaults are all-MiniLM-L6-v2's."""

    vocab_size: int = 30522
    hidden_size: int = 384
    num_hidden_layers: int = 6
    num_attention_heads: int = 12
    intermediate_size: int = 1536
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Config:
        defined = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
        for name, value in defined.items():
            if settings.get(name, value) != value:
                raise Mistake(f"the model's {name} is {settings[name]!r}; this example defines {value!r}")
        values = {field.name: settings.get(field.name) for field in dataclasses.fields(cls)}
        for name, number in values.items():
            if not isinstance(number, int | type(getattr(cls, name))) or number <= 0:
                raise Mistake(f"config.json must give {name} as a positive number, not {number!r}")
        return cls(**{name: settings[name] for name in values})


# Attributes are named as the published weights are, so those load as they stand.


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, ids: gc.Tensor) -> Any:
        words = self.word_embeddings(ids) + self.token_type_embeddings.weight[0]
        return self.LayerNorm(words + self.position_embeddings.weight[: ids.shape[1]])


class SelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: gc.Tensor, mask: gc.Tensor) -> gc.Tensor:
        batch, seq, width = x.shape
        # One wide product beats three. The compiler joins the weights once, not in every run.
        parts: list[Any] = [self.query, self.key, self.value]
        qkv = x @ gc.concat([part.weight for part in parts]).T + gc.concat([part.bias for part in parts])
        q, k, v = qkv.reshape(batch, seq, 3, self.heads, width // self.heads).transpose(2, 0, 3, 1, 4)
        return gc.attention(q, k, v, mask[:, None, None, :]).swapaxes(1, 2).reshape(batch, seq, width)


class Output(nn.Module):
    """A projection, a residual and a norm: how both halves of a layer end."""

    def __init__(self, features: int, config: Config) -> None:
        super().__init__()
        self.dense = nn.Linear(features, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: gc.Tensor, residual: gc.Tensor) -> Any:
        return self.LayerNorm(self.dense(x) + residual)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention = {"self": SelfAttention(config), "output": Output(config.hidden_size, config)}
        self.intermediate = {"dense": nn.Linear(config.hidden_size, config.intermediate_size)}
        self.output = Output(config.intermediate_size, config)

    def forward(self, x: gc.Tensor, mask: gc.Tensor) -> Any:
        x = self.attention["output"](self.attention["self"](x, mask), x)
        return self.output(gc.gelu(self.intermediate["dense"](x)), x)


class MiniLM(nn.Module):
    """Token ids and a mask, which is True for real tokens, as one vector of length 1 for each sentence."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.encoder = {"layer": nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))}

    def hidden_states(self, ids: gc.Tensor, mask: gc.Tensor) -> Any:
        """A vector for each token."""
        x = self.embeddings(ids)
        for layer in self.encoder["layer"]:
            x = layer(x, mask)
        return x

    def forward(self, ids: gc.Tensor, mask: gc.Tensor) -> gc.Tensor:
        # The tokens' sum points the same way as their mean.
        total = gc.where(mask[..., None], self.hidden_states(ids, mask), 0).sum(1)
        return total / gc.maximum(gc.sqrt((total * total).sum(-1, keepdims=True)), 1e-12)

    def load_published(self, weights: Mapping[str, Any]) -> None:
        """Load a BertModel's weights, less the parts that sentence embeddings do not use."""
        unused = ("pooler.", "embeddings.position_ids", "embeddings.token_type_ids")
        self.load_state_dict({name: value for name, value in weights.items() if not name.startswith(unused)})

    def compile(self, **options: Any) -> gc.Program:
        """A program of `ids` and `mask`, both `(batch, seq)`. It takes the options of `gc.compile`."""
        ids, mask = gc.input("ids", ("batch", "seq"), "int64"), gc.input("mask", ("batch", "seq"), "bool")
        return gc.compile(self(ids, mask), **options)


class Embedder:
    """A model's tokenizer and its compiled program."""

    def __init__(self, folder: Path, device: str | None = None) -> None:
        config = Config.from_dict(read_settings(folder / "config.json", required=True))
        if not read_settings(folder / "1_Pooling" / "config.json").get("pooling_mode_mean_tokens", True):
            raise Mistake("the model does not pool by the mean of its tokens, as this example does")
        trained_length = read_settings(folder / "sentence_bert_config.json").get("max_seq_length")
        self.max_tokens = trained_length or config.max_position_embeddings
        self.tokenizer = read_tokenizer(folder)
        self.tokenizer.enable_truncation(self.max_tokens)
        self.width = config.hidden_size
        model = MiniLM(config)
        model.load_published(gc.load_weights(folder))
        self.program = model.compile(device=device)

    def __call__(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        encodings = self.tokenizer.encode_batch(list(sentences))
        if cut := sum(bool(encoding.overflowing) for encoding in encodings):
            print(
                f"note: only the first {self.max_tokens} tokens of {cut} long text(s) count", file=sys.stderr
            )
        lengths = np.array([len(encoding) for encoding in encodings])
        order = np.argsort(lengths)  # so that a batch needs little padding
        batches = [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]
        vectors = np.empty((len(sentences), self.width), np.float32)
        console = Console(stderr=True)
        for rows in track(
            batches, "Embedding", console=console, transient=True, disable=not console.is_terminal
        ):
            mask = np.arange(lengths[rows].max()) < lengths[rows, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([encodings[row].ids for row in rows])
            vectors[rows] = self.program(ids=ids, mask=mask)
        return vectors


def rank(options: argparse.Namespace) -> None:
    lines = options.sentences + (read_text(options.file).split("\n") if options.file else [])
    sentences = [line.strip() for line in lines if line.strip()]
    if not sentences:
        raise Mistake("there are no sentences to rank; give some after the query, or in --file")
    if not options.query.strip():
        raise Mistake("the query is empty")
    if options.top is not None and options.top < 1:
        raise Mistake(f"--top must be at least 1, not {options.top}")
    vectors = Embedder(model_folder(options.model), options.device)([options.query, *sentences])
    similarities = vectors[1:] @ vectors[0]
    for row in np.argsort(-similarities, kind="stable")[: options.top]:
        print(f"{similarities[row]:6.3f}  {sentences[row]}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="*", default=[], help="the sentences to rank")
    parser.add_argument("--file", type=Path, help="a UTF-8 text file with one sentence on each line")
    parser.add_argument("--top", type=int, help="show only this many")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a hub name (%(default)s)")
    parser.add_argument("--device", help="one of gc.devices()")
    with mistakes_as_messages():
        rank(parser.parse_intermixed_args(arguments))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a terminal may lack a character
    main()
