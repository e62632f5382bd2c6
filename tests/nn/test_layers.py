"""Each layer against PyTorch's, given its state dict, at several sizes from one compile."""

import numpy as np
import pytest
import torch

import graphc as gc

ROWS = ("a", "b", 6)
IMAGES = ("n", 4, "h", "w")
SIGNALS, VOLUMES = ("n", 4, "w"), ("n", 4, "a", "h", "w")
SIZES = [
    {"a": 3, "b": 5, "n": 2, "h": 9, "w": 8},
    {"a": 1, "b": 1, "n": 1, "h": 7, "w": 13},
]

# Each builds a layer from either library's nn, and gives the input's shape.
CASES = {
    "linear": (lambda nn: nn.Linear(6, 5), ROWS),
    "linear without bias on a vector": (lambda nn: nn.Linear(6, 5, bias=False), (6,)),
    "layer norm": (lambda nn: nn.LayerNorm(6), ROWS),
    "layer norm over two axes": (lambda nn: nn.LayerNorm((2, 6), eps=0.1, bias=False), ("a", 2, 6)),
    "layer norm without weights": (lambda nn: nn.LayerNorm(6, elementwise_affine=False), ROWS),
    "rms norm": (lambda nn: nn.RMSNorm(6), ROWS),
    "rms norm over two axes": (lambda nn: nn.RMSNorm([2, 6], eps=0.1), ("a", 2, 6)),
    "softmax": (lambda nn: nn.Softmax(dim=1), ROWS),
    "log softmax": (lambda nn: nn.LogSoftmax(-1), ROWS),
    "flatten": (lambda nn: nn.Sequential(nn.Identity(3), nn.Dropout(), nn.Flatten()), IMAGES),
    "conv1d": (lambda nn: nn.Conv1d(4, 6, 3, stride=2, padding=1), ("n", 4, "w")),
    "conv1d circular": (lambda nn: nn.Conv1d(4, 2, 4, padding="same", padding_mode="circular"), (4, "w")),
    "conv2d": (lambda nn: nn.Conv2d(4, 5, 3, padding=1), IMAGES),
    "conv2d grouped": (lambda nn: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, False), IMAGES),
    "conv2d reflected": (lambda nn: nn.Conv2d(4, 4, 3, padding=2, groups=4, padding_mode="reflect"), IMAGES),
    "conv2d replicated": (lambda nn: nn.Conv2d(4, 2, 3, padding=(1, 2), padding_mode="replicate"), IMAGES),
    "conv transpose": (lambda nn: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGES),
    "max pool": (lambda nn: nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGES),
    "average pool": (lambda nn: nn.AvgPool2d(3, padding=1, count_include_pad=False), IMAGES),
    "global pool": (lambda nn: nn.AdaptiveAvgPool2d(1), IMAGES),
    "adaptive pool": (lambda nn: nn.AdaptiveAvgPool2d((3, 10)), IMAGES),
    "adaptive pool that divides": (lambda nn: nn.AdaptiveAvgPool2d((2, None)), ("n", 3, 6, "w")),
    "batch norm": (lambda nn: nn.BatchNorm2d(4), IMAGES),
    "batch norm of rows": (lambda nn: nn.BatchNorm1d(6, affine=False), ("a", 6)),
    "batch norm without history": (lambda nn: nn.BatchNorm2d(4, track_running_stats=False), IMAGES),
    "encoder layer": (lambda nn: nn.TransformerEncoderLayer(6, 2, 8), ROWS),
    "pre-norm encoder": (
        lambda nn: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(6, 3, 8, 0.1, "gelu", batch_first=True, norm_first=True, bias=False),
            num_layers=2,
            norm=nn.LayerNorm(6),
            enable_nested_tensor=False,
        ),
        ROWS,
    ),
}
# Their gradients are compared too.
WITH_GRADIENTS = {
    "conv3d": (
        lambda nn: nn.Conv3d(4, 6, (1, 2, 3), (1, 2, 1), 1, groups=2, padding_mode="replicate"),
        VOLUMES,
    ),
    "conv transpose 1d": (lambda nn: nn.ConvTranspose1d(4, 3, 4, 3, 1, 2, dilation=2), SIGNALS),
    "conv transpose 3d": (lambda nn: nn.ConvTranspose3d(4, 2, (2, 3, 1), 2, (0, 1, 0), 1, 2), VOLUMES),
    "pools 1d": (lambda nn: nn.Sequential(nn.MaxPool1d(2, 1, 1, 2), nn.AvgPool1d(3, 2, 1, True)), SIGNALS),
    "pools 3d": (
        lambda nn: nn.Sequential(nn.MaxPool3d(2, 1, 1), nn.AvgPool3d(2, 2, 1, True, False)),
        VOLUMES,
    ),
    "adaptive 1d": (lambda nn: nn.Sequential(nn.AdaptiveMaxPool1d(6), nn.AdaptiveAvgPool1d(4)), SIGNALS),
    "adaptive max 2d": (
        lambda nn: nn.Sequential(nn.AdaptiveMaxPool2d((4, None)), nn.AdaptiveMaxPool2d(1)),
        IMAGES,
    ),
    "adaptive 3d": (
        lambda nn: nn.Sequential(nn.AdaptiveMaxPool3d((None, 4, 6)), nn.AdaptiveAvgPool3d(2)),
        VOLUMES,
    ),
    "upsample": (
        lambda nn: nn.Sequential(nn.Upsample(None, 2), nn.Upsample((5, 19), None, "bicubic")),
        IMAGES,
    ),
    "group norm": (lambda nn: nn.GroupNorm(2, 4), IMAGES),
    "instance norm 1d": (lambda nn: nn.InstanceNorm1d(4), (4, "w")),
    "instance norm 2d": (lambda nn: nn.InstanceNorm2d(4, track_running_stats=True), IMAGES),
    "instance norm 3d": (lambda nn: nn.InstanceNorm3d(4, eps=0.1, affine=True), VOLUMES),
    "batch norm 3d": (lambda nn: nn.BatchNorm3d(4), VOLUMES),
}
ON_OPENCL = ["linear", "conv2d", "batch norm", "encoder layer"]

ACTIVATIONS = [
    lambda nn: nn.ReLU(inplace=False),
    lambda nn: nn.GELU(),
    lambda nn: nn.GELU("tanh"),
    lambda nn: nn.SiLU(),
    lambda nn: nn.Tanh(),
    lambda nn: nn.Sigmoid(),
    lambda nn: nn.LeakyReLU(0.2),
    lambda nn: nn.ELU(0.5),
    lambda nn: nn.Softplus(),
    lambda nn: nn.Softplus(2, 3),
    lambda nn: nn.Mish(),
    lambda nn: nn.ReLU6(),
    lambda nn: nn.Hardsigmoid(),
    lambda nn: nn.Hardswish(),
]


@pytest.mark.parametrize(
    ("case", "device"),
    [(case, device) for case in CASES for device in ("reference", "cpu")]
    + [(case, "opencl") for case in ON_OPENCL],
)
def test_layer_equals_pytorch(case, device, twins, rng):
    build, shape = CASES[case]
    ours, theirs = twins(build)
    program = gc.compile(ours(gc.input("x", shape)), device=device)
    for sizes in SIZES:
        x = rng.standard_normal([sizes.get(size, size) for size in shape], np.float32)
        assert gc.testing.nmse(theirs(torch.from_numpy(x)).detach(), program(x=x)) < 1e-10


@pytest.mark.parametrize(
    ("case", "device"),
    [(case, "reference") for case in WITH_GRADIENTS]
    + [(case, "cpu") for case in ("conv3d", "adaptive 1d", "upsample", "group norm")],
)
def test_layer_and_its_gradients_equal_pytorch(case, device, twins, rng):
    build, shape = WITH_GRADIENTS[case]
    ours, theirs = twins(build)
    x = gc.input("x", shape)
    y = ours(x)
    program = gc.compile([y, *gc.grad(y.sin().sum(), [x, *ours.parameters()])], device=device)
    for sizes in SIZES:
        data = rng.standard_normal([sizes.get(size, size) for size in shape], np.float32)
        given = torch.tensor(data, requires_grad=True)
        result = theirs(given)
        gradients = torch.autograd.grad(result.sin().sum(), [given, *theirs.parameters()])
        for expected, found in zip([result.detach(), *gradients], program(x=data), strict=True):
            assert gc.testing.nmse(expected, found) < 1e-10


def test_activations_equal_pytorch(device):
    x = gc.input("x", ("n",))
    program = gc.compile([build(gc.nn)(x) for build in ACTIVATIONS], device=device)
    for values in (np.linspace(-8, 8, 65), [-100, 100, 1, np.nan]):
        data = np.float32(values)
        for build, result in zip(ACTIVATIONS, program(x=data)):
            theirs = build(torch.nn)
            assert gc.testing.nmse(theirs(torch.from_numpy(data)), result) < 1e-10, theirs


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_layers_keep_their_dtype(dtype):
    for build, shape in (CASES | WITH_GRADIENTS).values():
        assert build(gc.nn).astype(dtype)(gc.input("x", shape, dtype)).dtype == dtype
    for build in ACTIVATIONS:
        assert build(gc.nn)(gc.input("x", ROWS, dtype)).dtype == dtype


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(300, 400),
        lambda nn: nn.Embedding(300, 40, padding_idx=-1),
        lambda nn: nn.Conv2d(16, 400, 3, groups=2),
        lambda nn: nn.ConvTranspose2d(16, 400, 3, groups=2),
        lambda nn: nn.BatchNorm2d(4),
        lambda nn: nn.ModuleDict({"up": nn.ConvTranspose3d(16, 400, 2), "norm": nn.GroupNorm(2, 4)}),
        lambda nn: nn.MultiheadAttention(512, 4, add_bias_kv=True, kdim=32),
        lambda nn: nn.Transformer(400, 2, 2, 1, 500, batch_first=True),
    ],
)
def test_first_values_are_spread_as_pytorchs(build):
    torch.manual_seed(0)
    gc.manual_seed(0)
    ours, theirs = build(gc.nn).state_dict(), build(torch.nn).state_dict()
    assert list(ours) == list(theirs)
    for name, leaf in ours.items():
        found, expected = leaf.numpy(), theirs[name].numpy()
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.std() == pytest.approx(expected.std(), rel=0.15), name
        assert found.mean() == pytest.approx(expected.mean(), abs=0.25 * float(expected.std())), name


def test_the_seed_decides_first_values_and_nothing_runs(monkeypatch):
    monkeypatch.setenv("GRAPHC_DEVICE", "no such device")

    def values(seed):
        gc.manual_seed(seed)
        model = gc.nn.Transformer(4, 2, 2, 1, 8).astype("float16")
        return np.concatenate([leaf.numpy().ravel() for leaf in model.parameters()])

    assert np.array_equal(values(1), values(1))
    assert not np.array_equal(values(1), values(2))


def test_embedding_gives_rows_and_refuses_other_ids(device):
    layer = gc.nn.Embedding(5, 3, padding_idx=1)
    program = gc.compile(layer(gc.input("ids", ("a", "b"), "int64")), device=device)
    result = program(ids=[[4, 1], [0, 4]])
    assert np.array_equal(result, layer.weight.numpy()[[[4, 1], [0, 4]]])
    assert not result[0, 1].any()
    for outside in (-1, 5):
        with pytest.raises(gc.IndexRangeError, match=f"index {outside} is out of range"):
            program(ids=[[0, outside]])


def test_dropout_draws_afresh_from_the_seed(device):
    program = gc.compile(gc.nn.Dropout(0.75)(gc.input("x", ("n",))), device=device)
    ones = np.ones(10_000, np.float32)
    gc.manual_seed(3)
    first, second = program(x=ones), program(x=ones)
    assert set(first) == {0, 4}
    assert first.mean() == pytest.approx(1, abs=0.06)
    assert not np.array_equal(first, second)
    gc.manual_seed(3)
    assert np.array_equal(program(x=ones), first)


def test_dropout_of_everything_gives_zeros():
    assert not gc.nn.Dropout(1)(gc.ones(9)).numpy(device="reference").any()


def assert_same_state(ours, theirs):
    for name, expected in theirs.state_dict().items():
        assert gc.testing.nmse(expected, ours.state_dict()[name].numpy()) < 1e-10, name


@pytest.mark.parametrize(
    ("momentum", "device"), [(0.1, "reference"), (None, "reference"), (0.1, "cpu"), (0.1, "opencl")]
)
def test_training_batch_norm_moves_its_statistics_for_other_programs(momentum, device, twins, rng):
    ours, theirs = twins(lambda nn: nn.BatchNorm2d(4, momentum=momentum))
    x = gc.input("x", IMAGES)
    evaluate = gc.compile(ours(x), device=device)
    train = gc.compile(ours.train()(x), device=device)
    for shape in [(2, 4, 3, 5), (1, 4, 1, 2), (3, 4, 2, 2)]:
        data = rng.standard_normal(shape, np.float32) * 2 + 1
        assert gc.testing.nmse(theirs.train()(torch.from_numpy(data)).detach(), train(x=data)) < 1e-10
        assert gc.testing.nmse(theirs.eval()(torch.from_numpy(data)).detach(), evaluate(x=data)) < 1e-10
        assert_same_state(ours, theirs)
    with pytest.raises(gc.ShapeError, match="two values a channel"):
        train(x=np.ones((1, 4, 1, 1)))
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_used_twice_moves_twice(momentum, twins, rng):
    ours, theirs = twins(lambda nn: nn.BatchNorm1d(4, momentum=momentum))
    first, second = rng.standard_normal((2, 5, 4), np.float32)
    (ours.train()(first) + ours(second)).numpy(device="reference")
    theirs.train()(torch.from_numpy(first))
    theirs(torch.from_numpy(second))
    assert_same_state(ours, theirs)


def test_training_instance_norm_moves_its_statistics(twins, rng):
    ours, theirs = twins(lambda nn: nn.InstanceNorm1d(4, affine=True, track_running_stats=True))
    data = rng.standard_normal((3, 4, 5), np.float32) + 1
    assert (
        gc.testing.nmse(theirs.train()(torch.from_numpy(data)).detach(), ours.train()(data).numpy()) < 1e-10
    )
    assert_same_state(ours, theirs)


def test_a_module_dict_is_a_dict_of_children():
    first, second = gc.nn.Linear(1, 1, bias=False), gc.nn.ReLU()
    layers = gc.nn.ModuleDict([("b", first), ("gone", second)]).eval()
    layers.update(gc.nn.ModuleDict({"a": second}))
    del layers["gone"]
    assert (list(layers.items()), len(layers), layers["a"]) == ([("b", first), ("a", second)], 2, second)
    assert ("b" in layers, "training" in layers, list(layers.state_dict())) == (True, False, ["b.weight"])
    with pytest.raises(KeyError):
        layers["training"]
    layers.clear()
    assert layers.children() == []


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: gc.nn.Linear(3.0, 4), gc.DTypeError, "in_features must be an integer"),
        (lambda: gc.nn.Linear(3, -4), gc.ShapeError, "out_features must be at least 0"),
        (lambda: gc.nn.Linear(3, 4, dtype="int8"), gc.DTypeError, "must be floats"),
        (lambda: gc.nn.Linear(3, 4)(gc.ones((2, 5))), gc.ShapeError, "inner sizes differ"),
        (lambda: gc.nn.Embedding(3, 4, 3), gc.IndexRangeError, "padding_idx 3"),
        (lambda: gc.nn.Embedding(3, 4)(gc.ones(2)), gc.DTypeError, "must be integers"),
        (lambda: gc.nn.Dropout(1.5), gc.UsageError, "from 0 to 1"),
        (lambda: gc.nn.LayerNorm((2, 3))(gc.ones((3, 2))), gc.ShapeError, r"does not end in \(2, 3\)"),
        (lambda: gc.nn.Conv2d(3, 4, 3, groups=2), gc.ShapeError, "2 groups"),
        (lambda: gc.nn.Conv2d(3, 4, (3, 3, 3)), gc.ShapeError, "kernel_size"),
        (lambda: gc.nn.Conv2d(3, 4, 3, 2, "same"), gc.UsageError, "stride of 1"),
        (lambda: gc.nn.Conv1d(3, 4, 3, padding_mode="wrap"), gc.UsageError, "circular"),
        (lambda: gc.nn.MaxPool2d(2, return_indices=True), gc.UsageError, "return_indices"),
        (lambda: gc.nn.BatchNorm2d(3)(gc.ones((2, 3))), gc.ShapeError, "4 axes"),
        (lambda: gc.nn.BatchNorm2d(3)(gc.ones((2, 1, 2, 2))), gc.ShapeError, "3 channels"),
        (lambda: gc.nn.GroupNorm(3, 4), gc.ShapeError, "3 groups"),
        (lambda: gc.nn.GroupNorm(2, 4)(gc.ones((2, 6))), gc.ShapeError, "4 channels"),
        (lambda: gc.nn.InstanceNorm1d(2)(gc.ones((2, 1))), gc.ShapeError, "two values a channel"),
        (lambda: gc.nn.AdaptiveAvgPool3d((1, 2)), gc.ShapeError, "one or 3 sizes"),
        (lambda: gc.nn.MaxPool3d(2)(gc.ones((2, 2, 2))), gc.ShapeError, "depth, height, width"),
        (lambda: gc.nn.ModuleDict({"keys": gc.nn.ReLU()}), gc.UsageError, "that no method has"),
        (lambda: gc.nn.MultiheadAttention(6, 4), gc.ShapeError, "4 heads"),
        (lambda: gc.nn.TransformerEncoderLayer(6, 2, activation="swish"), gc.UsageError, "'swish'"),
    ],
)
def test_mistakes_name_their_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_steep_softplus_is_its_input_where_the_product_overflows():
    values = np.float32([1e30, -1e30])
    found = gc.nn.Softplus(1e10)(values).numpy(device="reference")
    np.testing.assert_array_equal(found, torch.nn.Softplus(1e10)(torch.tensor(values)))
