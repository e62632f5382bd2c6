"""A quantized language model in one file, so that calibration is paid once. See docs/formats.md."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import FormatError, UsageError, needed
from graphc.ir import dtypes
from graphc.llm.checkpoint import Checkpoint, Stored, holding
from graphc.llm.codec import Codec
from graphc.llm.settings import Settings
from graphc.llm.transformer import Transformer
from graphc.nn import Linear
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.nn.rounding import SCALE_DTYPES, group_of
from graphc.symbolic import ceil_div
from graphc.tensors import Parameter, Tensor
from graphc.weights import file, map_weights
from graphc.weights.atomic import replacing
from graphc.weights.kinds import LANGUAGE_MODEL_PART, Kind

_VERSION = 1
_CODEC = {
    "tokenizer": str, "splits_special_tokens": bool, "templates": dict, "special": dict, "stop": list,
    "cleans_spaces": bool,
}  # fmt: skip


def save(network: Transformer, settings: Settings, codec: Codec, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike) or not os.path.basename(path):
        raise UsageError(f"save: it takes the path of a file, not {path!r:.200}")
    matrices: list[Tensor] = [x.weight for x in network.modules() if isinstance(x, Linear)]
    if any(type(matrix) is not QuantizedWeight for matrix in matrices):
        raise UsageError("save: it keeps quantized weights, so load the model with bits=4 or bits=8")
    description = {
        "version": _VERSION,
        "config": {**settings, "norm_offset": 0},  # the norms' weights have it already
        "tokenizer": codec.tokenizer.to_str(),
        "splits_special_tokens": codec.tokenizer.encode_special_tokens,
        "templates": codec.templates,
        "special": codec.special,
        "stop": sorted(codec.stop),
        "cleans_spaces": codec.cleans_spaces,
    }
    weights: dict[str, Any] = {
        re.sub(r"\.gate$", ".gate.weight", name): leaf
        for name, leaf in network.state_dict().items()
        if not (network.config.tied and name.startswith("lm_head."))
    }
    weights[LANGUAGE_MODEL_PART] = np.frombuffer(json.dumps(description, sort_keys=True).encode(), np.uint8)
    with replacing(target := Path(os.path.expanduser(path)), [Kind.LANGUAGE_MODEL]) as draft:
        file.write(file.entries_of(weights), draft, target)


def _codec(path: Path, description: Mapping[str, Any]) -> Codec:
    needed("tokenizers", "a model's tokenizer")
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(description["tokenizer"])
    except Exception as error:  # tokenizers raises nothing narrower
        raise FormatError(f"{path}: its tokenizer is damaged: {error}") from None
    tokenizer.encode_special_tokens = description["splits_special_tokens"]
    return Codec(
        tokenizer, *(description[name] for name in ("templates", "special", "stop", "cleans_spaces"))
    )


def read(path: Path) -> tuple[dict[str, Any], dict[str, Stored], Callable[[], Codec]]:
    """The settings, the weights and the codec."""
    arrays = map_weights(path)
    try:
        description = dict(json.loads(arrays.pop(LANGUAGE_MODEL_PART).tobytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"{path}: its description is damaged: {error}") from None
    file.check_version(description.get("version"), _VERSION, path)
    for name, kind in (_CODEC | {"config": dict}).items():
        if not isinstance(description.get(name), kind):
            raise FormatError(f"{path}: its description has no {name} that is a {kind.__name__}")
    weights = {name: Stored(array) for name, array in arrays.items()}
    return description["config"], weights, partial(_codec, path, description)


class SavedCheckpoint(Checkpoint):
    """Its matrices are joined and quantized already."""

    def _leaf(self, name: str, dtype: dtypes.DType, *shape: int) -> Tensor:
        array = (stored := self._pop(name)).array
        if (array.dtype, array.shape) != (dtype, shape):
            raise FormatError(f"'{name}' should be {dtype} {shape}, but it is {array.dtype} {array.shape}")
        return self._deferred([stored], shape, dtype)

    def _quantized(self, name: str, rows: tuple[int, ...], width: int) -> Tensor:
        bits = 8 if f"{name}.codes8" in self else 4
        groups = ceil_div(width, group := group_of(width, bits, None))
        codes = self._leaf(f"{name}.codes{bits}", dtypes.uint8, *rows, groups * group * bits // 8)
        scales = self._leaf(f"{name}.scales", SCALE_DTYPES[bits], *rows, groups)
        return QuantizedWeight(
            codes, scales, bits, width, self.precision.dtype, self.precision.activation_bits
        )

    def joined(self, prefix: str, whole: str, parts: Mapping[str, int], inputs: int) -> list[Linear]:
        name, rows = prefix + whole, sum(parts.values())
        layer = holding(Linear, self._quantized(f"{name}.weight", (rows,), inputs))
        if f"{name}.bias" in self:
            layer.bias = Parameter(
                self._vector([self._take(f"{name}.bias", rows)]), dtype=self.precision.dtype
            )
        return [layer]

    def experts(self, prefix: str, whole: str, parts: Mapping[str, int], inputs: int) -> list[Tensor]:
        name = f"{prefix.removesuffix('experts.')}{whole}.weight"
        return [self._quantized(name, (self.config.experts, sum(parts.values())), inputs)]

    def _table(self, name: str) -> Tensor:
        return self._quantized(name, (self.config.vocabulary,), self.config.width)
