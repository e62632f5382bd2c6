"""`InferenceSession`, held against ONNX Runtime's own."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

import graphc as gc
import graphc.onnx as ort
from graphc.onnx import providers, running

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MODEL = """(float[batch, 3] x, int64[?] ids, float[3] gain) => (float[batch, 3] y, int64[?] twice, bool[?] z)
    { y = Mul(x, gain) twice = Add(ids, ids) z = IsNaN(gain) }"""
FEED = {"x": np.ones((2, 3), "float32"), "ids": np.arange(4)}


def floats(*values):
    return np.array(values, "float32")


@pytest.fixture
def model(parse):
    return parse(MODEL, gain=floats(1, 2, 3))


def both(model, **options):
    return [x.InferenceSession(model.SerializeToString(), **options) for x in (onnxruntime, ort)]


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    return None if value is None else (value.dtype, value.shape, value.tolist())


def check(model, *feeds, names=None):
    theirs, ours = both(model)
    for feed in feeds:
        assert plain(ours.run(names, feed)) == plain(theirs.run(names, feed))
    for listing in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, expected = ([(x.name, x.type, x.shape) for x in getattr(s, listing)()] for s in (ours, theirs))
        assert found == expected


@pytest.fixture
def compiles():
    with mock.patch.object(running, "Program", wraps=running.Program) as counted:
        yield counted


@pytest.mark.parametrize("names", [None, [], ["twice"], ["z", "y", "z"]])
def test_results_and_descriptions_are_onnx_runtimes(model, names):
    lists = {"x": [[1, 2, 3]], "ids": [5]}
    check(model, FEED, lists, FEED | {"gain": floats(0, 5, 6)}, FEED, names=names)


@pytest.mark.parametrize("described", [False, True])
def test_metadata_is_onnx_runtimes(model, described):
    if described:
        model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "abcd"
        model.model_version = 7
        onnx.helper.set_model_props(model, {"labels": "cat\ndog"})
    theirs, ours = (session.get_modelmeta() for session in both(model))
    assert vars(ours) == {name: getattr(theirs, name) for name in dir(theirs) if name[0] != "_"}


def test_options_have_onnx_runtimes_names_and_defaults():
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = [{k: int(v) for k, v in getattr(x, name).__members__.items()} for x in (ort, onnxruntime)]
        assert members[0] == members[1]
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
        for field in (x for x in dir(theirs) if x[0] != "_" and not callable(getattr(theirs, x))):
            default = getattr(theirs, field)
            assert getattr(ours, field) == getattr(default, "value", default), field
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1


def test_a_path_threads_and_fixed_dims(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("batch", 2)
    for source in (path, str(path)):
        with mock.patch.object(running, "Program", wraps=running.Program) as compiled:
            session = ort.InferenceSession(source, options)
        assert compiled.call_args.kwargs["threads"] == 1
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    options.optimized_model_filepath = "other.onnx"
    with pytest.warns(UserWarning, match="writes no file for optimized_model_filepath"):
        ort.InferenceSession(path, options)


def test_providers_choose_the_device(model, compiles, monkeypatch):
    monkeypatch.setattr(providers, "gpus", list)
    with pytest.warns(UserWarning, match=f"{CUDA}' is not available"):
        session = ort.InferenceSession(model, providers=[CUDA, CPU])
    assert (session.get_providers(), compiles.call_args.args[1]) == ([CPU], "cpu")
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    expected = plain(session.run(None, FEED))
    monkeypatch.setattr(providers, "gpus", lambda: ["opencl:0"])
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    session.set_providers([(CUDA, {"device_id": 0})])
    assert (session.get_providers(), compiles.call_args.args[1]) == ([CUDA, CPU], "opencl:0")
    assert session.get_provider_options() == {CUDA: {"device_id": "0"}, CPU: {}}
    assert plain(session.run(None, FEED)) == expected
    with pytest.raises(gc.DeviceError, match="device_id 1"):
        session.set_providers([CUDA], [{"device_id": "1"}])
    session.set_providers(["reference"])
    assert compiles.call_args.args[1] == "reference"


def test_a_value_that_decides_axes_is_compiled_for_once_at_every_size(parse, compiles):
    model = parse("(float[n, m] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims=0>(x, axes) }")
    shapes = [(2, 3), (4, 5), (1, 2)]
    check(model, *({"x": np.ones(s, "float32"), "axes": np.array([at])} for s in shapes for at in (0, 1)))
    assert compiles.call_count == 2


def test_a_model_that_needs_fixed_dims_is_compiled_for_each_shape(parse):
    text = "(float[n] x) => (float[?] y) { s = SplitToSequence(x) y = ConcatFromSequence<axis=0>(s) }"
    check(parse(text), {"x": floats(1, 2)}, {"x": floats(1, 2, 3)})


def test_axes_of_one_label_may_differ_and_an_input_may_have_no_shape(parse, compiles):
    model = parse("(float[n] a, float[n] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    check(model, *({"a": floats(1, 2), "b": np.ones(size, "float32")} for size in (2, 3, 4, 5)))
    assert compiles.call_count == 2
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")
    check(model, {"x": floats(1, 2)}, {"x": floats([1], [2])})


def test_sequences_and_optional_values_go_in_and_out(parse):
    text = "(seq(float[?]) s, float[2] x) => (seq(float[?]) t) { t = SequenceInsert(s, x) }"
    check(parse(text), *({"s": [floats(*range(n)) for n in s], "x": floats(8, 9)} for s in ([1, 3], [2])))
    text = """(optional(float[2]) x) => (bool there, optional(float[2]) y)
        { there = OptionalHasElement(x) y = Identity(x) }"""
    check(parse(text), {"x": floats(1, 2)}, {"x": None})
    assert plain(ort.InferenceSession(parse(text)).run(None, {})) == [(bool, (), False), None]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["w"], FEED, r"among \['y', 'twice', 'z'\], not \['w'\]"),
        ("y", FEED, "None or a list"),
        (None, {"x": FEED["x"]}, "no value for 'ids'"),
        (None, FEED | {"w": 1}, "no input 'w'"),
        (None, list(FEED.values()), "input_feed is a dict"),
        (None, FEED | {"x": floats([1, 2])}, r"input 'x' has shape \('batch', 3\), but .* \(1, 2\)"),
        (None, FEED | {"x": floats(1, 2, 3)}, "input 'x' has shape"),
        (None, FEED | {"ids": floats(1.5)}, "input 'ids'"),
    ],
)
def test_a_bad_call_names_its_cause(model, names, feed, message):
    from graphc.onnx.capi.onnxruntime_pybind11_state import InvalidArgument

    with pytest.raises(InvalidArgument, match=message):
        ort.InferenceSession(model).run(names, feed)


def test_a_model_that_no_call_could_run_is_refused_at_once(parse):
    with pytest.raises(ort.UnsupportedError, match="Missing"):
        ort.InferenceSession(parse("(seq(float[?]) x) => (float[?] y) { y = own.Missing(x) }"))


def test_threads_share_a_session(parse):
    text = "(float[n] x, float[m] z, int64[1] at) => (float[?, ?] y) { s = Add(x, z) y = Unsqueeze(s, at) }"
    session = ort.InferenceSession(parse(text))

    def shape(n):
        return session.run(None, {"x": floats(1), "z": np.ones(n, "float32"), "at": [n % 2]})[0].shape

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shape, range(20))) == [(n, 1) if n % 2 else (1, n) for n in range(20)]


def test_magika_runs_unchanged_but_for_the_import(monkeypatch):
    def identified(runtime):
        monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
        for name in [name for name in sys.modules if name.partition(".")[0] == "magika"]:
            del sys.modules[name]
        detector, root = importlib.import_module("magika").Magika(), Path(__file__).parents[2]
        assert type(detector._onnx_session) is runtime.InferenceSession
        results = detector.identify_paths([Path(__file__), root / "README.md", root / "Makefile"])
        return [x.output.label for x in results], [x.score for x in results]

    (labels, scores), (_, expected) = identified(ort), identified(onnxruntime)
    assert labels == ["python", "markdown", "makefile"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
