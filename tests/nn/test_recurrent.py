import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import graphc as gc

# The layer, its options, the input's shape, and whether it gets a first state and lengths.
CASES = {
    "rnn": ("RNN", {"num_layers": 2}, ("t", "n", 3), False, False),
    "padded relu rnn": ("RNN", {"nonlinearity": "relu", "bias": False}, ("t", "n", 3), True, True),
    "padded gru": ("GRU", {"bidirectional": True, "batch_first": True}, ("n", "t", 3), True, True),
    "gru without a batch": ("GRU", {"batch_first": True}, ("t", 3), True, False),
    "lstm": ("LSTM", {}, ("t", "n", 3), False, False),
    "padded deep lstm": (
        "LSTM",
        {"num_layers": 2, "bidirectional": True, "proj_size": 2},
        ("t", "n", 3),
        True,
        True,
    ),
}


def flat(result):
    return [x for part in result for x in flat(part)] if isinstance(result, tuple) else [result]


def as_state(parts):
    return tuple(parts) if len(parts) > 1 else next(iter(parts), None)


def energy(results):
    return sum((x * x + x).sum() for x in results)


def packed_call(layer, x, hx, lengths):
    steps = x.shape[layer.batch_first]
    output, last = layer(pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False), hx)
    return pad_packed_sequence(output, layer.batch_first, total_length=steps)[0], last


def assert_close(expected, found, tolerance=1e-9):
    for theirs, ours in zip(expected, found, strict=True):
        assert theirs.shape == ours.shape
        assert gc.testing.nmse(theirs.detach(), ours) < tolerance


def random_like(inputs, sizes, rng):
    known = {gc.dim(name): size for name, size in sizes.items()}
    return {
        name: rng.standard_normal([known.get(size, size) for size in x.shape], np.float32)
        for name, x in inputs.items()
    }


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_equal_pytorch(case, device, twins, rng):
    kind, options, shape, has_state, is_padded = CASES[case]
    ours, theirs = twins(lambda nn: getattr(nn, kind)(3, 4, **options))
    inputs = {"x": gc.input("x", shape)}
    if has_state:
        inputs |= {f"s{at}": gc.input(f"s{at}", x.shape) for at, x in enumerate(flat(ours(inputs["x"])[1]))}
    x, *state = inputs.values()
    results = flat(ours(x, as_state(state), lengths=gc.input("l", ("n",), "int32") if is_padded else None))
    program = gc.compile([*results, *gc.grad(energy(results), [x, *state, *ours.parameters()])], device)
    for steps, lengths in [(6, [2, 6, 1]), (1, [1]), (4, [3, 2])]:
        values = random_like(inputs, {"t": steps, "n": len(lengths)}, rng)
        x, *state = (torch.tensor(value, requires_grad=True) for value in values.values())
        hx = as_state(state)
        expected = flat(packed_call(theirs, x, hx, lengths) if is_padded else theirs(x, hx))
        expected += torch.autograd.grad(energy(expected), [x, *state, *theirs.parameters()])
        if is_padded:
            values["l"] = lengths
            for row, length in zip(values["x"].swapaxes(0, not ours.batch_first), lengths):
                row[length:] = np.nan
        assert_close(expected, program(values))


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        ("RNNCell", {"nonlinearity": "relu"}, (2, 3)),
        ("GRUCell", {"bias": False}, (3,)),
        ("LSTMCell", {}, (2, 3)),
    ],
)
def test_two_steps_of_a_cell_equal_pytorch(kind, options, shape, device, twins, rng):
    ours, theirs = twins(lambda nn: getattr(nn, kind)(3, 4, **options))
    x = torch.tensor(rng.standard_normal(shape, np.float32))
    results, expected = flat(ours(x, ours(x))), flat(theirs(x, theirs(x)))
    expected += torch.autograd.grad(energy(expected), list(theirs.parameters()))
    assert_close(expected, gc.compile([*results, *gc.grad(energy(results), ours.parameters())], device)())


def test_weights_start_uniform_within_pytorchs_bound():
    for weight in gc.nn.LSTM(300, 100, proj_size=50).parameters():
        assert 0.09 < np.abs(weight.numpy()).max() <= 0.1


def test_a_length_of_zero_keeps_the_first_state(device):
    first = np.full((2, 2, 4), 0.5, "float32")
    layer = gc.nn.GRU(3, 4, bidirectional=True)
    program = gc.compile(layer(gc.input("x", ("t", 2, 3)), first, lengths=[0, 0]), device)
    for steps in (0, 3):
        output, last = program(x=np.ones((steps, 2, 3)))
        np.testing.assert_array_equal(output, np.zeros((steps, 2, 8)))
        np.testing.assert_array_equal(last, first)


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_steps_is_an_error(length, device):
    output, _ = gc.nn.GRU(3, 4)(gc.input("x", ("t", 2, 3)), lengths=gc.input("lengths", (2,), "int64"))
    with pytest.raises(gc.IndexRangeError, match="GRU: lengths go from 0 to the number of steps"):
        gc.compile(output, device)(x=np.ones((5, 2, 3)), lengths=[5, length])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gc.nn.GRU(3, 4)(x, lengths=[1.0, 2.0]), gc.DTypeError, "lengths must be integers"),
        (lambda x: gc.nn.GRU(3, 4)(x, lengths=[1, 2, 3]), gc.ShapeError, r"lengths must be \(2,\)"),
        (lambda x: gc.nn.GRU(5, 4)(x), gc.ShapeError, r"must be \(steps, batch, 5\)"),
        (lambda x: gc.nn.GRUCell(3, 4)(x), gc.ShapeError, r"must be \(batch, 3\)"),
        (lambda x: gc.nn.GRU(3, 4)(x.astype("int64")), gc.DTypeError, "must be floats"),
        (lambda x: gc.nn.GRU(3, 4)(x, gc.zeros((2, 4))), gc.ShapeError, r"hx must be \(1, 2, 4\)"),
        (lambda x: gc.nn.LSTM(3, 4)(x, gc.zeros((1, 2, 4))), gc.UsageError, "must be a pair"),
        (lambda x: gc.nn.LSTM(3, 4, proj_size=4), gc.ShapeError, "less than hidden_size"),
        (lambda x: gc.nn.LSTM(3, 4, 0), gc.ShapeError, "num_layers must be at least 1"),
        (lambda x: gc.nn.RNN(3, 4, nonlinearity="gelu"), gc.UsageError, "'tanh' or 'relu'"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(gc.input("x", ("t", 2, 3)))


def test_dropout_acts_between_layers_and_only_in_training(twins, rng):
    ours, theirs = twins(lambda nn: nn.GRU(3, 4, 2, dropout=1.0))
    x = torch.tensor(rng.standard_normal((5, 2, 3), np.float32))
    for mode in (True, False):
        assert_close(theirs.train(mode)(x), gc.compile(ours.train(mode)(x), "reference")())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-24), ("float16", 1e-5), ("bfloat16", 1e-3)])
def test_other_dtypes_are_kept(dtype, tolerance, twins, rng):
    ours, theirs = twins(lambda nn: nn.LSTM(3, 4, 2))
    x = rng.standard_normal((5, 2, 3))
    results = flat(ours.astype(dtype)(gc.tensor(x, dtype)))
    assert {result.dtype for result in results} == {gc.nn.LSTM(3, 4, dtype=dtype).weight_hh_l0.dtype}
    assert_close(flat(theirs.double()(torch.tensor(x))), gc.compile(results)(), tolerance)


def test_autocast_stays_near_pytorch(twins, rng):
    ours, theirs = twins(lambda nn: nn.LSTM(3, 4, 2))
    x = torch.tensor(rng.standard_normal((5, 2, 3), np.float32))
    found = gc.compile(gc.grad(gc.autocast(energy(flat(ours(x)))), ours.parameters()))()
    expected = torch.autograd.grad(energy(flat(theirs(x))), list(theirs.parameters()))
    assert_close(expected, found, 1e-3)
    assert gc.testing.nmse(expected[0], found[0]) > 1e-9


def test_saved_weights_give_the_same_output(twins, rng, tmp_path):
    ours, theirs = twins(lambda nn: nn.LSTM(3, 4, bidirectional=True))
    gc.save_weights(ours.state_dict(), tmp_path / "lstm.safetensors")
    again = gc.nn.LSTM(3, 4, bidirectional=True)
    again.load_state_dict(gc.load_weights(tmp_path / "lstm.safetensors"))
    x = rng.standard_normal((5, 2, 3), np.float32)
    assert_close(flat(theirs(torch.tensor(x))), gc.compile(flat(again(x)))())


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_layer_equals_pytorch_with_the_rounded_weights(bits, device, twins, rng):
    ours, theirs = twins(lambda nn: nn.GRU(32, 32))
    gc.nn.quantize(ours, bits)
    assert sum(name.endswith(f".codes{bits}") for name in ours.state_dict()) == 2
    theirs.load_state_dict({name: torch.tensor(getattr(ours, name).numpy()) for name in theirs.state_dict()})
    x = rng.standard_normal((5, 2, 32), np.float32)
    assert_close(theirs(torch.tensor(x)), gc.compile(ours(gc.input("x", ("t", "n", 32))), device)(x=x))


def test_from_torch_leaves_the_length_open_after_an_export_that_fixed_it(rng):
    layer, x = torch.nn.LSTM(3, 4), torch.tensor(rng.standard_normal((7, 3, 3), np.float32))
    for dynamic in (None, {"input": {0: "t", 1: "n"}}):
        model = gc.from_torch(layer, {"input": torch.ones(5, 2, 3)}, dynamic)
    assert_close(flat(layer(x)), gc.compile(model.outputs)(input=x).values())
