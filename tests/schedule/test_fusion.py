"""What shares a kernel, and how much memory a plan takes. Results are checked against the reference."""

import numpy as np
import pytest

import graphc as gc
from graphc.backends import checked
from graphc.runtime.compilation import OPTIMIZATIONS


def weight(*shape):
    return gc.Parameter(
        np.random.default_rng(sum(shape)).standard_normal(shape, "float32") / shape[-1] ** 0.5
    )


def block(x, heads=2):
    batch, seq, width = x.shape
    packed = gc.layer_norm(x, weight(width), weight(width)) @ weight(3 * width, width).T + weight(3 * width)
    q, k, v = packed.reshape(batch, seq, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    x = x + gc.attention(q, k, v).swapaxes(1, 2).reshape(x.shape) @ weight(width, width).T
    return x + gc.gelu(gc.layer_norm(x) @ weight(4 * width, width).T, "tanh") @ weight(width, 4 * width).T


def written_out_softmax(x):
    weights = gc.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def causal(x):
    return gc.tril(gc.ones((x.shape[1], x.shape[1]), "bool"))


KERNELS = {
    "a chain": (1, lambda x: gc.tanh(gc.exp(x * 2 + 1) / 3 - x)),
    "views": (1, lambda x: x.swapaxes(0, 2)[::-2].reshape(-1) + 1),
    "a shared value with two outputs": (1, lambda x: (gc.exp(x) + 1, gc.exp(x) * x)),
    "softmax": (1, gc.softmax),
    "softmax across rows": (1, lambda x: gc.softmax(x, 1)),
    "a norm of a sum, and the sum": (1, lambda x: (gc.layer_norm(x + x * x), x + x * x)),
    "two reductions of one input": (1, lambda x: x.sum(-1) / (x * x).max(-1)),
    "a product's tail": (1, lambda x: gc.gelu(x @ weight(16, 16) + weight(16)) + x),
    "a tail through views": (1, lambda x: gc.relu((x @ weight(16, 8)).swapaxes(0, 2) + 1)),
    "a product's operands": (1, lambda x: (x * 2).mT @ x.astype("float16")),
    "a convolution, after its image is padded": (
        2,
        lambda x: gc.relu(gc.conv2d(x[:, None], weight(4, 1, 3, 3), weight(4), padding=1)),
    ),
    "attention": (1, lambda x: gc.attention(x, x, x, causal=True) * 2),
    "attention written out": (1, lambda x: gc.softmax(x @ x.mT * 0.25 + x[..., :1].mT) @ x),
    "attention on matrices": (1, lambda x: gc.softmax(x[0] @ x[0].T / 4) @ x[0]),
    "attention with everything written out": (
        1,
        lambda x: written_out_softmax(gc.where(causal(x), 30 * gc.tanh(x @ x.mT / 30), -1e9)) @ x,
    ),
    "a costly value under a broadcast is stored": (2, lambda x: gc.exp(x[:, :, :1]) * x),
    "a sum read across rows is stored": (2, lambda x: x.sum(1)[:, :, None] + x.sum(1)[:, None]),
    "two transformer blocks": (14, lambda x: block(block(x))),
}


@pytest.mark.parametrize("case", KERNELS)
def test_work_shares_kernels(case, rng):
    kernels, build = KERNELS[case]
    outputs = [build(gc.input("x", ("batch", "seq", 16)))]
    program, reference = gc.compile(outputs), gc.compile(outputs, "reference", optimize=False)
    assert program.stats.kernels == kernels
    x = rng.standard_normal((3, 21, 16), "float32")
    assert gc.testing.nmse(np.array(reference(x=x)), np.array(program(x=x))) < 1e-10


def test_unoptimized_has_one_kernel_for_each_op():
    x = gc.input("x", ("n", 4))
    assert gc.compile(gc.exp((x + 1).T * 2).sum(0), optimize=False).stats.kernels == 5


@pytest.mark.parametrize("name", sorted(OPTIMIZATIONS))
def test_each_optimization_can_be_turned_off_alone(name, rng):
    y = block(gc.input("x", (1, "seq", 8)).set(rng.standard_normal((1, 5, 8))))
    assert gc.testing.nmse(y.numpy(device="reference"), gc.compile(y, disable=[name])()) < 1e-10


def test_deep_models_reuse_their_memory():
    y = block(gc.input("x", (1, "seq", 16)))
    shallow = gc.compile(block(y)).peak_memory()
    for _ in range(7):
        y = block(y)
    assert (
        gc.compile(y).peak_memory() == shallow == gc.dim("seq") * 16 * 4 * (4 + 3 + 1)
    )  # the MLP, three rows, the output


def test_a_cache_row_and_an_optimizer_step_take_no_memory():
    cache, past, row = (
        gc.tensor(np.zeros((4, 4096, 64), "float32")),
        gc.dim("past"),
        gc.input("row", (4, "n", 64)),
    )
    append = gc.compile((), updates={cache: cache.at[:, past : past + row.shape[1]].set(row)})
    assert (append.stats.kernels, append.peak_memory()) == (1, 0)

    p, m, v, g = weight(64), weight(64), gc.tensor(np.ones(64, "float32")), gc.input("g", (64,))
    new_m, new_v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    step = gc.compile((), updates={m: new_m, v: new_v, p: p - new_m / gc.sqrt(new_v)})
    assert (step.stats.kernels, step.peak_memory()) == (1, 0)


def test_a_training_step_frees_each_gradient_as_it_goes():
    def step_memory(layers):
        y, weights = (
            gc.input("x", ("n", 8)),
            [gc.Parameter(np.ones((8, 8), "float32")) for _ in range(layers)],
        )
        for w in weights:
            y = gc.relu(y @ w)
        return gc.compile((), updates=gc.optim.Adam(weights).updates(y.sum())).peak_memory(n=100_000)

    assert (
        step_memory(12) - step_memory(4) < 8 * 1.1 * 100_000 * 8 * 4
    )  # one activation a layer, and no gradient


def test_small_parameters_share_a_launch(device, rng):
    shapes = [(3,), (5, 7), (64,), (2, 3, 4), (100, 100), (33,), (129,), (8, 8)]
    starts, gradients = ([rng.standard_normal(shape, "float32") for shape in shapes] for _ in range(2))
    parameters = [gc.Parameter(start) for start in starts]
    transposed = [gc.tensor(gradient.T).T for gradient in gradients]
    step = gc.compile(
        (), device, updates=gc.optim.SGD(parameters, 0.5, momentum=0.5).updates(grads=transposed)
    )
    assert step.stats.kernels <= 3
    step()
    step()
    for parameter, start, gradient in zip(parameters, starts, gradients):
        np.testing.assert_allclose(parameter.numpy(), start - 1.25 * gradient, rtol=1e-5, atol=1e-6)


def test_a_backward_pass_keeps_only_what_an_activation_is_made_from():
    x, w = gc.input("x", ("n", 8), "bfloat16"), weight(8, 256).astype("bfloat16")
    loss = (gc.gelu(x @ w, "tanh") @ weight(256, 8).astype("bfloat16")).sum() ** 2
    kept, stored = (gc.compile(gc.grad(loss, x), disable=names) for names in ([], ["recompute_cheap_values"]))
    assert kept.peak_memory(n=1000) < 1000 * 256 * 2 * 3 < stored.peak_memory(n=1000)
    data = np.random.default_rng(0).standard_normal((9, 8))
    np.testing.assert_array_equal(kept(x=data), stored(x=data))


def test_work_on_weights_is_done_once_and_again_after_a_write(rng):
    x, w = gc.input("x", ("n", 8)), weight(8, 8)
    program, data = gc.compile(x @ gc.tanh(w @ w) + gc.exp(w).sum(0)), rng.standard_normal((3, 8), "float32")
    assert program.stats.kernels == 1
    for _ in range(2):
        values = w.set(rng.standard_normal((8, 8))).numpy()
        assert (
            gc.testing.nmse(data @ np.tanh(values @ values) + np.exp(values).sum(0), program(x=data)) < 1e-10
        )


def test_quantized_weights_are_not_expanded_in_memory(rng):
    quantized, scales = gc.tensor(rng.integers(-99, 99, (64, 32), "int8")), weight(32)
    program = gc.compile(gc.input("x", ("n", 64)) @ (quantized * scales))
    data = rng.standard_normal((3, 64), "float32")
    assert gc.testing.nmse(data @ (quantized.numpy() * scales.numpy()), program(x=data)) < 1e-10
    assert program.stats.kernels == 1
    assert not quantized.storage.contents.derived


def test_sums_over_merged_dynamic_dims_are_right(rng):
    data, weights = rng.normal(size=(3, 5, 8)), gc.exp(gc.input("x", ("b", "s", 8), "float64"))
    for axis in (0, 1):
        program = gc.compile([weights, weights.reshape(-1, 8).sum(axis)])
        np.testing.assert_allclose(program(x=data)[1], np.exp(data).reshape(-1, 8).sum(axis))
    assert program.stats.kernels == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_knows_whether_an_axis_of_at_most_one_element_is_empty(axis, device, monkeypatch):
    monkeypatch.setattr(checked, "enabled", True)
    x, values = gc.input("x", (5, 2)), np.arange(10, dtype="float32").reshape(5, 2)
    part = x[:, gc.dim("start") + 1 :]
    program = gc.compile([part, part.reshape(part.shape[1], 5).sum(axis)], device)
    for start in (0, 3):
        expected = values[:, start + 1 :].reshape(int(not start), 5).sum(axis)
        np.testing.assert_array_equal(program(x=values, start=start)[1], expected)


def test_a_value_and_its_transpose_are_stored_by_kernels_of_their_own(rng):
    x = rng.standard_normal((200, 300), "float32")
    y = gc.input("x", x.shape) + 1
    program = gc.compile((y, y.T))
    assert program.stats.kernels == 2
    for found, expected in zip(program(x), (x + 1, x.T + 1)):
        np.testing.assert_array_equal(found, expected)
