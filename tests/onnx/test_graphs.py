"""Dims, shape arithmetic, functions, branches and loops: one compile serves every size."""

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc.onnx import backend

INTS = {name: np.array([n]) for n, name in enumerate(["minus", "zero", "one", "two", "three"], -1)}
SCALARS = {"first": np.int64(0), "unit": np.int64(1), "half": np.float32(0.5), "yes": np.True_}
WEIGHTS = {
    **INTS,
    **SCALARS,
    "far": np.array([2**63 - 1]),
    "back": np.array([-(2**63)]),
    "kernel": np.arange(12, dtype="float32").reshape(2, 2, 3),
    "scales": np.array([1, 1, 1.5], "float32"),
}
# Each takes x [batch, 2, length], whose length is also the list n.
ON_DIMS = {
    "reshape": "t = Mul(n, two) s = Concat<axis=0>(zero, t) y = Reshape(x, s)",
    "reshape the rest": "s = Concat<axis=0>(minus, n) y = Reshape(x, s)",
    "slice": "h = Div(n, two) y = Slice(x, h, far, two)",
    "slice backwards": "h = Neg(n) y = Slice(x, h, back, two, minus)",
    "truncating division": "d = Sub(three, n) h = Div(d, two) y = Slice(x, zero, h, two)",
    "float arithmetic": """f = Cast<to=1>(n) g = Mul(f, half) c = Ceil(g) h = Cast<to=7>(c)
        y = Slice(x, zero, h, two)""",
    "choice of size": "c = Greater(n, three) h = Where(c, three, n) y = Slice(x, zero, h, two)",
    "range": "m = Squeeze(n) r = Range(first, m, unit) f = Cast<to=1>(r) y = Mul(x, f)",
    "gather a range": "m = Squeeze(n) r = Range(unit, m, unit) y = Gather<axis=2>(x, r)",
    "product of sizes": "s = Shape(x) p = ReduceProd(s) y = Reshape(x, p)",
    "expand and tile": "s = Concat<axis=0>(n, one, one, one) e = Expand(x, s) y = Tile(e, s)",
    "pad": "p = Concat<axis=0>(n, minus) y = Pad(x, p, half, two)",
    "split": "h = Sub(n, one) s = Concat<axis=0>(h, one) y, z = Split<axis=2>(x, s)",
    "size as data": "f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)",
    "top": "h = Min(n, three) y, i = TopK(x, h)",
    "same padding": 'y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, kernel)',
    "transposed": "y = ConvTranspose<strides=[2], pads=[1, 0], output_padding=[1]>(x, kernel)",
    "pool": "y = AveragePool<kernel_shape=[2], strides=[2], pads=[1, 0], ceil_mode=1>(x)",
    "resize": 'y = Resize<mode="linear">(x, "", scales)',
    "known branch": """c = Equal(n, minus) y = If(c) <then_branch = a () => (float[?,?,?] p) { p = Abs(x) },
        else_branch = b () => (float[?,?,?] q) { q = Neg(x) }>""",
    "loop": """y = Loop(three, yes, x) <body = g (int64 i, bool c, float[?,?,?] a) => (bool d, float[?,?,?] b)
        { d = Identity(c) b = Concat<axis=2>(a, x) }>""",
    "sequence": """s = SplitToSequence<axis=1>(x) a = SequenceAt(s, unit) t = SequenceInsert(s, a)
        y = ConcatFromSequence<axis=2>(t)""",
}


def without_output_shapes(model):
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("name", ON_DIMS)
def test_shape_arithmetic_folds(name, parse, agrees, rng):
    body = ON_DIMS[name]
    model = parse(f"(float[batch, 2, length] x) => (float y) {{ n = Shape<start=2>(x) {body} }}", **WEIGHTS)
    feeds = ({"x": rng.standard_normal((b, 2, n), "float32")} for b, n in [(1, 2), (3, 7), (2, 12)])
    assert agrees(without_output_shapes(model), *feeds).dims == ["batch", "length"]


def test_names_of_dims_are_labels(parse, agrees, rng):
    text = """(float[a, p] past, float[b, 1] new, float[c, t] mask) => (float[?, ?] y)
        { all = Concat<axis=1>(past, new) y = Mul(all, mask) }"""
    model = parse(text)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "p - 7"
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "p + 1"
    feed = {name: rng.random((2, n), "float32") for name, n in [("past", 3), ("new", 4), ("mask", 7)]}
    program = agrees(model, feed)
    assert gc.onnx.load(model).outputs["y"].shape == (gc.dim("a"), gc.dim("p") + gc.dim("p - 7"))
    with pytest.raises(gc.ShapeError, match="input 'mask'"):
        program({**feed, "mask": np.ones((2, 4), "float32")})


def test_dims_without_names_are_dims_of_their_own(parse):
    model = gc.onnx.load(parse("(float[?, ?] x) => (float[?, ?] y) { y = Transpose(x) }"))
    assert gc.compile(model.outputs)(x=np.ones((2, 3)))["y"].shape == (3, 2)


def test_an_input_that_only_lends_its_shape_is_an_input(parse):
    model = gc.onnx.load(parse("(float[n] x, float[1] unused) => (int64[1] y) { y = Shape(x) }"))
    assert gc.compile(model.outputs)(x=np.ones(5), unused=[0.0])["y"].tolist() == [5]


def test_a_range_beyond_a_table_is_an_index_error(parse):
    text = """(float[n] x) => (float[n] y) { n = Size(x) r = Range(first, n, unit) y = Gather(table, r) }"""
    program = gc.compile(gc.onnx.load(parse(text, table=np.ones(4, "float32"), **SCALARS)).outputs)
    assert program(x=np.ones(4))["y"].shape == (4,)
    with pytest.raises(gc.IndexRangeError, match="Gather"):
        program(x=np.ones(5))


def test_functions_are_expanded_with_their_attributes(parse, agrees):
    model = parse(
        """(float[n] x) => (float[n] y) { a = own.twice<slope = 0.5>(x) y = own.leak(a) }
        <domain: "own", opset_import: ["": 21]> leak <slope: float = 0.25> (x) => (y)
            { y = LeakyRelu<alpha: float = @slope>(x) }
        <domain: "own", opset_import: ["": 21, "own": 1]> twice <slope> (x) => (y)
            { a = own.leak<slope: float = @slope>(x) y = own.leak<slope: float = @slope>(a) }"""
    )
    x = np.array([-16, 3], "float32")
    assert agrees(model, {"x": x})(x=x)["y"].tolist() == [-1, 3]


BRANCHES = """(float[n] x, bool c) => (float[?] y) { y = If(c) <
    then_branch = a () => (float[?] p) { p = Concat<axis=0>(x, x) },
    else_branch = b () => (float[?] q) { q = own.Missing(x) }> }"""


def test_a_constant_chooses_a_branch_and_the_other_may_be_unsupported(parse):
    model = gc.onnx.load(parse(BRANCHES), constants={"c": True})
    assert list(model.inputs) == ["x"]
    assert gc.compile(model.outputs)(x=[1.0])["y"].tolist() == [1, 1]
    with pytest.raises(gc.onnx.UnsupportedError, match=r"Missing.*condition .*depends on data"):
        gc.onnx.load(parse(BRANCHES))


def test_softmax_before_opset_13_spans_the_last_axes(parse, agrees, rng):
    model = parse("(float[n, 2, 3] x) => (float[n, 2, 3] y) { y = Softmax<axis=1>(x) }", opset=11)
    agrees(model, {"x": rng.standard_normal((2, 2, 3), "float32")})


def test_a_convolution_with_its_norm_residual_and_relu_is_one_kernel(parse, agrees, rng):
    text = """(float[n, 8, h, w] x) => (float[n, 8, h, w] y) { c = Conv<pads=[1, 1, 1, 1]>(x, k, b)
        d = BatchNormalization(c, scale, shift, mean, variance) e = Add(d, x) y = Relu(e) }"""
    vectors = {name: rng.random(8, "float32") + 0.5 for name in ("b", "scale", "shift", "mean", "variance")}
    model = parse(text, k=rng.standard_normal((8, 8, 3, 3), "float32"), **vectors)
    program = agrees(model, {"x": rng.standard_normal((2, 8, 5, 6), "float32")})
    (product,) = (line for line in program.explain().splitlines() if "matmul" in line)
    assert "where" in product
    assert "sqrt" not in program.explain()
    assert program.stats.kernels <= 2  # the input may be padded first


def test_functions_that_graphc_builds_from_others_hold_over_their_range():
    x = np.array([0, -0.0, 1e-30, -1e-4, 0.3, -0.999, 1, -1, 1.5, 89, -3e38, np.inf, np.nan], "float32")
    for op in ("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
        (found,) = backend.run_node(onnx.helper.make_node(op, ["x"], ["y"]), [x])
        with np.errstate(all="ignore"):
            expected = getattr(np, op.lower())(x.astype("float64")).astype("float32")
        np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=op)


def test_the_backend_fixes_a_shape_for_each_call(parse):
    prepared = backend.prepare(parse("(float[n] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"))
    for size, shape in [(6, (2, 3)), (6, (3, 2)), (4, (1, 4))]:
        x = np.arange(size, dtype="float32")
        np.testing.assert_array_equal(prepared.run({"x": x, "s": np.array(shape)})["y"], x.reshape(shape))
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA")


def test_an_imported_model_is_saved_and_differentiated(parse, tmp_path):
    model = gc.onnx.load(parse("(float[n] x) => (float[n] y) { y = LogSoftmax(x) }"))
    gc.compile(gc.grad(model.outputs["y"][0], model.inputs["x"])).save(tmp_path / "slope.graphc")
    np.testing.assert_allclose(gc.load(tmp_path / "slope.graphc")(x=[0.0, 0.0]), [0.5, -0.5])


def test_the_inverse_dft_is_numpys_at_every_length(parse, rng):
    model = parse("(float[2, n, 2] x) => (float[2, n, 2] y) { y = DFT<inverse=1>(x) }")
    program = gc.compile(gc.onnx.load(model).outputs["y"])
    for length in (1, 7, 10):
        x = rng.standard_normal((2, length, 2), "float32")
        expected = np.fft.ifft(x.astype("float64") @ [1, 1j])
        np.testing.assert_allclose(program(x=x) @ [1, 1j], expected, atol=1e-6)
    assert not backend.is_compatible(model)
