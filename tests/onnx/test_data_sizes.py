"""Shapes that data decides, against ONNX Runtime: one compile serves every value."""

import numpy as np
import pytest

import graphc as gc

DEVICES = ["cpu", "opencl", "reference"]
WEIGHTS = {
    **{name: np.array([n]) for n, name in enumerate(["minus", "zero", "one", "two"], -1)},
    "half": np.float32(0.5),
    "none": np.float32(0),
}
FAR = 2**63 - 1
# Each takes x [n, 6], where n is 2, 5 and so on, and the integers k, which are also a and b.
GRAPHS = {
    "reshape": ("y = Reshape(x, k)", [(3, 4), (-1, 2), (0, 6), (3, -1)]),
    "reshape in part": ("s = Concat<axis=0>(zero, a, minus) y = Reshape(x, s)", [(2, 0), (3, 0)]),
    "expand": ("s = Concat<axis=0>(a, one, b) y = Expand(x, s)", [(2, 1), (3, 6)]),
    "tile": ("y = Tile(x, k)", [(1, 2), (3, 1)]),
    "fill": ("y = ConstantOfShape(k)", [(1, 2), (0, 3)]),
    "range": ("p = Squeeze(a) q = Squeeze(b) r = Neg(p) y = Range(r, p, q)", [(3, 1), (-7, -3), (2, -1)]),
    "range of floats": ("t = ReduceSum<keepdims=0>(x) y = Range(none, t, half)", [(0, 0)] * 4),
    "slice": ("y = Slice(x, a, b, one)", [(1, 4), (-2, FAR), (-FAR, -1), (5, 2)]),
    "slice backwards": ("y = Slice(x, a, b, zero, minus)", [(1, -FAR), (FAR, 1), (-99, -FAR), (-1, FAR)]),
    "slice in steps": ("y = Slice(x, a, two, one, b)", [(0, 1), (5, -2), (-6, 3)]),
    "pad": ("y = Pad(x, k, half, one)", [(1, 2), (-2, 3), (0, -1)]),
    "reflect": ('y = Pad<mode="reflect">(x, k, "", one)', [(1, 2), (0, 4), (2, -1)]),
    "edge": ('y = Pad<mode="edge">(x, k, "", one)', [(1, 2), (-2, 4)]),
    "wrap": ('y = Pad<mode="wrap">(x, k, "", one)', [(1, 2), (3, 0)]),
    "split": ("z, y = Split<axis=1>(x, k)", [(1, 5), (6, 0)]),
    "top": ("y, i = TopK(x, a)", [(1, 0), (4, 0)]),
    "nonzero": ("m = Relu(x) y = NonZero(m)", [(0, 0)] * 3),
    "compress": ("m = Greater(k, zero) y = Compress<axis=1>(x, m)", [(1, 0), (1, 1), (0, 0)]),
    "compress flat": ("m = Greater(x, half) f = Reshape(m, minus) y = Compress(x, f)", [(0, 0)] * 2),
    "unique": ("r = Round(x) u, i, j, c = Unique(r) y = Concat<axis=0>(i, j, c)", [(0, 0)] * 2),
    "unique unsorted": (
        "r = Round(x) u, i, j, c = Unique<sorted=0>(r) y = Concat<axis=0>(i, j, c)",
        [(0, 0)] * 2,
    ),
    "unique rows": ("r = Sign(x) y = Unique<sorted=0, axis=0>(r)", [(0, 0)] * 6),
}


def model_of(parse, body):
    model = parse(
        f"(float[n, 6] x, int64[2] k) => (float y) {{ a, b = Split<num_outputs=2>(k) {body} }}", **WEIGHTS
    )
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GRAPHS)
def test_shapes_follow_data(name, device, parse, agrees, rng):
    body, values = GRAPHS[name]
    feeds = (
        {"x": rng.standard_normal((2 + 3 * at, 6), "float32"), "k": np.array(k)}
        for at, k in enumerate(values)
    )
    agrees(model_of(parse, body), *feeds, device=device)


def test_the_known_part_of_a_shape_stays_known(parse):
    model = gc.onnx.load(model_of(parse, "s = Concat<axis=0>(two, a) t = Abs(s) y = ConstantOfShape(t)"))
    assert model.outputs["y"].shape[0] == 2


@pytest.mark.parametrize("body", ["y = Reshape(x, k)", "y = Expand(x, k)", "y, i = TopK(x, a)"])
def test_a_shape_from_data_that_does_not_fit_is_an_error(body, parse):
    program = gc.compile(gc.onnx.load(model_of(parse, body)).outputs)
    with pytest.raises(gc.ShapeError):
        program(x=np.ones((2, 6)), k=[7, 2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("centred", [0, 1])
def test_overlapping_boxes_are_suppressed(centred, device, parse, agrees, rng):
    text = f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most) => (int64[?, 3] y)
        {{ y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, lowest) }}"""
    model = parse(text, overlap=np.array([0.2], "float32"), lowest=np.array([0.3], "float32"))
    feeds = (
        {
            "boxes": rng.random((b, n, 4), "float32"),
            "scores": rng.random((b, c, n), "float32"),
            "most": np.array([most]),
        }
        for b, c, n, most in [(1, 1, 1, 5), (2, 3, 40, 4), (1, 2, 100, FAR), (1, 1, 5, 0)]
    )
    agrees(model, *feeds, device=device)
