"""Random ops. They draw from graphc's own generator, which `gc.manual_seed` restarts; `seed` is ignored."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.onnx import folding
from graphc.onnx.reading import dtype_of, dtype_or
from graphc.onnx.registry import Call, op, ops
from graphc.tensors import Tensor, creation, maths, random
from graphc.tensors.operands import cast, widen

ops(
    {
        "RandomNormal": lambda *, shape, mean, scale, dtype, seed: random.normal(
            shape, mean, scale, dtype_of(dtype)
        ),
        "RandomUniform": lambda *, shape, low, high, dtype, seed: random.uniform(
            shape, low, high, dtype_of(dtype)
        ),
        "RandomNormalLike": lambda x, *, mean, scale, dtype, seed: random.normal(
            x.shape, mean, scale, dtype_or(dtype, x.dtype)
        ),
        "RandomUniformLike": lambda x, *, low, high, dtype, seed: random.uniform(
            x.shape, low, high, dtype_or(dtype, x.dtype)
        ),
        "Bernoulli": lambda p, *, dtype, seed: cast(random.uniform(p.shape) < p, dtype_or(dtype, p.dtype)),
    }
)


@op("Multinomial")
def multinomial(logits: Tensor, *, sample_size: int, dtype: int, seed: float | None) -> Tensor:
    batch, classes = logits.shape
    return cast(
        random.categorical(logits[:, None].broadcast_to((batch, sample_size, classes))), dtype_of(dtype)
    )


@op("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
    call: Call,
) -> tuple[Tensor, Tensor]:
    if training is None or ((value := folding.fixed(training)) is not None and not value.any()):
        return x, creation.ones(x.shape, dtypes.bool_ if call.version >= 10 else x.dtype)
    share = maths.where(training, 0.5 if ratio is None else maths.astype(ratio, dtypes.float32), 0.0)
    kept = random.uniform(x.shape) >= share
    return cast(widen(x) * kept / (1 - share), x.dtype), kept
