import numpy as np
import pytest
import torch

import graphc as gc

rng = np.random.default_rng(0)
LOGITS = rng.standard_normal((4, 5), np.float32) * 3
LABELS = np.array([4, -100, 0, 2])
WEIGHTS = rng.uniform(0.5, 2, 5).astype("float32")
SHARES = rng.dirichlet(np.ones(5), 4).astype("float32")
EXTREMES = np.array([[1e4, 9999, -np.inf], [-1e30, 0, 80]], "float32")
YES_NO = np.array([0, 1, 0, 1, 0.3, 1], "float32")
SURE = np.array([0, 0, 1, 1, 0.6, 1e-20], "float32")
SCORES = np.array([0, -200, 200, 30, 0.5, 0], "float32")

CASES = {
    "labels": ("cross_entropy", LOGITS, LABELS, {}),
    "each row": ("cross_entropy", LOGITS, LABELS, {"reduction": "none"}),
    "a class ignored": ("cross_entropy", LOGITS, LABELS % 5, {"ignore_index": 2, "reduction": "sum"}),
    "all ignored": ("cross_entropy", LOGITS, np.full(4, -100), {}),
    "weighted and smoothed": ("cross_entropy", LOGITS, LABELS, {"weight": WEIGHTS, "label_smoothing": 0.2}),
    "probabilities": ("cross_entropy", LOGITS, SHARES, {"weight": WEIGHTS, "label_smoothing": 0.1}),
    "extremes": ("cross_entropy", EXTREMES, np.array([1, 1]), {}),
    "one row": ("cross_entropy", LOGITS[0], np.array(3), {}),
    "classes second": ("cross_entropy", LOGITS.reshape(2, 5, 2), LABELS.reshape(2, 2), {}),
    "squares": ("mse_loss", LOGITS, SHARES, {}),
    "binary": ("binary_cross_entropy", SURE, YES_NO, {"reduction": "none"}),
    "binary, weighted": ("binary_cross_entropy", SHARES, SHARES[::-1].copy(), {"weight": WEIGHTS}),
    "binary logits": ("binary_cross_entropy_with_logits", SCORES, YES_NO, {"reduction": "none"}),
    "rare positives": ("binary_cross_entropy_with_logits", LOGITS, SHARES, {"pos_weight": WEIGHTS}),
}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_a_loss_and_its_gradient_equal_those_of_pytorch(case, device):
    name, values, target, options = CASES[case]
    x, twin = gc.tensor(values), torch.tensor(values, requires_grad=True)
    loss = getattr(gc.nn, name)(x, target, **options)
    theirs = {key: torch.tensor(value) if np.ndim(value) else value for key, value in options.items()}
    expected = getattr(torch.nn.functional, name)(twin, torch.tensor(target), **theirs)
    expected.sum().backward()
    found, gradient = gc.retrieve(loss, gc.grad(loss.sum(), x), device=device)
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(gradient, twin.grad, rtol=1e-5, atol=1e-7)


INF, LOG_2 = np.inf, np.log(2)
MASKED, HALVES = [[-INF, 1, 1]], [[0, 0.5, 0.5]]
PADDED = [[1, 1], [-INF, -INF]]
# A loss, its input and other arguments, and the value and gradient at the limit.
LIMITS = {
    "a masked class": ("cross_entropy", MASKED, {"target": HALVES}, LOG_2, [[0, 0, 0]]),
    "a masked class that is wanted": (
        "cross_entropy",
        MASKED,
        {"target": [[1.0, 0, 0]]},
        INF,
        [[-1, 0.5, 0.5]],
    ),
    "a masked class without weight": (
        "cross_entropy",
        MASKED,
        {"target": [[0.5, 0.25, 0.25]], "weight": [0, 1, 1]},
        LOG_2 / 2,
        [[0, 0, 0]],
    ),
    "a label without weight": (
        "cross_entropy",
        MASKED * 2,
        {"target": [0, 1], "weight": [0, 1, 1]},
        LOG_2,
        [[0, 0, 0], [0, -0.5, 0.5]],
    ),
    "smoothing without weight": (
        "cross_entropy",
        MASKED,
        {"target": [0], "weight": [0, 1, 1], "label_smoothing": 0.3, "reduction": "sum"},
        0.2 * LOG_2,
        [[0, 0, 0]],
    ),
    "a row of padding": ("cross_entropy", PADDED, {"target": [0, -100]}, LOG_2, [[-0.5, 0.5], [0, 0]]),
    "a row of padding, smoothed": (
        "cross_entropy",
        PADDED,
        {"target": [0, -100], "label_smoothing": 1},
        LOG_2,
        [[0, 0], [0, 0]],
    ),
    "sure and right": ("binary_cross_entropy_with_logits", [INF, -INF], {"target": [1, 0]}, 0, [0, 0]),
    "sure and wrong": ("binary_cross_entropy_with_logits", [INF, -INF], {"target": [0, 1]}, INF, [0.5, -0.5]),
    "sure and wrong without weight": (
        "binary_cross_entropy_with_logits",
        [INF, -INF],
        {"target": [0, 1], "weight": [0, 1], "pos_weight": 0},
        0,
        [0, 0],
    ),
    "no number without weight": (
        "binary_cross_entropy",
        [np.nan],
        {"target": [1], "weight": 0},
        np.nan,
        [np.nan],
    ),
}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("case", LIMITS)
def test_a_weight_of_zero_cancels_an_infinite_loss(case, device):
    name, values, options, *expected = LIMITS[case]
    x = gc.tensor(values)
    loss = getattr(gc.nn, name)(x, **options)
    for found, wanted in zip(gc.retrieve(loss, gc.grad(loss, x), device=device), expected):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_probability_of_zero_keeps_its_own_gradient():
    target = gc.tensor([0.0, 0.0, 1.0])
    gradient = gc.grad(gc.nn.cross_entropy(MASKED[0], target), target)
    np.testing.assert_allclose(gradient.numpy(device="reference"), [0, LOG_2, LOG_2], rtol=1e-6)


def test_cross_entropy_has_second_derivatives():
    report = gc.testing.check_grad(gc.nn.cross_entropy, [LOGITS, LABELS], order=2, device="reference")
    assert report.ok, report


def test_classes_may_come_last():
    found = gc.nn.cross_entropy(LOGITS.reshape(2, 2, 5), LABELS.reshape(2, 2).astype("int8"))
    assert found.item() == pytest.approx(gc.nn.cross_entropy(LOGITS, LABELS).item())


def test_cross_entropy_holds_nothing_as_large_as_the_logits_but_their_gradient():
    logits = gc.input("logits", ("batch", "seq", 50257), "bfloat16")
    loss = gc.nn.cross_entropy(logits, gc.input("labels", ("batch", "seq"), "int64"))
    program = gc.compile((loss, gc.grad(loss, logits)))
    assert loss.dtype == gc.float32
    assert program.peak_memory(batch=8, seq=1024) < 1.01 * 8 * 1024 * 50257 * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gc.nn.cross_entropy(LOGITS, LABELS[:3]), r"\(3,\) does not fit logits \(4, 5\)"),
        (lambda: gc.nn.cross_entropy(LOGITS, LABELS * 1.0), "labels must be integers"),
        (lambda: gc.nn.cross_entropy(LOGITS, LABELS, WEIGHTS[:2]), "5 classes"),
        (lambda: gc.nn.cross_entropy(LOGITS, LABELS, reduction="avg"), "reduction is"),
        (lambda: gc.nn.cross_entropy(LOGITS, LABELS, label_smoothing=2), "from 0 to 1"),
        (lambda: gc.nn.cross_entropy(gc.ones((2, 3, 3)), gc.ones((2, 3), "int64")), "pass axis=1 or axis=-1"),
        (lambda: gc.nn.mse_loss(LOGITS[:, :1], LOGITS[:, 0]), r"\(4, 1\), but the target has shape \(4,\)"),
    ],
)
def test_bad_input_is_named(mistake, message):
    with pytest.raises(gc.GraphcError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("loss", "option"),
    [
        (gc.nn.binary_cross_entropy, "weight"),
        (gc.nn.binary_cross_entropy_with_logits, "weight"),
        (gc.nn.binary_cross_entropy_with_logits, "pos_weight"),
    ],
)
def test_a_weight_never_enlarges_the_losses(loss, option):
    x = gc.input("x", ("batch", 1))
    for weight in (2.0, [2.0], gc.ones(x.shape)):
        assert loss(x, x, reduction="none", **{option: weight}).shape == x.shape
    with pytest.raises(gc.ShapeError, match=r"weight of shape \(6,\) does not fit the input \(6, 1\)"):
        loss(SURE[:, None], YES_NO[:, None], **{option: np.ones(6)})
