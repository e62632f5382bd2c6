"""Complex numbers, against NumPy's values and PyTorch's gradients."""

import itertools

import numpy as np
import pytest
import torch

import graphc as gc

FUNCTIONS = [
    "sqrt",
    "exp",
    "expm1",
    "exp2",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "arcsin",
    "arccos",
    "arctan",
    "arcsinh",
    "arccosh",
    "arctanh",
]
rng = np.random.default_rng(0)


def numbers(*shape, dtype="complex128"):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)


def close(expected, found, tolerance=None):
    return expected.dtype == found.dtype and gc.testing.nmse(expected, found) <= (
        tolerance or gc.testing.tolerance(found.dtype)
    )


def size_of(z):
    """Of its finite parts."""
    return np.maximum(*(np.nan_to_num(abs(part), posinf=0) for part in (z.real, z.imag)))


EXPRESSIONS = [
    "z * w + 2 - 1j / w", "z * x - x / w + z / x", "z ** w + z ** 2 + 2 ** z", "z @ w.T + x @ w.T",
    "-z.T[::-1, 1:]", "z.sum(0) + z.mean(0) + z.prod(0)", "z.cumsum(1) + z.cumprod(1)",
    "lib.concatenate([z, x])[[0, 3, 3]]", "lib.where(x > 0, z, 1j)",
    "abs(z) + lib.angle(w) + z.real * z.imag + z.var() + z.std()", "z.conj() * lib.sign(w)",
    "lib.einsum('ab,cb->ca', z, w)", "(z == lib.where(x > 0, z, w)) | lib.isnan(z) | ~lib.isfinite(w)",
]  # fmt: skip


@pytest.mark.parametrize("optimize", [True, False])
def test_arithmetic_at_any_size(device, optimize):
    dtype = "complex64" if optimize else "complex128"
    names = {name: gc.input(name, ("n", 5), dtype) for name in "zw"}
    names["x"] = gc.input("x", ("n", 5), np.zeros(0, dtype).real.dtype)
    chosen = EXPRESSIONS if optimize or device != "opencl" else EXPRESSIONS[:2]
    # A product over a dynamic axis would be 32 kernels.
    built = [eval(text.replace("prod(0)", "prod(1)[0]"), {"lib": gc, **names}) for text in chosen]
    program = gc.compile(built, device, optimize)
    for rows in (2, 19):
        values = {"z": numbers(rows, 5, dtype=dtype), "w": numbers(rows, 5, dtype=dtype)}
        values["x"] = numbers(rows, 5, dtype=dtype).real.copy()
        for text, found in zip(chosen, program(values)):
            expected = eval(text.replace("prod(0)", "prod(1)[0]"), {"lib": np, **values})
            assert close(expected, found), text


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_functions_follow_c_at_every_size_and_edge(dtype):
    info = np.finfo(dtype)
    sizes = [0, float(info.tiny), 1e-12, 1e-4, 0.3, 0.8, 1, 1.1, 2.5, 30, 1e12, float(info.max) / 2, np.inf]
    parts = [*sizes, *(-float(size) for size in sizes), np.nan]
    z = np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    results = gc.retrieve(*(getattr(gc, name)(z) for name in FUNCTIONS))
    with np.errstate(all="ignore"):
        # NumPy's own expm1 and log1p are plain formulas, which lose digits near 0.
        exact = z.astype(np.clongdouble)
        special = {
            "expm1": np.where(
                abs(z) < 1e-3, exact * (1 + exact / 2 * (1 + exact / 3 * (1 + exact / 4))), np.exp(exact) - 1
            ),
            "log1p": np.where(
                abs(z) < 1e-3,
                exact * (1 - exact * (1 / 2 - exact * (1 / 3 - exact / 4))),
                np.log(np.vectorize(complex)(z.real.astype(float) + 1, z.imag)),
            ),
        }
        for name, found in zip(FUNCTIONS, results):
            expected = (special[name] if name in special else getattr(np, name)(exact)).astype(dtype)
            allowed = 32 * info.eps * size_of(expected) + info.tiny
            for part in (np.real, np.imag):
                a, b = part(found), part(expected)
                # With a NaN in the argument or the result, C leaves most signs open.
                a, b = (np.where(np.isnan(z) | np.isnan(expected), abs(x), x) for x in (a, b))
                agrees = (abs(a - b) <= allowed) | (a == b) | (np.isnan(a) & np.isnan(b))
                if name not in special:
                    agrees &= (
                        (b != 0)
                        | (np.signbit(a) == np.signbit(b))
                        | (a != 0)
                        | np.isnan(z)
                        | np.isinf(z.imag) & np.isinf(z.real)
                    )
                if name == "exp2":  # its angle is rounded
                    agrees |= np.isfinite(z.imag) & (abs(z) > 3)
                assert agrees.all(), (name, z[~agrees][:6], found[~agrees][:6], expected[~agrees][:6])


def as_torch_does(loss, *arrays):
    """PyTorch's gradients are the conjugates of JAX's, and so of graphc's."""
    leaves, tensors = [torch.tensor(x, requires_grad=True) for x in arrays], list(map(gc.tensor, arrays))
    expected = torch.autograd.grad(loss(torch, *leaves), leaves)
    found = gc.retrieve(*gc.grad(loss(gc, *tensors), tensors), device="reference")
    return all(close(x.resolve_conj().numpy().conj(), own, 1e-20) for x, own in zip(expected, found))


@pytest.mark.parametrize("name", [*FUNCTIONS, "abs", "angle", "conj"])
def test_the_gradient_of_a_function(name):
    assert as_torch_does(lambda lib, z, w: abs(getattr(lib, name)(z) + w).sum(), numbers(7), numbers(7))


@pytest.mark.parametrize(
    "text", [x for x in EXPRESSIONS[:-1] if not any(word in x for word in ("::-1", "var", "sign"))]
)
def test_the_gradient_of_an_expression(text):
    def loss(lib, z, w, x):
        return (
            abs(eval(text, {"lib": lib, "z": z, "w": w, "x": x + 0j if "@" in text else x}) + 1).sum()
            + (z * w * x).real.sum()
        )

    assert as_torch_does(loss, numbers(3, 5), numbers(3, 5), numbers(3, 5).real)


def hermitian(a):
    return a @ a.conj().mT


LINEAR_ALGEBRA = [
    "la.inv(a)", "la.solve(a, b)", "la.det(a)", "la.slogdet(a)[0] + la.slogdet(a)[1]",
    "la.cholesky(hermitian(a))", "la.cholesky(hermitian(a), upper=True)", "la.eigvalsh(hermitian(a))",
    "abs(la.eigh(hermitian(a))[1])", "la.qr(b)[0]", "la.qr(b.mT)[1]", "la.svdvals(b)", "la.pinv(b)",
    "la.vector_norm(b)", "la.vecdot(a, a * a)", "(usv := la.svd(b, full_matrices=False))[0] @ usv[2]",
    "la.eigvals(a) ** 3", "abs(la.eig(a)[1])",
    "la.eigvals(a.real) ** 3",
]  # fmt: skip


@pytest.mark.parametrize("text", LINEAR_ALGEBRA)
def test_the_gradients_of_linear_algebra(text):
    def loss(lib, a, b):
        result = eval(text, {"la": lib.linalg, "hermitian": hermitian, "a": a, "b": b})
        return abs(result + (1 + 2j)).sum() + a.real.sum() + b.real.sum()

    assert as_torch_does(loss, numbers(2, 4, 4), numbers(2, 4, 3))


def test_transforms_and_loops(device):
    def iterated(c):
        return gc.scan(lambda z, _: (z * z * 0.5 + c, abs(z)), c * 0, length=4)[0]

    def expected(c):
        z = slope = c * 0
        for _ in range(4):
            z, slope = z * z * 0.5 + c, z * slope + 1
        return z, slope

    c, direction = numbers(6, dtype="complex64") / 2, numbers(6, dtype="complex64")
    both = gc.jit(gc.vmap(lambda c, t: gc.jvp(iterated, (c,), (t,))), device=device)(c, direction)
    assert close(expected(c)[0], both[0]) and close(expected(c)[1] * direction, both[1])
    assert close(expected(c)[1], gc.grad(lambda c: iterated(c).real.sum())(c).numpy(device=device))


def test_the_jacobian_of_a_complex_result_by_real_arguments():
    found = gc.jacobian(lambda x: gc.exp(1j * x))(np.array([0.5, 2.0])).numpy()
    assert close(np.diag(1j * np.exp(1j * np.array([0.5, 2.0]))), found)
    with pytest.raises(gc.DTypeError, match="of a complex argument"):
        gc.jacobian(gc.exp)(numbers(2))


def test_adam_trains_a_complex_parameter_as_pytorch_does(device):
    start, target = numbers(5, dtype="complex64"), numbers(5, dtype="complex64")
    own, theirs = gc.Parameter(start), torch.tensor(start, requires_grad=True)
    loss, optimizer = abs(own * own - target).sum(), torch.optim.Adam([theirs], 0.1)
    step = gc.compile(loss, device, updates=gc.optim.Adam([own], 0.1).updates(loss))
    for _ in range(3):
        step()
        optimizer.zero_grad()
        abs(theirs * theirs - torch.tensor(target)).sum().backward()
        optimizer.step()
    assert close(theirs.detach().numpy(), own.numpy())


def test_promotion():
    z, x = gc.tensor([1j]), gc.tensor([1.0], "float64")
    listed = [0.1j]
    pairs = [(z, "64"), (z * x, "128"), (x * 1j, "128"), (gc.tensor([1]) * 1j, "64"), (x + listed, "128")]
    assert [y.dtype.name for y, _ in pairs] == [f"complex{bits}" for _, bits in pairs]
    assert (x + listed).item() == 1 + 0.1j and complex(z.astype("complex128") + 0.1) == 0.1 + 1j


@pytest.mark.parametrize(
    "call",
    [
        gc.max, gc.sort, gc.relu, gc.softmax, gc.erf, gc.floor, gc.median, gc.sigmoid, gc.clip,
        lambda z: z < 1, lambda z: z // 2, lambda z: gc.hypot(z, 1), lambda z: z.astype("float32"),
        lambda z: z.bitcast("float64"), lambda z: gc.tensor(z.numpy(), "float32"),
        lambda z: gc.zeros(1).at[:].set(z), lambda z: gc.grad(z.sum(), z),
        lambda z: gc.compile(gc.input("x", (1,)))(x=z),
        lambda z: gc.tensor([1.0], "float64").bitcast("complex64"),
    ],
)  # fmt: skip
def test_what_needs_real_numbers_says_so(call):
    with pytest.raises(gc.DTypeError, match="complex64"):
        call(gc.tensor([1j]))


def test_programs_and_weights_are_saved(tmp_path):
    weights = {"narrow": numbers(2, 3, dtype="complex64"), "wide": numbers(3), "one": numbers()[...]}
    gc.save_weights(weights, tmp_path / "w.safetensors")
    loaded = gc.load_weights(tmp_path / "w.safetensors")
    assert all(close(np.asarray(x), np.asarray(loaded[name])) for name, x in weights.items())
    z = gc.input("z", ("n", 3), "complex64")
    program, value = (
        gc.compile(gc.tan(z * weights["wide"]).mean(0) + (0.1 + 2j)),
        numbers(4, 3, dtype="complex64"),
    )
    program.save(tmp_path / "p.gc")
    assert np.array_equal(gc.load(tmp_path / "p.gc")(z=value), program(z=value))
