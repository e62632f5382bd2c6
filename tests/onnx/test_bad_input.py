"""A model that cannot be loaded says why, and reads nothing outside its folder."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphc as gc

ADD = "(float[n, 300] x) => (float[n, 300] y) { y = Add(x, w) }"
WEIGHT = np.arange(300, dtype="float32")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"


def refusals(model):
    with pytest.raises(gc.onnx.UnsupportedError) as caught:
        gc.onnx.load(model)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_every_unsupported_node_is_listed_at_once(parse):
    text = """(float[2, 2] x, bool c) => (float y) {
        [first] a = own.Mine(x) b = Relu(a) [second] d = own.Custom(b) [third] e = own.Mine(d)
        [to_complex] f = Cast<to=14>(x) [flag] g = Relu<newer=1>(x)
        y = If(e) <then_branch = p () => (float r) { [inner] r = own.Deep(f) },
                   else_branch = q () => (float s) { s = Identity(g) }> }"""
    assert refusals(parse(text)) == [
        "own.Mine 'first', 'third': graphc does not have this op",
        "own.Custom 'second': graphc does not have this op",
        "Cast 'to_complex': an import has no complex64 type",
        "Relu 'flag': the attribute 'newer' is not supported",
        "own.Deep 'inner': graphc does not have this op",
    ]


@pytest.mark.parametrize(
    ("node", "causes"),
    [
        ("y = Relu<newer=1, newest=2>(a)", ["'newer' is not", "'newest' is not"]),
        ("y = Mish<newer=1>(a)", ["'newer' is not"]),
        ("y = Cast<to=14, newer=1>(a)", ["'newer' is not", "no complex64 type"]),
        ("y = RandomNormalLike<dtype=15>(a)", ["no complex128 type"]),
        ('y = Resize<mode="sinc">(a, "", scales)', ["mode='sinc'"]),
        ('y = DepthToSpace<blocksize=2, mode="RDC">(a)', ["mode='RDC'"]),
        ('y = Conv<auto_pad="WIDE">(a, filters)', ["auto_pad='WIDE'"]),
        ("y = ReduceSum(a, axes)", ["depends on data ('axes')"]),
        ("y, more = Relu(a)", ["only 1 of its outputs"]),
        ("y = Add(a, words)", ["no string type"]),
        ("y = own.Mine<body = g () => (float r) { r = own.Deep(a) }>(a)", ["own.Mine", "own.Deep"]),
        ("b = Unsqueeze(x, a) c = Reshape(b, a) d = Conv(c, filters) y = Squeeze(d, a)", []),
    ],
)
def test_a_node_is_examined_though_its_input_is_refused(node, causes, parse):
    text = f"(float[2] x, int64[1] axes, string[1] words) => (float y) {{ a = own.Custom(x) {node} }}"
    weights = {"scales": np.float32([1, 1, 2, 2]), "filters": np.ones((2, 3, 1, 1), "float32")}
    first, *others = refusals(parse(text, **weights))
    assert "own.Custom" in first
    assert len(others) == len(causes)
    assert all(cause in line for cause, line in zip(causes, others))


@pytest.mark.parametrize("body", ["y = Unsqueeze(x, x)", "s = ArgMax(x) y = ReduceSum(x, s)"])
def test_axes_that_depend_on_data_are_refused_as_such(body, parse):
    with pytest.raises(gc.ShapeError, match=r"'y': .*depends on data"):
        gc.onnx.load(parse(f"(int64[2] x) => (int64 y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("[mine] y = MatMul(x, x)", gc.ShapeError, r"node 'mine' \(MatMul\).*inner sizes differ"),
        ("[mine] y = Add(x)", gc.FormatError, "node 'mine' .* is malformed"),
        ("[mine] y = Add(x, z)", gc.FormatError, "node 'mine' .* reads 'z', which nothing"),
        ("z = Relu(x)", gc.FormatError, "output reads 'y'"),
        (
            'y = own.f(x) } <domain: "own", opset_import: ["own": 1]> f (x) => (y) { y = own.f(x)',
            gc.FormatError,
            "call themselves",
        ),
    ],
)
def test_a_broken_graph_names_its_node(body, error, words, parse):
    with pytest.raises(error, match=words):
        gc.onnx.load(parse(f"(float[2, 3] x) => (float y) {{ {body} }}"))


def test_a_failure_in_a_run_names_its_node(parse):
    model = gc.onnx.load(parse("(int64[n] x) => (float[n] y) { [lookup] y = Gather(w, x) }", w=WEIGHT))
    with pytest.raises(gc.IndexRangeError, match="lookup"):
        gc.compile(model.outputs)(x=[300])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (pickle.dumps({}), "pickle"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b'\x02\0\0\0\0\0\0\0{"' + bytes(40), "safetensors"),
        (b'{"model_type": "bert"}', "not an ONNX model"),
    ],
)
def test_another_kind_of_file_is_named(content, words, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(gc.FormatError, match=f"model.onnx: .*{words}"):
        gc.onnx.load(tmp_path / "model.onnx")


def test_a_file_that_is_cut_anywhere_is_called_truncated(parse):
    model = parse(ADD, w=WEIGHT)
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(gc.FormatError, match="truncated"):
            gc.onnx.load(whole[:length])


def test_a_damaged_file_gives_a_graphc_error_or_a_model(parse, rng):
    text = """(float[n, 2, 4] x) => (float[?, ?] y) { s = Shape<end=1>(x) t = Concat<axis=0>(s, m)
        c = Conv<pads=[1, 1], auto_pad="NOTSET">(x, k) r = Reshape(c, t) y = Softmax<axis=-1>(r) }"""
    whole = parse(text, m=np.array([-1]), k=np.ones((1, 2, 1), "float32")).SerializeToString()
    refused = 0
    for at in [*range(len(whole))] * 3:
        try:
            gc.onnx.load(whole[:at] + rng.bytes(1) + whole[at + 1 :])
        except gc.GraphcError:
            refused += 1
    assert refused > len(whole)


def test_newer_versions_say_so(parse):
    with pytest.raises(gc.FormatError, match="opset, 99, is newer"):
        gc.onnx.load(parse(ADD, opset=99, w=WEIGHT))
    model = parse(ADD, w=WEIGHT)
    model.ir_version = 99
    with pytest.raises(gc.FormatError, match="format version, 99, is newer"):
        gc.onnx.load(model)


@pytest.mark.parametrize("element_type", [onnx.TensorProto.FLOAT, onnx.TensorProto.INT4])
@pytest.mark.parametrize("shape", [(2**40,), (2**62, 2**62), (-1,)])
def test_a_claimed_size_is_checked_against_the_data(element_type, shape, parse):
    model = parse(ADD, w=WEIGHT)
    model.graph.initializer[0].dims[:], model.graph.initializer[0].data_type = shape, element_type
    with pytest.raises(gc.FormatError, match="tensor 'w'"):
        gc.onnx.load(model)


@pytest.fixture
def external(parse, tmp_path):
    """Saves a model whose weight is in another file, with changes to the entry that points there."""

    def saved(shape=(300,), **changes):
        folder, model = tmp_path / "model", parse(ADD, w=WEIGHT)
        folder.mkdir()
        (folder / "w.data").write_bytes(bytes(64) + WEIGHT.tobytes())
        (weight,) = model.graph.initializer
        weight.ClearField("raw_data")
        weight.dims[:], weight.data_location = shape, onnx.TensorProto.EXTERNAL
        for key, value in {"location": "w.data", "offset": 64, **changes}.items():
            weight.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    return saved


def test_external_data_is_read(external):
    program = gc.compile(gc.onnx.load(external(length=1200)).outputs)
    np.testing.assert_array_equal(program(x=np.zeros((1, 300)))["y"][0], WEIGHT)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"location": "gone.data"}, "missing"),
        ({"offset": 68}, "truncated"),
        ({"shape": (2**50,)}, "truncated"),
        ({"offset": -4}, "does not fit"),
        ({"length": 2**60}, "does not fit"),
    ],
)
def test_external_data_that_is_not_as_claimed(changes, words, external):
    with pytest.raises(gc.FormatError, match=f"tensor 'w'.*{words}"):
        gc.onnx.load(external(**changes))


def test_external_data_that_is_a_pointer_or_has_no_folder(external):
    path = external()
    with pytest.raises(gc.FormatError, match="by its path"):
        gc.onnx.load(path.read_bytes())
    path.with_name("w.data").write_bytes(LFS_POINTER)
    with pytest.raises(gc.FormatError, match="Git LFS pointer"):
        gc.onnx.load(path)


@pytest.mark.parametrize("location", ["../outside.data", "{folder}/outside.data", "link.data"])
def test_external_data_stays_in_the_models_folder(location, external, tmp_path):
    (tmp_path / "outside.data").write_bytes(bytes(2000))
    path = external(location=location.format(folder=tmp_path))
    path.with_name("link.data").symlink_to(tmp_path / "outside.data")
    with pytest.raises(gc.FormatError, match="leaves the model's folder"):
        gc.onnx.load(path)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_names_never_reach_generated_source(device, parse):
    odd, model = 'MARK */ "\n#error {0} %s', parse(ADD, w=WEIGHT)
    (node,), (given,) = model.graph.node, model.graph.input
    node.name, given.type.tensor_type.shape.dim[0].dim_param = odd, f"{odd} dim"
    node.input[0] = given.name = f"{odd} in"
    program = gc.compile(gc.onnx.load(model).outputs, device)
    np.testing.assert_array_equal(program({given.name: np.ones((2, 300))})["y"][1], WEIGHT + 1)
    assert "MARK" not in program.explain(source=0)


def test_options_that_name_nothing_are_refused(parse):
    with pytest.raises(gc.UsageError, match=r"no dim 'm'.*'n'"):
        gc.onnx.load(parse(ADD, w=WEIGHT), dims={"m": 1})
    with pytest.raises(gc.UsageError, match=r"no input 'w'.*'x'"):
        gc.onnx.load(parse(ADD, w=WEIGHT), constants={"w": 1})


def test_graphc_imports_without_the_extra_and_says_what_to_install():
    script = """
import sys
sys.modules["onnx"] = None
import graphc as gc
try:
    gc.onnx.load("model.onnx")
except gc.GraphcError as error:
    print(error)
"""
    assert "pip install onnx" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_refusal_is_listed_behind_another(parse):
    text = "(float[n, 3, 3] x) => (float[?] y) { a = own.Mine(x) b = NonZero(a) y = own.Missing(b) }"
    with pytest.raises(gc.onnx.UnsupportedError, match=r"(?s)Mine 'a'.*Missing 'y'"):
        gc.onnx.load(parse(text))


def test_a_newcomers_mistakes_name_the_way_that_works(parse, tmp_path):
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    for option in ("dims", "constants"):
        with pytest.raises(gc.GraphcError, match=f"{option} is a dict"):
            gc.onnx.load(model, **{option: ["x"]})
    assert gc.onnx.load(model, dims={gc.dim("n"): 2}).inputs["x"].shape == (2,)
    with pytest.raises(gc.GraphcError, match=r"such as its \.outputs"):
        gc.compile(gc.onnx.load(model))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(gc.FormatError, match=r"gc\.onnx\.load reads"):
        gc.load(tmp_path / "model.onnx")
