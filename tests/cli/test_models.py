"""The commands that take a model."""

import json
import os
import pickle
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.cli import made_up, peer, terminal

TABLE = np.arange(21, dtype="float32").reshape(7, 3) / 10
IDS, MASK = np.array([[6, 0, 3], [1, 2, 2]]), np.array([[1, 1, 0], [1, 1, 1]])
EXPECTED = np.tanh(TABLE[IDS]) * MASK[..., None]
GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
embed (int64[batch, seq] ids, int64[batch, seq] attention_mask, float[batch, other] unused)
    => (float[batch, seq, 3] hidden, float[batch, seq] file) <int64[1] last = {2}> {
    rows = Gather(table, ids)
    squashed = Tanh(rows)
    kept = Cast<to = 1>(attention_mask)
    spread = Unsqueeze(kept, last)
    hidden = Mul(squashed, spread)
    file = ReduceSum<keepdims = 0>(hidden, last)
}
"""
SIZES = ["--dim", "batch=2", "--dim", "seq=50"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    onnx.save(model, "model.onnx")
    np.save("ids.npy", IDS)
    np.save("mask.npy", MASK)
    np.savez_compressed("both.npz", ids=IDS, attention_mask=MASK)


def saved(outputs, **options):
    gc.compile(outputs, "reference", **options).save("saved.graphc")
    return "saved.graphc"


@pytest.mark.parametrize(
    "inputs",
    [
        ["ids=ids.npy", "attention_mask=mask.npy"],
        ["both.npz"],
        ["ids=both.npz", "attention_mask=both.npz"],
        ["a=b.safetensors"],
        ["both.npz", "ids=odd.npy"],
        ["ids=ids.json", "attention_mask=both.json"],
        ["both.json"],
        [f"ids={IDS.tolist()}", f"attention_mask={MASK.tolist()}"],
    ],
    ids=str,
)
def test_run_takes_inputs_in_every_form(inputs, command):
    gc.save_weights({"ids": IDS, "attention_mask": MASK}, "a=b.safetensors")
    np.save("odd.npy", np.asfortranarray(IDS, ">i2"))
    Path("ids.json").write_text(json.dumps(IDS.tolist(), indent=1), "utf-16", newline="\r\n")  # PowerShell's
    Path("both.json").write_text(
        json.dumps({"ids": IDS.tolist(), "attention_mask": MASK.tolist()}), "utf-8-sig"
    )
    done = command("run", "model.onnx", *(f"--input={text}" for text in inputs), "--json")
    assert (done.code, done.err, done.json["made_up"]) == (0, "", [])
    assert_allclose(done.json["outputs"]["hidden"]["values"], EXPECTED, atol=1e-6)


@pytest.mark.parametrize(("name", "read"), [("new/out.npz", np.load), ("out.safetensors", gc.load_weights)])
def test_a_compiled_file_gives_the_bits_that_its_source_gives(name, read, command):
    assert command("compile", "model.onnx", "--output", "model.graphc").code == 0
    results = []
    for model in ("model.onnx", "model.graphc"):
        assert f"wrote {name}" in command("run", model, "-i", "both.npz", "-o", name).out
        results.append(dict(read(name)))
    assert_allclose(results[0]["file"], EXPECTED.sum(-1), atol=1e-6)
    assert_array_equal(results[0]["hidden"], results[1]["hidden"])


def test_made_up_ids_cover_the_table_and_masks_keep_everything(command):
    first, again, other = (
        command("run", "model.onnx", *SIZES, "--seed", seed, "--json") for seed in (1, 1, -2)
    )
    assert first == again != other and "made up ids, attention_mask at batch=2, seq=50" in first.err
    rows = np.unique(np.reshape(first.json["outputs"]["hidden"]["values"], (100, 3)), axis=0)
    assert_allclose(rows, np.tanh(TABLE), atol=1e-6)


def test_dims_that_follow_from_others_need_not_be_given(command):
    past, x = gc.input("past", ("batch", "p")), gc.input("x", ("batch", "n"))
    model = saved(gc.concat([past, x], 1) * gc.input("mask", ("batch", "p + n")))
    done = command("run", model, "-i", "x=[[1,2]]", "--dim", "p=3", "--device", "reference", "--json")
    assert done.json["dims"] == {"batch": 1, "n": 2, "p": 3, "p + n": 5}
    assert command("compare", model, "--device", "reference", "--json").json["dims"]["p + n"] == 32


def test_a_decoders_made_up_mask_covers_its_past(command):
    mask, past = gc.input("attention_mask", ("batch", "total")), gc.input("past_key", ("batch", 2, "past", 4))
    model = saved([mask, past, gc.input("input_ids", ("batch", "seq"), "int64")])
    found = command("compare", model, "--dim", "past=5", "--device", "reference", "--json").json
    assert found["dims"] == {"batch": 1, "past": 5, "seq": 16, "total": 21}


def test_odd_names_and_values_come_through(command):
    x = gc.input("a=b/c:0 é", ("x=y",))
    model = saved({"[red]\x1b[2J": gc.log(x), "pair": (x.astype("bfloat16"), x[:0])})
    arguments = "run", model, "-i", "a=b/c:0 é=[0,-1]", "--dim", "x=y=2", "--device", "reference"
    outputs = command(*arguments, "--json").json["outputs"]
    assert [y["values"] for y in outputs.values()] == [["-Infinity", "NaN"], [0, -1], []]
    assert r"[red]\x1b[2J" in command(*arguments, "-o", "out.npz").out
    assert np.load("out.npz")["pair.0"].tolist() == [0, -1]


def test_one_input_and_one_output_need_no_names(command):
    np.save("x.npy", np.array([1, 2], gc.bfloat16))
    command(
        "run", saved(-gc.input("x", (2,), "bfloat16")), "-i", "x.npy", "-o", "y.npy", "--device", "reference"
    )
    assert np.load("y.npy").tolist() == [-1, -2]


def test_compare_checks_against_the_unoptimized_run_and_onnxruntime(command):
    done = command("compare", "model.onnx", "--json", "--output", "report.json")
    assert done.code == 0 and done.json["ok"] and done.json["onnxruntime"]["ok"]
    assert [row["name"] for row in done.json["onnxruntime"]["outputs"]] == ["hidden", "file"]
    assert done.json["optimized"]["kernels"] < done.json["unoptimized"]["kernels"]
    assert Path("report.json").read_text() == done.out


@pytest.mark.parametrize("name", ["compare", "bench"])
def test_a_result_that_differs_from_onnxruntimes_fails(name, command, monkeypatch):
    monkeypatch.setattr(
        peer, "_feeds", lambda subject, call, feeds=peer._feeds: feeds(subject, call) | {"ids": IDS % 2}
    )
    arguments = name, "model.onnx", "-i", "both.npz", *["--runs", "1"] * (name == "bench")
    done = command(*arguments)
    assert done.code == 1 and "graphc and onnxruntime DIFFER" in done.out
    assert command(*arguments, "--tolerance", "100").code == 0


def test_a_peer_that_did_not_run_is_no_pass_and_no_failure(command, monkeypatch):
    monkeypatch.setattr(peer, "_feeds", lambda subject, call: {})
    for flags, problem in (([], "cannot run this model"), (["--no-onnxruntime"], "was given")):
        done = command("bench", "model.onnx", "--runs", 1, "--json", *flags)
        assert done.code == 0 and done.json["onnxruntime"]["ok"] is done.json["speedup"] is None
        assert problem in done.json["onnxruntime"]["problem"]


def test_bench_times_both_sides(command):
    found = command("bench", "model.onnx", *SIZES, "--runs", 7, "--threads", 1, "--json").json
    assert (found["runs"], found["onnxruntime"]["runs"], found["threads"]) == (7, 7, 1)
    assert found["speedup"] == found["onnxruntime"]["median_seconds"] / found["median_seconds"]


def test_explain_and_profile_follow_the_options(command):
    fused = command("explain", "model.onnx", *SIZES, "--html", "graph.html", "--json").json
    assert fused["peak_memory"] >= 1600 and fused["inputs"]["ids"]["shape"] == ["batch", "seq"]
    assert "tanh" in Path("graph.html").read_text()
    for flags in (["--disable", "fuse_elementwise,fuse_reductions"], ["--no-optimize"]):
        assert len(command("explain", "model.onnx", *flags, "--json").json["launches"]) > fused["kernels"]
    assert "define" in command("explain", "model.onnx", "--source", 0).out
    assert (
        len(command("profile", "model.onnx", "--trace", "t.json", "--json").json["kernels"])
        == fused["kernels"]
    )
    assert json.loads(Path("t.json").read_text())["traceEvents"]


def write_bad_files():
    whole = Path("ids.npy").read_bytes()
    np.save("objects.npy", np.array([{}]))
    np.save("floats.npy", IDS / 2)
    np.save("words.npy", np.array([["a"]]))
    np.savez("extra.npz", ids=IDS, labels=IDS)
    with zipfile.ZipFile("torch.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    for name, contents in {
        "cut.npy": whole[:-1],
        "huge.npy": whole.replace(b"(2, 3), }" + b" " * 12, b"(2, 3000000000000), }"),
        "cut.npz": Path("both.npz").read_bytes()[:-30],
        "list.pkl": pickle.dumps([1]),
        "cut.json": b"[[1, 2],\n [3, ",
        "ragged.json": b"[[1, 2], [3]]",
        "null.json": json.dumps([[1] * 50, [1, None] * 25]).encode(),
        "twice.json": b'{"ids": [[1]], "ids": [[2]]}',
        "weights.safetensors": safetensors.numpy.save({"table": TABLE}),
        "ids.csv": b"1,2,3\n",
        "lfs.onnx": b"version https://git-lfs.github.com/spec/v1\n",
        "cut.onnx": Path("model.onnx").read_bytes()[:100],
        "empty.graphc": b"",
    }.items():
        Path(name).write_bytes(contents)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run gone.onnx", 2, "gone.onnx: No such file"),
        ("run .", 2, "is a folder; name a model's file\n  cut.onnx"),
        ("run lfs.onnx", 3, "Git LFS pointer"),
        ("run cut.onnx", 3, "truncated"),
        ("run empty.graphc", 3, "empty"),
        ("run ids.npy", 3, "NumPy .npy file"),
        ("run model.onnx", 2, "--dim batch=1 --dim seq=16"),
        ("run model.onnx -i ids=ids.npy", 2, "no --input gives 'attention_mask'"),
        ("run model.onnx -i idz=ids.npy", 2, "no input 'idz'"),
        ("run model.onnx -i ids.npy", 2, "say which input"),
        ("run model.onnx -i extra.npz", 2, "'labels', which is no input"),
        ("run model.onnx -i attention_mask=extra.npz", 2, "no array 'attention_mask'"),
        ("run model.onnx -i ids=gone.npy", 2, "gone.npy: No such file"),
        ("run model.onnx -i ids=objects.npy", 3, "pickled"),
        ("run model.onnx -i ids=list.pkl", 3, "pickle"),
        ("run model.onnx -i ids=torch.pt", 3, "torch.save"),
        ("run model.onnx -i ids=cut.npy", 3, "truncated"),
        ("run model.onnx -i ids=huge.npy", 3, "truncated"),
        ("run model.onnx -i cut.npz", 3, "damaged"),
        ("run model.onnx -i ids=ids.csv", 3, "not a .npy"),
        ("run model.onnx -i ids=cut.json", 3, "line 2 column 6"),
        ("run model.onnx -i ids=ragged.json", 2, "ragged.json: input 'ids': the value is not a regular"),
        ("run model.onnx -i ids=null.json", 2, "null.json: ids[1][1] is null, not a number"),
        ("run model.onnx -i twice.json", 3, "gives 'ids' twice"),
        ("run model.onnx -i ids=.", 2, "Is a directory"),
        ("run model.onnx -i ids=floats.npy", 2, "floats.npy: input 'ids' is int64"),
        ("run model.onnx -i ids=words.npy", 2, "expected numbers"),
        ("run model.onnx -i ids=[1,2]", 2, "has shape (batch, seq)"),
        ("run model.onnx -i ids=[[1,2]", 2, "not JSON"),
        ("run model.onnx -i ids=[[7]] --dim seq=1", 2, "index 7 is out of range"),
        ("run model.onnx -i both.npz --dim seq=4", 2, "dim 'seq' is 4"),
        ("run model.onnx --dim sqe=4", 2, "no dim 'sqe'"),
        ("run model.onnx --dim seq=-1", 2, "as in seq=128"),
        ("run model.onnx --dim batch=9999999 --dim seq=9999999", 4, "bytes"),
        ("run model.onnx -i both.npz -o out.npy", 2, "use .npz"),
        ("run model.onnx -i both.npz -o out.txt", 2, "must end in"),
        ("run model.onnx -i both.npz -o ./both.npz", 2, "own inputs"),
        ("run model.onnx -i both.npz -o ids.npy/out.npz", 2, "ids.npy"),
        ("compile model.onnx -o model.onnx", 2, "own inputs"),
        ("compile model.onnx -o weights.safetensors", 2, "weights.safetensors holds weights"),
        ("bench model.onnx -o weights.safetensors", 2, "weights.safetensors holds weights"),
        ("explain model.onnx --html new -o ./new", 2, "two outputs"),
        ("profile model.onnx --trace new -o new", 2, "two outputs"),
        ("explain model.onnx --html .", 2, "not an ordinary file"),
        ("explain model.onnx --source 99", 2, "no launch 99"),
        ("bench model.onnx --threads 0", 2, "from 1 up"),
        ("bench model.onnx --disable fuse_all", 2, "no rule or fusion"),
        ("compare model.onnx --device abacus", 4, "no device 'abacus'"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_code_and_changes_nothing(line, code, message, command):
    write_bad_files()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = command(*line.split(), "--json")
    assert done.code == code and message in done.err
    assert done.err.startswith("usage:") or message in done.json["error"]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_long_step_shows_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_LONG_SECONDS", 0.01)
    with terminal.step("working") as advance:
        advance(1, 2)
        deadline, said = time.monotonic() + 20, ""
        while "working: 1 of 2" not in said and time.monotonic() < deadline:
            said += capsys.readouterr().err
    assert "working: 1 of 2" in said


def test_a_reader_that_goes_away_and_an_ascii_terminal_get_no_traceback():
    line = [sys.executable, "-m", "graphc", "run", saved({"é": gc.ones(2)}), "--device", "reference"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(Path(gc.__file__).parents[1])}
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def write_model(text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> graph {text}'), "own.onnx")
    return "own.onnx"


def test_an_input_that_chooses_a_sequence_is_fixed(command):
    model = write_model("""(float[n] x, bool flag) => (float[n] y) { s = If(flag)
        <then_branch = a () => (seq(float[n]) p) { r = Neg(x) p = SequenceConstruct(r) },
        else_branch = b () => (seq(float[n]) q) { t = Abs(x) q = SequenceConstruct(t) }>
        y = ConcatFromSequence<axis = 0>(s) }""")
    refused = command("run", model, "-i", "x=[1,-2]")
    assert refused.code == 3 and "'flag'" in refused.err and "--input" in refused.err
    done = command("run", model, "-i", "x=[1,-2]", "-i", "flag=true", "--json")
    assert done.json["outputs"]["y"]["values"] == [-1, 2] and "only for flag=True" in done.err
    assert command("compare", model, "-i", "flag=false", "--json").json["onnxruntime"]["ok"] is True
    assert command("compile", model, "-i", "flag=false", "-i", "x=[1]", "-o", "own.graphc").code == 0
    assert gc.load("own.graphc")(x=[-1, 2, -3])["y"].tolist() == [1, 2, 3]


def test_a_number_of_parts_is_fixed(command):
    model = write_model("""(float[n, 1] x, float[1] s) => (float[1] y) { parts = SplitToSequence(x)
        all = ConcatFromSequence<axis = 0>(parts) t = ReduceSum<keepdims = 0>(all) y = Add(s, t) }""")
    refused = command("bench", model)
    assert refused.code == 3 and "--dim" in refused.err
    done = command("run", model, "-i", "x=[[1],[2]]", "-i", "s=[4]", "--json")
    assert done.json["outputs"]["y"]["values"] == [7] and "only for n=2" in done.err
    assert command("compare", model, "--dim", "n=3", "--json").json["onnxruntime"]["ok"] is True
    assert command("run", model, "--dim", "n=3", "-i", "x=[[1],[2]]").code == 2


def test_sizes_that_must_be_equal_point_into_the_model(command):
    model = write_model("(float[n] x, float[m] w) => (float[?] y) { y = Add(x, w) }")
    done = command("run", model, "-i", "x=[1,2]", "-i", "w=[1,2,3]")
    assert done.code == 2 and "own.onnx:w" in done.err


@pytest.mark.parametrize(
    ("body", "plain_is_off", "code", "remark"),
    [
        ("y = Neg(x)", False, 0, "without its optimizations, which change its own result by an NMSE of 1."),
        ("y, s, z = DynamicQuantizeLinear(x)", True, 1, "rounds its activations"),
        ("y = Neg(x)", True, 1, None),
    ],
)
def test_a_difference_is_held_against_unoptimized_onnxruntime(
    body, plain_is_off, code, remark, command, monkeypatch
):
    def skewed(subject, *, optimize=True, session=peer._session):
        run, factor = session(subject, optimize=optimize).run, 0 if optimize or plain_is_off else 1
        return SimpleNamespace(run=lambda *arguments: [y * factor for y in run(*arguments)])

    monkeypatch.setattr(peer, "_session", skewed)
    done = command(
        "compare",
        write_model(f"(float[n] x) => ({'float' if 'Neg' in body else 'uint8'}[n] y) {{ {body} }}"),
        "--json",
    )
    found = done.json["onnxruntime"]["remark"]
    assert done.code == code and (remark in found if remark else found is None)


@pytest.mark.parametrize(("name", "flag"), [("explain", "--html"), ("profile", "--trace")])
def test_a_page_or_a_trace_goes_into_a_new_folder(name, flag, command):
    assert command(name, "model.onnx", flag, "new/file").code == 0
    assert "tanh" in Path("new/file").read_text()


def test_no_output_takes_the_place_of_the_models_external_data(command):
    model = onnx.load("model.onnx")
    onnx.save(model, "split.onnx", save_as_external_data=True, location="split.data", size_threshold=0)
    before = Path("split.data").read_bytes()
    done = command("compile", "split.onnx", "-o", "split.data")
    assert done.code == 2 and "own inputs" in done.err and Path("split.data").read_bytes() == before
    assert [command("compile", "split.onnx", "-o", "split.graphc").code for _ in range(2)] == [0, 0]


@pytest.fixture
def piped():
    """The name that a shell gives `<(cat file)`."""
    with ExitStack() as pipes:

        def pipe_of(file):
            cat = pipes.enter_context(subprocess.Popen(["cat", file], stdout=subprocess.PIPE))
            return f"/dev/fd/{cat.stdout.fileno()}"

        yield pipe_of


@pytest.mark.parametrize("file", ["x.npy", "x.npz", "x.json"])
def test_an_input_comes_through_a_pipe_even_where_it_is_needed_twice(file, piped, command):
    np.save("x.npy", [[1], [2]])
    np.savez("x.npz", x=[[1], [2]])
    Path("x.json").write_text("[[1], [2]]")
    model = write_model("""(float[n, 1] x, float[1] s) => (float[1] y) { y = Scan(s, x)
        <num_scan_inputs = 1, body = b (float[1] a, float[1] e) => (float[1] c) { c = Add(a, e) }> }""")
    done = command("run", model, "-i", f"x={piped(file)}", "-i", "s=[4]", "--json")
    assert done.json["outputs"]["y"]["values"] == [7]


def test_what_cannot_come_through_a_pipe_says_so(piped, command):
    gc.save_weights({"ids": IDS}, "ids.safetensors")
    model, ids = piped("model.onnx"), piped("ids.safetensors")
    for pipe, arguments in ((model, [model]), (ids, ["model.onnx", "-i", ids])):
        done = command("run", *arguments)
        assert done.code == 2 and f"{pipe} is a pipe" in done.err


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_an_output_goes_through_a_link_and_has_the_same_bytes_every_time(name, command, monkeypatch):
    Path("link").with_suffix(Path(name).suffix).symlink_to("target")
    assert command("run", "model.onnx", "-i", "both.npz", "-o", name).code == 0
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 10**6)
    assert command("run", "model.onnx", "-i", "both.npz", "-o", "link" + Path(name).suffix).code == 0
    assert Path("target").read_bytes() == Path(name).read_bytes()


def test_a_program_on_standard_output_is_not_mixed_with_the_summary():
    model = saved(gc.tensor([7]))
    line = [sys.executable, "-m", "graphc", "compile", model, "--device", "reference", "-o", "/dev/stdout"]
    environment = os.environ | {"PYTHONPATH": str(Path(gc.__file__).parents[1])}
    done = subprocess.run(line, env=environment, capture_output=True, check=True)
    Path("again.graphc").write_bytes(done.stdout)
    assert gc.load("again.graphc", "reference")() == [7] and b"wrote /dev/stdout" in done.stderr


def test_a_tolerance_that_is_no_number_says_what_it_expects(command):
    assert "expected an NMSE" in command("compare", "model.onnx", "--tolerance", "loose").err


@pytest.mark.parametrize("name", ["run", "compare", "bench"])
def test_an_axis_of_1_broadcasts(name, command):
    np.savez("given.npz", ids=IDS, attention_mask=MASK[:1], unused=np.zeros((2, 1)))
    options = ["--output", "out.npz"] if name == "run" else []
    done = command(name, "model.onnx", "--input", "given.npz", "--json", *options)
    assert (done.code, done.json["dims"]) == (0, {"batch": 2, "other": 1, "seq": 3})
    if name == "run":
        assert_allclose(np.load("out.npz")["hidden"], np.tanh(TABLE[IDS]) * MASK[:1, :, None], rtol=1e-6)


def test_complex_inputs_and_outputs_keep_both_parts(command):
    model = saved({"y": gc.input("z", ("n",), "complex64") * 1j})
    np.save("z.npy", np.array([1 + 2j, 3]))
    assert "-2+1j 0+3j" in command("run", model, "-i", "z=z.npy").out
    assert command("run", model, "-i", "z=z.npy", "--json").json["outputs"]["y"]["values"] == [
        [-2, 1],
        [0, 3],
    ]
    for name, read in [("y.npz", np.load), ("y.safetensors", gc.load_weights)]:
        assert command("run", model, "-i", "z=z.npy", "-o", name).code == 0
        assert read(name)["y"].tolist() == [-2 + 1j, 3j]
    assert made_up.value("z", (3,), gc.complex64, None, 0).imag.all()
