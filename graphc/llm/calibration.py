"""Quantizing a language model by a text, one matrix after another.

The text runs through the layers twice: with the float weights, and with those that are already rounded. A matrix
is rounded for the inputs that it will really get. One that adds to the residual stream also aims at the float
model's stream, and so takes back some of the earlier matrices' errors.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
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
from graphc.llm.transformer import Layer, Mixture, Transformer
from graphc.nn import Linear
from graphc.nn.gptq import DAMPING, Samples, assembled, recording, rounded_rows
from graphc.program.program import Program
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, creation, maths
from graphc.tensors.storage import HOST

_WINDOW = 512  # tokens
_LONGEST_TOKEN = 32  # characters, on average over a window
_TIED_DAMPING = 0.5  # as embeddings, the rows are read in every direction


def windows_of(path: str | os.PathLike[str], codec: Codec, config: Config, tokens: int) -> Array:
    """About so many tokens from all over a text file, as `[windows, length]`."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"llm.load: calibration is the path of a text file, not {path!r:.60}")
    if not os.path.exists(file := os.path.expanduser(path)) or os.path.isdir(file):
        raise UsageError(f"llm.load: calibration is the path of a text file, and there is no file {file!r:.200}")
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
    def __init__(self, network: Transformer, windows: Array, precision: Precision, threads: int | None) -> None:
        self.network, self.precision, self.threads = network, precision, threads
        ids = creation.input("ids", (1, windows.shape[1]), "int64")
        self.x, self.rotations = creation.input("x", (*ids.shape, network.config.width)), network.rotations(ids)
        embed = self._program(network.embedded(ids))
        self.floats = [embed(window[None]) for window in windows]  # each window's residual stream
        self.rounded = list(self.floats)

    def _program(self, outputs: object) -> Program:
        return Program(outputs, "cpu", threads=self.threads)

    def _graph(self, number: int, linear: Linear | None = None) -> tuple[Any, ...]:
        """With the weights as they are now: the layer's result, its aims, and the arguments of `linear`.

        An *aim* is what a matrix's result is last added to: the stream, or in Gemma nothing, before a norm.
        """
        layer: Layer = self.network.layers[number]
        after_attention, after_mlp = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        with recording(filter(None, (after_attention, after_mlp, linear))) as calls:
            result = layer(self.x, self.rotations[number])
        aims = {layer.self_attn.o_proj: calls[after_attention][0][0]}
        if not isinstance(layer.mlp, Mixture):
            aims[layer.mlp.down_proj] = calls[after_mlp][0][0] if after_mlp else result
        return result, aims, calls[linear][0] if linear else ()

    def _samples(self, number: int, linear: Linear, wanted: list[Array] | None) -> Iterator[Samples]:
        """For its matrix, or for each of its experts'."""
        _, aims, (inputs, *picks) = self._graph(number, linear)
        if picks:
            program = self._program((inputs, *picks))
            found = [program(x) for x in self.rounded]
            for expert in range(int(linear.weight.shape[0])):
                samples = Samples(linear.in_features, self.threads)
                samples.add(np.concatenate([rows[chosen == expert] for rows, chosen in found]))
                yield samples
            return
        samples = Samples(linear.in_features, self.threads)
        if wanted is None:
            program = self._program(inputs[0])
            for x in self.rounded:
                samples.add(program(x))
        else:
            # A norm comes next, so relative errors count. Otherwise a few huge first tokens would be all.
            aim = creation.input("aim", self.x.shape)
            size = maths.sqrt((aim * aim).mean(-1, keepdims=True) + self.network.config.eps)
            program = self._program([(rows / size)[0] for rows in (inputs, aim - aims[linear])])
            for x, own in zip(self.rounded, wanted):
                samples.add(*program(x=x, aim=own))
        yield samples

    def round_layer(self, number: int) -> Iterator[None]:
        """It yields after each matrix."""
        bits, (result, aims, _) = self.precision.bits, self._graph(number)
        assert bits
        program = self._program([result, *aims.values()])
        self.floats, *found = map(list, zip(*map(program, self.floats)))
        wanted = dict(zip(aims, found))
        del program, result, aims  # which hold the float weights
        for name, linear in self.network.layers[number].named_modules():
            if isinstance(linear, Linear):
                matrices = _values(linear.weight).reshape(-1, linear.out_features, linear.in_features)
                pieces = [
                    piece
                    for matrix, samples in zip(matrices, self._samples(number, linear, wanted.get(linear)))
                    for piece in rounded_rows(f"layers.{number}.{name}", matrix, samples, bits)
                ]
                self._put(linear, pieces, bits)
                yield
        program = self._program(self._graph(number)[0])
        self.rounded = list(map(program, self.rounded))

    def _put(self, layer: Any, pieces: list[tuple[Array, Array]], bits: int) -> None:
        new = assembled(pieces, layer.weight, bits, dtypes.float32, self.precision.activation_bits)
        self.network._replace({layer.weight: new})

    def round_head(self) -> Iterator[float]:
        """And the embeddings. It yields the share that is done."""
        network, bits = self.network, self.precision.head_bits or self.precision.bits
        assert bits
        config, program = network.config, self._program(network.norm(self.x)[0])
        samples = Samples(config.width, self.threads)
        for x in self.rounded:
            samples.add(program(x))
        self.floats = self.rounded = []
        jobs: dict[str, tuple[Any, Samples]] = {"lm_head": (network.lm_head, samples)}
        if not config.tied:
            jobs["embed_tokens"] = network.embed_tokens, Samples(config.width, self.threads)
        done, damping = 0, _TIED_DAMPING if config.tied else DAMPING
        for name, (layer, own) in jobs.items():
            pieces = []
            for piece in rounded_rows(name, _values(layer.weight), own, bits, damping=damping):
                pieces.append(piece)
                yield (done := done + len(piece[0])) / (len(jobs) * config.vocabulary)
            self._put(layer, pieces, bits)


def calibrate(network: Transformer, windows: Array, precision: Precision, threads: int | None) -> Iterator[float]:
    """Round the float32 `network`'s matrices, on the CPU. As it goes, it yields the share that is done."""
    calibration, parts = _Calibration(network, windows, precision, threads), len(network.layers) + 1
    for number in range(parts - 1):
        for done, _ in enumerate(calibration.round_layer(number), 1):
            yield (number + done / 4) / parts
    for share in calibration.round_head():
        yield (parts - 1 + share) / parts
