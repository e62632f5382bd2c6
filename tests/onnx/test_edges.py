"""Corners that the standard leaves open, or in which ONNX Runtime departs from it."""

import numpy as np
import pytest

import graphc as gc
from tests.onnx.single_node import Case, compared, session_for


def result(case, shape=None, device="cpu"):
    x = case.inputs[0]
    return gc.compile(gc.onnx.load(case.model(shape or x.shape)).outputs, device)(x=x)


def assert_agrees(case, device="reference"):
    assert list(compared(case, device)) == [None] * (2 * len(case.inputs) - (len(case.inputs) == 1))


@pytest.mark.parametrize("shape", [None, ["n"]])
@pytest.mark.parametrize(
    ("opset", "length", "scale", "expected"),
    [(13, 30, 1 / 3, range(0, 30, 3)), (10, 8, 0.75, [0, 2, 3, 4, 6, 7])],
)
def test_the_nearest_pixels(opset, length, scale, expected, shape, device):
    arguments = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    case = Case(
        "Resize", opset, [np.arange(length, dtype="float32")], arguments | {"scales": np.float32([scale])}
    )
    assert result(case, shape, device)["y0"].tolist() == list(expected)


@pytest.mark.parametrize("scale", [0.7, 1.3, 0.333, 224 / 375])
def test_a_dynamic_size_is_scaled_in_float32(scale):
    model = Case("Resize", 19, [np.float32([])], {"scales": np.float32([scale])}).model(["n"])
    program, session = gc.compile(gc.onnx.load(model).outputs["y0"]), session_for(model)
    for length in [*range(10, 1200, 10), 375, 750, 3000, 44100, 250_000]:
        x = np.arange(length, dtype="float32")
        np.testing.assert_array_equal(program(x=x), session.run(None, {"x": x})[0])


@pytest.mark.parametrize("scale", [0, -2, np.inf, np.nan])
def test_a_scale_that_gives_no_size_is_refused(scale):
    with pytest.raises(gc.ShapeError, match="positive and finite"):
        result(Case("Resize", 19, [np.float32([1, 2])], {"scales": np.float32([scale])}))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_blended_integers_are_truncated_but_a_flat_image_keeps_its_value(dtype, rng):
    inputs = [rng.integers(-100, 100, (size, size)).astype(dtype) for size in (5, 6)]
    assert_agrees(Case("Resize", 19, inputs, {"mode": "linear", "scales": np.float32([2, 4])}))
    flat = Case("Resize", 19, [np.full((7, 9), 100, dtype)], {"mode": "linear", "sizes": [23, 31]})
    assert (result(flat)["y0"] == 100).all()


def test_scales_that_change_no_size_change_no_pixel(rng):
    inputs = [rng.random(shape, "float32") for shape in [(5, 9), (5, 10), (12, 4)]]
    assert_agrees(Case("Resize", 19, inputs, {"mode": "linear", "scales": np.float32([1.1, 1.1])}))


def test_an_axis_that_keeps_its_size_is_not_blurred(rng):
    arguments = {"mode": "linear", "antialias": 1, "sizes": [9, 9], "keep_aspect_ratio_policy": "not_larger"}
    assert_agrees(Case("Resize", 19, [rng.random((10, 4), "float32")], arguments))


def test_a_crop_to_the_same_size_still_crops():
    arguments = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "sizes": [5]}
    case = Case("Resize", 19, [np.arange(5, dtype="float32")], arguments | {"roi": np.float32([0.5, 1])})
    assert result(case)["y0"].tolist() == [2, 2.5, 3, 3.5, 4]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["Conv", "AveragePool"])
def test_strides_beyond_the_window(op, auto_pad):
    inputs = [np.arange(size, dtype="float32")[None, None] for size in range(8, 15)]
    arguments = {"auto_pad": auto_pad, "kernel_shape": [2], "strides": [7], "W": np.float32([[[1, 10]]])}
    assert_agrees(Case(op, 22, inputs, arguments))


def test_same_padding_counts_a_pools_dilations():
    arguments = {"auto_pad": "SAME_UPPER", "kernel_shape": [2], "dilations": [2]}
    case = Case("MaxPool", 22, [np.float32([[[1, 5, 2, 4, 3]]])], arguments)
    assert result(case)["y0"].tolist() == [[[5, 2, 5, 3, 4]]]


def test_the_mean_of_padding_alone_is_0():
    inputs = [np.ones((1, 1, size), "float32") for size in (1, 2)]
    assert_agrees(Case("AveragePool", 22, inputs, {"kernel_shape": [2], "dilations": [2], "pads": [1, 1]}))


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_the_largest_integer_ends_a_backward_slice_too(end):
    inputs = [np.arange(size, dtype="float32") for size in (3, 6)]
    assert_agrees(Case("Slice", 13, inputs, {"starts": [-2], "ends": [end], "axes": [0], "steps": [-1]}))


def test_the_nearest_sample_is_chosen_before_it_is_reflected():
    grid = np.float32(np.arange(-12, 12).repeat(2) / 4).reshape(1, 1, -1, 2)
    arguments = {"grid": grid, "mode": "nearest", "padding_mode": "reflection"}
    assert_agrees(Case("GridSample", 20, [np.arange(16, dtype="float32").reshape(1, 1, 4, 4)], arguments))


@pytest.mark.parametrize(("opset", "dtype"), [(7, "float32"), (10, "bool")])
def test_dropouts_mask_keeps_everything_in_its_opsets_dtype(opset, dtype):
    mask = result(Case("Dropout", opset, [np.zeros(3, "float32")], outputs=2))["y1"]
    np.testing.assert_array_equal(mask, np.ones(3, dtype), strict=True)


def test_names_of_activations_are_in_any_case(rng):
    arguments = {name: rng.random((1, 6, 2), "float32") for name in "WR"}
    arguments |= {"hidden_size": 2, "activations": ["hardsigmoid", "RELU"]}
    assert_agrees(Case("GRU", 14, [rng.random((3, 1, 2), "float32")], arguments))
