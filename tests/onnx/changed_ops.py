"""Random nodes of the other ops whose attributes or meaning changed between opsets."""

import numpy as np
import onnx

from tests.onnx.random_nodes import images, pick, some_axes, values
from tests.onnx.single_node import Case

ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "HardSigmoid", "Elu"]
ACTIVATIONS += ["ThresholdedRelu", "Affine", "ScaledTanh"]


def along_an_axis(rng, op, opset):
    arguments = {
        "axis": pick(rng, None, *range(-4, 4)),
        "keepdims": pick(rng, None, 0),
        "select_last_index": pick(rng, 0, 1),
        "largest": pick(rng, 0, 1),
        "k": 2,
        "K": [2],
        "p": pick(rng, None, 1),
    }
    inputs = [x.round() for x in images(rng, (2, 3), 2, smallest=2, largest=5)]  # with ties
    return Case(op, opset, inputs, arguments, outputs=1 + (op == "TopK"))


def reduction(rng, op, opset):
    is_input = len(onnx.defs.get_schema(op, opset).inputs) > 1
    arguments = {
        "axes": pick(rng, None, some_axes(rng, 3), some_axes(rng, 3), *[np.int64([])] * is_input),
        "keepdims": pick(rng, None, 0),
        "noop_with_empty_axes": pick(rng, None, 1),
    }
    dtype = (
        "float32"
        if op in ("ReduceProd", "ReduceLogSum", "ReduceLogSumExp")
        else pick(rng, "float32", "int32")
    )
    return Case(op, opset, images(rng, (2,), 2, dtype, largest=4), arguments)


def clip(rng, op, opset):
    arguments = {name: pick(rng, None, values(rng, ())) for name in ("min", "max")}
    return Case(
        op, opset, [np.append(x, np.float32([np.inf, -np.inf])) for x in images(rng, (), 1)], arguments
    )


def squeeze(rng, op, opset):
    axes = pick(rng, [0], [2, 0], [-2], *[None, np.int64([])] * (op == "Squeeze"))
    return Case(op, opset, images(rng, (1, 2, 1), 1, smallest=2), {"axes": axes})


def split(rng, op, opset):
    sizes = pick(rng, None, [1, 2, 3], [0, 6, 0])
    arguments = {"axis": pick(rng, None, 1, -1), "split": sizes, "num_outputs": None if sizes else 3}
    return Case(op, opset, images(rng, (6, 6), 1), arguments, outputs=3)


def dropout(rng, op, opset):
    outputs = 1 + (opset >= 12)  # before that, ONNX Runtime leaves the mask empty
    return Case(op, opset, images(rng, (2,), 1), {"ratio": pick(rng, None, np.float32(0.3))}, outputs)


def norm(rng, op, opset):
    spatial = pick(rng, None, 0) if (op, opset) == ("BatchNormalization", 7) else None
    shape = (4, 3) if spatial == 0 else 2 if op == "GroupNormalization" and opset < 21 else 4
    arguments = {name: values(rng, shape) for name in ("scale", "B", "bias", "mean", "input_mean")}
    arguments |= dict.fromkeys(["var", "input_var"], abs(values(rng, shape)))
    arguments |= {"epsilon": pick(rng, None, 0.1), "spatial": spatial, "num_groups": 2}
    inputs = [values(rng, (batch, 4, 3, *[2] * (spatial is None))) for batch in (2, 3)]
    return Case(op, opset, inputs, arguments, tolerance=1e-3)


def activation(rng, op, opset):
    arguments = {
        name: pick(rng, None, rng.random() + 0.1) for name in ("alpha", "beta", "gamma", "lambd", "bias")
    }
    arguments["slope"] = values(rng, pick(rng, (), (1,), (3, 1)))
    return Case(op, opset, images(rng, (2, 3), 1), arguments)


def gemm(rng, op, opset):
    arguments = {name: pick(rng, None, 0.0, 0.5) for name in ("alpha", "beta")}
    arguments |= {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1), "B": values(rng, (3, 3))}
    arguments["C"] = pick(rng, values(rng, pick(rng, (), (3,), (1, 3), (3, 1))), *[None] * (opset >= 11))
    return Case(op, opset, [values(rng, (3, 3))], arguments)


def blocks(rng, op, opset):
    inputs = [values(rng, (1, 8, rows, 4)) for rows in (2, 6)]
    return Case(op, opset, inputs, {"blocksize": 2, "mode": pick(rng, None, "CRD")})


def indexed(rng, op, opset):
    indices = np.array([[[0, 1], [1, 0]], [[1, 0], [0, 1]]]) - pick(rng, 0, 2)
    if op in ("Scatter", "ScatterElements"):
        indices = np.indices((2, 2, 2)).sum(0) % 2 - pick(rng, 0, 2)
    reductions = ["add", "mul", *["max", "min"] * (opset >= 18)]
    arguments = {"axis": pick(rng, None, 1, -1), "indices": indices, "batch_dims": pick(rng, 0, 1)}
    arguments |= {"updates": values(rng, (2, 2, 2)), "reduction": pick(rng, None, *reductions)}
    return Case(op, opset, images(rng, (2, 2), 1, smallest=2), arguments)


def one_hot(rng, op, opset):
    arguments = {"depth": np.int64(4), "values": np.float32([2, 5]), "axis": pick(rng, None, 0, 1)}
    return Case(op, opset, [rng.integers(-6, 6, (2, size)) for size in (3, 5)], arguments)


def grid_sample(rng, op, opset):
    arguments = {
        "grid": pick(rng, values(rng, (1, 3, 4, 2)), np.float32(rng.integers(-6, 7, (1, 3, 4, 2)) / 4)),
        "mode": pick(rng, None, "nearest", "cubic" if opset >= 20 else "bicubic"),
        "padding_mode": pick(rng, None, "border", "reflection"),
        "align_corners": pick(rng, 0, 1),
    }
    return Case(op, opset, images(rng, (1, 2), 2, smallest=2, largest=6), arguments)


def quantization(rng, op, opset):
    shape, dtype = pick(rng, (), *[(3,)] * (opset >= 13)), pick(rng, "uint8", "int8")
    scale, zero = np.float32(2.0 ** rng.integers(-7, 0, shape)), values(rng, shape, dtype)
    arguments = {"x_scale": scale, "y_scale": scale, "x_zero_point": zero, "y_zero_point": zero}
    inputs = images(rng, (3, 3), 1, "float32" if op == "QuantizeLinear" else dtype)
    return Case(op, opset, inputs, arguments | {"axis": pick(rng, None, 0, -2)})


def fourier(rng, op, opset):
    arguments = {"axis": pick(rng, None, np.int64(1), np.int64(2)), "onesided": pick(rng, 0, 1)}
    arguments["dft_length"] = pick(rng, None, np.int64(3), np.int64(8))
    return Case(op, opset, [values(rng, (1, size, 4, 1)) for size in (5, 6)], arguments)


def recurrent(rng, op, opset):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    direction = pick(rng, None, "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    names = [pick(rng, *ACTIVATIONS) for _ in range(functions * ways)]
    optional = {
        "B": values(rng, (ways, 4 * gates)),
        "sequence_lens": rng.integers(4, size=2, dtype="int32"),
        "initial_h": values(rng, (ways, 2, 2)),
        "initial_c": values(rng, (ways, 2, 2)),
        "P": values(rng, (ways, 6)) / 4,
        "clip": 0.8,
        "linear_before_reset": 1,
        "input_forget": 1,
        "activations": names if op == "RNN" else pick(rng, names, [name.lower() for name in names]),
        "activation_alpha": rng.random(len(names)),
        "activation_beta": rng.random(len(names)),
    }
    arguments = {name: value for name, value in optional.items() if rng.random() < 0.5}
    if (
        op == "RNN" and "activations" in arguments
    ):  # ONNX Runtime takes an alpha and a beta for each direction
        arguments["activations"] = names[:1] * ways
    if op == "RNN" or not set(names).isdisjoint(ACTIVATIONS[7:]):  # it has 0 for their defaults
        arguments |= {name: optional[name] for name in ("activation_alpha", "activation_beta")}
    arguments |= {name: values(rng, (ways, 2 * gates, 2)) / 4 for name in "WR"}
    arguments |= {"direction": direction, "hidden_size": 2}
    return Case(op, opset, [values(rng, (3, 2, 2))], arguments, 2 + (op == "LSTM"), tolerance=1e-3)


_REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp"
_FAMILIES = {
    along_an_axis: "Softmax LogSoftmax Hardmax ArgMax ArgMin TopK Flatten LpNormalization",
    reduction: " ".join(f"Reduce{name}" for name in _REDUCTIONS.split()),
    clip: "Clip",
    squeeze: "Squeeze Unsqueeze",
    split: "Split",
    dropout: "Dropout",
    norm: "BatchNormalization InstanceNormalization GroupNormalization MeanVarianceNormalization",
    activation: "Selu Elu Celu LeakyRelu PRelu HardSigmoid ThresholdedRelu Shrink",
    gemm: "Gemm",
    blocks: "DepthToSpace SpaceToDepth",
    indexed: "Gather GatherElements GatherND Scatter ScatterElements",
    one_hot: "OneHot",
    grid_sample: "GridSample",
    quantization: "QuantizeLinear DequantizeLinear",
    fourier: "DFT",
    recurrent: "RNN GRU LSTM",
}
DRAWS = {op: draw for draw, names in _FAMILIES.items() for op in names.split()}
