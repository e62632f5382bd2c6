"""A session's import comes back from the disk cache, and never gives what another model would."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.backends import disk_cache
from graphc.onnx import import_cache, running
from graphc.runtime import compilation_cache

WIDTH = 80
LAYER = """(float[n, 80] x, float[m, 80] z, int64[k] ids, float[80] b) => (float[n, 80] y, float[k, 80] rows)
    { p = MatMul(x, w) q = Add(p, b) s = Tanh(q) y = Add(s, z) [pick] rows = Gather(w, ids) }"""
FEED = {"x": np.full((3, WIDTH), 0.01, "f"), "z": np.ones((3, WIDTH), "f"), "ids": np.array([1, 0])}

SCRIPT = """
import json, sys
import numpy as np
import graphc.onnx as ort

session = ort.InferenceSession(sys.argv[1])
(y,) = session.run(None, {"x": np.ones((2, 80), "float32")})
print(json.dumps([y.tolist(), repr(session.get_outputs()), list(sys.modules)]))
"""


def test_a_second_process_gives_the_same_bits_and_imports_little(parse, rng, tmp_path):
    steps = " ".join(f"p{at} = MatMul(x{at}, w) x{at + 1} = Tanh(p{at})" for at in range(130))
    text = f"(float[n, 80] x) => (float[n, 80] y) {{ x0 = Neg(x) {steps} y = Neg(x130) }}"
    onnx.save(parse(text, w=rng.random((WIDTH, WIDTH), "float32") - 0.5), tmp_path / "model.onnx")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "model.onnx"]
    environment = os.environ | {"GRAPHC_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
    assert first[:2] == second[:2]
    importers = {"onnx", "google.protobuf", "graphc.onnx.ops"}
    assert importers <= set(first[2])
    assert not {*importers, "graphc.testing", "numpy.random", "networkx", "rich"} & set(second[2])


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens a session, and says whether the model was imported for it."""
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(import_cache, "_WORTH_CACHING", 0)
    monkeypatch.setattr(compilation_cache, "_source_digest", lambda: "one that no edit changes")

    def open_session(source, *arguments):
        with mock.patch.object(running, "Importer", wraps=running.Importer) as importer:
            return gc.onnx.InferenceSession(source, *arguments), importer.called

    return open_session


@pytest.fixture
def layer(parse, rng):
    bias = rng.random(WIDTH, "float32")
    return lambda text=LAYER: parse(text, w=rng.random((WIDTH, WIDTH), "float32") / WIDTH, b=bias)


@pytest.fixture(params=[None, 0, 1024], ids=["one file", "all external", "large ones external"])
def saved(request, tmp_path):
    """Writes a model over the last, and leaves the files' times as they were."""

    def save(model):
        path, data = tmp_path / "model.onnx", tmp_path / "data"
        data.unlink(missing_ok=True)
        apart = {"save_as_external_data": True, "location": "data", "size_threshold": request.param}
        onnx.save(model, path, **({} if request.param is None else apart))
        for file in {path, data} & set(tmp_path.iterdir()):
            os.utime(file, (0, 0))
        return path

    return save


def assert_agrees(session, theirs, feed=FEED):
    for found, expected in zip(session.run(None, feed), theirs.run(None, feed), strict=True):
        assert_allclose(found, expected, rtol=1e-5, strict=True)


def test_new_weights_share_an_entry_and_another_op_does_not(opened, layer, saved):
    imported = []
    for text in (LAYER, LAYER, LAYER.replace("Tanh", "Sinh"), LAYER):
        session, was_imported = opened(path := saved(layer(text)))
        imported.append(was_imported)
        assert_agrees(session, onnxruntime.InferenceSession(path))
    assert imported == [True, False, True, False]


def test_a_weight_that_the_import_looked_at_is_part_of_the_entry(opened, parse, saved):
    text = "(float[n] x) => (float[n] y) { top = ReduceMax(w) y = Mul(x, top) }"
    found = []
    for top in (2, 2, 3):
        session, was_imported = opened(saved(parse(text, w=np.linspace(0, top, 5000, dtype="float32"))))
        found.append((session.run(None, {"x": np.ones(1, "f")})[0].item(), was_imported))
    assert found == [(2, True), (2, False), (3, True)]


@pytest.mark.parametrize("element", ["INT4", "FLOAT8E4M3FN", "INT64", "BOOL"])
def test_a_table_that_the_import_converts_or_folds_is_never_stale(opened, parse, saved, element):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element))
    text = "(int64[n] x) => (float[n] y) { g = Gather(w, x) y = Cast<to=1>(g) }"
    for value in (0, 0, 1):
        session, _ = opened(saved(parse(text, w=np.full(2**16, value, "float32").astype(dtype))))
        assert session.run(None, {"x": np.array([7])})[0] == value


def test_a_subgraphs_external_data_is_never_stale(opened, parse, saved):
    text = """(bool c) => (float[400] y) { y = If(c) <
        then_branch = p () => (float[400] t) { t = Neg(w) },
        else_branch = q () => (float[400] e) { e = Neg(v) }> }"""
    for value in (1, 2):
        model = parse(text, v=np.zeros(400, "float32"))
        own = onnx.numpy_helper.from_array(np.full(400, value, "float32"), "w")
        model.graph.node[0].attribute[0].g.initializer.append(own)
        assert_array_equal(opened(saved(model))[0].run(None, {"c": np.True_})[0], -value)


def test_nor_is_it_where_it_shares_its_bytes_with_a_weight(opened, parse, tmp_path):
    text = """(bool c) => (float[400] y) { y = If(c) <
        then_branch = p () => (float[400] t) { t = Neg(w) },
        else_branch = q () => (float[400] e) { e = Neg(v) }> }"""
    model, place = parse(text), [{"key": "location", "value": "data"}]
    for name, graph in {"v": model.graph, "w": model.graph.node[0].attribute[0].g}.items():
        graph.initializer.add(name=name, dims=[400], data_type=1, data_location=1, external_data=place)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for value in (1, 2):
        np.full(400, value, "float32").tofile(tmp_path / "data")
        assert_array_equal(opened(path)[0].run(None, {"c": np.True_})[0], -value)


@pytest.mark.parametrize(
    "change", [{"z": np.ones((1, WIDTH), "f")}, {"b": np.ones(WIDTH, "f")}], ids=["a broadcast", "a default"]
)
def test_a_call_that_needs_an_import_gets_the_model_as_it_was_opened(opened, layer, saved, change):
    path = saved(layer())
    theirs, _ = onnxruntime.InferenceSession(path), opened(path)
    session, was_imported = opened(path)
    assert not was_imported
    saved(layer(LAYER.replace("Tanh", "Sinh")))
    for feed in (FEED, FEED | change, FEED):
        assert_agrees(session, theirs, feed)


@pytest.mark.parametrize(
    "feed",
    [FEED | {"ids": np.array([WIDTH])}, FEED | {"x": np.ones((3, 2), "f")}, FEED | {"ids": [0.5]}, {}],
    ids=["index", "shape", "dtype", "missing"],
)
def test_errors_are_the_same(opened, layer, feed):
    data, messages = layer().SerializeToString(), []
    for session, _ in (opened(data), opened(data)):
        with pytest.raises(gc.GraphcError) as raised:
            session.run(None, feed)
        messages.append((raised.type, str(raised.value)))
    assert messages[0] == messages[1]


def test_descriptions_are_the_same_on_every_device(opened, layer, device):
    data = layer().SerializeToString()
    (first, _), (second, was_imported) = opened(data), opened(data)
    second.set_providers([device])
    assert not was_imported
    second.get_inputs()[0].shape.clear()
    for listing in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(first, listing)() == getattr(second, listing)()
    assert_agrees(second, first)


def test_fixed_dims_the_path_and_the_source_are_in_the_key(opened, layer, tmp_path, monkeypatch):
    for name in "ab":
        onnx.save(layer(), tmp_path / name)
    options = gc.onnx.SessionOptions()
    options.add_free_dimension_override_by_name("k", 2)
    asked = [(tmp_path / "a",), (tmp_path / "a",), (tmp_path / "b",), (tmp_path / "a", options)]
    assert [opened(*arguments)[1] for arguments in asked] == [True, False, True, True]
    monkeypatch.setattr(compilation_cache, "_source_digest", lambda: "another")
    assert opened(tmp_path / "a")[1]


def test_lost_external_data_is_reported_by_its_tensor(opened, layer, tmp_path):
    onnx.save(layer(), path := tmp_path / "model.onnx", save_as_external_data=True, location="lost")
    opened(path)
    (tmp_path / "lost").unlink()
    with pytest.raises(
        gc.FormatError, match="the tensor 'w' is in the external file 'lost', which is missing"
    ):
        opened(path)


def test_an_entry_holds_no_large_weight_and_one_that_does_not_load_is_replaced(opened, layer, tmp_path):
    model = layer()
    opened(data := model.SerializeToString())
    (entry,) = (x for x in tmp_path.rglob("*.graphc-code") if b"import_cache" in x.read_bytes())
    assert model.graph.initializer[0].raw_data[:64] not in entry.read_bytes()
    disk_cache.write(entry.stem, b"sealed, but no pickle")
    assert [opened(data)[1] for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }", np.float32([0, 1, 2])),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", np.array(["a", "b"], object)),
        ("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x, x) }", np.float32([1, 2])),
        ("(int64[1] x) => (float[?] y) { y = ConstantOfShape(x) }", np.array([3])),
    ],
    ids=["a size from data", "strings", "a sequence", "a shape from an input"],
)
def test_other_kinds_of_model_run_twice(opened, parse, text, x):
    data = parse(text).SerializeToString()
    (expected,) = onnxruntime.InferenceSession(data).run(None, {"x": x})
    for _ in range(2):
        assert_array_equal(opened(data)[0].run(None, {"x": x})[0], expected, strict=True)
