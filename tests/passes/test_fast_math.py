"""`math="fast"` does less arithmetic within its tolerance, and only when asked."""

import copy

import numpy as np
import pytest
import torch

import graphc as gc


def block(channels, filters, rng, stride=1):
    norm = gc.nn.BatchNorm2d(filters).eval()
    for leaf in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        leaf.set(rng.uniform(0.5, 2, filters).astype("float32"))
    convolution = gc.nn.Conv2d(channels, filters, 3, stride, padding=1)
    return gc.relu(norm(convolution(gc.input("x", ("n", channels, "h", "w"))))), convolution


@pytest.mark.parametrize(("channels", "filters", "stride"), [(64, 80, 1), (272, 256, 1), (67, 75, 2)])
def test_a_convolution_and_its_norm_at_every_size(channels, filters, stride, rng, monkeypatch):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    y, convolution = block(channels, filters, rng, stride)
    fast, plain = gc.compile(y, math="fast"), gc.compile(y)
    assert all(
        name in fast.explain() and name not in plain.explain() for name in ("winograd", "fold_batch_norm")
    )
    for n, h, w in [(1, 1, 1), (2, 7, 9), (0, 3, 3), (1, 8, 12), (1, 18, 17)]:
        x = rng.standard_normal((n, channels, h, w), "float32")
        assert gc.testing.nmse(plain(x), fast(x)) < 1e-9
        convolution.weight.set(convolution.weight.numpy() * 2)


def test_only_a_factor_along_the_columns_is_folded(device, rng):
    x, weight, factor = (
        gc.input("x", (5, 5)),
        rng.standard_normal((5, 5), "float32"),
        np.float32([1, 2, 3, 4, 5]),
    )
    values = rng.standard_normal((5, 5), "float32")
    for formula, is_folded in [
        (lambda y: (y - factor) / factor + factor, True),
        (lambda y: y.T * factor[:, None], True),
        (lambda y: y.T * factor, False),
        (lambda y: y * factor + y, False),
    ]:
        program = gc.compile(formula(x @ weight), device, math="fast")
        assert ("fold_batch_norm" in program.explain()) == is_folded
        np.testing.assert_allclose(program(values), formula(values @ weight), atol=1e-4)


def test_the_choice_is_kept_and_can_be_blamed(rng, tmp_path):
    y, x = block(64, 64, rng)[0], rng.standard_normal((1, 64, 8, 8), "float32")
    program = gc.compile(y, math="fast", disable=["fold_batch_norm"])
    program.save(path := tmp_path / "block")
    for other in (gc.load(path), copy.deepcopy(program)):
        assert "winograd" in other.explain() and "fold_batch_norm" not in other.explain()
    assert "winograd" not in gc.load(path, math="default").explain()
    assert gc.compare(program, {"x": x}).ok
    assert gc.compare(program, {"x": x}, tolerance=5e-13).culprit == "winograd"
    with pytest.raises(gc.UsageError, match="math is 'default' or 'fast', not 'quick'"):
        gc.compile(y, math="quick")


def test_torch_compile_takes_it():
    layer, x = torch.nn.Conv2d(64, 64, 3).eval(), torch.randn(1, 64, 10, 10)
    with torch.no_grad():
        fast, plain = (
            torch.compile(layer, backend="graphc", options={"math": way})(x) for way in ("fast", "default")
        )
    assert 0 < gc.testing.nmse(plain.numpy(), fast.numpy()) < 1e-9
