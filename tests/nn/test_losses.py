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
