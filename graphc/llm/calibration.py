"""Quantizing a language model by a text, one matrix after another.

The text runs through the layers twice: with the float weights, and with those that are already rounded. A
matrix is rounded for the inputs that it will really get. One that adds to the residual stream also aims at
the float model's stream, and so takes back some of the earlier matrices' errors.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import FormatError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.llm.checkpoint import Precision
from graphc.llm.codec import Codec
from graphc.llm.config import Config
from graphc.llm.files import read_text
from graphc.llm.transformer import Mixture, Transformer
from graphc.nn import Linear
from graphc.nn.gptq import DAMPING, Samples, assembled, recording, rounded_rows
from graphc.program.program import Program
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, creation, maths
from graphc.tensors.storage import HOST

_WINDOW = 512  # tokens
_LONGEST_TOKEN = 32  # characters, on average over a window
_STEPS = 10  # of a layer: two runs of it, and a run and a rounding for each of four matrices
_TIED_DAMPING = 0.5  # as embeddings, the rows are read in every direction


def windows_of(path: str | os.PathLike[str], codec: Codec, config: Config, tokens: int) -> Array:
    """About so many tokens from all over a text file, as `[windows, length]`."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"llm.load: calibration is the path of a text file, not {path!r:.60}")
    if not os.path.exists(file := os.path.expanduser(path)) or os.path.isdir(file):
        raise UsageError(
            f"llm.load: calibration is the path of a text file, and there is no file {file!r:.200}"
        )
    if "\0" in (text := read_text(Path(file))):
        raise FormatError(f"{file}: it holds NUL bytes, so it is not UTF-8 text")
    start, length = codec.encode("")[:1], min(_WINDOW, config.positions)
    if tokens < length:
        raise UsageError(f"llm.load: calibration_tokens must be at least {length}, not {tokens}")
    room = length - len(start)
    # Each window comes from the start of its own part of the text, unless that is too short to fill it.
    step = max(ceil_div(len(text), tokens // length), room)
    ids = [
        token
        for at in range(0, len(text), step)
        for token in codec.encode(text[at : at + min(step, room * _LONGEST_TOKEN)], False)[:room]
    ]
    if len(ids) < room:
        raise UsageError(f"{file}: it has {len(ids)} tokens, and calibration needs at least {room}")
    if max(start + ids) >= config.vocabulary:
        raise UsageError(f"{file}: it has a token that is not one of the model's {config.vocabulary}")
    return np.array([start + ids[at : at + room] for at in range(0, len(ids) - room + 1, room)])


def _values(weight: Tensor) -> Any:
    assert weight.storage.contents
    return weight.storage.contents.on(HOST)  # `numpy` would copy it


class _Calibration:
    def __init__(
        self,
        network: Transformer,
        windows: Array,
        precision: Precision,
        threads: int | None,
        progress: Callable[[float], object],
    ) -> None:
        self.network, self.precision, self.threads = network, precision, threads
        self._progress, self._steps_done = progress, 0.0
        self.ids, self.windows = creation.input("ids", (1, windows.shape[1]), "int64"), windows
        self.x = creation.input("x", (*self.ids.shape, network.config.width))
        self.rotations = network.rotations(self.ids)
        self.floats = self._embedded()  # each window's residual stream
        self.rounded = list(self.floats)

    def _embedded(self) -> list[Array]:
        return list(map(self._program(self.network.embedded(self.ids)), self.windows[:, None]))

    def _program(self, outputs: object) -> Program:
        return Program(outputs, "cpu", threads=self.threads)

    def _advance(self, steps: float) -> None:
        self._steps_done += steps
        self._progress(self._steps_done / _STEPS / (len(self.network.layers) + 1))

    def _step(self, items: Collection[Array]) -> Iterator[Array]:
        for item in items:
            yield item
            self._advance(1 / len(items))

    def _graph(self, number: int, linear: Linear | None = None) -> tuple[Any, ...]:
        """With the weights as they are now: the layer's result, its aims, and the arguments of `linear`.

        A matrix's *aim* is the stream once its result is added. In Gemma a norm comes first, so it is the
        result itself. Experts have none, since the float model may pick others.
        """
        layer: Any = self.network.layers[number]
        after_attention, after_mlp = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        with recording(filter(None, (after_attention, after_mlp, linear))) as calls:
            result = layer(self.x, self.rotations[number])
        aims = {layer.self_attn.o_proj: calls[after_attention][0][0]}
        if not isinstance(layer.mlp, Mixture):
            aims[layer.mlp.down_proj] = calls[after_mlp][0][0] if after_mlp else result
        return result, aims, calls[linear][0] if linear else ()

    def _run_floats(self, number: int) -> dict[Linear, list[Array]]:
        """It gives the values of the aims."""
        result, aims, _ = self._graph(number)
        program = self._program([result, *aims.values()])
        wanted: dict[Linear, list[Array]] = {linear: [] for linear in aims}
        for at, x in enumerate(self._step(self.floats)):
            self.floats[at], *values = program(x)
            for own, value in zip(wanted.values(), values):
                own.append(value)
        return wanted

    def _samples(self, number: int, linear: Linear, wanted: list[Array] | None) -> Iterator[Samples]:
        """For its matrix, or for each of its experts'."""
        _, aims, (inputs, *picks) = self._graph(number, linear)
        if picks:
            found = list(map(self._program((inputs, *picks)), self._step(self.rounded)))
            for expert in range(int(linear.weight.shape[0])):
                samples = Samples(linear.in_features, self.threads)
                samples.add(np.concatenate([rows[chosen == expert] for rows, chosen in found]))
                yield samples
            return
        samples = Samples(linear.in_features, self.threads)
        if wanted is None:
            for rows in map(self._program(inputs[0]), self._step(self.rounded)):
                samples.add(rows)
        else:
            # A norm comes next, so relative errors count. Otherwise a few huge first tokens would be all.
            aim = creation.input("aim", self.x.shape)
            size = maths.sqrt((aim * aim).mean(-1, keepdims=True) + self.network.config.eps)
            program = self._program([(rows / size)[0] for rows in (inputs, aim - aims[linear])])
            for x, own in zip(self._step(self.rounded), wanted):
                samples.add(*program(x=x, aim=own))
        yield samples

    def _quantized(
        self, weight: Tensor, pieces: list[tuple[Array, Array]], bits: int
    ) -> dict[Tensor, Tensor]:
        return {weight: assembled(pieces, weight, bits, dtypes.float32, self.precision.activation_bits)}

    def round_layer(self, number: int, bits: int) -> None:
        layer, wanted = self.network.layers[number], self._run_floats(number)
        for name, linear in layer.named_modules():  # in the order in which they run
            if isinstance(linear, Linear):
                matrices = _values(linear.weight).reshape(-1, linear.out_features, linear.in_features)
                each = zip(self._step(matrices), self._samples(number, linear, wanted.pop(linear, None)))
                pieces = [x for own in each for x in rounded_rows(f"layers.{number}.{name}", *own, bits)]
                layer._replace(self._quantized(linear.weight, pieces, bits))
        program = self._program(self._graph(number)[0])
        for at, x in enumerate(self._step(self.rounded)):
            self.rounded[at] = program(x)

    def _round_table(self, name: str, samples: Samples, bits: int) -> None:
        weight, config, pieces = getattr(self.network, name).weight, self.network.config, []
        damping, steps = (_TIED_DAMPING, _STEPS - 1) if config.tied else (DAMPING, (_STEPS - 1) / 2)
        for codes, scales in rounded_rows(name, _values(weight), samples, bits, damping=damping):
            pieces.append((codes, scales))
            self._advance(steps * len(codes) / config.vocabulary)
        self.network._replace(self._quantized(weight, pieces, bits))

    def round_embeddings(self, bits: int) -> None:
        self._round_table("embed_tokens", Samples(self.network.config.width, self.threads), bits)
        self.rounded = self._embedded()

    def round_head(self, bits: int) -> None:
        samples = Samples(self.network.config.width, self.threads)
        for rows in map(self._program(self.network.norm(self.x)[0]), self._step(self.rounded)):
            samples.add(rows)
        self.floats = self.rounded = []
        self._round_table("lm_head", samples, bits)


def calibrate(
    network: Transformer,
    windows: Array,
    precision: Precision,
    threads: int | None,
    progress: Callable[[float], object],
) -> None:
    """Round the float32 `network`'s matrices, on the CPU. `progress` is told what share is done."""
    assert precision.bits
    calibration = _Calibration(network, windows, precision, threads, progress)
    head_bits = precision.head_bits or precision.bits
    if not network.config.tied:
        calibration.round_embeddings(head_bits)
    for number in range(len(network.layers)):
        calibration.round_layer(number, precision.bits)
    calibration.round_head(head_bits)
