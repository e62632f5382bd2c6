"""Ordinary ops, with their attributes, dtypes and shapes drawn from a seed.

An op is an expression that graphc and PyTorch both evaluate: `F` is `nn.functional`, and `lib` the library.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Draw:
    text: str
    shapes: dict[str, Shape]  # `w` and `b` are weights, and `ids` name rows of `w` or columns of `x`
    dtype: str = "float32"
    has_gradient: bool = True
    is_backward: bool = False

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in self.shapes.items())
        return f"{'gradient of ' * self.is_backward}{self.text}; {self.dtype} {shapes}"


KINDS: dict[str, Callable[[Random], Draw]] = {}


def _kind(draw: Callable[[Random], Draw]) -> Callable[[Random], Draw]:
    KINDS[draw.__name__] = draw
    return draw


def _size(rng: Random, low: float, high: float) -> int:
    """As often round as not."""
    size = math.exp(rng.uniform(math.log(low), math.log(max(high, low))))
    return max(int(low), 2 ** round(math.log2(size)) if rng.random() < 0.5 else round(size), 1)


def _shape(rng: Random, rank: int | None = None, most: float = 4e6) -> Shape:
    total, sizes = _size(rng, most / 40, most), []
    for left in range(rank or rng.randint(1, 4), 1, -1):
        sizes.append(_size(rng, 2, min(total ** (1.4 / left), total / 8)))
        total //= sizes[-1]
    return (*sizes, max(total, 2))


def _dtype(rng: Random) -> str:
    return rng.choices(["float32", "float64", "bfloat16", "float16"], [14, 3, 2, 1])[0]


def _image(rng: Random, rank: int, channels: int, elements: float, least: int) -> Shape:
    batch = rng.choice([1, 1, 2, 4, 8])
    side = (elements / batch / channels) ** (1 / rank)
    return (batch, channels, *(max(round(side * rng.uniform(0.7, 1.4)), least) for _ in range(rank)))


@_kind
def unary(rng: Random) -> Draw:
    names = "exp expm1 tanh sigmoid erf sin cos tan atan sinh abs floor".split()  # noqa: SIM905
    activations = "relu gelu silu softplus mish elu hardswish leaky_relu".split()  # noqa: SIM905
    positive = [
        "lib.log(abs(x))",
        "lib.log1p(abs(x))",
        "lib.sqrt(abs(x))",
        "lib.rsqrt(abs(x))",
        "abs(x) ** 1.7",
    ]
    text = rng.choice([*(f"lib.{x}(x)" for x in names), *(f"F.{x}(x)" for x in activations), *positive])
    return Draw(text, {"x": _shape(rng)}, _dtype(rng), "floor" not in text)


@_kind
def binary(rng: Random) -> Draw:
    shape = _shape(rng)
    other = tuple(1 if rng.random() < 0.3 else size for size in shape)
    texts = ["x + y", "x * y", "x / y", "lib.maximum(x, y)", "abs(x) ** y", "lib.where(x > y, x, y)", "x % y"]
    return Draw(text := rng.choice(texts), {"x": shape, "y": other}, _dtype(rng), "%" not in text)


@_kind
def reduction(rng: Random) -> Draw:
    shape = _shape(rng)
    axis = rng.randrange(len(shape))
    axes = tuple(sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape)))))
    texts = [f"x.sum({axes})", f"x.mean({axes})", f"lib.amax(x, {axes})", f"lib.logsumexp(x, {axes})"]
    texts += [f"lib.var(x, {axes}, correction=1)", f"x.argmax({axis})", f"x.cumsum({axis})"]
    return Draw(text := rng.choice(texts), {"x": shape}, _dtype(rng), "argmax" not in text)


@_kind
def normalisation(rng: Random) -> Draw:
    if rng.random() < 0.35:
        shape = _shape(rng, rng.randint(2, 3))
        return Draw(
            f"F.{rng.choice(['softmax', 'log_softmax'])}(x, {rng.choice([-1, -1, 0, 1])})",
            {"x": shape},
            _dtype(rng),
        )
    if rng.random() < 0.5:
        shape = (_size(rng, 32, 4096), width := _size(rng, 32, 2048))
        if rng.random() < 0.5:
            return Draw(f"F.rms_norm(x, ({width},), w, 1e-5)", {"x": shape, "w": (width,)}, _dtype(rng))
        return Draw(
            f"F.layer_norm(x, ({width},), w, b)", {"x": shape, "w": (width,), "b": (width,)}, _dtype(rng)
        )
    channels = 8 * _size(rng, 1, 32)
    shapes = {"x": _image(rng, 2, channels, _size(rng, 1e5, 4e6), 4), "w": (channels,), "b": (channels,)}
    texts = [
        "F.group_norm(x, 8, w, b)",
        "F.batch_norm(x, None, None, w, b, True)",
        "F.instance_norm(x, None, None, w, b)",
    ]
    return Draw(rng.choice(texts), shapes)


@_kind
def product(rng: Random) -> Draw:
    m, n, k = _size(rng, 1, 2048), _size(rng, 16, 2048), _size(rng, 16, 2048)
    dtype = rng.choice(["float32"] * 5 + ["float64"])
    if rng.random() < 0.4:
        return Draw("F.linear(x, w, b)", {"x": (m, k), "w": (n, k), "b": (n,)}, dtype)
    batch = (_size(rng, 2, min(1e9 / (m * n * k), 256)),) if m * n * k < 2e7 else ()
    text, *shapes = rng.choice(
        [("x @ y", (m, k), (k, n)), ("x @ y.mT", (m, k), (n, k)), ("x.mT @ y", (k, m), (k, n))]
    )
    return Draw(text, {name: batch + shape for name, shape in zip("xy", shapes)}, dtype)


def _convolution(rng: Random, is_transposed: bool) -> Draw:
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 4, 0])
    inputs, outputs = (4 * _size(rng, 1, 64 if rank < 3 else 16) for _ in range(2))
    if not groups:
        groups = outputs = inputs
    elif groups == 1 and not is_transposed and rng.random() < 0.15:
        inputs = 3
    taps = rng.choice([1, 2, 3, 3, 3, 4, 5, 7] if rank < 3 else [1, 2, 3, 3, 5])
    stride, dilation = rng.choice([1, 2, 2] if is_transposed else [1, 1, 2]), rng.choice([1, 1, 1, 1, 2, 3])
    elements = min(
        _size(rng, 5e7, 1e9) / (outputs // groups * taps**rank), 1e6, 2e6 * inputs / outputs / stride**rank
    )
    weight = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    shapes = {
        "x": _image(rng, rank, inputs, elements, dilation * taps),
        "w": weight + (taps,) * rank,
        "b": (outputs,),
    }
    options = f"stride={stride}, padding={rng.choice([0, taps // 2])}, dilation={dilation}, groups={groups}"
    return Draw(f"F.conv{'_transpose' * is_transposed}{rank}d(x, w, b, {options})", shapes)


@_kind
def convolution(rng: Random) -> Draw:
    return _convolution(rng, False)


@_kind
def transposed(rng: Random) -> Draw:
    return _convolution(rng, True)


@_kind
def pool(rng: Random) -> Draw:
    rank, kind = rng.choice([1, 2, 2, 2, 3]), rng.choice(["max", "avg"])
    taps = rng.choice([2, 2, 3, 3, 5, 9, 13] if rank < 3 else [2, 3])
    shapes = {"x": _image(rng, rank, _size(rng, 8, 256), _size(rng, 1e5, 2e6), taps + 3)}
    if rng.random() < 0.2:
        return Draw(f"F.adaptive_{kind}_pool{rank}d(x, {rng.choice([1, 1, 4, 7])})", shapes)
    return Draw(
        f"F.{kind}_pool{rank}d(x, {taps}, {rng.choice([1, 2, taps])}, {rng.choice([0, taps // 2])})", shapes
    )


@_kind
def resizing(rng: Random) -> Draw:
    shapes = {"x": _image(rng, 2, _size(rng, 3, 128), _size(rng, 5e4, 1e6), 8)}
    mode = rng.choice(["nearest", "bilinear", "bicubic"])
    return Draw(f"F.interpolate(x, scale_factor={rng.choice([2, 2, 0.5, 1.5])}, mode='{mode}')", shapes)


@_kind
def order(rng: Random) -> Draw:
    shape, dtype = _shape(rng, rng.randint(1, 2), 1e6), rng.choice(["float32"] * 4 + ["float64"])
    axis = rng.choice([-1, -1, -1, 0])
    texts = [f"lib.sort(x, {axis})", f"lib.topk(x, {_size(rng, 1, min(shape[axis] / 2, 100))}, {axis})[0]"]
    return Draw(rng.choice(texts), {"x": shape}, dtype)


@_kind
def movement(rng: Random) -> Draw:
    shape = _shape(rng, rng.randint(2, 4))
    axes, axis = tuple(rng.sample(range(len(shape)), len(shape))), rng.randrange(len(shape))
    texts = [
        f"lib.copy(x.permute{axes})",
        f"lib.flip(x, ({axis},))",
        f"lib.roll(x, 3, {axis})",
        "F.pad(x, (1, 2, 2, 1))",
    ]
    texts += [
        f"lib.concat([x, x], {axis})",
        f"lib.stack([x, x], {axis})",
        "lib.copy(x[..., ::2])",
        "lib.tril(x)",
    ]
    return Draw(rng.choice(texts), {"x": shape}, _dtype(rng))


@_kind
def indexing(rng: Random) -> Draw:
    rows, width, count = _size(rng, 100, 30000), _size(rng, 16, 512), _size(rng, 256, 8192)
    if rng.random() < 0.5:
        return Draw("F.embedding(ids, w)", {"ids": (count,), "w": (rows, width)})
    return Draw("F.cross_entropy(x, ids)", {"x": (count // 8, rows // 2), "ids": (count // 8,)})


@_kind
def attention(rng: Random) -> Draw:
    tokens, width = _size(rng, 16, 1024), rng.choice([32, 64, 64, 128])
    shape = (rng.choice([1, 2]), max(min(int(3e8 / tokens**2 / width), 12), 1), tokens, width)
    return Draw(
        f"F.scaled_dot_product_attention(x, y, z, is_causal={rng.random() < 0.5})",
        dict.fromkeys("xyz", shape),
    )
