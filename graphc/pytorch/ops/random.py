"""Random draws. They have PyTorch's distributions, but not its bits."""

from __future__ import annotations

from typing import Any

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import asserted, typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size
from graphc.tensors import Tensor, creation, maths, random, ranks, sorting
from graphc.tensors.operands import cast, widen


@lowers("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, creation.ones(x.shape, dtypes.bool_)
    kept = random.uniform(x.shape) >= p
    return widen(x) * kept * (1 / (1 - p) if p < 1 else 0), kept


def _bernoulli(p: Any, call: Call) -> Tensor:
    return random.uniform(call.shape) < typed(p, dtypes.float32)


def _integers(low: Any, high: Any, call: Call) -> Tensor:
    """Without `high`, up to the last integer that the dtype holds with all before it."""
    if high is None:
        high = 1 + int(
            2 ** dtypes.digits(call.dtype) if dtypes.is_float(call.dtype) else dtypes.limits(call.dtype)[1]
        )
    low, high = typed(low, dtypes.int64), typed(high, dtypes.int64)
    return maths.add(cast(random.below(cast(high - low, dtypes.uint64), call.shape), dtypes.int64), low)


@lowers("multinomial")
def multinomial(weights: Tensor, count: Size, replacement: bool, *, call: Call) -> Tensor:
    weights = widen(weights)
    is_valid = ((weights >= 0) & maths.isfinite(weights)).all(-1) & (weights > 0).any(-1)
    asserted(call, is_valid, "multinomial: the weights must be finite and not negative, and not all 0")
    if replacement and count != 1:
        totals = cast(weights, dtypes.float64).cumsum(-1)
        return ranks.searchsorted(
            totals, random.uniform(call.shape, dtype=totals.dtype) * totals[..., -1:], "right"
        )
    # A race: each takes an exponential time, at the rate of its weight.
    times = -maths.log1p(-maths.maximum(random.uniform(weights.shape, dtype=weights.dtype), 2.0**-64))
    speeds = maths.log(weights) - maths.log(times)
    return speeds.argmax(-1, keepdims=True) if count == 1 else sorting.topk(speeds, count).indices


@lowers("rrelu_with_noise_functional")
def randomized_relu(
    x: Tensor, noise: Tensor, low: Any, high: Any, is_training: bool, generator: Any
) -> tuple[Tensor, Tensor]:
    if generator is not None:
        raise UnsupportedError("graphc cannot draw from a generator of PyTorch's")
    low, high = (typed(bound, widen(x).dtype) for bound in (low, high))
    slopes = maths.where(
        x <= 0, random.uniform(x.shape, low, high, x.dtype) if is_training else (low + high) / 2, 1
    )
    return x * slopes, slopes if is_training else noise


lower_all(
    {
        "rand.default rand_like.default": lambda *ignored, call: random.uniform(call.shape, dtype=call.dtype),
        "randn.default randn_like.default": lambda *ignored, call: random.normal(
            call.shape, dtype=call.dtype
        ),
        "uniform": lambda x, low, high, *, call: random.uniform(call.shape, low, high, call.dtype),
        "normal_functional": lambda x, mean, std, *, call: random.normal(call.shape, mean, std, call.dtype),
        "prims.normal": lambda shape, *, mean, std, call: random.normal(call.shape, mean, std, call.dtype),
        "randint.default": lambda high, shape, *, call: _integers(0, high, call),
        "randint.low": lambda low, high, shape, *, call: _integers(low, high, call),
        "randint_like.default randint_like.Tensor random.to": lambda x, high, *, call: _integers(
            0, high, call
        ),
        "randint_like.low_dtype random.from": lambda x, low, high, *, call: _integers(low, high, call),
        "random.default": lambda x, *, call: _integers(0, None, call),
        "randperm.default": lambda count, *, call: random.permutation(call.shape[0]),
        "bernoulli.default": lambda p, *, call: _bernoulli(p, call),
        "bernoulli": lambda x, p, *, call: _bernoulli(p, call),
    }
)
