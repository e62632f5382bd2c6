import numpy as np
import pytest

import graphc as gc
from graphc import nn
from graphc.nn.gptq import DAMPING, Samples
from tests.nn.test_quantize import Tied, holding, stored_matrix


def correlated(rng, count, width):
    return (
        rng.normal(size=(count, width)) @ (rng.normal(size=(width, width)) * 0.8 ** np.arange(width)[:, None])
    ).astype("f")


@pytest.mark.parametrize(("bits", "width", "group_size"), [(4, 96, None), (4, 70, 64), (8, 45, None)])
def test_the_codes_are_those_of_the_published_update_by_the_inverse_hessian(bits, width, group_size, rng):
    values, x = rng.normal(size=(9, width)).astype("f"), correlated(rng, 400, width)
    layer = nn.quantize(
        holding(values), bits, group_size=group_size, calibration=[x[:100].reshape(4, 25, -1), (x[100:],)]
    )
    samples = Samples(width)
    samples.add(x)
    np.testing.assert_allclose(samples.hessian, x.T @ x, rtol=1e-3, atol=1e-2)
    hessian, left = samples.damped(DAMPING), values.astype(float)
    scales = layer.weight.scales.numpy().astype(float).repeat(group_size or (32 if bits == 4 else width), 1)
    inverse, expected = np.linalg.inv(hessian), np.empty_like(left)
    for at in np.argsort(-hessian.diagonal()):
        steps = np.rint(left[:, at] / scales[:, at]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        expected[:, at] = steps * scales[:, at]
        left -= np.outer(left[:, at] - expected[:, at], inverse[at] / inverse[at, at])
        inverse -= np.outer(inverse[at], inverse[at]) / inverse[at, at]
    np.testing.assert_allclose(stored_matrix(layer.state_dict(), "weight", width), expected, rtol=1e-6)


def test_calibration_lowers_the_error_on_other_inputs(device, rng):
    values, x = rng.normal(size=(20, 64)).astype("f"), correlated(rng, 600, 64)
    plain, calibrated = (
        gc.testing.nmse(
            x[500:] @ values.T, nn.quantize(holding(values), 4, calibration=own)(x[500:]).numpy(device=device)
        )
        for own in (None, iter([x[:500]]))
    )
    assert calibrated < plain / 4


def test_zeros_and_inputs_that_are_never_seen_round_plainly(rng):
    values = rng.normal(size=(4, 64)).astype("f")
    values[1], values[2, :32] = 0, 0
    for x in (np.zeros((3, 64), "f"), np.eye(1, 64, dtype="f") * 1e15):
        found = nn.quantize(holding(values), 4, calibration=[x]).weight.numpy()
        assert gc.testing.nmse(values, found) < 0.015
        assert not found[values == 0].any()


def test_ties_stay_and_the_model_is_left_as_it_was():
    model = nn.quantize(Tied().astype("bfloat16"), 4, calibration=[np.arange(7)])
    assert model.head.weight is model.table.weight
    assert model(np.arange(3)).numpy().dtype == "bfloat16"
    assert not any("forward" in vars(module) for module in model.modules())


class Looped(nn.Module):
    def __init__(self):
        self.inside, self.after = nn.Linear(32, 32), nn.Linear(32, 2)

    def forward(self, x):
        return self.after(gc.scan(lambda h, _: (self.inside(h), None), x, length=2)[0])


def test_a_layer_inside_a_loop_is_rounded_plainly(rng):
    model = Looped()
    plain = nn.quantize(holding(model.inside.weight.numpy()), 4).weight.numpy()
    nn.quantize(model, 4, calibration=[correlated(rng, 50, 32)])
    np.testing.assert_array_equal(model.inside.weight.numpy(), plain)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ("book.txt", "list of batches, not a str"),
        (np.ones((2, 3, 32), "f"), "list of batches, not a ndarray"),
        ([np.full((2, 32), np.nan, "f")], "inputs of 'weight'.*NaN"),
        ([np.ones((2, 31), "f")], "31"),
    ],
)
def test_bad_batches_are_refused_and_change_nothing(batches, message):
    layer = nn.Linear(32, 2)
    with pytest.raises(gc.GraphcError, match=message):
        nn.quantize(layer, calibration=batches)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert "forward" not in vars(layer)
