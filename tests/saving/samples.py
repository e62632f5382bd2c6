"""Small programs that between them hold every op of the format.

`python -m tests.saving.samples FOLDER` writes those of the fixture of that name, with their results.
A fixture that has been released is never written again: a new op gets a new one.
"""

import sys
from pathlib import Path

import numpy as np

import graphc as gc
from graphc.tensors.blocks import decode_blocks
from graphc.tensors.cumulative import cummax, cummin
from graphc.tensors.encodings import NARROW_DTYPES, as_narrow
from graphc.tensors.quantized import dequantize, round_to_bytes


def data(*shape, dtype="float32"):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(dtype)


def elements(x, ids):
    y, k = x - 1, ids.astype("int32") + 5
    of_floats = [gc.exp, gc.expm1, gc.log, gc.log1p, gc.sin, gc.cos, gc.tanh, gc.erf, gc.sigmoid, gc.sqrt]
    of_floats += [gc.rsqrt, gc.sign, gc.relu, gc.silu, gc.gelu, gc.floor, gc.ceil, gc.round, gc.stop_gradient]
    return [
        sum(function(x) * weight for weight, function in enumerate(of_floats, 1)),
        gc.gelu(y, "tanh")
        + abs(-y) / x
        + x**y
        + gc.clip(y, 0, 0.5)
        + gc.maximum(y, 0.2) * gc.minimum(y, 0.3),
        (~k & 7 | k << 2) ^ (k >> 1) + k // 3 - k % 4,
        gc.where((x < 1) | (x <= y) | gc.isnan(x) | gc.isinf(x), (x == y), (x != y)),
        x.bitcast("int32"),
    ]


def views(x, ids):
    n, table = x.shape[0], gc.tensor(data(9, 4))
    return [
        gc.concat([x[::-2], x.T.reshape(n, 4)[1:]])[:, 1:3],
        (table[:n] + x) / n,
        x.at[1 : n // 2 + 1, ::2].set(gc.tensor(data(2))) + gc.ones_like(x),
        gc.tensor(data(12)).reshape(3, 4)[1:, ::-1].at[0].set(2.0),
    ]


def indexing(x, ids):
    table = gc.tensor(data(9, 4))
    return [
        table[ids],
        table.at[ids].add(x),
        x.argsort(),
        x.cumsum(0),
        x @ table.T,
        gc.arange(x.shape[0] % 3),
    ]


def folds(x, ids):
    functions = [gc.sum, gc.prod, gc.max, gc.min, gc.mean, gc.std, gc.logsumexp, gc.argmax, gc.argmin]
    return [
        sum(function(x, 1) * weight for weight, function in enumerate(functions, 1)),
        x.var(0, correction=1),
        (x > 1).any(1) ^ (x > 1).all(1),
        x.softmax(0) + x.log_softmax(1),
    ]


def layers(x, ids):
    weight, codes = gc.tensor(data(4)), gc.tensor(np.arange(6, dtype="uint8").reshape(3, 2) * 41)
    return [
        gc.layer_norm(x, weight, weight) + gc.rms_norm(x),
        x @ dequantize(codes, data(3, 2, dtype="float16"), data(3, 2), bits=4).T,
        gc.conv1d(x.T, data(2, 4, 2), stride=2, dilation=2),
        gc.max_pool2d(gc.tensor(data(1, 4, 5)), 2),
    ]


def attention(x, ids):
    y = gc.attention(x, gc.tensor(data(6, 4)), gc.tensor(data(6, 3)), mask=data(6) > 0.8, causal=True)
    return [y, gc.grad((y * y).sum(), x)]


def state(x, ids):
    return [gc.nn.BatchNorm1d(4)(x) + gc.random.uniform(x.shape)]


def scans(x, ids):
    weight, table = gc.tensor(data(4, 4) / 8), gc.tensor(data(9, 4))

    def step(state, row):
        state = gc.tanh(state @ weight + row[0] - table[row[1]])
        return state, state[:2]

    last, stacked = gc.scan(step, gc.zeros(4), (x, ids), reverse=True)
    return [last, stacked, gc.grad(last.sum() + stacked.sum(), weight)]


def branches(x, ids):
    def halved(total):
        return gc.while_loop(lambda y: y.sum() > 1, lambda y: y / 2, total, max_steps=9)

    def step(total, row):
        return gc.cond(row[0] > 1, halved, lambda y: y + x[3], total + row), None

    y = gc.scan(step, gc.zeros(4), x)[0]
    return [y, gc.grad(y.sum(), x)]


def rounds_with_state(x, ids):
    norm = gc.nn.BatchNorm1d(4)
    return [gc.scan(lambda y, _: (norm(y) + gc.random.uniform(x.shape), None), x, length=3)[0]]


def sizes_from_data(x, ids):
    rows = x[ids > 1]
    fewer = rows[: (rows[:, 0] > 1).sum()]
    total, sums = gc.scan(lambda y, row: (y + row, (row * y)[row > 1].sum()), gc.ones(4), rows)
    again = gc.cond(total[0] > 0, lambda: x[ids > 1].sum(0), lambda: total)
    return [rows, fewer[::2], sums, again, gc.grad(sums.sum() + fewer.sum(), x)]


def complex_values(x, ids):
    z = gc.fft.fft(gc.complex(x, x[::-1]) * gc.tensor(data(4) + 1j, "complex64") + 2j)
    return [z, z.real - z.imag, gc.fft.rfft(gc.tensor(data(128)) + x[0, 0])]


def blocks(x, ids):
    stored = np.arange(3 * 18, dtype="uint8").reshape(3, 18) * 37
    stored[:, 1] = 48  # the high byte of each scale
    return [round_to_bytes(gc.tile(x, (1, 8))) @ decode_blocks(stored, "Q4_0").T]


def host_calls(x, ids):
    return [gc.debug.check_nans(gc.linalg.inv(x.T @ x + 9 * gc.eye(4)))]


def encodings(x, ids):
    return [as_narrow((ids % 8).astype("uint8"), NARROW_DTYPES["int4"]) + 1]


def running_folds(x, ids):
    return [x.cumprod(0), *cummax(x, 1), *cummin(ids, 0)]


OF_FIXTURE = {
    "program_v1": [elements, views, indexing, folds, layers, attention, state],
    "program_v2": [scans, branches, rounds_with_state, sizes_from_data],
    "program_v2_more_ops": [complex_values, blocks, host_calls, encodings],
    "program_v2_running": [running_folds],
}
SAMPLES = [sample for own in OF_FIXTURE.values() for sample in own]


def compiled(*samples, device="reference"):
    x, ids = gc.input("x", ("n", 4)), gc.input("ids", ("n",), "int64")
    total = gc.tensor(data(4))
    outputs = {sample.__name__: sample(x, ids) for sample in samples} | {"total": [total + ids.sum()]}
    return gc.compile(outputs, device, updates={total: total + x.sum(0)})


def values(n=5):
    return {"x": data(n, 4), "ids": np.arange(n) * 2 % 9 - 1}


def second_run(program):
    """The results by name, once the first run has moved the state."""
    gc.manual_seed(0)
    program(values())
    return {f"{name} {at}": y for name, ys in program(values()).items() for at, y in enumerate(ys)}


if __name__ == "__main__":
    whole = compiled(*OF_FIXTURE[Path(sys.argv[1]).name])
    whole.save(Path(sys.argv[1], "program.graphc"))
    gc.save_weights(second_run(whole), Path(sys.argv[1], "results.safetensors"))
