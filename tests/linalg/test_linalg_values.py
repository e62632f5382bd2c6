"""Values against NumPy and SciPy. A test's functions share one program, which keeps compiling short."""

import numpy as np
import pytest
import scipy.linalg

import graphc as gc

LA = gc.linalg


def flat(results):
    return [y for x in results for y in (x if isinstance(x, tuple) else [x])]


def assert_all_close(found, expected, tolerance=1e-9):
    for at, (x, y) in enumerate(zip(flat(found), flat(expected), strict=True)):
        np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=f"result {at}", strict=True)


def of_squares(la, a, b):
    positive = a @ a.mT + 1e-1 * (a.mT @ a)
    values, vectors = la.eigh(positive)
    return [
        *(la.solve(a, b), la.solve(a[0], b), la.solve(a, b[0]), la.solve(a, b[0].sum(-1))),
        *(la.inv(a), la.det(a), la.slogdet(a), la.cholesky(positive), la.cholesky(positive, upper=True)),
        *(values, abs(vectors), la.eigvalsh(a), *(la.matrix_power(a, n) for n in (-2, 0, 5))),
    ]


def of_rectangles(la, a):
    return [
        *(la.qr(a), la.qr(a, mode="complete"), la.svd(a), la.svd(a, full_matrices=False), la.svdvals(a)),
        *(la.pinv(a), la.pinv(a, rtol=0.5), la.matrix_rank(a), la.matrix_rank(a, rtol=0.5)),
        *(la.diagonal(a, offset=1), la.trace(a, offset=-3)),
    ]


def test_square_matrices_at_dynamic_sizes(device, rng):
    a, b = gc.input("a", ("batch", "n", "n"), "float64"), gc.input("b", ("batch", "n", "r"), "float64")
    program = gc.compile(of_squares(LA, a, b), device)
    for batch, n, r in [(2, 4, 3), (1, 1, 1), (3, 0, 2)]:
        a, b = rng.normal(size=(batch, n, n)), rng.normal(size=(batch, n, r))
        assert_all_close(program(a, b), of_squares(np.linalg, a, b))


def test_rectangles_at_dynamic_sizes(device, rng):
    program = gc.compile(of_rectangles(LA, gc.input("a", ("batch", "m", "n"), "float64")), device)
    for shape in [(2, 5, 3), (2, 2, 4), (0, 3, 3)]:
        a = rng.normal(size=shape)
        assert_all_close(program(a), of_rectangles(np.linalg, a))


def without_a_factorization(xp, x, y):
    la, inf = xp.linalg, np.inf
    return [
        *(la.cross(x, y[0]), la.cross(x.mT, y.mT, axis=-2), la.vecdot(x, y[0]), la.vecdot(x, y, axis=-2)),
        *(la.outer(x[0, 0], y[0, :, 0]), xp.outer(x[0], y), la.matmul(x, la.matrix_transpose(y))),
        *(xp.tensordot(x, y.T, 1), xp.tensordot(x[0], y[0], 0), la.tensordot(x, y, axes=([2, 0], [2, 0]))),
        *(
            xp.dot(x, y.mT),
            xp.dot(x, y[0, 0]),
            xp.dot(x, 2),
            xp.tensordot(x, y[0]),
            xp.tensordot(x, y, (1, 1)),
        ),
        *(xp.diag(x[0], -2), xp.diag(x[0], 7), xp.diag(x[0, 0], 2), xp.diag(x[0, 0] > 0, -1)),
        *(la.vector_norm(x, axis=(0, 2), ord=p, keepdims=True) for p in (0, 1, 2, 3, -1.5, inf, -inf)),
        *(la.matrix_norm(x, ord=p) for p in ("fro", "nuc", 1, -1, 2, -2, inf, -inf)),
        *(la.norm(x), la.norm(x, 1, (2, 0), True), la.norm(x[0], 2), la.norm(x, inf, 1)),
    ]


def test_products_diagonals_and_norms(rng):
    x, y = rng.normal(size=(2, 2, 4, 3))
    program = gc.compile(without_a_factorization(gc, gc.tensor(x), gc.tensor(y)), "reference")
    assert_all_close(program(), without_a_factorization(np, x, y))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit_diagonal", [False, True])
def test_a_triangle_of_several_blocks(lower, unit_diagonal, rng):
    a, b = rng.normal(size=(150, 150)) / 20 + 2 * np.eye(150), rng.normal(size=(150, 2))
    found = LA.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal).numpy(device="reference")
    assert_all_close([found], [scipy.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal)])


@pytest.mark.parametrize("sides", [(), (2,)])
def test_least_squares(sides, rng):
    a, b = rng.normal(size=(6, 3)), rng.normal(size=(6, *sides))
    x, residuals, rank, values = np.linalg.lstsq(a, b)
    assert_all_close(gc.retrieve(*LA.lstsq(a, b), device="reference"), [x, residuals, np.int64(rank), values])
    a[:, 2] = a[:, 0]
    result = LA.lstsq(a, b)
    assert_all_close([result.solution.numpy(device="reference")], [np.linalg.lstsq(a, b)[0]])
    assert result.rank.numpy(device="reference") == 2


@pytest.mark.parametrize("dtype", [gc.float16, gc.bfloat16, gc.float32, gc.int32])
def test_floats_keep_their_dtype_and_integers_become_float32(dtype):
    x = gc.tensor([[2, 0], [0, 4]], dtype)
    found = gc.retrieve(LA.inv(x), LA.pinv(x), LA.solve(x, x) / x.sum(0).astype(dtype), device="reference")
    for inverse in found:
        assert inverse.dtype == (gc.float32 if dtype == gc.int32 else dtype)
        assert inverse.tolist() == [[0.5, 0], [0, 0.25]]


def test_a_matrix_that_is_not_finite_gives_nans_beside_the_others():
    x = gc.tensor(np.array([[[1, 0], [np.nan, 1]], [[4, 0], [0, 1]], [[np.inf, 0], [0, 1]]]))
    for found in gc.retrieve(LA.svdvals(x), LA.cholesky(x), LA.det(x), LA.inv(x), device="reference"):
        assert np.isnan(found[::2]).all()
        assert np.isfinite(found[1]).all()


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda x: LA.inv(x), gc.ShapeError, r"inv: the matrix must be square, but the shape is \(2, 3\)"),
        (lambda x: LA.svd(x[0]), gc.ShapeError, "svd: it needs a matrix"),
        (lambda x: LA.solve(x @ x.T, x[0]), gc.ShapeError, r"solve: the right side \(3,\) does not fit"),
        (lambda x: LA.lstsq(x, x.T), gc.ShapeError, "lstsq: the right side"),
        (lambda x: LA.qr(x, mode="r"), gc.UsageError, "qr: mode is"),
        (lambda x: LA.cross(x.T, x.T), gc.ShapeError, "must have 3 elements"),
        (lambda x: LA.vecdot(x, x[:, :1]), gc.ShapeError, "the same number of elements"),
        (lambda x: LA.outer(x, x), gc.ShapeError, "two vectors"),
        (lambda x: gc.dot(x, x), gc.ShapeError, "dot: axes"),
        (lambda x: gc.tensordot(x, x, 3), gc.ShapeError, "no 3 axes"),
        (lambda x: LA.matrix_norm(x, ord=3), gc.UsageError, "matrix_norm: ord is"),
        (lambda x: LA.norm(x[0], "fro"), gc.UsageError, "must be a number"),
        (lambda x: LA.matrix_power(x @ x.T, 0.5), gc.DTypeError, "must be an integer"),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build(gc.ones((2, 3)))
