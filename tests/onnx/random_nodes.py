"""Random nodes of the ops that have many attributes. Each function draws one `Case` of an op in an opset."""

import numpy as np
import onnx

from tests.onnx.single_node import Case

SCALES = [0.333, 1 / 3, 0.3, 0.5, 0.6, 0.7, 0.75, 0.9, 1, 1.1, 1.2, 1.3, 1.5, 5 / 3, 2, 2.3, 3, 10 / 3, 4]
COORDINATES = [
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
FAR = [2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 10**9, -(10**9), 2**40, -(2**40)]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def values(rng, shape, dtype="float32"):
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(0 if np.dtype(dtype).kind == "u" else -100, 100, shape).astype(dtype)


def images(rng, leading, rank, dtype="float32", smallest=1, largest=12):
    """Three inputs, whose last `rank` axes differ."""
    shapes = ((*leading, *rng.integers(smallest, largest + 1, rank)) for _ in range(3))
    return [values(rng, shape, dtype) for shape in shapes]


def some_axes(rng, rank):
    """In any order, and counted from either end."""
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    return axes - rank * rng.integers(2, size=len(axes))


def _keeps_a_size(x, arguments, rank):
    axes = range(2, x.ndim) if arguments["axes"] is None else arguments["axes"]
    old = np.array([x.shape[axis] for axis in axes])
    if policy := arguments.get("keep_aspect_ratio_policy"):
        scale = (min if policy == "not_larger" else max)(arguments["sizes"] / old)
        return (old == np.floor(old * scale + 0.5)).any()
    if "sizes" in arguments:
        return (old == arguments["sizes"][-rank:]).any()
    return (old == np.floor(old * arguments["scales"][-rank:])).any()


def resize(rng, op, opset):
    mode = pick(rng, "nearest", "nearest", "linear", *["cubic"] * (opset >= 11))
    rank = 2 if mode == "cubic" else pick(rng, 1, 2, 2, 3)
    dtype = (
        pick(rng, "float32", "float32", "float32", "uint8", "int8", "int32") if mode != "cubic" else "float32"
    )
    inputs = images(rng, (1, 2), rank, dtype, largest=[0, 100, 30, 10][rank])
    options = [scale for scale in SCALES if scale >= 1 or op == "Resize"]
    scales = [1, 1, *(pick(rng, *options) for _ in range(rank))]
    arguments = {"mode": mode, "scales": np.float32(scales)}
    tolerance = 1e-4 if dtype == "float32" or mode == "nearest" else 1  # see test_resize.py for the rounding
    if opset < 11:
        return Case(op, opset, inputs, arguments, tolerance=tolerance)
    coordinates = pick(
        rng, *COORDINATES, *["tf_half_pixel_for_nn"] * (opset < 13), *["half_pixel_symmetric"] * (opset >= 19)
    )
    axes = 2 + rng.permutation(rank) if opset >= 18 and rng.random() < 0.5 else None
    kept = slice(None) if axes is None else slice(2, None)
    antialias = int(opset >= 18 and mode != "nearest" and rng.random() < 0.4)
    antialias *= dtype != "int8"  # ONNX Runtime's filter makes negative values 0
    arguments |= {
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": pick(rng, None, *ROUNDINGS),
        "cubic_coeff_a": pick(rng, None, -0.5),
        "exclude_outside": pick(rng, 0, 1) if mode == "cubic" or antialias else None,
        "antialias": antialias,
        "axes": axes,
        "roi": np.float32([]),
        "scales": np.float32(scales[kept]),
    }
    if coordinates == "tf_crop_and_resize":
        starts, ends = ([pick(rng, *ends) for _ in range(rank)] for ends in [(0, 0.2, -0.3), (1, 0.7, 1.4)])
        arguments["roi"] = np.float32([0, 0, *starts][kept] + [1, 1, *ends][kept])
        arguments["extrapolation_value"] = pick(rng, None, 9.0)
    if rng.random() < 0.5:
        arguments["sizes"] = [1, 2, *rng.integers(1, [0, 100, 30, 10][rank], rank)][kept]
        arguments["scales"] = np.float32([]) if opset < 13 else None
        if axes is not None:
            arguments["keep_aspect_ratio_policy"] = pick(rng, None, "not_larger", "not_smaller")
    if coordinates == "tf_crop_and_resize":  # ONNX Runtime does not crop an axis that keeps its size
        inputs = [x for x in inputs if not _keeps_a_size(x, arguments, rank)]
        if not inputs:
            return resize(rng, op, opset)
    return Case(op, opset, inputs, arguments, tolerance=tolerance)


def placement(rng, op, opset, rank):
    """The attributes that say where windows stand."""
    has_dilations = "dilations" in onnx.defs.get_schema(op, opset).attributes
    taps, auto_pad = (
        rng.integers(1, 5, rank),
        pick(rng, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    )
    return {
        "kernel_shape": taps,
        "strides": pick(rng, None, *[rng.integers(1, 5, rank)] * 3),
        "dilations": pick(rng, None, rng.integers(1, 4, rank)) if has_dilations else None,
        "auto_pad": auto_pad,
        "pads": rng.integers(np.tile(taps, 2)) if auto_pad in (None, "NOTSET") else None,
    }


def pool(rng, op, opset):
    rank = pick(rng, 1, 1, 2, 2, 3)
    arguments = placement(rng, op, opset, rank) | {
        "ceil_mode": pick(rng, 0, 1),
        "count_include_pad": pick(rng, 0, 1),
        "storage_order": pick(rng, 0, 1),
        "p": pick(rng, None, 1, 3),
    }
    dtype = pick(rng, "float32", "int8", "uint8") if op == "MaxPool" and opset >= 12 else "float32"
    outputs = pick(rng, 1, 2) if op == "MaxPool" and opset >= 8 else 1
    taps, gaps, pads = (arguments[name] for name in ("kernel_shape", "dilations", "pads"))
    smallest = (
        (taps - 1) * (1 if gaps is None else gaps) + 1 - (0 if pads is None else pads[:rank] + pads[rank:])
    )
    if op == "MaxPool" and gaps is not None:
        smallest = np.maximum(smallest, gaps)  # a window of padding alone has no largest value
    if arguments["auto_pad"] in ("SAME_UPPER", "SAME_LOWER"):
        smallest, arguments["dilations"] = 1, None  # ONNX Runtime pads as if there were no dilations
    if op == "AveragePool" and gaps is not None and arguments["ceil_mode"]:
        arguments["count_include_pad"] = 0  # refused otherwise
    return Case(op, opset, images(rng, (2, 2), rank, dtype, np.maximum(smallest, 1)), arguments, outputs)


def convolution(rng, op, opset):
    rank, group, depth, filters = pick(rng, 1, 1, 2, 2, 3), *map(int, rng.integers(1, 4, 3))
    arguments = placement(rng, op, opset, rank) | {"group": group}
    taps, dtype = arguments["kernel_shape"], "float32"
    if arguments["pads"] is not None:
        arguments["pads"] = rng.integers(5, size=2 * rank)
    arguments["kernel_shape"] = pick(rng, None, taps)
    if op in ("Conv", "ConvTranspose"):
        shape = (group * filters, depth) if op == "Conv" else (group * depth, filters)
        arguments["W"] = values(rng, (*shape, *taps))
        arguments["B"] = pick(rng, None, values(rng, group * filters))
    else:
        dtype = "uint8"
        arguments["w"] = values(rng, (group * filters, depth, *taps), dtype)
        arguments |= {f"{name}_zero_point": values(rng, (), dtype) for name in "xwy"}
        arguments |= {"x_scale": np.float32(0.25), "y_scale": np.float32(16)}
        arguments["w_scale"] = np.float32(2.0 ** rng.integers(-3, 0, pick(rng, (), group * filters)))
        arguments["B"] = pick(rng, None, values(rng, group * filters, "int32"))
    inputs = images(rng, (2, group * depth), rank, dtype, largest=6 if op == "ConvTranspose" else 12)
    if op == "ConvTranspose":
        steps = np.ones(rank, int) if arguments["strides"] is None else arguments["strides"]
        arguments["output_padding"] = pick(rng, None, rng.integers(steps))
        if rng.random() < 0.4:
            near = np.maximum(inputs[0].shape[2:] * steps + rng.integers(-3, 4, rank), 1)
            arguments["output_shape"] = near
    return Case(op, opset, inputs, arguments)


def pad(rng, op, opset):
    rank, dtype = pick(rng, 1, 2, 3), pick(rng, "float32", "int32") if opset >= 11 else "float32"
    axes = some_axes(rng, rank) if opset >= 18 and rng.random() < 0.5 else None
    fill = pick(rng, None, values(rng, (), dtype))
    arguments = {
        "mode": pick(rng, None, "constant", "reflect", "edge", *["wrap"] * (opset >= 19)),
        "pads": rng.integers(pick(rng, 0, -3), pick(rng, 3, 8), 2 * (rank if axes is None else len(axes))),
        "axes": axes,
        "value": fill,
        "constant_value": fill,
    }
    smallest = pick(rng, 0, 1, 4) if arguments["mode"] in (None, "constant") else pick(rng, 1, 4)
    return Case(op, opset, images(rng, (), rank, dtype, smallest, 8), arguments)


def slice_(rng, op, opset):
    rank = pick(rng, 1, 2, 3)
    axes = pick(rng, None, some_axes(rng, rank))
    count = rng.integers(1, rank + 1) if axes is None else len(axes)

    def bounds():
        return [pick(rng, *FAR) if rng.random() < 0.3 else int(rng.integers(-9, 10)) for _ in range(count)]

    steps = [pick(rng, 1, 1, 2, 3, -1, -1, -2, -3, pick(rng, *FAR)) for _ in range(count)]
    arguments = {"starts": bounds(), "ends": bounds(), "axes": axes, "steps": pick(rng, None, steps, steps)}
    return Case(op, opset, images(rng, (), rank, smallest=0, largest=8), arguments)


DRAWS = {
    "Resize": resize,
    "Upsample": resize,
    "MaxPool": pool,
    "AveragePool": pool,
    "LpPool": pool,
    "Conv": convolution,
    "ConvTranspose": convolution,
    "ConvInteger": convolution,
    "QLinearConv": convolution,
    "Pad": pad,
    "Slice": slice_,
}
