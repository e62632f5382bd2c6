"""Gradients against finite differences, and against PyTorch."""

import numpy as np
import pytest
import torch

import graphc as gc
from graphc.testing import check_grad

LA = gc.linalg


def positive(a):
    return a @ a.mT + gc.eye(a.shape[-2], dtype=a.dtype)


def squares(results):
    """Unlike a vector, its square has no choice of sign."""
    return gc.concat([(x * x).ravel() for x in results])


def spans(basis, count):
    rest = basis[..., count:]
    return squares([basis[..., :count], rest @ rest.mT])


SQUARE, TALL, WIDE = (2, 3, 3), (2, 5, 3), (2, 3, 5)
FUNCTIONS = {
    "solve": (LA.solve, SQUARE, (3, 2)),
    "solve for a batch": (LA.solve, (3, 3), WIDE),
    "lower triangle": (lambda a, b: LA.solve_triangular(positive(a), b, lower=True), SQUARE, (3,)),
    "unit triangle": (lambda a, b: LA.solve_triangular(a, b, unit_diagonal=True), SQUARE, WIDE),
    "inv": (LA.inv, SQUARE),
    "det": (LA.det, SQUARE),
    "slogdet": (lambda a: gc.stack(LA.slogdet(a)), SQUARE),
    "cholesky": (lambda a: LA.cholesky(positive(a), upper=True), SQUARE),
    "eigh": (lambda a: squares(LA.eigh(a + a.mT)), SQUARE),
    "eigvalsh": (lambda a: LA.eigvalsh(a + a.mT), SQUARE),
    "tall qr": (lambda a: squares(LA.qr(a)), TALL),
    "wide qr": (lambda a: squares(LA.qr(a)), WIDE),
    "complete qr": (lambda a: spans(LA.qr(a, mode="complete").Q, 3), TALL),
    "tall svd": (lambda a: squares(LA.svd(a, full_matrices=False)), TALL),
    "full svd": (lambda a: spans(LA.svd(a).Vh.mT, 3), WIDE),
    "svdvals": (LA.svdvals, WIDE),
    "pinv": (LA.pinv, WIDE),
    "pinv of a low rank": (lambda a, b: LA.pinv(a @ b, rtol=1e-9), (4, 2), (2, 3)),
    "lstsq": (lambda a, b: squares(LA.lstsq(a, b)[:2]), TALL, (5,)),
    "norms": (lambda a: LA.matrix_norm(a, ord="nuc") * LA.vector_norm(a, ord=3) * LA.norm(a), WIDE),
    "diagonals": (lambda a: gc.diag(LA.trace(a * a, offset=1), -1), WIDE),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_orders_against_finite_differences(name, rng):
    function, *shapes = FUNCTIONS[name]
    report = check_grad(function, [rng.normal(size=x) for x in shapes], order=2, device="reference")
    assert report.ok, report


def of_systems(la, a, gram):
    return [la.cholesky(gram), la.solve(gram, a.mT)]


def of_the_rest(la, a, gram):
    return [*la.qr(a), *la.svd(a, full_matrices=False), la.pinv(a), la.eigh(gram)[1], la.det(gram)]


# The rules are ordinary graph, and the larger set takes long to compile.
@pytest.mark.parametrize(
    ("parts", "device"),
    [(of_systems, "reference"), (of_systems, "cpu"), (of_systems, "opencl"), (of_the_rest, "reference")],
)
def test_dynamic_sizes_against_pytorch(parts, device, rng):
    def loss_of(*arguments):
        return sum((x**4).sum() for x in parts(*arguments))

    inputs = [gc.input("a", ("m", "n"), "float64"), gc.input("gram", ("n", "n"), "float64")]
    program = gc.compile(gc.grad(loss_of(LA, *inputs), inputs), device)
    for m, n in [(4, 2), (2, 3)]:
        a = rng.normal(size=(m, n))
        peers = [torch.tensor(x, requires_grad=True) for x in (a, a.T @ a + np.diag(np.arange(1, n + 1)))]
        expected = torch.autograd.grad(loss_of(torch.linalg, *peers), peers)
        for found, wanted in zip(program(*(x.detach().numpy() for x in peers)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (LA.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (LA.pinv, [[1, 0], [0, 1]], [[-1, -1], [-1, -1]]),
        (LA.eigvalsh, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (LA.norm, [0, 0], [0, 0]),
        (lambda x: LA.norm(x, 0.5), [0, 4], [0, 1]),
    ],
)
def test_where_the_usual_formula_divides_by_zero(function, at, expected):
    x = gc.tensor(at, "float64")
    gradient = gc.debug.check_nans(gc.grad(function(x).sum(), x))
    np.testing.assert_allclose(gradient.numpy(device="reference"), expected, atol=1e-12)
