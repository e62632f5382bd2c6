"""A model's published weights as layers. They stay in their files until a program packs or uploads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from graphc.errors import FormatError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.llm.config import Config
from graphc.nn import Embedding, Linear, RMSNorm
from graphc.nn.quantized_weight import BlockWeight
from graphc.nn.rounding import quantized_rows
from graphc.system.pages import forgetting
from graphc.tensors import Parameter, Tensor
from graphc.tensors.blocks import decode_blocks
from graphc.tensors.operands import as_parameter, leaf_of
from graphc.tensors.storage import Contents, Deferred
from graphc.weights.gguf_file import decoded_shape

_Layer = TypeVar("_Layer", bound=Linear)
_CHUNK = 1 << 18  # weights that are converted at once


class Stored(NamedTuple):
    """A weight in a file that is mapped into memory: floats, or with a `format`, the bytes of its blocks."""

    array: Array
    format: str | None = None
    pairs_neighbours: bool = False  # its rows are heads, whose features 2i and 2i + 1 turn together

    @property
    def shape(self) -> tuple[int, ...]:
        return decoded_shape(self.array, self.format)


@dataclass(frozen=True)
class Precision:
    dtype: DType = dtypes.float32  # of the activations
    bits: int | None = None  # to round float matrices to
    head_bits: int | None = None  # the same, for the embeddings and the head
    activation_bits: int | None = None
    is_calibrated: bool = False  # the matrices are left as floats, for `calibrate` to round


class Checkpoint:
    """Each weight is taken once, under transformers' name for it less "model."."""

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, Stored],
        precision: Precision,
        progress: Callable[[int], object] = lambda nbytes: None,
    ) -> None:
        self.config, self.precision, self._progress = config, precision, progress
        self._left = {name.removeprefix("model."): x for name, x in weights.items() if "inv_freq" not in name}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def _pop(self, name: str) -> Stored:
        if name not in self._left:
            raise FormatError(f"the model's weights lack '{name}'")
        return self._left.pop(name)

    def _take(self, name: str, *shape: int) -> Stored:
        stored = self._pop(name)
        if stored.shape != shape:
            raise FormatError(f"config.json describes '{name}' as {shape}, but its shape is {stored.shape}")
        if not (stored.format or dtypes.is_float(stored.array.dtype)):
            raise FormatError(f"'{name}' is {stored.array.dtype}, and a model's weights are floats")
        return stored

    def finish(self) -> None:
        if self._left:
            raise FormatError(f"config.json has no place for some weights; unexpected: '{min(self._left)}'")

    def _chunks(self, parts: Sequence[Stored]) -> Iterator[Array]:
        """The rows of all, a few at a time. Their pages leave the process as soon as they have been read."""
        head_dim = self.config.head_dim
        for part in parts:
            length = part.array.shape[-1]
            rows = part.array.reshape(-1, length)
            step = max(_CHUNK // length // head_dim, 1) * head_dim
            for first in range(0, len(rows), step):
                chunk = forgetting(rows[first : first + step])
                self._progress(chunk.nbytes)
                if part.pairs_neighbours:
                    chunk = chunk.reshape(-1, head_dim // 2, 2, length).swapaxes(1, 2).reshape(-1, length)
                yield chunk

    def _joined(self, parts: Sequence[Stored], shape: tuple[int, ...], dtype: DType) -> Array:
        """Blocks are decoded if `dtype` is a float."""
        (first, *others), done = parts, 0
        if (
            not (others or first.pairs_neighbours)
            and first.array.dtype == dtype
            and first.array.flags.aligned
        ):
            self._progress(first.array.nbytes)
            return forgetting(first.array.reshape(shape))  # type: ignore[no-any-return]
        rows = np.empty((math.prod(shape[:-1]), shape[-1]), dtype)
        for chunk in (self._floats if dtypes.is_float(dtype) else self._chunks)(parts):
            rows[done : (done := done + len(chunk))] = dtypes.convert(chunk, dtype)
        return rows.reshape(shape)

    def _deferred(self, parts: Sequence[Stored], shape: tuple[int, ...], dtype: DType) -> Tensor:
        return leaf_of(Contents(Deferred(shape, dtype, partial(self._joined, parts, shape, dtype))))

    def _floats(self, parts: Sequence[Stored]) -> Iterator[Array]:
        for part in parts:
            for chunk in self._chunks([part]):
                yield decode_blocks(chunk, part.format).numpy(device="cpu") if part.format else chunk

    def _kind(self, stored: Stored) -> object:
        """Matrices of one kind can be joined, as all can that are rounded anew."""
        return self.precision.bits or (stored.format, stored.array.dtype)

    def _matrix(self, name: str, parts: Sequence[Stored], rows: tuple[int, ...], bits: int | None) -> Tensor:
        """The parts' rows, one after another."""
        first, precision = parts[0], self.precision
        if bits:
            shape, dtype = (*rows, first.shape[-1]), first.array.dtype
            if precision.is_calibrated:
                if any(part.format or part.array.dtype != dtype for part in parts) or dtype.itemsize > 4:
                    dtype = dtypes.float32
                return as_parameter(self._deferred(parts, shape, dtype))
            chunks = partial(self._floats, parts)
            return quantized_rows(name, chunks, shape, precision.dtype, bits, None, precision.activation_bits)
        shape, dtype = (*rows, first.array.shape[-1]), first.array.dtype
        # Products widen 16-bit weights as they read them.
        if not first.format and dtype.itemsize >= precision.dtype.itemsize:
            dtype = precision.dtype
        leaf = self._deferred(parts, shape, dtype)
        if first.format:
            return BlockWeight(leaf, first.format, precision.dtype, precision.activation_bits)
        return as_parameter(leaf)

    def _vector(self, parts: Sequence[Stored]) -> Array:
        columns = [part._replace(array=part.array[:, None]) if not part.format else part for part in parts]
        return np.concatenate([dtypes.convert(x, dtypes.float32).ravel() for x in self._floats(columns)])

    def norm(self, name: str, width: int) -> RMSNorm:
        layer = RMSNorm(width, self.config.eps)
        layer.weight = Parameter(
            self._vector([self._take(f"{name}.weight", width)]) + self.config.norm_offset
        )
        return layer.astype(self.precision.dtype)

    def optional_norms(self, prefix: str, names: Sequence[str], width: int) -> list[RMSNorm | None]:
        """All of them or none."""
        has_them = f"{prefix}{names[0]}.weight" in self
        return [self.norm(prefix + name, width) if has_them else None for name in names]

    def router(self, name: str) -> Parameter:
        stored = self._take(f"{name}.weight", self.config.experts, self.config.width)
        return Parameter(np.concatenate(list(self._floats([stored]))), dtype=self.precision.dtype)

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        (layer,) = self.joined("", name, {name: outputs}, inputs)
        return layer

    def joined(self, prefix: str, whole: str, parts: Mapping[str, int], inputs: int) -> list[Linear]:
        """Layers that share their input. One wide product beats several, so those of one format are one."""
        if f"{prefix}{whole}.weight" in self:
            parts = {whole: sum(parts.values())}
        stored = {
            prefix + name: self._take(f"{prefix}{name}.weight", rows, inputs) for name, rows in parts.items()
        }
        layers = []
        for _, group in groupby(stored, lambda name: self._kind(stored[name])):
            own = {name: stored[name] for name in group}
            rows = sum(part.shape[0] for part in own.values())
            layers.append(
                holding(Linear, self._matrix(min(own), list(own.values()), (rows,), self.precision.bits))
            )
            if any(f"{name}.bias" in self for name in own):
                biases = [self._take(f"{name}.bias", part.shape[0]) for name, part in own.items()]
                layers[-1].bias = Parameter(self._vector(biases), dtype=self.precision.dtype)
        return layers

    def experts(self, prefix: str, whole: str, parts: Mapping[str, int], inputs: int) -> list[Tensor]:
        """As `joined`, but a weight of `[experts, rows, inputs]` for each format."""
        count = self.config.experts
        if prefix + whole in self:
            parts = {whole: sum(parts.values())}
        stacks = {}
        for name, rows in parts.items():
            if prefix + name in self:
                stack = self._take(prefix + name, count, rows, inputs)
                stacks[name] = [stack._replace(array=matrix) for matrix in stack.array]
            else:
                stacks[name] = [
                    self._take(f"{prefix}{at}.{name}.weight", rows, inputs) for at in range(count)
                ]
        weights = []
        for _, group in groupby(stacks.values(), lambda stack: self._kind(stack[0])):
            in_order = [part for expert in zip(*group) for part in expert]
            shape = count, sum(part.shape[0] for part in in_order) // count
            weights.append(self._matrix(prefix + whole, in_order, shape, self.precision.bits))
        return weights

    def _table(self, name: str) -> Tensor:
        """A row for each token."""
        config, bits = self.config, self.precision.head_bits or self.precision.bits
        stored = self._take(name, config.vocabulary, config.width)
        return self._matrix(name, [stored], (config.vocabulary,), bits)

    def embeddings_and_head(self) -> tuple[Embedding, Linear]:
        config = self.config
        embedding = Embedding(0, 0)
        embedding.num_embeddings, embedding.embedding_dim = config.vocabulary, config.width
        if config.tied and "embed_tokens.weight" not in self and "lm_head.weight" in self:
            self._left["embed_tokens.weight"] = self._take("lm_head.weight", config.vocabulary, config.width)
        embedding.weight = self._table("embed_tokens.weight")  # type: ignore[assignment]
        if config.tied:
            self._left.pop("lm_head.weight", None)
        return embedding, holding(Linear, embedding.weight if config.tied else self._table("lm_head.weight"))


def holding(kind: type[_Layer], weight: Tensor) -> _Layer:
    """A layer without first values of its own, which would take long to draw."""
    layer = kind(0, 0, bias=False)
    layer.out_features, layer.in_features = map(int, weight.shape[-2:])
    layer.weight = weight  # type: ignore[assignment]
    return layer
