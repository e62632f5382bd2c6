"""Branches, loops and recurrent layers against ONNX Runtime: one compile serves every length and value."""

import numpy as np
import pytest

import graphc as gc

DEVICES = ["cpu", "opencl", "reference"]
WEIGHTS = {
    "zero": np.int64(0),
    "unit": np.int64(1),
    "axes": np.array([0]),
    "three": np.int64(3),
    "endless": np.int64(2**63 - 1),
    "yes": np.True_,
    "half": np.float32(0.5),
    "none": np.float32(0),
    "row": np.array([1, 2], "float32"),
}
SIDES = (
    "<then_branch = a () => (float[?,?] p) {{ p = {} }}, else_branch = b () => (float[?,?] q) {{ q = {} }}>"
)
ADDING = """<body = g (int64 i, bool c, float[2] a) => (bool d, float[2] b, float[2] e)
    { d = Identity(c) r = Gather(x, i) b = Add(a, r) e = Mul(b, r) }>"""
HALVING = """<body = g (int64 i, bool c, float[?,2] a) => (bool d, float[?,2] b{})
    {{ b = Mul(a, half) e = ReduceL1<keepdims=0>(b) d = Greater(e, half) }}>"""
# Each takes x [n, 2], whose length is also the scalar n, and the scalar k.
GRAPHS = {
    "branch on data": "c = Greater(k, zero) y = If(c) " + SIDES.format("Abs(x)", "Neg(x)"),
    "branch on a size": "c = Greater(n, three) y = If(c) " + SIDES.format("Concat<axis=0>(x, x)", "Neg(x)"),
    "branches of two shapes": "c = Greater(k, zero) y = If(c) "
    + SIDES.format("Concat<axis=1>(x, x)", "Neg(x)"),
    "bad size on the other side": "m = Sub(k, unit) s = Add(sizes, m) t = Mul(s, m) "
    + "c = Greater(k, zero) y = If(c) "
    + SIDES.format("ConstantOfShape(t)", "Neg(x)"),
    "loop over a size": "z, s = Loop(n, yes, row) " + ADDING + " y = Add(s, z)",
    "loop counted by data": 'm = Max(k, three) l = Min(m, n) z, s = Loop(l, "", row) '
    + ADDING
    + " y = Add(s, z)",
    "while": "y = Loop(endless, yes, x) " + HALVING.format(""),
    "while with a limit": "y = Loop(k, yes, x) " + HALVING.format(""),
    "while with scan outputs": 'z, y = Loop("", yes, x) ' + HALVING.format(", float e"),
    "while on the round's number": """z, s = Loop("", yes, row) <body = g (int64 i, bool c, float[2] a)
        => (bool d, float[2] b, float[2] e) { d = Less(i, three) b = Mul(a, half) e = Neg(b) }>
        parts = SplitToSequence(s) y = ConcatFromSequence<axis=1>(parts)""",
    "slice by the round's number": """y = Loop(unit, yes, x) <body = g (int64 i, bool c, float[?,2] a)
        => (bool d, float[?,2] b) { d = Identity(c) f = Unsqueeze(i, axes) j = Add(f, unit)
        r = Slice(row, f, j) b = Add(a, r) }>""",
    "scan": """z, y = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        scan_output_directions=[1], body = g (float[2] a, float[2] r) => (float[2] b, float[2] e)
        { b = Add(a, r) e = Mul(b, r) }>(row, x)""",
    "branch in a scan": """y = Scan<num_scan_inputs=1, body = g (float[2] a, float[2] r) => (float[2] b)
        { t = ReduceSum<keepdims=0>(r) c = Greater(t, none) b = If(c) <then_branch = u () => (float[2] p)
        { p = Add(a, r) }, else_branch = v () => (float[2] q) { q = Mul(a, half) }> }>(row, x)""",
}


def model_of(parse, body):
    text = f"(float[n, 2] x, int64 k) => (float y) {{ sizes = Shape(x) n = Gather(sizes, zero) {body} }}"
    model = parse(text, **WEIGHTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GRAPHS)
def test_control_flow_follows_sizes_and_data(name, device, parse, agrees, rng):
    feeds = (
        {"x": rng.standard_normal((n, 2), "float32"), "k": np.array(k)} for n, k in [(1, 2), (7, 0), (40, 5)]
    )
    agrees(model_of(parse, GRAPHS[name]), *feeds, device=device)


def test_a_loop_of_many_rounds_is_one_body_with_a_gradient(parse):
    text = """(float[2] x) => (float[2] y) { y = Loop(many, yes, x)
        <body = g (int64 i, bool c, float[2] a) => (bool d, float[2] b)
        { d = Identity(c) b = Add(a, x) }> }"""
    model = gc.onnx.load(parse(text, many=np.int64(9999), yes=np.True_))
    program = gc.compile(gc.grad(model.outputs["y"].sum(), model.inputs["x"]))
    assert program(x=[1, 2]).tolist() == [10000, 10000]


def test_a_carry_that_grows_needs_a_known_number_of_rounds(parse):
    text = """(float[2] x, int64 k) => (float[?] y) { y = Loop(k, "", x)
        <body = g (int64 i, bool c, float[?] a)
        => (bool d, float[?] b) { d = Identity(c) b = Concat<axis=0>(a, x) }> }"""
    with pytest.raises(
        gc.onnx.UnsupportedError, match=r"Loop 'y': .*\(2,\) to \(4,\).*depends on data \('k'\)"
    ):
        gc.onnx.load(parse(text))
    assert gc.onnx.load(parse(text), constants={"k": 2}).outputs["y"].shape == (6,)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "gates", "more"),
    [
        ("RNN", 1, 'activations=["Relu", "Tanh"]'),
        ("GRU", 3, "linear_before_reset=0"),
        ("GRU", 3, "linear_before_reset=1"),
        ("LSTM", 4, "input_forget=0"),
        ("LSTM", 4, "input_forget=1"),
    ],
)
def test_a_recurrent_layer_runs_at_every_length(op, gates, more, device, parse, agrees, rng):
    rest = ", first, first, peepholes" if op == "LSTM" else ", first"
    text = f"""(float[steps, batch, 3] x, int32[batch] lengths, float[2, batch, 2] first)
        => (float[?,?,?,?] y, float[?,?,?] h)
        {{ y, h = {op}<hidden_size=2, direction="bidirectional", clip=1.5, {more}>
            (x, w, r, b, lengths{rest}) }}"""
    shapes = {"w": (2, 2 * gates, 3), "r": (2, 2 * gates, 2), "b": (2, 4 * gates), "peepholes": (2, 6)}
    model = parse(text, **{name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()})
    feeds = (
        {
            "x": rng.standard_normal((max(lengths), len(lengths), 3), "float32"),
            "lengths": np.array(lengths, "int32"),
            "first": rng.standard_normal((2, len(lengths), 2), "float32"),
        }
        for lengths in ([1], [3, 1], [4, 0, 17])
    )
    agrees(model, *feeds, device=device)
