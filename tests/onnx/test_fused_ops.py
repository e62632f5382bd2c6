"""ONNX Runtime's own ops, one node at a time, against its CPU kernels. Each compiles once for all sizes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import graphc as gc
from tests.onnx.single_node import session_for

# Batch, new tokens, past tokens, keys of cross attention.
SIZES = [{"b": 2, "s": 5, "p": 0, "k": 7}, {"b": 1, "s": 3, "p": 4, "k": 2}, {"b": 3, "s": 1, "p": 6, "k": 4}]
SIZES = [n | {"t": n["s"] + n["p"], "b2": 2 * n["b"]} for n in SIZES]
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype("float32")


def integers(high, *shape, dtype="int32"):
    return RNG.integers(0, high, shape).astype(dtype)


def fed(shape, make=lambda n, shape: floats(*shape)):
    """An input of the model. `make` gets the sizes by name, and its shape."""
    return shape.split(), make


def ids(shape, high, dtype="int32"):
    return fed(shape, lambda n, shape: integers(high, *shape, dtype=dtype))


def node_of(op, inputs, outputs=1, domain="com.microsoft", **attributes):
    """A model, and its feeds. An input is None, an array that becomes an initializer, or is `fed`."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs) if isinstance(x, tuple)}
    shapes = {name: [int(n) if n.isdigit() else n for n in x[0]] for name, x in given.items()}
    feeds = [
        {name: np.asarray(x[1](n, [n.get(size, size) for size in shapes[name]])) for name, x in given.items()}
        for n in SIZES
    ]
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shapes[name])
            for name, x in feeds[0].items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results[:3]]
        + [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results[3:]],
        [
            onnx.numpy_helper.from_array(np.asarray(x), n)
            for n, x in zip(names, inputs)
            if n and n not in given
        ],
    )
    opsets = [
        helper.make_opsetid(*pair) for pair in [("", 22 if op == "DeformConv" else 21), ("com.microsoft", 1)]
    ]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), *feeds


def is_tiled(program):
    return " attention -> " in program.explain()


X, PAST, BIAS = fed("b s 16"), fed("b 2 p 8"), fed("1 2 s t")
WEIGHTS = [floats(16, 48) / 4, floats(48)]
MASKS = {
    "none": None,
    "ends": fed("b", lambda n, shape: 1 + integers(n["t"], *shape)),
    "ends and starts": fed("b2", lambda n, _: np.int32([n["t"]] * n["b"] + [n["t"] // 2] * n["b"])),
    "keys": fed("b t", lambda n, shape: integers(2, *shape) | (np.arange(n["t"]) == 0)),
    "pairs": fed("b s t", lambda n, shape: integers(2, *shape) | (np.arange(n["t"]) == 0)),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_kind_of_mask(mask, agrees):
    inputs = [X, *WEIGHTS, MASKS[mask], fed("2 b 2 p 8")]
    causal = mask in ("none", "keys")
    assert is_tiled(agrees(*node_of("Attention", inputs, 2, num_heads=2, unidirectional=causal)))


def test_attention_with_a_bias_and_wider_values(agrees, device):
    inputs = [X, *WEIGHTS, ids("b s", 2), None, fed("b 2 s s")]
    attributes = {"qkv_hidden_sizes": [12, 12, 24], "scale": 0.3, "mask_filter_value": -3.0}
    agrees(*node_of("Attention", inputs, num_heads=2, **attributes), device=device)


def test_quantized_attention(agrees):
    weight = [integers(100, 16, 48, dtype="int8") - 50, floats(48), np.float32(0.01), floats(48) / 200]
    inputs = [ids("b s 16", 256, "uint8"), *weight, MASKS["keys"], np.uint8(120), np.zeros(48, "int8")]
    assert is_tiled(
        agrees(*node_of("QAttention", [*inputs, fed("2 b 2 p 8")], 2, num_heads=2, unidirectional=1))
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ([X, X, X, floats(48), MASKS["keys"], BIAS, PAST, PAST], 3, {"unidirectional": 1}),
        ([X, X, X, None, MASKS["ends"], None, PAST, PAST], 4, {"scale": 0.5}),
        ([X, fed("b k 16"), fed("b k 24"), floats(56), ids("b k", 2)], 3, {"mask_filter_value": -2.0}),
        ([X, fed("b 2 k 8"), fed("b 2 k 8"), floats(48)], 1, {}),
    ],
)
def test_multi_head_attention(inputs, outputs, attributes, agrees):
    program = agrees(*node_of("MultiHeadAttention", inputs, outputs, num_heads=2, **attributes))
    assert outputs == 4 or is_tiled(program)


@pytest.mark.parametrize("inputs", [[fed("b s 2 3 8")], [X, fed("b k 2 2 8")]])
def test_packed_heads_attend_as_separate_ones_do(inputs):
    """ONNX Runtime takes these only on GPUs."""
    model, feed, *_ = node_of("MultiHeadAttention", inputs, num_heads=2)
    *q, packed = feed.values()
    parts = [*q, *(x.reshape(*x.shape[:2], 16) for x in np.moveaxis(packed, 3, 0))]
    separate = node_of("MultiHeadAttention", [X, fed("b k 16"), fed("b k 16")], num_heads=2)[0]
    (expected,) = session_for(separate).run(None, {f"x{at}": x for at, x in enumerate(parts)})
    assert gc.testing.nmse(expected, gc.compile(gc.onnx.load(model).outputs)(feed)["y0"]) < 1e-10


LAST = fed("b", lambda n, shape: np.full(shape, n["t"] - 1, "int32"))
RAGGED = fed("b", lambda n, shape: np.int32(n["t"] - 1 - np.arange(n["b"]) * (n["s"] == 1)))
TOTAL, TURNS = fed("", lambda n, _: np.int32(n["t"])), [floats(20, 8), floats(20, 8)]
GROUPED = [fed("b s 64"), fed("b s 32"), fed("b s 32"), fed("b 2 p 16"), fed("b 2 p 16")]


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([*GROUPED, RAGGED, TOTAL, *TURNS], {"do_rotary": 1}),
        ([fed("b s 128"), None, None, *GROUPED[3:], LAST, TOTAL], {"local_window_size": 2, "scale": 0.1}),
        (
            [*GROUPED[:3], fed("b 2 9 16"), fed("b 2 9 16"), RAGGED, TOTAL],
            {"softcap": 2.0, "smooth_softmax": 1},
        ),
        (
            [*GROUPED, LAST, TOTAL, *TURNS, ids("b s", 15, "int64"), fed("b 1 s t"), floats(4)],
            {"do_rotary": 1, "rotary_interleaved": 1},
        ),
    ],
)
def test_group_query_attention(inputs, attributes, agrees):
    assert is_tiled(
        agrees(*node_of("GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attributes))
    )


SCALE, OTHER, ZERO = np.float32(0.0213), np.float32(0.0571), np.uint8(120)
CODES, IMAGE, LAST_IMAGE = (ids(shape, 256, "uint8") for shape in ("b s 16", "b 4 t 5", "b t 5 4"))
STEPS, TABLES = (
    [SCALE, ZERO, OTHER, ZERO],
    [floats(30, 16), floats(9, 16), floats(2, 16), floats(16), floats(16)],
)
SMALL = integers(100, 16, 6, dtype="int8") - 50  # with all 8 bits, ONNX Runtime saturates on some CPUs
WINDOW = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
PADDING = fed("b s", lambda n, _: np.int32(np.arange(n["s"]) <= integers(n["s"], n["b"], 1)))
BOXES = np.float32([[0, 0, 4, 5], [1.3, 0.4, 2.1, 9], [-3, -4, 20, 3], [2, 2, 2, 2]])


def nibbles(*shape):
    return integers(256, *shape, dtype="uint8")


NODES = [
    ("EmbedLayerNormalization", [ids("b s", 30), ids("b s", 2), *TABLES, PADDING], 3, {}),
    (
        "EmbedLayerNormalization",
        [ids("b s", 30), None, *TABLES[:2], None, *TABLES[3:], None, ids("1 s", 9)],
        2,
        {"epsilon": 0.1},
    ),
    (
        "QEmbedLayerNormalization",
        [
            ids("b s", 30),
            ids("b s", 2),
            *(nibbles(*x.shape) for x in TABLES),
            PADDING,
            *[SCALE] * 5,
            *[ZERO] * 5,
        ],
        2,
        {},
    ),
    ("RotaryEmbedding", [fed("b s 32"), ids("b s", 20, "int64"), *TURNS], 1, {}),
    ("RotaryEmbedding", [fed("b 2 s 16"), ids("1", 9, "int64"), *TURNS], 1, {"interleaved": 1}),
    (
        "RotaryEmbedding",
        [fed("b s 48"), ids("b s", 20, "int64"), *TURNS],
        1,
        {"num_heads": 2, "rotary_embedding_dim": 16},
    ),
    ("FusedMatMul", [fed("s b 4 3"), fed("b 4 k 3")], 1, {"transBatchA": 1, "transB": 1, "alpha": 0.5}),
    (
        "FusedGemm",
        [fed("16 b"), floats(16, 3), floats(3)],
        1,
        {"transA": 1, "activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.4},
    ),
    (
        "FusedConv",
        [fed("b 4 t 5"), floats(2, 2, 1, 1), floats(2), fed("b 2 t 5")],
        1,
        {"group": 2, "activation": "Clip", "activation_params": [-1.0, 0.5]},
    ),
    ("CDist", [fed("b 4"), fed("k 4")], 1, {"metric": "euclidean"}),
    ("Trilu", [X, np.int64(1)], 1, {"upper": 0}),
    ("GridSample", [fed("b 2 t 4"), fed("b 3 3 2")], 1, {}),
    ("ExpandDims", [X, np.int32(-2)], 1, {}),
    ("GatherND", [X, np.zeros((2, 2), "int64")], 1, {}),
    ("Range", [np.int32(2), ids("", 9)], 1, {}),
    ("MatMulInteger16", [ids("b 16", 999, "int16"), SMALL.astype("int16")], 1, {}),
    ("MatMulIntegerToFloat", [CODES, SMALL, SCALE, floats(6), ZERO, SMALL[0], floats(6)], 1, {}),
    ("DynamicQuantizeMatMul", [X, SMALL, floats(6), SMALL[0], floats(6)], 1, {}),
    (
        "DynamicQuantizeLSTM",
        [
            fed("s b 16"),
            *(integers(100, 2, n, 12, dtype="int8") - 50 for n in (16, 3)),
            floats(2, 24),
            *[None] * 4,
            abs(floats(2, 12)) / 99,
            np.zeros((2, 12), "int8"),
            abs(floats(2)) / 99,
            np.zeros(2, "int8"),
        ],
        3,
        {"hidden_size": 3, "direction": "bidirectional"},
    ),
    ("QLinearSigmoid", [CODES, SCALE, ZERO, np.float32(1 / 256), np.uint8(0)], 1, {}),
    ("QLinearLeakyRelu", [CODES, *STEPS], 1, {"alpha": 0.2}),
    ("QLinearSoftmax", [CODES, SCALE, ZERO, np.float32(0.0031), np.uint8(0)], 1, {"opset": 13, "axis": -1}),
    ("QLinearSoftmax", [CODES, OTHER, ZERO, np.float32(1 / 256), np.uint8(0)], 1, {"opset": 11, "axis": 1}),
    ("QLinearWhere", [ids("b s 16", 2, "bool"), CODES, SCALE, ZERO, CODES, *STEPS], 1, {}),
    ("QLinearConcat", [OTHER, ZERO, CODES, SCALE, ZERO, CODES, OTHER, ZERO], 1, {"axis": 1}),
    ("QLinearAveragePool", [IMAGE, *STEPS], 1, WINDOW),
    ("QLinearAveragePool", [LAST_IMAGE, *STEPS], 1, WINDOW | {"channels_last": 1, "count_include_pad": 1}),
    ("QLinearGlobalAveragePool", [LAST_IMAGE, *STEPS], 1, {"channels_last": 1}),
    ("NhwcMaxPool", [LAST_IMAGE], 1, WINDOW),
    (
        "QLinearConv",
        [
            LAST_IMAGE,
            SCALE,
            ZERO,
            SMALL.reshape(4, 4, 3, 2),
            abs(floats(4)) / 99,
            np.int8(0),
            OTHER,
            ZERO,
            integers(999, 4),
        ],
        1,
        WINDOW | {"channels_last": 1},
    ),
    (
        "MatMulNBits",
        [fed("b 40"), nibbles(6, 3, 4), floats(18), nibbles(6, 1)],
        1,
        {"K": 40, "N": 6, "bits": 2, "block_size": 16},
    ),
    (
        "MatMulNBits",
        [fed("b 32"), nibbles(6, 2, 8), floats(12), None, integers(2, 32), floats(6)],
        1,
        {"K": 32, "N": 6, "block_size": 16},
    ),
    *(
        (
            "MatMulBnb4",
            [X, nibbles(48), floats(3)],
            1,
            {"K": 16, "N": 6, "block_size": 32, "quant_type": kind},
        )
        for kind in (0, 1)
    ),
    (
        "GatherBlockQuantized",
        [nibbles(9, 16), ids("b s", 9), floats(9, 2), nibbles(9, 1)],
        1,
        {"block_size": 16},
    ),
    ("GatherBlockQuantized", [nibbles(9, 16), ids("b s", 9), floats(9, 1)], 1, {"block_size": 16, "bits": 8}),
    (
        "GatherBlockQuantized",
        [(integers(16, 20, 5) - 8).astype(ml_dtypes.int4), ids("b", 5), floats(2, 5)],
        1,
        {"block_size": 16, "gather_axis": 1, "quantize_axis": 0},
    ),
    # ONNX's own, where its node tests leave out dynamic sizes and most attributes.
    (
        "RoiAlign",
        [fed("b 2 t 6"), BOXES, np.zeros(4, "int64")],
        1,
        {"domain": "", "output_height": 2, "output_width": 3},
    ),
    (
        "RoiAlign",
        [fed("b 2 t 6"), BOXES, np.zeros(4, "int64")],
        1,
        {
            "domain": "",
            "mode": "max",
            "spatial_scale": 0.5,
            "coordinate_transformation_mode": "output_half_pixel",
        },
    ),
    (
        "MaxRoiPool",
        [fed("b 2 t 6"), np.pad(BOXES, [(0, 0), (1, 0)])],
        1,
        {"domain": "", "pooled_shape": [2, 3], "spatial_scale": 0.7},
    ),
    (
        "DeformConv",
        [fed("b 4 t 5"), floats(6, 2, 3, 2), fed("b 24 t 2"), floats(6), fed("b 12 t 2")],
        1,
        {
            "domain": "",
            "group": 2,
            "offset_group": 2,
            "pads": [1, 0, 1, 0],
            "strides": [1, 2],
            "dilations": [1, 2],
        },
    ),
    ("Det", [fed("b t t")], 1, {"domain": ""}),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), NODES, ids=[node[0] for node in NODES])
def test_a_node_matches(op, inputs, outputs, attributes, agrees):
    agrees(*node_of(op, inputs, outputs, **attributes))


def test_the_ops_for_gpus_match_pytorch():
    import torch
    from torch.nn import functional
    from transformers.models.t5.modeling_t5 import T5Attention

    def check(expected, op, inputs, **attributes):
        model, feed, *_ = node_of(op, inputs, **attributes)
        arrays = [torch.tensor(feed.get(f"x{at}", x)) for at, x in enumerate(inputs)]
        found = gc.compile(gc.onnx.load(model).outputs)(feed)["y0"]
        assert gc.testing.nmse(expected(*arrays).numpy(), found) < 1e-10, op

    def norm(x, scale, shift, skip, bias):
        total = (x + skip[:, None, None] + bias).permute(0, 3, 1, 2)
        return functional.silu(functional.group_norm(total, 2, scale, shift)).permute(0, 2, 3, 1)

    def convolve(x, weight):
        return functional.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def buckets(table, queries, keys):
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        return table[T5Attention._relative_position_bucket(ahead, both, 16, 30)].permute(2, 0, 1)[None]

    image, four = fed("b t 5 4"), floats(4)
    check(norm, "SkipGroupNorm", [image, four, floats(4), fed("b 4"), floats(4)], groups=2, activation=1)
    check(convolve, "NhwcConv", [image, floats(3, 2, 2, 4)])
    check(lambda x, b: (x + b)[..., :2] * functional.gelu((x + b)[..., 2:]), "BiasSplitGelu", [image, four])
    check(lambda x, b, skip: x + b + skip, "BiasAdd", [image, four, image])
    check(lambda x, w, b: functional.gelu(x @ w + b, approximate="tanh"), "GemmFastGelu", [X, *WEIGHTS])
    for both in (False, True):
        inputs = [floats(16, 2), np.int64([40]), np.int64([45])]
        check(
            lambda table, *n: buckets(table, *map(int, n)),
            "RelativePositionBias",
            inputs,
            max_distance=30,
            is_bidirectional=both,
        )
