"""Fourier transforms, against NumPy's."""

import numpy as np
import onnxruntime
import pytest
import torch

import graphc as gc
from tests.tensors.test_complex import as_torch_does, close, numbers

# A product; each radix; a factor that is left; a first pass that is not whole vectors; Bluestein's.
LENGTHS = [1, 2, 7, 64, 96, 100, 127, 135, 232, 1024, 1009, 2 * 67]


def test_one_program_serves_every_length(device):
    z = gc.input("z", ("rows", "n"), "complex64")
    program = gc.compile([gc.fft.ifft(z), gc.fft.rfft(z.real)], device)
    for length in LENGTHS:
        value = numbers(length % 4, length, dtype="complex64")
        inverse, real = program(value)
        assert close(np.fft.ifft(value), inverse) and close(np.fft.rfft(value.real), real), length
    with pytest.raises(gc.ShapeError, match="at least one point"):
        program(numbers(2, 0))


@pytest.mark.parametrize("length", LENGTHS)
def test_a_fixed_length_in_double_precision(length):
    z = numbers(length, 3)
    names = ["fft", "irfft", "rfft"]
    found = gc.retrieve(*(getattr(gc.fft, x)(z.real if x == "rfft" else z, length, 0) for x in names))
    for name, own in zip(names, found):
        assert close(getattr(np.fft, name)(z.real if name == "rfft" else z, length, 0), own), name


@pytest.mark.parametrize(
    "name", [name for name in gc.fft.__all__ if "freq" not in name and "shift" not in name]
)
@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_every_function_has_numpys_arguments(name, norm):
    z = numbers(3, 70, 5)
    z = z.real if name.startswith(("rfft", "ihfft")) else z
    arguments = [(), ((66, 4), (1, 0))] if name[-1] in "2n" else [(), (75, 1), (3, 1)]
    for given in arguments:
        found = getattr(gc.fft, name)(z, *given, norm=norm).numpy(device="reference")
        assert close(getattr(np.fft, name)(z, *given, norm=norm), found)


def test_frequencies_and_shifts_of_a_dynamic_length():
    built = [gc.fft.fftfreq("n", 0.5), gc.fft.rfftfreq("n", 0.5)]
    program = gc.compile([*built, gc.fft.fftshift(built[0]), gc.fft.ifftshift(built[0])])
    for n in (1, 6, 7):
        plain = np.fft.fftfreq(n, 0.5)
        expected = plain, np.fft.rfftfreq(n, 0.5), np.fft.fftshift(plain), np.fft.ifftshift(plain)
        assert all(close(x.astype("float32"), own) for x, own in zip(expected, program(n=n)))


@pytest.mark.parametrize("length", [6, 67, 72])
def test_gradients(length):
    def loss(lib, z, x):
        filtered = lib.fft.irfft(lib.fft.rfft(x) * z[:, : length // 2 + 1], length)
        return abs(lib.fft.fft(z) + filtered).sum()

    assert as_torch_does(loss, numbers(2, length), numbers(2, length).real)


def test_the_gradient_of_each_example_at_a_dynamic_length():
    per_example = gc.jit(gc.vmap(gc.grad(lambda x: abs(gc.fft.rfft(x)).sum())), device="reference")
    for length in (72, 67):
        x = torch.tensor(numbers(3, length).real, requires_grad=True)
        torch.fft.rfft(x).abs().sum().backward()
        assert close(x.grad.numpy(), per_example(x.detach().numpy()))
    assert len(per_example.traces) == 1


def test_a_long_prime_length_is_not_quadratic():
    """Its matrix would take 8 TB."""
    z = numbers(1_000_003, dtype="complex64")
    assert close(np.fft.fft(z), gc.fft.fft(z).numpy())


def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads():
    x, value = gc.input("x", ("rows", 1200)), numbers(40, 1200, dtype="complex64").real
    alone, together = (gc.compile(gc.fft.rfft(x), threads=threads) for threads in (1, 3))
    assert np.array_equal(alone(value[-1:]), together(value)[-1:])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gc.fft.rfft([1j]), gc.DTypeError, "rfft: it takes real numbers"),
        (lambda: gc.fft.fft([1.0], 0), gc.ShapeError, "fft: a transform needs at least one point"),
        (lambda: gc.fft.fft([1.0], norm="unit"), gc.UsageError, "norm is"),
        (lambda: gc.fft.fft(1.0), gc.ShapeError, "out of range"),
        (lambda: gc.fft.fftn([[1.0]], (1,), (0, 1)), gc.ShapeError, "1 lengths for 2 axes"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_spectrum_is_saved_and_exported(tmp_path):
    x, value = gc.input("x", ("rows", 134)), numbers(2, 134, dtype="complex64").real.copy()
    power = abs(gc.fft.rfft(x)) + abs(gc.fft.rfft(x, 256))[:, :68]
    expected = abs(np.fft.rfft(value)) + abs(np.fft.rfft(value, 256))[:, :68]
    gc.compile(power).save(tmp_path / "power.gc")
    assert close(expected, gc.load(tmp_path / "power.gc")(value))
    gc.onnx.export(power, tmp_path / "power.onnx")
    assert close(
        expected, onnxruntime.InferenceSession(tmp_path / "power.onnx").run(None, {"x": value})[0], 1e-7
    )
    with pytest.raises(gc.GraphcError, match="is complex64; pass its real and imag"):
        gc.onnx.export(gc.fft.fft(x), tmp_path / "spectrum.onnx")
