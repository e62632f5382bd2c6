"""Steps that combine many elements: reductions, norms, products, attention and convolution."""

import math

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.property import bounded
from tests.property.bounded import cast, exact, is_float, pointwise, widened
from tests.property.builder import BOOL, INT64, MOST_ELEMENTS, need
from tests.property.moving_steps import any_axis, times
from tests.property.pointwise_steps import continuous, exactly, floating, numeric


def any_axes(g, x):
    need(x.ndim)
    if g.chance(0.4):
        return (x.ndim - 1,)
    return tuple(sorted({any_axis(g, x) for _ in range(g.choice([1, 1, 2, 4]))}))


def summable(x):
    return x if is_float(x.dtype) else cast(x, INT64)


def in_working_precision(function):
    return lambda *operands: cast(function(*map(widened, operands)), operands[0].dtype)


def reduce(g, x):
    axes, keep = any_axes(g, x), g.chance(0.5)
    name = g.choice(["sum"] * 4 + ["mean", "mean", "max", "max", "min", "var", "prod", "any", "all"])
    x = floating(g, x) if name in ("mean", "var") else x
    need(name not in ("max", "min") or all(map(x.shortest, axes)))
    need(name not in ("any", "all") or x.is_exact)

    def product(x):
        if is_float(x.dtype):
            return bounded.product(x, axes, keep)
        return exact(np.prod(summable(x).value, axes, keepdims=keep))

    meaning = {
        "sum": lambda x: bounded.total(summable(x), axes, keep),
        "mean": in_working_precision(lambda x: bounded.mean(x, axes, keep)),
        "var": in_working_precision(lambda x: bounded.mean_square(bounded.centred(x, axes), axes, keep)),
        "max": lambda x: bounded.extreme(np.max, x, axes, keep),
        "min": lambda x: bounded.extreme(np.min, x, axes, keep),
        "prod": product,
        "any": exactly(lambda x: np.any(x, axes, keepdims=keep)),
        "all": exactly(lambda x: np.all(x, axes, keepdims=keep)),
    }[name]
    result = g.step(f"{x}.{name}({axes}, keepdims={keep})", meaning, x)
    if keep and result.dtype == x.dtype != BOOL and g.chance(0.5):
        return g.step(f"{x} - {result}", continuous(np.subtract, x.dtype), x, result)
    return result


def reduce_merged(g, x):
    """As a loss does with a batch of sequences."""
    need(x.ndim > 1)
    cut = g.randint(1, x.ndim - 1)
    return reduce(g, g.move(f"{x}.reshape({times(x.shape[:cut])}, {times(x.shape[cut:])})", x))


def arg_extreme(g, x):
    axis, name = any_axis(g, x), g.choice(["argmax", "argmin"])
    need(x.is_exact and x.shortest(axis))
    return g.step(f"{x}.{name}({axis})", lambda x: exact(getattr(np, name)(widened(x).value, axis)), x)


def cumsum(g, x):
    axis = any_axis(g, x)
    if not is_float(x.dtype) and x.is_exact and g.chance(0.3):
        return g.step(f"{x}.cumprod({axis})", lambda x: exact(summable(x).value.cumprod(axis)), x)

    def meaning(x):
        return bounded.linear(lambda terms: terms.cumsum(axis), summable(x), count=x.value.shape[axis])

    return g.step(f"{x}.cumsum({axis})", meaning, x)


def softmax(g, x, axes=None, name=None):
    x, axes, name = floating(g, x), axes or any_axes(g, x), name or g.choice(["softmax", "log_softmax"])
    meaning = in_working_precision(lambda x: getattr(bounded, name)(x, axes))
    return g.step(f"gc.{name}({x}, {axes})", meaning, x)


def written_softmax(g, x, axes=None):
    x, axes = floating(g, x), axes or any_axes(g, x)
    need(all(map(x.shortest, axes)))
    shifted = g.step(f"{x} - {x}.max({axes}, keepdims=True)", lambda x: bounded.below_top(x, axes), x)
    weights = g.step(f"gc.exp({shifted})", lambda x: pointwise(np.exp, x, ulps=8), shifted)
    source = f"{weights} / {weights}.sum({axes}, keepdims=True)"
    return g.step(source, lambda x: bounded.normalised(x, axes), weights)


def norm(g, x):
    need(x.ndim)
    x, name, last = floating(g, x), g.choice(["layer_norm", "rms_norm"]), (x.ndim - 1,)
    affine = [g.operand(x.shape[-1:], x.dtype) for _ in range(g.randint(0, 2))]

    def meaning(x, *affine):
        x = bounded.centred(x, last) if name == "layer_norm" else x
        scale = pointwise(lambda square: (square + 1e-5) ** -0.5, bounded.mean_square(x, last), ulps=8)
        x = pointwise(np.multiply, x, scale, ulps=2)
        for function, operand in zip((np.multiply, np.add), affine):
            x = pointwise(function, x, operand, ulps=2)
        return x

    return g.step(
        f"gc.{name}({', '.join(map(str, [x, *affine]))})", in_working_precision(meaning), x, *affine
    )


def swapped(g, x):
    return g.move(f"gc.swapaxes({x}, -1, -2)", x)


def matmul(g, x):
    need(x.ndim)
    x, other = numeric(g, x), g.any_size()
    batch = g.broadcasting_to(x.shape[:-2]) if g.chance(0.5) else []
    form = g.choice(["right", "right", "transposed", "left", "vector"])
    if form == "left" and x.ndim > 1:
        left, right = g.operand([*batch, other, x.shape[-2]], x.dtype), x
    elif form == "transposed":
        left, right = x, swapped(g, g.operand([*batch, other, x.shape[-1]], x.dtype))
    else:
        left, right = (
            x,
            g.operand(x.shape[-1:] if form == "vector" else [*batch, x.shape[-1], other], x.dtype),
        )
    return g.step(f"{left} @ {right}", bounded.matmul, left, right)


def einsum(g, x):
    need(x.ndim)
    x, own = numeric(g, x), "ijklm"[: x.ndim]
    shared, new = g.sample(own, g.randint(1, x.ndim)), list("pq"[: g.randint(0, 2)])
    sizes = dict(zip(own, x.shape)) | {label: g.any_size() for label in new}
    other = g.sample(shared + new, len(shared + new))
    kept = [label for label in sizes if label not in shared or g.chance(0.3)]
    g.shuffle(kept)
    need(max(map(math.prod, zip(*map(g.at_each_size, sizes.values())))) < 20 * MOST_ELEMENTS)
    y, subscripts = (
        g.operand([sizes[label] for label in other], x.dtype),
        f"{own},{''.join(other)}->{''.join(kept)}",
    )
    count = math.prod(x.longest(own.index(label)) for label in shared if label not in kept)

    def meaning(x, y):
        return bounded.bilinear(lambda x, y: np.einsum(subscripts, x, y), x, y, count=count)

    return g.step(f"gc.einsum('{subscripts}', {x}, {y})", meaning, x, y)


def attention_operands(g, x):
    """Masked keys may be skipped whatever they hold, so these are finite."""
    need(x.ndim > 1 and x.is_moderate)
    q, keys = floating(g, x), g.choice([x.shape[-2], g.any_size()])
    batch = g.broadcasting_to(q.shape[:-2])
    k = g.operand([*batch, keys, q.shape[-1]], q.dtype, finite=True)
    v = g.operand([*batch, keys, g.choice([q.shape[-1], g.any_size()])], q.dtype, finite=True)
    scores = [*q.shape[:-1], keys]
    need(max(map(math.prod, zip(*map(g.at_each_size, scores)))) <= MOST_ELEMENTS)
    kind = g.choice([None, BOOL, q.dtype])
    return q, k, v, None if kind is None else g.operand(g.broadcasting_to(scores), kind, finite=True)


def masked(scores, mask):
    if mask.dtype == BOOL:
        return bounded.where(mask.value, scores, exact(np.array(-np.inf, scores.dtype)))
    return pointwise(np.add, scores, mask)


def attention(g, x):
    q, k, v, mask = attention_operands(g, x)
    if k.ndim > 2 and k.shape[-3] in (4, 8, 16) and g.chance(0.7):
        return attend(g, q, g.move(f"{k}[..., ::2, :, :]", k), g.move(f"{v}[..., ::2, :, :]", v), mask, 2)
    return attend(g, q, k, v, mask, 1)


def attend(g, q, k, v, mask, copies):
    """`copies` query heads share each head of `k` and `v`."""
    causal, scale, stored = g.chance(0.4), g.choice([None, 0.5]), q.dtype

    def meaning(q, k, v, *masks):
        if copies > 1:
            k, v = (side.moved(lambda heads: np.repeat(heads, copies, -3)) for side in (k, v))
        factor = scale or max(q.value.shape[-1], 1) ** -0.5
        scores = pointwise(lambda x: x * factor, bounded.matmul(q, k.moved(np.matrix_transpose)), ulps=4)
        queries, keys = scores.value.shape[-2:]
        for mask in [*masks, *[exact(np.tri(queries, keys, keys - queries, dtype=bool))] * causal]:
            scores = masked(scores, mask)
        sees_nothing = (scores.wide == -np.inf).all(-1, keepdims=True)
        weights = bounded.where(sees_nothing, exact(np.zeros((), q.dtype)), bounded.softmax(scores, (-1,)))
        if g.has_tensor_cores and stored.itemsize == 2:  # they take the weights in 16 bits
            info = ml_dtypes.finfo(stored)
            rounding = weights.magnitude * float(info.eps) + float(info.smallest_subnormal)
            weights = weights._replace(slack=weights.slack + rounding)
        return bounded.matmul(weights, v)

    source = f"gc.attention({q}, {k}, {v}, {mask}, causal={causal}, scale={scale})"
    return g.step(source, in_working_precision(meaning), q, k, v, *filter(None, [mask]))


def written_attention(g, x):
    q, k, v, mask = attention_operands(g, x)
    keys = swapped(g, k)
    scores = g.step(f"{q} @ {keys}", bounded.matmul, q, keys)
    scores = g.step(f"{scores} * 0.375", lambda x: pointwise(lambda x: x * 0.375, x), scores)
    if g.chance(0.2):
        scores = g.step(f"gc.tanh({scores})", lambda x: pointwise(np.tanh, x, ulps=8), scores)
    if mask:
        source = f"gc.where({mask}, {scores}, -inf)" if mask.dtype == BOOL else f"{scores} + {mask}"
        scores = g.step(source, masked, scores, mask)
    last = (scores.ndim - 1,)
    weights = written_softmax(g, scores, last) if g.chance(0.3) else softmax(g, scores, last, "softmax")
    return g.step(f"{weights} @ {v}", bounded.matmul, weights, v)


def images(g, x, rank):
    """`x` as `[n, channels, space...]`."""
    need(2 <= x.ndim <= rank + 2)
    x = floating(g, x)
    return x if x.ndim == rank + 2 else g.move(f"{x}[{'None, ' * (rank + 2 - x.ndim)}]", x)


def windows(x, taps, stride, padding, dilation, fill=0):
    """`[n, channels, positions..., taps...]`."""
    space, reach = tuple(range(2, x.ndim)), (taps - 1) * dilation + 1
    need(all(x.shape[axis] + 2 * padding >= reach for axis in space))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(space), constant_values=fill)
    steps = [slice(None, None, step) for step in (stride, dilation) for _ in space]
    return sliding_window_view(padded, [reach] * len(space), space)[:, :, *steps]


def convolve(g, x):
    rank = g.choice([1, 2, 2])
    x = images(g, x, rank)
    channels = x.shape[1]
    groups = g.choice(
        [n for n in (1, 1, 2, channels) if isinstance(channels, int) and n and channels % n == 0] or [1]
    )
    taps, filters = g.randint(1, 3), groups * g.choice([1, 2, 5])
    options = g.randint(1, 2), g.randint(0, 2), g.randint(1, 2)
    depth = channels // groups if groups > 1 else channels
    weight = g.operand([filters, depth, *[taps] * rank], x.dtype, finite=True)
    return convolution(g, x, weight, options, groups)


def convolution(g, x, weight, options, groups):
    rank, taps = x.ndim - 2, weight.shape[-1]
    subscripts = "nchi,fci->nfh" if rank == 1 else "nchwij,fcij->nfhw"

    def correlate(x, weight):
        parts = zip(np.split(windows(x, taps, *options), groups, 1), np.split(weight, groups))
        return np.concatenate([np.einsum(subscripts, *part, optimize=True) for part in parts], 1)

    source = f"gc.conv{rank}d({x}, {weight}, None, {', '.join(map(str, options))}, {groups})"
    count = weight.longest(1) * taps**rank
    return g.step(source, lambda x, weight: bounded.bilinear(correlate, x, weight, count=count), x, weight)


def convolve_transposed(g, x):
    x, taps, stride = images(g, x, 2), g.randint(1, 3), g.randint(1, 2)
    weight = g.operand([x.shape[1], g.randint(1, 3), taps, taps], x.dtype, finite=True)
    return transposed_convolution(g, x, weight, (stride, 0, 0, 1, 1))


def transposed_convolution(g, x, weight, options):
    (stride, padding, extra, groups, dilation), taps = options, weight.shape[-1]
    reach = (taps - 1) * dilation + extra
    need(x.is_moderate and all(x.shortest(axis) for axis in (2, 3)))
    need(all((x.shortest(axis) - 1) * stride + reach >= 2 * padding for axis in (2, 3)))

    def spread(x, weight):
        rows, columns = ((size - 1) * stride + 1 for size in x.shape[2:])
        result = np.zeros((len(x), weight.shape[1] * groups, rows + reach, columns + reach))
        for i, j in np.ndindex(taps, taps):
            pairs = zip(np.split(x, groups, 1), np.split(weight[:, :, i, j], groups))
            part = np.concatenate([np.einsum("nchw,cf->nfhw", *pair, optimize=True) for pair in pairs], 1)
            result[:, :, i * dilation :, j * dilation :][:, :, :rows:stride, :columns:stride] += part
        return result[:, :, padding : -padding or None, padding : -padding or None]

    source = f"gc.conv_transpose2d({x}, {weight}, None, {', '.join(map(str, options))})"
    count = x.longest(1) * taps**2
    return g.step(source, lambda x, weight: bounded.bilinear(spread, x, weight, count=count), x, weight)


def pool(g, x):
    x, taps, stride, padding = images(g, x, 2), g.randint(2, 3), g.randint(1, 3), g.randint(0, 1)
    need(x.shortest(2) and x.shortest(3))

    def largest(x):
        parts = bounded.Bounded(
            windows(x.value, taps, stride, padding, 1, -np.inf), windows(x.slack, taps, stride, padding, 1)
        )
        return bounded.extreme(np.max, parts, (4, 5), keepdims=False)

    def average(x):
        return bounded.mean(x.moved(lambda x: windows(x, taps, stride, padding, 1)), (4, 5), keepdims=False)

    name, meaning = g.choice([("max", largest), ("avg", average)])
    return g.step(f"gc.{name}_pool2d({x}, {taps}, {stride}, {padding})", in_working_precision(meaning), x)


STEPS = {
    reduce: 9, arg_extreme: 1.5, cumsum: 1.5, softmax: 2, written_softmax: 1, norm: 2, matmul: 7, einsum: 2,
    attention: 3, written_attention: 2, convolve: 2.5, convolve_transposed: 1, pool: 1.5,
    reduce_merged: 3,
}  # fmt: skip
