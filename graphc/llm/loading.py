"""From a model's name to a `Model` whose weights are ready on its device."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from graphc.backends import gpus, open_device
from graphc.errors import DTypeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, DTypeLike
from graphc.llm.calibration import calibrate, windows_of
from graphc.llm.checkpoint import Checkpoint, Precision
from graphc.llm.config import Config
from graphc.llm.decoder import Decoder
from graphc.llm.model import Model
from graphc.llm.saving import SavedCheckpoint
from graphc.llm.sources import Source, open_source
from graphc.llm.transformer import Transformer
from graphc.tensors.operands import as_int

Progress = Callable[[float], object]


def _dtype_for(source: Source, device: str, is_quantized: bool) -> DType:
    """A GPU's tensor cores take 16 bits. bfloat16 has the range that some models' activations need."""
    if device in ("cpu", "reference") or device not in gpus():
        return dtypes.float32
    largest = max(source.weights.values(), key=lambda stored: stored.array.size, default=None)
    if is_quantized or largest is None or any(stored.format for stored in source.weights.values()):
        return dtypes.bfloat16
    return largest.array.dtype if largest.array.dtype in dtypes.HALVES else dtypes.float32


def _counter(source: Source, precision: Precision, progress: Progress) -> Callable[[int], object]:
    """A weight that is quantized is read for its scales, and again for its codes."""
    total, done = sum(x.array.nbytes for x in source.weights.values()) * (2 if precision.bits else 1), 0

    def count(nbytes: int) -> None:
        nonlocal done
        if done < total:
            done += nbytes
            progress(min(done / total, 0.99))

    return count


def load(
    source: str | os.PathLike[str],
    device: str | None = None,
    bits: int | None = None,
    *,
    head_bits: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    calibration_tokens: int = 16384,
    activation_bits: int | Literal["auto"] | None = "auto",
    dtype: DTypeLike | None = None,
    context: int | None = None,
    batch: int = 32,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """The language model of a hub name, a folder, a GGUF file or a saved one, compiled for `device`.

    `bits`, 8 or 4, quantizes its matrices, and `head_bits` the embeddings and the head apart. With a text
    file for `calibration`, the codes are those that best keep the results on `calibration_tokens` of it.
    On the CPU, quantized matrices take 8-bit activations unless `activation_bits` is None. `dtype` is that of
    all other work: float32, but on a GPU 16 bits unless the weights are float32. At most `batch` texts are
    decoded together, of at most `context` tokens. `progress` is told what share of the loading is done.
    """
    for name, value, allowed in (
        ("bits", bits, (8, 4, None)),
        ("head_bits", head_bits, (8, 4, None)),
        ("activation_bits", activation_bits, (8, None, "auto")),
    ):
        if value not in allowed:
            raise UsageError(f"llm.load: {name} is one of {allowed}, not {value!r}")
    if as_int(batch, "llm.load", "batch") < 1:
        raise UsageError(f"llm.load: batch must be at least 1, not {batch}")
    if dtype is not None and not dtypes.is_float(dtypes.as_dtype(dtype)):
        raise DTypeError(f"llm.load: dtype is a float type, not {dtypes.as_dtype(dtype)}")
    if calibration is not None and not bits:
        raise UsageError(
            "llm.load: calibration chooses how weights are rounded, so it needs bits=4 or bits=8"
        )
    device, opened = open_device(device).name, open_source(source)
    if opened.is_quantized and (bits or head_bits):
        raise UsageError(
            f"llm.load: {source} is already quantized; leave out bits, or start from float weights"
        )
    config = Config.from_dict(opened.settings)
    context = config.context(None if context is None else as_int(context, "llm.load", "context"))
    wanted = (
        _dtype_for(opened, device, bool(bits) or opened.is_quantized)
        if dtype is None
        else dtypes.as_dtype(dtype)
    )
    if activation_bits == "auto":
        activation_bits = 8 if device == "cpu" and wanted == dtypes.float32 else None
    precision, progress = (
        Precision(wanted, bits, head_bits, activation_bits),
        progress or (lambda share: None),
    )
    if calibration is None:
        kind = SavedCheckpoint if opened.is_quantized else Checkpoint
        network = Transformer(kind(config, opened.weights, precision, _counter(opened, precision, progress)))
    else:
        tokens = as_int(calibration_tokens, "llm.load", "calibration_tokens")
        windows = windows_of(calibration, opened.codec(), config, tokens)
        precision = replace(precision, dtype=dtypes.float32, is_calibrated=True)
        network = Transformer(Checkpoint(config, opened.weights, precision))
        calibrate(network, windows, precision, threads, lambda share: progress(0.99 * share))
        network.astype(wanted)
    decoder = Decoder(network, context, batch, device=device, threads=threads)
    decoder.warm_up()
    progress(1.0)
    return Model(network, decoder, opened.codec, opened.settings)
