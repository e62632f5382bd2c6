"""Attention with dropout: one mask in every pass and on every device, and no scores in memory."""

import numpy as np
import pytest
import torch

import graphc as gc
from graphc.tensors.attention_dropout import attention_with_dropout

F = gc.nn.functional


@pytest.mark.parametrize(
    ("causal", "dtype", "device"),
    [(False, "float32", "reference"), (True, "bfloat16", "reference"), (True, "float32", "cpu")],
)
def test_the_result_and_gradients_are_pytorchs_for_the_same_mask(causal, dtype, device, rng):
    shapes = {"q": (2, 4, "n", 8), "k": (2, 2, "m", 8), "v": (2, 2, "m", 5), "bias": ("n", "m")}
    inputs = [gc.input(name, shape, dtype) for name, shape in shapes.items()]
    y, factors = attention_with_dropout(*inputs, causal, None, 0.25)
    program = gc.compile([factors, y, *gc.grad(y.astype("float32").sin().sum(), inputs)], device)
    masks = gc.compile(factors, "reference")
    for sizes in ({"n": 3, "m": 5}, {"n": 70, "m": 133}):
        data = [
            rng.standard_normal([sizes.get(n, n) for n in shape]).astype(dtype) for shape in shapes.values()
        ]
        gc.manual_seed(1)
        kept, *results = program(*data)
        gc.manual_seed(1)
        assert np.array_equal(kept, masks({name: sizes[name] for name in masks.dims}))
        q, k, v, bias = given = [torch.tensor(x.astype("float64"), requires_grad=True) for x in data]
        scores = q @ k.repeat_interleave(2, 1).mT * 8**-0.5 + bias
        seen = torch.ones_like(bias).tril(sizes["m"] - sizes["n"] if causal else sizes["m"])
        result = (scores + seen.log()).softmax(-1) * torch.tensor(kept) @ v.repeat_interleave(2, 1)
        for expected, found in zip(
            [result, *torch.autograd.grad(result.sin().sum(), given)], results, strict=True
        ):
            assert gc.testing.nmse(expected.detach(), found) < gc.testing.tolerance(dtype)


def test_the_mask_is_even_fresh_and_without_pattern():
    x = gc.ones((2, 512, 4))
    program = gc.compile(attention_with_dropout(x, x, x, None, False, None, 0.25)[1], "reference")
    gc.manual_seed(0)
    runs = np.stack([program(), program()])
    assert set(np.unique(runs)) == {0, np.float32(4 / 3)}
    noise = (runs - 1) * 3**0.5  # its mean is 0, and its variance 1
    for axis in range(4):
        assert abs((noise * np.roll(noise, 1, axis)).mean()) < 0.006
    for lines in (noise[0, 0], noise[0, 0].T):
        correlations = (lines @ lines.T)[np.triu_indices(512, 1)] / 512**0.5
        assert (abs(correlations.mean()), correlations.std()) == pytest.approx((0, 1), abs=0.02)


def test_dropping_everything_gives_zeros():
    x = gc.ones((3, 4))
    assert not F.scaled_dot_product_attention(x, x, x, dropout_p=1).numpy(device="reference").any()


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_training_step_takes_memory_linear_in_the_length(is_mixed):
    layer, x = gc.nn.MultiheadAttention(32, 2, dropout=0.1), gc.input("x", ("n", 32))
    loss = layer(x, x, x, gc.input("padding", ("n",), "bool"), is_causal=True)[0].sin().sum()
    program = gc.compile(gc.grad(gc.autocast(loss) if is_mixed else loss, layer.parameters()), "cpu")
    assert program.peak_memory(n=8192) < 2.01 * program.peak_memory(n=4096) < 4096 * 4096


def test_a_saved_program_drops_the_same_weights(tmp_path, rng):
    x = gc.input("x", (2, "n", 4))
    y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    program = gc.compile([y, gc.grad(y.sum(), x)], "reference")
    program.save(tmp_path / "step.gc")
    data, runs = rng.standard_normal((2, 9, 4), np.float32), []
    for runner in (program, gc.load(tmp_path / "step.gc", "reference")):
        gc.manual_seed(0)
        runs.append(runner(data))
    np.testing.assert_array_equal(*runs)
