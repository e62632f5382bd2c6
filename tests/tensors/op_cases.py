"""The table of op cases. Each group is compiled as one program and run at each of its sizes.

A case is an expression over the operands below, with the dynamic dims `n` and `m`. NumPy evaluates the same
text, with `gc` standing for NumPy; or, after "->", its own text, which may use `F`, PyTorch's functions.
"""

from typing import NamedTuple

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *SIGNED, *UNSIGNED, *FLOATS]

# Floats lie in [-2, 2], and integers fill their dtype's range.
OPERANDS = {
    "x": ("n", "m"),
    "y": ("n", "m"),
    "positive": ("n", "m"),
    "small": ("n", "m"),  # whole numbers, with ties and zeros
    "edges": (37,),  # the limits of every dtype
    "row": ("m",),
    "row2": ("m",),
    "cube": ("n", 3, "m"),
    "w": ("m", 19),
    "square": ("m", "m"),
    "batches": (2, 1, "m", 4),
    "mask": ("n", "m"),  # always bool
    "rows": (2, 3),  # always int64: indices below n
    "columns": (3,),  # always int64: indices below m
    "picks": ("n", 2),  # always int64: indices below m
    "q": (2, 4, "n", 8),
    "k": (2, 4, "m", 8),
    "v": (2, 4, "m", 5),
    "image": (2, 4, "n", "m"),
    "filters": (6, 4, 3, 2),
    "transposed": (4, 3, 3, 2),
    "bias": (6,),
}


class Case(NamedTuple):
    dtype: str
    source: str
    reference: str

    def __str__(self):
        return f"{self.dtype}: {self.source}"


class Group(NamedTuple):
    sizes: list[tuple[int, int]]
    cases: list[Case]


def cases(dtypes, *lines):
    sides = [[side.strip() for side in line.split(" -> ")] for line in lines]
    return [Case(dtype, parts[0], parts[-1]) for dtype in dtypes for parts in sides]


# fmt: off
MATHS = [
    *cases(
        ["float32", "float64"],
        "gc.exp(x)", "gc.expm1(x / 1024)", "gc.log(positive)", "gc.log1p(positive / 1024)",
        "gc.sqrt(positive)", "gc.sin(x * 32)", "gc.cos(x * 32)", "gc.tanh(x)", "gc.erf(x) -> F.erf(x)",
        "gc.sigmoid(x) -> F.sigmoid(x)", "gc.rsqrt(positive) -> positive ** -0.5", "gc.pow(positive, y)",
        "gc.floor(edges)", "gc.ceil(edges)", "gc.round(edges)", "x // y", "x % y",
    ),
    *cases(
        FLOATS,
        "x + y", "x * y", "x / y", "gc.maximum(edges, edges[::-1])", "gc.gelu(x) -> F.gelu(x)",
        "gc.where(x < y, -x, abs(y))",
    ),
    *cases(["float16", "bfloat16"], "gc.exp(x)", "gc.sqrt(positive)", "gc.round(x * 4)", "x - 0.125"),
    *cases(
        ["float32"],
        "x - y", "+x", "2 - x", "3 / positive", "2 ** x", "x ** 2", "x ** -1", "positive ** 0.5",
        "x ** small", "7 // positive", "7 % x", "divmod(x, y)[1]", "x * row", "x - x[:, :1]", "x * n + m",
        "x / (n * m)", "gc.ones(1, 'float32') - x", "np.float32([1.5]) * x", "np.float32(3) - x",
        "gc.sign(edges)", "gc.abs(edges)", "gc.isnan(edges)", "gc.isinf(edges)", "gc.isfinite(edges)",
        "gc.minimum(edges, edges[::-1])", "edges <= edges[::-1]", "edges != edges", "small == 1", "x > y",
        "small >= 0", "gc.round(x, 1)", "gc.clip(x, -1, 0.5)", "gc.clip(x, None, y)", "x.clip(0)",
        "x[-1:] * y",
        "gc.where(mask, x, 0)", "gc.where(small, 1.0, row)", "x.masked_fill(mask, 9) -> np.where(mask, 9, x)",
        "gc.relu(edges) -> np.maximum(edges, 0)", "gc.silu(x) -> F.silu(x)", "gc.stop_gradient(x) -> x",
        "gc.gelu(x, approximate='tanh') -> F.gelu(x, approximate='tanh')",
    ),
]

INTEGERS = [
    *cases(
        SIGNED + UNSIGNED,
        "x * y + x", "x // small", "x % small", "x >> small", "x << small", "x < y", "gc.maximum(x, y)",
    ),
    *cases(
        ["int32", "uint8"],
        "x - y", "-edges", "abs(edges)", "~x", "x & y", "x | y", "x ^ 5", "1 << small", "100 >> small",
        "x ** 3", "x ** abs(small)", "gc.sign(x)", "gc.minimum(x, y)", "gc.clip(x, 3, 100)", "x >= y",
        "x / 3", "x * 0.5", "gc.floor(x)", "gc.relu(x) -> np.maximum(x, 0)", "x + n",
    ),
    *cases(["int32", "int64", "uint64"], "edges[:, None] // edges", "edges[:, None] % edges"),
    *cases(["bool"], "x & y", "x | y", "x ^ y", "~x", "x + y", "x * y", "x == y", "x < y", "x * 3", "x / 2"),
]

CASTS = [
    *(
        case
        for source in DTYPES
        for target in DTYPES
        if source != target
        for case in cases([source], f"edges.astype('{target}') -> cast(edges, '{target}')")
    ),
    *(
        case
        for source, target in [
            ("float32", "int32"), ("float64", "uint64"), ("float16", "int16"), ("bfloat16", "uint16"),
            ("int8", "uint8"), ("int32", "float32"), ("uint16", "bfloat16"),
        ]
        for case in cases([source], f"x.bitcast('{target}') -> bits(x, '{source}', '{target}')")
    ),
]

VIEWS = [
    *cases(
        ["float32"],
        "x.T", "cube.mT", "x.reshape(m, n)", "x.T.reshape(-1)", "gc.reshape(cube, (n * 3, m))", "x.ravel()",
        "cube.flatten(1) -> cube.reshape(n, 3 * m)", "cube.transpose(2, 0, 1)", "gc.transpose(cube)",
        "gc.swapaxes(cube, 0, -1)", "gc.moveaxis(cube, 0, 2)", "gc.broadcast_to(row, (2, n, m))",
        "gc.squeeze(cube[:, :1], 1)", "gc.expand_dims(x, (0, 2))", "gc.flip(x)", "gc.flip(cube, 1)",
        "gc.pad(x, 1)", "gc.pad(x, ((0, n), (2, 1)), constant_values=7)", "gc.concat([x, y, row[None]])",
        "gc.concat([x, y[:, ::2]], axis=1)", "gc.concat([x, row], axis=None)", "gc.stack([x, y], axis=-1)",
        "gc.split(cube, 3, axis=1)[2]", "gc.split(x, [1, n], axis=1)[1]", "gc.tile(x, (2, 1, 3))",
        "gc.repeat(x, 2, axis=1)", "gc.tril(x)", "gc.triu(cube, 1)", "gc.tril(x, m - n)",
        "x[1:]", "x[:-1, 2:40]", "x[::2, ::-3]", "x[:, n:]", "x[:, -n:]", "x[:, n - 2 : n + 1]",
        "x[:, m // 2 :: -1]", "x[5:1:-2]", "x[:, :: n + 1]", "x[:, :: -n - 1]", "cube[:, 1]",
        "cube[..., -1, :]", "x[None, ..., None]", "x[:, : gc.minimum(n, 3)]",
        "x.at[1:, ::2].set(0) -> put(x, np.s_[1:, ::2], 0)",
        "x.at[::-1].add(row) -> add_at(x, np.s_[::-1], row)",
        "cube.at[:, 1].set(x) -> put(cube, np.s_[:, 1], x)",
        "gc.zeros((n, 2))", "gc.ones(m)", "gc.full((n, m), 2.5)", "gc.zeros_like(x)", "gc.ones_like(mask)",
        "gc.full_like(x, 3)", "gc.arange(n)", "gc.arange(n, m)", "gc.arange(m, -n, -3)",
        "gc.arange(0, 1, 0.3)", "gc.arange(9, 0, -n - 1)", "gc.arange(m, dtype='float32')",
        "gc.eye(n)", "gc.eye(n, m, 1)",
    ),
    *cases(["bool", "int8", "bfloat16", "uint64"], "gc.pad(gc.concat([x, y]).T[::-1], 1)"),
]

# These also run on empty axes.
FOLDS = [
    *cases(
        ["float32"],
        "gc.sum(positive)", "gc.sum(x, 0)", "x.sum(-1, keepdims=True)", "gc.sum(cube, axis=(0, 2))",
        "gc.sum(x, ())", "gc.prod(positive, 1)", "gc.mean(positive)", "x.mean(0)", "gc.var(x, 1)",
        "gc.var(x, 0, correction=1)", "gc.std(cube, (1, 2), keepdims=True)", "gc.max(cube, 1)",
        "gc.any(small, 1)", "gc.all(small)", "gc.cumsum(positive)", "gc.cumsum(x, 0)", "x.cumsum(-1)",
        "gc.logsumexp(x, 0) -> F.logsumexp(x, 0)", "gc.softmax(x) -> F.softmax(x, -1)",
        "gc.softmax(cube, axis=0) -> F.softmax(cube, 0)", "gc.log_softmax(x) -> F.log_softmax(x, -1)",
        "gc.layer_norm(x) -> F.layer_norm(x, (m,))", "gc.rms_norm(x, row) -> F.rms_norm(x, (m,), row, 1e-5)",
        "gc.layer_norm(cube, row, row2, 0.1) -> F.layer_norm(cube, (m,), row, row2, 0.1)",
        "gc.sort(x)", "gc.sort(edges)", "gc.sort(x, axis=None)", "gc.argsort(small, 0, stable=True)",
        "gc.argsort(small, descending=True) -> np.argsort(-small, stable=True)",
        "x @ w", "x.T @ y", "x @ y.T", "x @ row", "row @ w", "abs(row) @ abs(row2)", "cube @ w",
        "gc.matmul(cube, batches)", "row @ batches", "gc.einsum('ij,kj->ik', x, y)",
        "gc.einsum('ii->i', square)",
        "gc.einsum('ij,ij->i', x, y)", "gc.einsum('ijk->kj', cube)", "gc.einsum('i,j', row, row2)",
        "gc.einsum('...j,jk,kl->...l', cube, square, w)", "gc.einsum('bhqd,bhkd->bhqk', q, k)",
    ),
    *cases(
        ["float16", "bfloat16", "float64"],
        "positive.sum(1)", "x.var(0)", "positive.cumsum(1)", "x @ w", "gc.sort(x)",
        "gc.softmax(x) -> F.softmax(x, -1)", "gc.layer_norm(x, row) -> F.layer_norm(x, (m,), row)",
    ),
    *cases(["int8", "int32", "uint64"], "x @ w", "gc.argsort(x, stable=True)", "cube.min(1)"),
    *cases(["int8", "int64", "bool"], "x.sum(1)", "x.cumsum(0)", "x.prod(0)"),
    *cases(["bool"], "x @ w", "x.any(0)", "x.all(1)", "x.mean(1)", "gc.sort(x)"),
]

PICKS = [
    *cases(
        ["float32"],
        "gc.max(x)", "x.max(0)", "gc.min(x, -1, keepdims=True)", "gc.argmax(-small)", "small.argmax(0)",
        "gc.argmin(small, 1, keepdims=True)", "edges.argmin()",
        "gc.topk(small, 1)[0] -> small.max(-1, keepdims=True)",
        "gc.topk(cube, 2, axis=1)[1] -> np.argsort(-cube, 1, stable=True)[:, :2]",
        "x[0]", "x[-1, m - 1]", "x[n // 2]", "x[rows]", "x[:, columns]", "x[rows, columns]", "x[[0, -1]]",
        "cube[rows, :, columns]", "cube[rows, 1]", "cube[0, ::-1, columns]", "x[None, rows, None]",
        "x[gc.arange(n), picks[:, 0]]", "gc.take(x, rows)", "gc.take(cube, columns, axis=2)",
        "gc.take_along_axis(x, picks, 1)", "gc.pad(x, 2, 'edge')", "gc.pad(x, (1, 4), 'reflect')",
        "gc.pad(x, 3, 'symmetric')", "gc.pad(x, 2, 'wrap')",
        "x.at[-1].set(row) -> put(x, -1, row)", "x.at[rows].add(row) -> add_at(x, rows, row)",
        "x.at[:, columns].set(cube[..., 0]) -> put(x, np.s_[:, columns], cube[..., 0])",
        "cube.at[rows, 1:, columns].add(1) -> add_at(cube, np.s_[rows, 1:, columns], 1)",
    ),
    *cases(["bool", "uint8", "int64", "float16"], "x[rows]", "x.at[rows].add(row) -> add_at(x, rows, row)"),
    *cases(["bool", "int16", "uint32", "bfloat16", "float64"], "x.max(1)", "x.argmin(0)"),
]

# These also run on empty axes.
EVERYDAY = [
    *cases(
        ["float32"],
        "gc.tan(x / 2)", "gc.arcsin(x / 2)", "gc.arccos(x / 2)", "gc.arctan(x)", "gc.arctan2(x, y)",
        "gc.hypot(x, row)", "gc.sinh(x)", "gc.cosh(x)", "gc.arcsinh(x)", "gc.arccosh(positive + 1)",
        "gc.arctanh(x / 4)", "gc.deg2rad(x)", "gc.rad2deg(x)", "gc.exp2(x)", "gc.log2(positive)",
        "gc.log10(positive)", "gc.logaddexp(x, y)", "gc.logaddexp2(x, y)",
        "gc.asarray([x, y])", "gc.concatenate([x, y], axis=1)",
        "gc.linspace(-1, 2, 7)", "gc.linspace(0, 1, n)",
        "gc.linspace(row, 3, n, endpoint=False, axis=1)", "gc.linspace(-9, m, 5, dtype='int32')",
        "gc.meshgrid(row, x[:, :1], cube)[1]", "gc.meshgrid(row, x, indexing='ij', sparse=True)[0]",
        "gc.roll(x, 2)", "gc.roll(cube, (-4, n), (1, 2))", "gc.diff(x)", "gc.diff(cube, 2, 0, 1, cube)",
        "gc.median(x)", "gc.median(cube, (0, 2), keepdims=True)", "gc.median(edges)", "gc.cumprod(cube, 1)",
        "gc.searchsorted(gc.sort(edges), edges)", "gc.searchsorted(edges, x, 'right', gc.argsort(edges))",
        "x.at[1:].max(row) -> fold_at(np.maximum, x, np.s_[1:], row)",
        "x.at[x < y].multiply(2) -> np.where(x < y, x * 2, x)",
    ),
    *cases(["int32", "bool"], "gc.diff(x, axis=0)", "gc.cumprod(cube, 1)", "gc.median(x, 1)"),
]

COUNTS = [
    *cases(["int32"], "gc.bincount(abs(small).ravel(), minlength=2)"),
    *cases(["int32"], "gc.one_hot(small + 2, 6) -> np.eye(6, dtype=int)[small + 2]"),
    *cases(
        ["float32", "uint8"],
        "x.at[rows].max(row) -> fold_at(np.maximum, x, rows, row)",
        "x.at[:, columns].min(cube[..., 0]) -> fold_at(np.minimum, x, np.s_[:, columns], cube[..., 0])",
        "cube.at[rows, 1:, columns].multiply(3) -> fold_at(np.multiply, cube, np.s_[rows, 1:, columns], 3)",
    ),
    *cases(["float32"], "gc.bincount(gc.arange(m) % 3, row)"),
]

ATTENTION = [
    *cases(FLOATS, "gc.attention(q, k, v) -> F.attention(q, k, v)"),
    *cases(
        ["float32"],
        "gc.attention(q, k, v, mask) -> F.attention(q, k, v, mask)",
        "gc.attention(q, k, v, x, scale=0.7) -> F.attention(q, k, v, x, scale=0.7)",
        "gc.attention(q, k, v, causal=True) -> F.attention(q, k, v, np.tri(n, m, m - n, bool))",
        "gc.attention(q, k, v, mask, True) -> F.attention(q, k, v, mask & np.tri(n, m, m - n, bool))",
        "gc.attention(q, k[:, :2], v[:, :2]) -> F.attention(q, k[:, :2], v[:, :2], enable_gqa=True)",
        "gc.attention(q[0, 0], k[0, 0], v[0, 0]) -> F.attention(q, k, v)[0, 0]",
        "gc.softmax(q @ k.mT * 0.25 + y) @ v -> F.attention(q, k, v, y, scale=0.25)",
    ),
]


def as_in_torch(dtypes, *calls):
    return cases(dtypes, *(f"gc.{call} -> F.{call}" for call in calls))


WINDOWS = [
    *as_in_torch(FLOATS, "conv2d(image, filters, bias, padding=1)"),
    *as_in_torch(["float32", "float16"], "max_pool2d(image, 2)", "avg_pool2d(image, 3, 2, 1)"),
    *as_in_torch(
        ["float32"],
        "conv2d(image, filters, stride=(2, 1), padding=(0, 3), dilation=(1, 2))",
        "conv2d(image[0], filters[..., :1], padding='same')", "conv2d(image, filters[:, :2], bias, groups=2)",
        "conv2d(image, filters[:4, :1], padding=1, groups=4)", "conv2d(image, filters[:, :, :1, :1], bias)",
        "conv1d(image[:, :, 0], filters[..., 0], bias, stride=2, padding=2, dilation=2)",
        "conv_transpose2d(image, transposed, bias[:3])",
        "conv_transpose2d(image, transposed, bias, stride=2, padding=1, output_padding=1, groups=2)",
        "conv_transpose2d(image, transposed, stride=(3, 1), output_padding=(2, 1), dilation=2)",
        "conv3d(image[None], filters[:, :2, None], bias, stride=(2, 1, 2), padding=1)",
        "conv_transpose3d(image[:, :, None], transposed[..., None], None, (2, 3, 1), 0, (1, 2, 0))",
        "max_pool3d(image, 2, padding=1)", "avg_pool3d(image, 2, ceil_mode=True, divisor_override=3)",
        "interpolate(image, scale_factor=1.5)", "interpolate(image, (m, 5), mode='bilinear')",
        "max_pool2d(image, 3, stride=2, padding=1, ceil_mode=True)", "max_pool2d(image[0], 2, 1, dilation=2)",
        "avg_pool2d(image, 2, ceil_mode=True)", "avg_pool2d(image, 3, 2, 1, True, False)",
    ),
]
# fmt: on

FILLED = [(3, 5), (17, 33), (1, 1), (70, 2)]
GROUPS = {
    "elementwise": Group([*FILLED, (0, 4)], MATHS + INTEGERS + CASTS),
    "views_and_folds": Group([*FILLED, (0, 4), (2, 0)], VIEWS + FOLDS),
    "picks_and_attention": Group(FILLED, PICKS + ATTENTION),
    "everyday": Group([(3, 5), (8, 18), (1, 1), (0, 4), (2, 0)], EVERYDAY),
    "counts": Group(FILLED, COUNTS),
    "windows": Group([(3, 4), (8, 7), (17, 33)], WINDOWS),
}
