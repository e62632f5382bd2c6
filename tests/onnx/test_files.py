"""Files as tools really write them: node order, names of dims, inputs with defaults, and external data."""

import tracemalloc

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc.onnx import backend
from graphc.onnx.files import ModelFile
from tests.onnx.single_node import session_for

NESTED = """(float[n] x) => (float[n] y) { a = Neg(x) b = Exp(a) k = Abs(x)
    c = If(yes) <then_branch = p () => (float[n] t) { s = Mul(a, a)
            t = If(yes) <then_branch = u () => (float[n] v) { v = Add(s, b) },
                         else_branch = w () => (float[n] z) { z = Neg(s) }> },
        else_branch = q () => (float[n] e) { e = Identity(k) }>
    y = own.twice(c) }
    <domain: "own", opset_import: ["": 21]> twice (i) => (o) { h = Sin(i) o = Add(h, h) }"""


def shuffle(nodes, rng):
    shuffled = [
        onnx.NodeProto.FromString(nodes[at].SerializeToString()) for at in rng.permutation(len(nodes))
    ]
    for graph in (item.g for node in shuffled for item in node.attribute if item.HasField("g")):
        shuffle(graph.node, rng)
    del nodes[:]
    nodes.extend(shuffled)


def test_nodes_load_in_any_order(parse, rng):
    model, x = parse(NESTED, yes=np.True_), np.float32([0.5, -1])
    for _ in range(20):
        shuffle(model.graph.node, rng)
        shuffle(model.functions[0].node, rng)
        found = gc.compile(gc.onnx.load(model).outputs["y"], "reference")(x=x)
        np.testing.assert_allclose(found, 2 * np.sin(x * x + np.exp(-x)), rtol=1e-5)


def test_a_cycle_names_its_nodes(parse):
    model = parse("(float[n] x) => (float[n] y) { [p] a = Add(x, b) [q] b = Neg(a) y = Abs(b) }")
    with pytest.raises(gc.FormatError, match="cycle: 'p' -> 'q' -> 'p'"):
        gc.onnx.load(model)


def labelled(model, *labels):
    axes = (axis for info in model.graph.input for axis in info.type.tensor_type.shape.dim)
    for axis, label in zip(axes, labels, strict=True):
        axis.dim_param = label
    return model


@pytest.mark.parametrize("label", ["None", "-1", "?", "*", "unk", "N/A", "dynamic", " "])
def test_axes_of_unknown_size_are_separate_dims(label, parse, agrees, rng):
    text = "(float[a, b] x, float[c] z) => (float[?, ?] y) { y = Add(x, z) }"
    model = labelled(parse(text), *[label] * 3)
    program = agrees(model, {"x": rng.random((2, 3), "float32"), "z": rng.random(3, "float32")})
    assert program.dims == ["x_0", "x_1", "z_0"]
    assert gc.onnx.load(model, dims={label: 3, "x_0": 2}).inputs["x"].shape == (2, 3)


def test_a_made_up_name_is_not_one_of_the_files_and_a_lone_label_stays(parse):
    model = labelled(parse("(float[a, b, c] x) => (float[?, ?, ?] y) { y = Neg(x) }"), "?", "x_0", "None")
    assert gc.compile(gc.onnx.load(model).outputs).dims == ["None", "x_0", "x_0_"]


def test_inputs_are_in_the_files_order(parse):
    text = """(float[n] m, float[n] z, float[1] unused, float[k] a) => (float[n] y)
        { t = Mul(a, z) y = Sub(t, m) }"""
    model = gc.onnx.load(parse(text))
    assert list(model.inputs) == gc.compile(model.outputs).inputs == ["m", "z", "unused", "a"]


@pytest.fixture
def with_defaults(parse, rng):
    text = """(float[n, 4] x, float[4, 4] w, float gain, int64[2] shape) => (float[?, ?] y)
        { twice = Add(gain, gain) p = MatMul(x, w) q = Mul(p, twice) y = Reshape(q, shape) }"""
    return parse(text, w=rng.random((4, 4), "float32"), gain=np.float32(1), shape=np.array([-1, 2]))


def test_a_call_may_replace_an_initializer_that_is_an_input(with_defaults, device, rng):
    model, session = gc.onnx.load(with_defaults), session_for(with_defaults)
    program = gc.compile(model.outputs["y"], device)
    assert list(model.inputs) == program.inputs == ["x"]
    given = {"x": rng.random((3, 4), "float32"), "w": rng.random((4, 4), "float32"), "gain": np.array(3, "f")}
    for names in ["x", "x", "x", "x w", "x", "x gain", "x w gain", "x"]:
        feed = {name: given[name] for name in names.split()}
        np.testing.assert_allclose(program(feed), session.run(None, feed)[0], rtol=1e-5)
    if device != "reference":
        assert "matmul" in str(program.profile(given))
    with pytest.raises(gc.ShapeError, match="input 'w'"):
        program(x=given["x"], w=np.ones((4, 5), "float32"))


def test_a_default_that_decides_a_shape_is_replaced_at_load_or_by_the_backend(with_defaults, rng):
    feed = {"x": rng.random((3, 4), "float32"), "shape": np.array([4, 3]), "gain": np.array(3, "float32")}
    (expected,) = session_for(with_defaults).run(None, feed)
    with pytest.raises(gc.UsageError, match="no input or dim 'shape'"):
        gc.compile(gc.onnx.load(with_defaults).outputs)(feed)
    np.testing.assert_allclose(backend.run_model(with_defaults, feed)[0], expected, rtol=1e-5)
    model = gc.onnx.load(with_defaults, constants={"shape": feed.pop("shape")})
    np.testing.assert_allclose(gc.compile(model.outputs["y"])(feed), expected, rtol=1e-5)


def test_the_oldest_format_lists_weights_that_nothing_may_replace(with_defaults):
    with_defaults.ir_version = 3
    with pytest.raises(gc.UsageError, match="no input or dim 'gain'"):
        gc.compile(gc.onnx.load(with_defaults).outputs)(x=np.ones((1, 4)), gain=2.0)


@pytest.mark.parametrize("element", ["FLOAT", "INT64", "INT4", "FLOAT8E4M3FN"])
def test_an_external_tensor_takes_about_its_size(element, parse, rng, tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element))
    table = np.resize(rng.integers(-8, 8, 10007).astype("float32").astype(dtype), 2**26 // dtype.itemsize + 3)
    model = parse("(int64[n] x) => (float[n] y) { g = Gather(w, x) y = Cast<to=1>(g) }", w=table)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    places, held = np.append(rng.integers(table.size, size=99), -1), table.nbytes * (1 + ("8E" in element))
    tracemalloc.start()
    try:
        found = gc.compile(gc.onnx.load(tmp_path / "model.onnx").outputs["y"])(x=places)
        assert held < tracemalloc.get_traced_memory()[1] < 1.3 * held
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found, table[places].astype("float32"))


@pytest.fixture
def table_model(parse, rng):
    table = rng.random(2**22, "float32")
    return parse("(int64[n] x) => (float[n] y) { y = Gather(w, x) }", w=table), table


def test_a_large_initializer_goes_past_protobuf_and_outlives_its_file(table_model, tmp_path):
    (model, table), path = table_model, tmp_path / "model.onnx"
    onnx.save(model, path)
    assert len(ModelFile(path).structure) < 1000
    loaded = gc.onnx.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(loaded.weights["w"].numpy(), table)


def field(number, payload):
    """Of a length that takes three bytes."""
    size = len(payload)
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload


@pytest.mark.parametrize(
    "fields",
    [
        lambda old, new: field(9, new),
        lambda old, new: field(9, old) + field(9, new),
        lambda old, new: field(9, b"small") + field(9, new),
        lambda old, new: b"\xfd\x07four\xf9\x07eight..." + field(9, new),
        lambda old, new: field(9, new) + b"\xfb\x07\x08\x01\xfc\x07",
    ],
    ids=["a second graph field", "data twice", "small data first", "unknown numbers", "an unknown group"],
)
def test_unusual_bytes_mean_what_they_mean_to_protobuf(fields, parse, rng):
    old, new = rng.random((2, 5000), "float32")
    model = parse("(float[5000] x) => (float[5000] y) { s = Add(x, v) y = Add(s, w) }", v=old)
    header = onnx.TensorProto(name="w", dims=[5000], data_type=onnx.TensorProto.FLOAT).SerializeToString()
    data = model.SerializeToString() + field(7, field(5, header + fields(old.tobytes(), new.tobytes())))
    expected = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load_from_string(data).graph.initializer}
    np.testing.assert_equal({name: x.numpy() for name, x in gc.onnx.load(data).weights.items()}, expected)


def test_a_large_initializer_that_is_cut_or_misstated_is_refused(table_model):
    model, _ = table_model
    with pytest.raises(gc.FormatError, match="truncated or damaged"):
        gc.onnx.load(model.SerializeToString()[: 2**20])
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(gc.FormatError, match="'w' is damaged: its data does not fill"):
        gc.onnx.load(model.SerializeToString())
