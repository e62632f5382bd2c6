"""A dynamic dim that is 1 in a call broadcasts, or is squeezed, as in ONNX Runtime."""

import copy
import json
import pickle

import numpy as np
import pytest

import graphc as gc
from graphc.program import saving

SUM = "(float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }"
# Each with the shapes of its inputs in several calls.
CASES = {
    "either side, or a shared label": (
        "(float[n, k] x, float[m, k] z) => (float[?, ?] y) { y = Mul(x, z) }",
        [[(3, 2), (3, 2)], [(1, 2), (4, 2)], [(4, 1), (1, 3)], [(1, 2), (0, 2)]],
    ),
    "against a fixed size": (
        "(float[n] x, float[3] z) => (float[3] y) { y = Sub(x, z) }",
        [[(1,), (3,)], [(3,), (3,)]],
    ),
    "outputs that are equal in other calls": (
        """(float[n] x, float[m] z) => (float[?] y, int64[1] a, int64[1] b, float[1] mean)
        { y = Add(x, z) a = Shape(x) b = Shape(z) mean = ReduceMean(x) }""",
        [[(1,), (5,)], [(5,), (1,)]],
    ),
    "a value of which only the shape is read": (
        """(float[n] x, float[m] z) => (float[?] y)
        { sum = Add(x, z) s = Shape(sum) y = ConstantOfShape(s) }""",
        [[(1,), (5,)], [(5,), (1,)]],
    ),
    "sizes that are never equal": (
        "(float[n] x, float[3] z) => (float[?] y) { both = Concat<axis=0>(x, z) y = Add(both, x) }",
        [[(1,), (3,)]],
    ),
    "a product's batch": (
        "(float[a, 2, 3] x, float[b, 3, 2] z) => (float[?, 2, 2] y) { y = MatMul(x, z) }",
        [[(1, 2, 3), (4, 3, 2)]],
    ),
    "squeeze without axes": (
        "(float[n] x, float[m, 1] z) => (float[?] y) { s = Squeeze(z) y = Add(x, s) }",
        [[(3,), (1, 1)], [(1,), (1, 1)], [(3,), (3, 1)]],
    ),
    "a formula that is 1": (
        "(float[n] x, float[m] z) => (float[?] y) { s = Slice(x, two, far) y = Add(s, z) }",
        [[(3,), (4,)], [(6,), (4,)]],
    ),
    "expand": (
        """(float[n] x, float[m] z) => (float[?] y)
        { s = Slice(x, two, far) t = Shape(z) y = Expand(s, t) }""",
        [[(3,), (4,)], [(6,), (1,)], [(6,), (4,)]],
    ),
    "in a loop's body": (
        """(float[n] x, float[m] z) => (float[?] y) { y = Loop(three, yes, x)
        <body = g (int64 i, bool c, float[?] a) => (bool d, float[?] b)
        { d = Identity(c) b = Mul(a, z) }> }""",
        [[(4,), (1,)]],
    ),
}
WEIGHTS = {"two": np.array([2]), "far": np.array([99]), "three": np.int64(3), "yes": np.True_}
FROM_DATA = """(float[n] x, float[m] z) => (float[1, ?] y)
    { at = NonZero(x) f = Cast<to=1>(at) y = Add(f, z) }"""


def floats(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize("name", CASES)
def test_a_call_gives_onnx_runtimes_result(name, parse, agrees, rng):
    text, calls = CASES[name]
    feeds = ({key: rng.random(shape, "float32") for key, shape in zip("xz", call)} for call in calls)
    agrees(parse(text, **WEIGHTS), *feeds)


def test_a_size_from_data_that_is_1_broadcasts(parse, agrees, device):
    feeds = [{"x": floats(*x), "z": floats(5, 6, 7)} for x in [(0, 0, 1, 0), (1, 1, 0, 1), (0, 1)]]
    program = agrees(parse(FROM_DATA), *feeds, {"x": floats(1, 1), "z": floats(5)}, device=device)
    with pytest.raises(gc.ShapeError, match="m = 3, nonzero#0 = 2"):
        program(x=[1.0, 1.0], z=[1.0, 2.0, 3.0])


def test_one_variant_serves_all_sizes_and_other_calls_keep_their_kernels(parse, device):
    program = gc.compile(gc.onnx.load(parse(SUM)).outputs["y"], device)
    before = program.explain()
    assert program([1.0], [1.0, 2.0]).tolist() == [2, 3]
    compilations = program.stats.compilations
    assert program.realize([2.0], [1.0, 2.0, 3.0]).tolist() == [3, 4, 5]
    assert program([1.0, 2.0], [1.0, 2.0]).tolist() == [2, 4]
    assert (program.stats.compilations, program.explain()) == (compilations, before)
    assert "gather" not in before
    with pytest.raises(gc.ShapeError, match="m = 3, n = 2"):
        program([1.0, 2.0], [1.0, 2.0, 3.0])


@pytest.mark.parametrize(("x", "z"), [([1.0], [1.0, 2.0, 6.0]), ([1.0, 2.0, 6.0], [1.0])])
def test_the_users_graph_goes_on_from_the_outputs(x, z, parse):
    y, total = gc.onnx.load(parse(SUM)).outputs["y"], gc.tensor(0.0)
    error = y - gc.input("target", y.shape)
    program = gc.compile([y.mean(), error.reshape(1, -1)], updates={total: total + y.sum()})
    mean, errors = program(x, z, [1.0, 1.0, 1.0])
    assert (mean, errors.tolist(), total.item()) == (4, [[1, 2, 6]], 12)


def test_an_input_keeps_its_own_size_beside_the_outputs(parse):
    model = gc.onnx.load(parse(SUM))
    program = gc.compile([model.outputs["y"], model.inputs["x"].mean(), model.inputs["z"].mean()])
    assert [x.tolist() for x in program([3.0], [1.0, 2.0])] == [[4, 5], 3, 1.5]
    assert [x.tolist() for x in program([1.0, 2.0], [3.0])] == [[4, 5], 1.5, 3]


def test_a_model_that_is_called_on_computed_tensors_broadcasts(parse):
    a, b = gc.input("a", ("p",)), gc.input("b", ("q",))
    program = gc.compile(gc.onnx.load(parse(SUM))(a * 2, b + 1)["y"].sum())
    assert program([1.0], [1.0, 2.0]) == 9


def test_a_gradient_is_refused_and_never_wrong(parse):
    model = gc.onnx.load(parse(SUM))
    for name in "xz":
        program = gc.compile(gc.grad(model.outputs["y"].sum(), model.inputs[name]))
        for call in ([[1.0], [1.0, 2.0]], [[1.0, 2.0], [1.0]]):
            with pytest.raises(gc.ShapeError, match=r"input '[xz]'"):
                program(*call)


def test_a_variant_sees_writes_and_replaced_initializers(parse):
    text = "(float[n] x, float[m] z, float[1] gain) => (float[?] y) { s = Add(x, z) y = Mul(s, gain) }"
    model = gc.onnx.load(parse(text, gain=floats(2)))
    program = gc.compile(model.outputs["y"])
    assert program([1.0], [1.0, 2.0]).tolist() == [4, 6]
    assert program([1.0], [1.0, 2.0], gain=[10.0]).tolist() == [20, 30]
    model.load_state_dict({"gain": [3.0]})
    assert program([1.0], [1.0, 2.0]).tolist() == [6, 9]


def test_compare_and_profile_take_such_a_call(parse):
    outputs, values = gc.onnx.load(parse(SUM)).outputs, {"x": [1.0], "z": [1.0, 2.0]}
    assert gc.compare(outputs, values).ok and gc.compare(gc.compile(outputs), values).ok
    assert "add" in str(gc.compile(outputs).profile(values))


def test_a_saved_or_copied_program_keeps_the_variants_that_it_has_used(parse, tmp_path):
    text = FROM_DATA.replace("y = Add(f, z)", "s = Add(f, z) t = Mul(s, table) y = ReduceSum(t, first)")
    model = gc.onnx.load(parse(text, table=np.ones((1000, 1), "float32"), first=np.array([0])))
    table, path = model.weights["table"], tmp_path / "model.graphc"
    program = gc.compile(model.outputs["y"], updates={table: table * 2})
    stretched, equal = ([0.0, 1.0], [5.0, 6.0]), ([1.0, 1.0], [5.0, 6.0])
    program.save(path)
    with pytest.raises(gc.ShapeError):
        gc.load(path)(*stretched)
    assert program(*stretched).tolist() == [[6000, 7000]]
    program.save(path)
    gc.load(path).save(path)
    assert sum(x.nbytes == 4000 for x in saving.read(path)[1].values()) == 1
    for other in (gc.load(path), pickle.loads(pickle.dumps(program)), copy.deepcopy(program)):
        assert other(*stretched).tolist() == [[12000, 14000]]
        assert other(*equal).tolist() == [[20000, 28000]]  # one table, which both update


@pytest.mark.parametrize(
    "damage",
    [
        lambda variants: 7,
        lambda variants: [variants[0][:1]],
        lambda variants: [[variants[0][0], [[0, 1]]]],
        lambda variants: [[variants[0][0] | {"outputs": {"list": []}}, variants[0][1]]],
        lambda variants: [[variants[0][0] | {"nodes": []}, variants[0][1]]],
    ],
)
def test_a_damaged_variant_is_a_format_error(damage, parse, tmp_path):
    program, path = gc.compile(gc.onnx.load(parse(SUM)).outputs), tmp_path / "model.graphc"
    program([1.0], [1.0, 2.0])
    program.save(path)
    document, arrays = saving.read(path)
    text = json.dumps(damage(json.loads(arrays["variants"].tobytes())))
    saving.write(document, arrays | {"variants": np.frombuffer(text.encode(), "uint8")}, path)
    with pytest.raises(gc.FormatError, match="damaged"):
        gc.load(path)
