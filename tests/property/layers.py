"""Openings for a graph, in the shapes of real models: those that get whole tiles and kernels of their own."""

import numpy as np

from tests.property import bounded
from tests.property.bounded import exact, pointwise
from tests.property.builder import BOOL, DIMS, FLOAT32, FLOATS, need, written
from tests.property.folding_steps import attend, convolution, pool, swapped, transposed_convolution
from tests.property.moving_steps import concat, cut, flip, pad, stack, triangle, write

UINT8 = np.dtype("uint8")


def float_dtype(g):
    return g.choice([FLOAT32] * 5 + FLOATS)


def weights(g, shape, dtype):
    return g.leaf(shape, dtype, finite=True, weight=0.85)


def with_bias(g, x, shape):
    if g.chance(0.5):
        return x
    bias = weights(g, shape, x.dtype)
    return g.step(f"{x} + {bias}", lambda *operands: pointwise(np.add, *operands), x, bias)


def convolutions(g):
    """One or two layers: dense, grouped or depthwise."""
    sides = [g.choice([4, 7, 8, 14, 16, 19, 28, "b"]) for _ in range(2)]
    x = g.leaf([g.choice([1, 1, 2, "a"]), g.choice([3, 8, 16, 24, 32, 64]), *sides], float_dtype(g), weight=0)
    for _ in range(g.randint(1, 2)):
        channels, taps = x.shape[1], g.choice([1, 1, 3, 3, 3, 5, 7])
        groups = g.choice([1, 1, 1, 1, channels, channels, 2 - channels % 2])
        filters = channels * g.choice([1, 1, 2]) if groups == channels else g.choice([16, 32, 40, 64, 96])
        options = g.choice([1, 1, 2]), g.choice([taps // 2, taps // 2, 0]), g.choice([1, 1, 1, 2])
        weight = weights(g, [filters, channels // groups, taps, taps], x.dtype)
        x = with_bias(g, convolution(g, x, weight, options, groups), [filters, 1, 1])
        if g.chance(0.5):
            x = g.step(f"gc.relu({x})", lambda x: pointwise(lambda x: np.maximum(x, 0), x), x)
    return x


def upsampling(g):
    """A transposed convolution, whose planes may be wide enough for a pool's strips."""
    sides = g.choice([3, 5, 12, "b"]), g.choice([4, 9, 21, 40, "c"])
    x = g.leaf([g.choice([1, 2, "a"]), g.choice([4, 16, 48]), *sides], float_dtype(g), weight=0)
    taps, stride, groups = g.randint(2, 5), g.choice([1, 2, 2, 3]), g.choice([1, 1, 2, 4])
    weight = weights(g, [x.shape[1], g.choice([1, 3, 8, 20]), taps, taps], x.dtype)
    options = stride, g.choice([0, 1, taps // 2]), g.randrange(stride), groups, g.choice([1, 1, 2])
    x = transposed_convolution(g, x, weight, options)
    return pool(g, x) if g.chance(0.4) else x


def long_rows(g):
    """Joined and cut, in runs that are copied whole."""
    x = g.leaf([g.choice([1, 2, 3]), g.choice([1, 4, "a"]), g.choice([700, 1500, 2601])], g.usual_dtype)
    for step in g.choices([concat, cut, flip, pad, stack, triangle, write], k=g.randint(1, 3)):
        x = step(g, x)
    return x


def few_rows(g, depth):
    shape = g.choice([[], [1], [1], [1, 1], [2], [4], ["a"], ["a"], [1, "b"], ["a", 1], [40]])
    return g.leaf([*shape, depth], float_dtype(g), weight=0)


def projection(g):
    """A product with few rows, as in decoding."""
    depth, width = (g.choice([1, 16, 37, 64, 96, 128, 300, 576]) for _ in range(2))
    x = few_rows(g, depth)
    stored = g.choice([x.dtype, x.dtype, g.choice(FLOATS)])
    transposed = g.chance(0.6)
    right = weights(g, [width, depth] if transposed else [depth, width], stored)
    if stored != x.dtype:
        right = g.step(f"{right}.astype('{x.dtype}')", lambda right: bounded.cast(right, x.dtype), right)
    right = swapped(g, right) if transposed else right
    return with_bias(g, g.step(f"{x} @ {right}", bounded.matmul, x, right), [width])


def quantized_projection(g):
    bits, group, groups = g.choice([4, 8]), g.choice([2, 16, 32, 32, 64, 128]), g.choice([1, 2, 3, 9])
    depth, width = groups * group - g.choice([0, 0, 0, 1]), g.choice([1, 5, 16, 48, 64, 100, 200])
    x = few_rows(g, depth)

    def codes_below(top, shape):
        return g.leaf(
            shape, UINT8, draw=lambda _, sizes: g.data.integers(top, size=sizes, dtype=UINT8), weight=0.9
        )

    codes = codes_below(256, [width, groups * group * bits // 8])
    scales = weights(g, [width, groups], g.choice([FLOAT32, *FLOATS[2:]]))
    zeros = [codes_below(2**bits, [width, groups])] if g.chance(0.5) else []

    def meaning(codes, scales, *zeros):
        numbers = codes.value if bits == 8 else np.stack([codes.value & 15, codes.value >> 4], -1)
        zero = zeros[0].wide[..., None] if zeros else 2 ** (bits - 1)
        values = (numbers.reshape(width, groups, group).astype(float) - zero) * scales.wide[..., None]
        # A kernel may scale the codes' sum and the zeros' apart.
        slack = np.repeat(scales.magnitude, group, -1) * 2**bits * float(np.finfo(FLOAT32).eps)
        return bounded.rounded(values.reshape(width, -1)[:, :depth], slack[:, :depth], x.dtype)

    parts = [codes, scales, *zeros]
    source = f"dequantize(*{written(parts)}, bits={bits}, size={depth}, dtype='{x.dtype}')"
    right = swapped(g, g.step(source, meaning, *parts))
    return with_bias(g, g.step(f"{x} @ {right}", bounded.matmul, x, right), [width])


def cached_attention(g):
    """A few queries, whose keys and values are appended to a cache of which a part is in use."""
    dtype, width, past = float_dtype(g), g.choice([8, 24, 32, 64, 64, 128]), g.choice(DIMS)
    batch, heads, copies = g.choice([[], [1], [2]]), g.choice([1, 2, 3]), g.choice([1, 2, 3, 4])
    queries = g.choice([1, 1, 1, 2, "a"])
    stop = f"{past} + {queries}"
    room = max(g.at_each_size(stop)) + g.choice([0, 5])
    need(room)
    sides = []
    for _ in range(2):
        cache = weights(g, [*batch, heads, room, width], dtype)
        new = g.leaf([*batch, heads, queries, width], dtype, finite=True, weight=0)
        runs = [exact(run.value.copy()) for run in cache.runs]
        for run, rows, at in zip(runs, new.runs, g.at_each_size(f"gc.s_[..., {past}:{stop}, :]")):
            run.value[at] = rows.value
        appended = g.add(f"{cache}.at[..., {past}:{stop}, :].set({new})", runs, [cache, new])
        sides.append((cache, appended, g.move(f"{appended}[..., :{stop}, :]", appended)))
    q = g.leaf([*batch, heads * copies, queries, width], dtype, finite=True, weight=0)
    kind = g.choice([None, None, BOOL, dtype])
    mask = None if kind is None else g.leaf([stop], kind, finite=True)
    result = attend(g, q, sides[0][2], sides[1][2], mask, copies)
    if g.chance(0.7):
        g.updates |= {cache: appended for cache, appended, _ in sides}
    return result


LAYERS = {
    convolutions: 3, projection: 2, quantized_projection: 2, cached_attention: 2, upsampling: 1, long_rows: 1,
}  # fmt: skip
