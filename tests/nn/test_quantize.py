import copy
import gc as garbage
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc import nn

FIXTURE = Path(__file__).with_name("quantized_v1.safetensors")
BITS = pytest.mark.parametrize("bits", [8, 4])


def stored_matrix(state, name, width):
    """What the documented format says that a weight's codes and scales stand for."""
    if f"{name}.codes8" in state:
        steps = np.asarray(state[f"{name}.codes8"]) - 128.0
    else:
        codes = np.asarray(state[f"{name}.codes4"])
        steps = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1) - 8.0
    scales = np.asarray(state[f"{name}.scales"]).astype(np.float64)
    return (steps * np.repeat(scales, steps.shape[1] // scales.shape[1], 1))[:, :width].astype(np.float32)


def rounded_twin(build, quantized):
    """A float model with the values that the quantized one stands for."""
    twin, state = build(), quantized.state_dict()
    for name, leaf in twin.state_dict().items():
        leaf.set(state[name].numpy() if name in state else stored_matrix(state, name, leaf.shape[1]))
    return twin


def holding(values):
    layer = nn.Linear(values.shape[1], values.shape[0], bias=False)
    layer.weight.set(values)
    return layer


class Tied(nn.Module):
    def __init__(self, width=40):
        self.table, self.head = nn.Embedding(7, width, padding_idx=1), nn.Linear(width, 7)
        self.head.weight = self.table.weight
        self.inner = nn.Sequential(nn.Linear(width, 64), nn.LayerNorm(64), nn.Linear(64, width))

    def forward(self, ids):
        return self.head(self.inner(self.table(ids)))


@pytest.fixture(autouse=True)
def seeded():
    gc.manual_seed(0)


@BITS
def test_a_model_computes_with_its_stored_values_at_every_size(bits, device):
    model, ids = nn.quantize(Tied(), bits), gc.input("ids", ("n",), "int64")
    program, expected = (
        gc.compile(model(ids), device),
        gc.compile(rounded_twin(Tied, model)(ids), "reference"),
    )
    for tokens in ([3], [], [0, 1, 6] * 7):
        tokens = np.array(tokens, int)
        assert gc.testing.nmse(expected(ids=tokens), program(ids=tokens)) < 1e-10
    with pytest.raises(gc.IndexRangeError, match="index 7"):
        program(ids=[7])


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@BITS
def test_a_run_holds_no_float_copy_of_a_weight(bits, device):
    model = nn.quantize(nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 512)), bits)
    program = gc.compile(model(gc.input("ids", ("n",), "int64")), device)
    assert program.peak_memory(n=1) < 256 * 300 // 2


@pytest.mark.parametrize(
    ("bits", "group_size", "gain"), [(8, None, 1), (8, 32, 0.9), (4, None, 0.75), (4, 64, 0.75)]
)
def test_the_error_is_below_that_of_scaling_by_the_largest_weight(bits, group_size, gain, rng):
    values = rng.standard_normal((64, 128), np.float32)
    groups = values.reshape(-1, group_size or {8: 128, 4: 32}[bits])
    step = abs(groups).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    plain = gc.testing.nmse(groups, np.round(groups / step) * step)
    state = nn.quantize(holding(values), bits, group_size=group_size).state_dict()
    assert state["weight.scales"].size == len(groups)
    assert gc.testing.nmse(values, stored_matrix(state, "weight", 128)) < gain * plain


@BITS
@pytest.mark.parametrize("width", [1, 31, 33])
def test_rows_of_any_width_and_magnitude_keep_their_precision(bits, width, rng):
    values = (rng.standard_normal((5, width)) * [[0], [1e-30], [1], [1e30], [1]]).astype(np.float32)
    values[4] = 3
    found = nn.quantize(holding(values), bits).weight.numpy(device="reference")
    assert (abs(found - values) <= abs(values).max(1, keepdims=True) * 2.0 ** (1 - bits) * 1.5).all()


@BITS
def test_the_transformer_layers_and_separate_projections_work(bits, rng):
    def build():
        return nn.ModuleList(
            [nn.Transformer(32, 2, 1, 1, 48), nn.MultiheadAttention(32, 4, kdim=8, vdim=40)]
        ).eval()

    x, y, k, v = (rng.standard_normal((5, 2, width), np.float32) for width in (32, 32, 8, 40))
    model = nn.quantize(build(), bits)
    assert [name for name, leaf in model.named_parameters() if leaf.ndim > 1] == []
    found, expected = (each[1](each[0](x, y), k, v)[0] for each in (model, rounded_twin(build, model)))
    assert gc.testing.nmse(expected.numpy(device="reference"), found.numpy()) < 1e-9


def test_tied_weights_stay_tied_and_the_floats_are_freed():
    model = Tied()
    floats = weakref.ref(model.table.weight.storage)
    state = nn.quantize(model, 4).state_dict()
    garbage.collect()
    assert floats() is None
    assert state["head.weight.codes4"] is state["table.weight.codes4"]
    assert not model.table.weight[1].numpy(device="reference").any()


@BITS
def test_saved_codes_load_into_a_compiled_program(bits, tmp_path):
    saved, loaded = (nn.quantize(Tied(), bits) for _ in range(2))
    ids = gc.input("ids", ("n",), "int64").set([2, 5])
    program = gc.compile(loaded(ids))
    assert not np.allclose(program(), saved(ids).numpy())
    gc.save_weights(saved.state_dict(), tmp_path)
    loaded.load_state_dict(gc.load_weights(tmp_path))
    np.testing.assert_array_equal(program(), saved(ids).numpy())


@pytest.mark.parametrize(("saved", "loading"), [(None, 4), (8, None), (8, 4)])
def test_a_state_in_another_format_is_refused_with_the_way_to_load_it(saved, loading):
    source, target = (
        nn.quantize(nn.Linear(16, 2), bits) if bits else nn.Linear(16, 2) for bits in (saved, loading)
    )
    with pytest.raises(gc.UsageError, match=r"gc\.nn\.quantize"):
        target.load_state_dict(source.state_dict())


def test_version_1_of_the_format_still_loads():
    model = nn.Sequential(nn.quantize(nn.Linear(40, 2, bias=False), 4), nn.quantize(nn.Embedding(1, 3), 8))
    model.load_state_dict(gc.load_weights(FIXTURE))
    steps = np.arange(40) % 16 - 8
    expected = [steps * np.repeat([0.5, -2], [32, 8]), -steps.clip(-7) * np.repeat([1, 0.25], [32, 8])]
    np.testing.assert_array_equal(model[0].weight.numpy(device="reference"), expected)
    np.testing.assert_array_equal(model[1].weight.numpy(device="reference"), [[-32, 0, 31.75]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_model_stays_one_before_or_after(dtype, rng):
    values, x = rng.integers(-99, 99, (8, 64)) / 64, gc.tensor(rng.standard_normal((3, 64)), dtype)
    before, after = nn.quantize(holding(values).astype(dtype)), nn.quantize(holding(values)).astype(dtype)
    assert before(x).dtype == after(x).dtype == x.dtype
    np.testing.assert_array_equal(before(x).numpy(), after(x).numpy())
    assert gc.testing.nmse(holding(values).astype(dtype)(x).numpy(), before(x).numpy()) < 1e-4


def test_a_part_that_was_given_more_bits_first_keeps_them():
    model = Tied()
    nn.quantize(nn.ModuleList([model.table, model.head]), 8)
    names = nn.quantize(model, 4).state_dict()
    assert [name[-1] for name in names if "codes" in name] == ["8", "8", "4", "4"]
    with pytest.raises(gc.UsageError, match="already quantized"):
        nn.quantize(model, 4)


def test_the_float_parameters_around_quantized_layers_still_train(rng):
    model = nn.quantize(Tied(), 4)
    twin = rounded_twin(Tied, model)
    found, expected = (gc.grad((each([0, 4]) ** 2).sum(), each.inner[0].bias) for each in (model, twin))
    assert gc.testing.nmse(expected.numpy(device="reference"), found.numpy()) < 1e-9


def test_layers_without_rows_or_columns_are_left_alone():
    model = nn.quantize(nn.Sequential(nn.Linear(4, 0), nn.Linear(0, 4), nn.Linear(4, 2)))
    assert [name for name in model.state_dict() if "codes" in name] == ["2.weight.codes8"]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named_and_nothing_changes(value):
    model = nn.Sequential(nn.Linear(2, 1), holding(np.array([[1], [value]])))
    before = model.state_dict()
    with pytest.raises(gc.UsageError, match=r"'1\.weight' holds NaN or infinity"):
        nn.quantize(model)
    assert list(map(id, model.state_dict().values())) == list(map(id, before.values()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.quantize(Tied(), 3), "bits is 8 or 4, not 3"),
        (lambda: nn.quantize(Tied(), "int8"), "bits"),
        (lambda: nn.quantize(Tied(), 4, group_size=48), "multiple of 32, not 48"),
        (lambda: nn.quantize(Tied(), 4, group_size=0), "multiple of 32, not 0"),
        (lambda: nn.quantize(Tied().state_dict()), "not a dict"),
        (lambda: nn.quantize(nn.Conv2d(1, 1, 1)), "Conv2d has no Linear"),
        (lambda: nn.quantize(Tied()).head.weight.set(0), "quantized"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(gc.GraphcError, match=message):
        call()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_ties_and_has_codes_of_its_own(copied):
    model = nn.ModuleList([nn.Embedding(3, 40), nn.Linear(40, 3)])
    model[1].weight = model[0].weight
    before = nn.quantize(model, 4)[0].weight.numpy(device="reference")
    twin = copied(model)
    assert twin[1].weight is twin[0].weight
    np.testing.assert_array_equal(twin[0].weight.numpy(device="reference"), before)
    twin.load_state_dict({name: np.zeros_like(leaf) for name, leaf in twin.state_dict().items()})
    assert not twin[0].weight.numpy(device="reference").any()
    np.testing.assert_array_equal(model[0].weight.numpy(device="reference"), before)
