"""graphc's side: one program for each model, with dynamic dims, called as a user would.

`case = build("resnet-1", device="cpu")` gives a row's `case.program` and `case.inputs` without a GPU.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import embed
import numpy as np
import train_gpt
from suite.peers.with_graphc import XP

import graphc as gc
from gpu import models
from gpu.rows import ROWS, Row
from graphc.llm.checkpoint import Checkpoint, Precision, Stored
from graphc.llm.decoder import Decoder
from graphc.llm.transformer import Transformer
from graphc.nn.quantized_weight import QuantizedWeight

_NEW_SIZES = 24


@dataclasses.dataclass(frozen=True)
class Case:
    program: gc.Program
    inputs: dict[str, Any]  # of one typical call
    run: Callable[[], object]  # what is timed
    outputs: Callable[[], Any]  # what is checked
    new_sizes: Sequence[dict[str, Any]] = ()  # inputs at sizes that nothing else uses


class Model:
    """The constructor makes the weights, `compile` the program, and `case` a row's way of calling it."""

    program: gc.Program

    def compile(self, device: str) -> None:
        raise NotImplementedError

    def case(self, row: Row) -> Case:
        raise NotImplementedError

    def _plain_case(self, inputs: dict[str, Any], new_sizes: Sequence[dict[str, Any]] = ()) -> Case:
        run = partial(self.program, **inputs)
        return Case(self.program, inputs, run, run, new_sizes)


def _parameters(layers: Any) -> list[dict[str, gc.Tensor]]:
    return [{name: gc.Parameter(weight) for name, weight in layer.items()} for layer in layers]


class _PooledInFloat32(embed.MiniLM):
    """The square of a sum over 128 tokens is beyond float16."""

    def hidden_states(self, ids: gc.Tensor, mask: gc.Tensor) -> Any:
        return super().hidden_states(ids, mask).astype("float32")


class MiniLM(Model):
    def __init__(self, row: Row) -> None:
        self._module = _PooledInFloat32(models.minilm_config(row)).astype("float16")
        self._module.load_state_dict(models.minilm_weights(row))

    def compile(self, device: str) -> None:
        self.program = self._module.compile(device=device)

    def case(self, row: Row) -> Case:
        lengths = range(row.size + 1, row.size + 1 + _NEW_SIZES)
        others = [models.minilm_inputs(dataclasses.replace(row, size=length)) for length in lengths]
        return self._plain_case(models.minilm_inputs(row), others)


class ResNet(Model):
    def __init__(self, row: Row) -> None:
        self._layers, self._side = _parameters(models.resnet_layers(row)), row.size

    def compile(self, device: str) -> None:
        images = gc.input("images", ("batch", 3, self._side, self._side), "float16")
        self.program = gc.compile(models.resnet(XP, self._layers, images), device)

    def case(self, row: Row) -> Case:
        return self._plain_case(models.resnet_inputs(row))


class Llama(Model):
    """In bfloat16, or with the same weights as 4-bit codes."""

    def __init__(self, row: Row, quantized: bool = False) -> None:
        config = models.llama_config(row)
        matrices = dict(models.llama_matrices(config))
        norms = (
            f"layers.{at}.{x}_layernorm"
            for at in range(len(config.layers))
            for x in ("input", "post_attention")
        )
        weights = {name: np.ones(config.width, "float32") for name in ("norm", *norms)} | {
            name: np.empty(shape, gc.bfloat16) if quantized else models.llama_matrix(name, shape)
            for name, shape in matrices.items()
        }
        stored = {f"{name}.weight": Stored(values) for name, values in weights.items()}
        self._network = Transformer(Checkpoint(config, stored, Precision(gc.bfloat16)))
        for name, module in self._network.named_modules():
            if quantized and name in matrices:
                leaves = (
                    gc.tensor(models.llama_matrix(name, matrices[name], x)) for x in ("codes", "scales")
                )
                module.weight = QuantizedWeight(*leaves, 4, matrices[name][1], gc.bfloat16)
        self._network.lm_head.weight = self._network.embed_tokens.weight

    def compile(self, device: str) -> None:
        self._decoder = Decoder(self._network, device=device)
        self.program = self._decoder.program

    def case(self, row: Row) -> Case:
        decoder, text = self._decoder, models.llama_text(row).tolist()
        decoder.make_room(row.batch, 2 * row.size + 1024)

        def run(prompt: list[int], count: int) -> int:
            """The last text's first token."""
            texts = [decoder.text(prompt, count) for _ in range(row.batch)]
            list(decoder.run(texts))
            return texts[-1].new_tokens[0]

        def outputs() -> Any:
            calls = models.llama_checked_calls(row)
            return np.array([run([*text[: call["past"]], *call["ids"]], 1) for call in calls])

        def inputs(tokens: int, past: int) -> dict[str, Any]:
            ids, pasts = np.ones((row.batch, tokens), np.int64), np.full(row.batch, past)
            return {"ids": ids, "past": pasts, "first": 0, "keys": past + tokens}

        def read_prompt() -> None:
            decoder.forget()
            run(text[: row.size], 1)

        if not row.decoded:
            return Case(self.program, inputs(row.size, 0), read_prompt, outputs)
        # After the first time the cache holds the prompt, so every step is one token.
        later = [inputs(1, row.size + row.decoded + step) for step in range(_NEW_SIZES)]
        return Case(
            self.program, inputs(1, row.size), partial(run, text[: row.size], row.decoded), outputs, later
        )


def _written_out_attention(q: gc.Tensor, k: gc.Tensor, v: gc.Tensor) -> gc.Tensor:
    return gc.softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5) @ v


class Chain(Model):
    def __init__(self, row: Row) -> None:
        self._work = models.chain(row)
        self._layers = _parameters(self._work.layers())

    def compile(self, device: str) -> None:
        xp = SimpleNamespace(**vars(XP) | {"attention": _written_out_attention})
        x = gc.input("x", (1, "tokens", self._work.width), "float16")
        self.program = gc.compile(self._work.forward(xp, self._layers, x), device)

    def case(self, row: Row) -> Case:
        inputs = {"x": gc.tensor(self._work.calls()[0]["x"]).realize(device=self.program.device)}
        run = partial(self.program.realize, **inputs)
        return Case(self.program, inputs, run, lambda: run().numpy())


class GPT2(Model):
    def __init__(self, row: Row) -> None:
        self._options = models.gpt2_options(row)
        self._module = train_gpt.new_model(self._options)

    def compile(self, device: str) -> None:
        self._options.device = device
        self.program = train_gpt.compiled(self._module, self._options)

    def case(self, row: Row) -> Case:
        steps = train_gpt.contender(train_gpt.our_step(self.program), self._options)

        def first_losses() -> Any:
            """Some steps may have been taken already."""
            for _ in range(models.CHECKED_STEPS):
                steps.run()
            return steps.read(None)[: models.CHECKED_STEPS]

        inputs = dict(zip(("ids", "targets"), next(train_gpt.batches(self._options))))
        return Case(self.program, inputs, steps.run, first_losses)


MODELS: dict[str, Callable[[Row], Model]] = {
    "minilm": MiniLM,
    "resnet": ResNet,
    "llama": Llama,
    "llama-4bit": partial(Llama, quantized=True),
    "chain": Chain,
    "gpt2": GPT2,
}


def build(name: str, device: str = "opencl", tiny: bool = False) -> Case:
    """The row of that name, compiled and not yet run."""
    row = ROWS[name].tiny() if tiny else ROWS[name]
    model = MODELS[row.model](row)
    model.compile(device)
    return model.case(row)
