"""Layers become the ONNX ops that runtimes have kernels for."""

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc import nn
from graphc.tensors.quantized import dequantize
from tests.onnx.exporting.round_trip import RUNNERS, Exported

IMAGE = ("n", 4, "height", "width")
# The ops that do work. A check of sizes is a `Gather` too, so windows are told by their `Transpose`.
WORK = {
    "Conv", "MaxPool", "AveragePool", "MatMul", "Gemm", "Transpose", "Expand", "ReduceSum", "ReduceMean",
    "BatchNormalization", "LayerNormalization", "Softmax", "LogSoftmax", "Gelu", "Relu", "LeakyRelu", "Clip",
    "Sigmoid", "Exp", "Erf",
}  # fmt: skip


def work_of(exported):
    return {op: count for op, count in exported.ops.items() if op in WORK}


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.standard_normal(shape, "float32")


@pytest.fixture
def images(draw):
    return [{"x": draw(n, 4, height, width)} for n, height, width in ((2, 9, 11), (1, 16, 7), (0, 8, 8))]


LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1), {"Conv": 1}),
    "pointwise": (lambda: nn.Conv2d(4, 1, 1, bias=False), {"Conv": 1}),
    "grouped": (lambda: nn.Conv2d(4, 6, (3, 2), dilation=2, groups=2), {"Conv": 1}),
    "uneven padding": (lambda: nn.Conv2d(4, 6, 4, padding="same"), {"Conv": 1}),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), {"Conv": 1}),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), {"MaxPool": 1, "AveragePool": 1}),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1), {"AveragePool": 1}),
    "halving pool": (lambda: nn.AvgPool2d(2), {"AveragePool": 1}),
    "batch norm": (lambda: nn.BatchNorm2d(4).eval(), {"BatchNormalization": 1}),
    "relu": (nn.ReLU, {"Relu": 1}),
    "relu6": (nn.ReLU6, {"Clip": 1}),
    "leaky relu": (nn.LeakyReLU, {"LeakyRelu": 1}),
    "gelu": (nn.GELU, {"Gelu": 1}),
    "silu": (nn.SiLU, {"Sigmoid": 1}),
    "softmax": (lambda: lambda x: gc.softmax(x, 1), {"Softmax": 1}),
    "log softmax": (lambda: gc.log_softmax, {"LogSoftmax": 1}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_its_onnx_op(name, images, draw):
    make, ops = LAYERS[name]
    layer = make()
    for leaf in layer.state_dict().values() if name == "batch norm" else ():
        leaf.set(abs(draw(4)) if leaf.ndim else 0)
    assert work_of(Exported(layer(gc.input("x", IMAGE))).agrees(*images)) == ops


def test_a_16_bit_convolution_is_widened_around_one_conv(images):
    x = gc.input("x", IMAGE).astype("float16")
    layers = nn.Conv2d(4, 4, 3, dtype="float16"), nn.Conv2d(4, 4, 3, groups=4, dtype="float16")
    assert work_of(Exported(layers[1](layers[0](x))).agrees(*images, nmse=1e-6)) == {"Conv": 2}


def test_other_convolutions_and_pools_need_no_gather_of_windows(images, draw):
    x = gc.input("x", IMAGE)
    outputs = [
        gc.conv1d(x[:, :, 0], draw(3, 4, 2), stride=2),
        gc.conv_transpose2d(x, draw(4, 3, 3, 2), stride=2),
    ]
    outputs += [gc.max_pool2d(x, 3, 2, ceil_mode=True), gc.avg_pool2d(x, 3, 2, 1, True, False)]
    ops = Exported(outputs).agrees(*images).ops
    assert (ops["Conv"], ops["MaxPool"], ops["AveragePool"], ops["MatMul"]) == (3, 1, 2, 0)


def test_a_pool_keeps_nan_and_infinities(draw):
    values = draw(1, 16, 12, 12)
    values[0, :, 3, 4], values[0, :, 8, 8], values[0, :, 9, 9] = np.nan, np.inf, -np.inf
    x = gc.input("x", values.shape)
    Exported([gc.max_pool2d(x, 3, 2, 1), gc.max_pool2d(gc.relu(x), 2), gc.avg_pool2d(x, 2)]).agrees(
        {"x": values}
    )


def test_a_linear_layer_is_a_gemm_and_a_product_broadcasts_its_batch(draw):
    x, y = gc.input("x", ("n", 5)), gc.input("y", ("n", 3, 2, 5))
    feeds = [{"x": draw(n, 5), "y": draw(n, 3, 2, 5)} for n in (0, 1, 4)]
    assert work_of(Exported(nn.Linear(5, 7)(x)).agrees(*feeds)) == {"Gemm": 1}
    assert work_of(Exported(y @ gc.tensor(draw(3, 5, 2))).agrees(*feeds)) == {"MatMul": 1}


def test_norms_are_one_op_whether_or_not_they_were_written_out(draw):
    x, weight, bias = gc.input("x", ("n", 3, 8)), gc.tensor(draw(8)), gc.tensor(draw(8))
    centred = x - x.mean(-1, keepdims=True)
    written = centred / gc.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias
    for norm in (written, gc.layer_norm(x, weight, bias), gc.layer_norm(x, None, bias)):
        exported = Exported(norm).agrees({"x": draw(2, 3, 8)})
        assert exported.ops.keys() - {"Expand"} == {"LayerNormalization"}
    assert work_of(Exported(gc.rms_norm(x, weight)).agrees({"x": draw(2, 3, 8)})) == {"ReduceMean": 1}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["none", "bool", "float"])
def test_attention_is_two_products_around_a_softmax(kind, causal, draw):
    q, k = gc.input("q", ("n", 4, "queries", 8)), gc.input("k", ("n", 2, "keys", 8))
    keep = gc.input("keep", ("n", 1, 1, "keys"), "bool")
    mask = {"none": None, "bool": keep, "float": gc.where(keep, 0.5, -np.inf)}[kind]
    feeds = [
        {"q": draw(3, 4, queries, 8), "k": draw(3, 2, keys, 8), "keep": draw(3, 1, 1, keys) > 0}
        for queries, keys in ((1, 7), (5, 5), (6, 2), (2, 0))
    ]
    feeds[0]["keep"][0] = False
    exported = Exported(gc.attention(q, k, k, mask, causal)).agrees(*feeds)
    assert work_of(exported) == {"MatMul": 2, "Softmax": 1, "Transpose": 1}


def test_topk_and_argmax_sort_no_more_than_they_must(draw):
    x = gc.input("x", ("n", 50))
    exported = Exported([gc.topk(x, 3), x.argmax(-1)]).agrees({"x": draw(4, 50)})
    (topk,) = (node for node in exported.model.graph.node if node.op_type == "TopK")
    (count,) = (item for item in exported.model.graph.initializer if item.name == topk.input[1])
    assert onnx.numpy_helper.to_array(count).tolist() == [3]
    assert not exported.ops["Log"]


@pytest.mark.parametrize("standard", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights_stay_small(bits, standard, draw):
    model = nn.Sequential(nn.Embedding(300, 200), nn.Linear(200, 300))
    nn.quantize(model, bits=bits)
    ids = gc.input("ids", ("n", "tokens"), "int64")
    exported = Exported(model(ids), standard=standard, state_dict=model)
    exported.agrees({"ids": np.array([[0, 299, 7]])}, {"ids": np.array([[1], [2]])})
    assert len(exported.data) < 2 * 300 * 200 * (bits / 8 + 0.4)
    is_packed = bits == 4 and not standard
    assert [x.domain for x in exported.model.opset_import] == ["", "com.microsoft"][: 1 + is_packed]
    assert exported.ops["MatMulNBits"] == is_packed


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("groups", [1, 3, 4])
def test_quantized_weights_with_zero_points(bits, groups, rng, draw):
    codes = rng.integers(256, size=(5, groups * 4 * bits), dtype="uint8")
    zeros = rng.integers(2**bits, size=(5, groups), dtype="uint8")
    x = gc.input("x", ("n", 32 * groups))
    outputs = [
        x @ dequantize(codes, draw(5, groups), own, bits=bits).T for own in (zeros, zeros + np.float32(0.5))
    ]
    Exported(outputs).agrees(*({"x": draw(n, 32 * groups)} for n in (0, 1, 6)))


def test_gradients_of_a_whole_model(images, draw):
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, padding=1), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(6, 6, 2, groups=6)
    )
    features = model(gc.input("x", IMAGE)).flatten(2).mT
    block, head = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True), nn.Linear(6, 3)
    logits = head(block(features).mean(1))
    loss = nn.cross_entropy(logits, gc.arange(logits.shape[0]) % 3)
    weights = [*model.parameters(), block.linear1.weight, *head.parameters()]
    Exported([loss, gc.grad(loss, weights)]).agrees(*images[:2], nmse=1e-8)


def test_random_draws_are_fresh_in_each_run_stream_and_round():
    count = gc.dim("n")
    _, rounds = gc.scan(lambda carry, _: (carry, gc.random.uniform((count,))), 0, length=2)
    exported = Exported(
        [gc.random.uniform((count,)), gc.random.uniform((count,)), gc.random.normal((count,)), rounds]
    )
    for name in RUNNERS:
        results, feed = exported.runner(name), {"n": 40_000}
        (first, second, normal, rounds), again = results(feed), results(feed)[0]
        assert 0 <= first.min() <= first.max() < 1
        np.testing.assert_allclose(
            [first.mean(), first.var(), normal.mean(), normal.std()], [0.5, 1 / 12, 0, 1], atol=0.04
        )
        correlations = np.corrcoef([first, second, again, *rounds])
        np.testing.assert_allclose(correlations, np.eye(5), atol=0.04)
