"""A loaded program is the program that was saved."""

import gc as collector
import inspect
import json
import os
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.ir.node import OPS, Op
from graphc.program import saving
from graphc.program.rehearsal import Draws
from graphc.program.saving.reading import definition_of
from graphc.program.saving.writing import document_of
from graphc.testing.cases import CASES
from graphc.testing.trial import Trial
from tests.property.graphs import RandomGraph
from tests.saving import samples

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("program_v*"))
# Written as their bodies, or made only while compiling. So are later packages' own ops.
WITHOUT_ENTRY = {
    "surprise", "binary_surprise", "product_of_others", "distinct", "custom_gradient",
    "placeholder", "copy", "packed", "target", "attention_side_result", "fourier_passes",
    "transposed_convolution", "cumprod_gradient", "without_dividing", "scatter_extreme",
}  # fmt: skip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graphc"


@pytest.fixture
def reloaded(path):
    def reload(program, **options):
        program.save(path)
        return gc.load(path, program.device, **options)

    return reload


def test_every_op_has_an_entry_or_a_reason_to_have_none(request):
    collector.unfreeze()  # or `get_objects` leaves out all that was imported
    request.addfinalizer(collector.freeze)
    collector.collect()
    late = [
        vars(module).values()
        for name, module in sys.modules.items()
        if name.startswith(("graphc.passes", "graphc.schedule", "graphc.backends", "graphc.onnx.exporting"))
    ]
    early = [
        vars(module).values()
        for name, module in sys.modules.items()
        if name.startswith(("graphc.ir", "graphc.tensors"))
    ]
    internal = {id(item) for items in late for item in items} - {
        id(item) for items in early for item in items
    }
    ops = [
        item for item in collector.get_objects() if issubclass(type(item), Op) and id(item) not in internal
    ]
    # Attention with dropout is written as its body too, and so is every function under `@formula`, as `tan`.
    functions = (item for items in early for item in items if inspect.isfunction(item))
    bodies = {item.__name__.strip("_") for item in functions if item.__code__ is gc.tan.__code__}
    # A polygamma of each order is made when it is first used, and is written as its body.
    assert {op.name for op in ops if not (op.saved or op.name.startswith("polygamma_"))} - bodies - {
        "attention_with_dropout"
    } == WITHOUT_ENTRY


def forms_in(document):
    return {(node[0], *sorted(node[2])) for node in document["nodes"]}


def forms_of_ops():
    forms = {name: op.saved for name, op in OPS.items() if op.saved}
    return {(name, *sorted([*x.attributes, *hints])) for name, x in forms.items() for hints in ((), x.hints)}


def test_the_fixtures_hold_every_op_in_the_forms_that_it_has():
    released = set().union(*(forms_in(saving.read(folder / "program.graphc")[0]) for folder in FIXTURES))
    assert released == forms_of_ops()


def test_every_op_that_can_be_saved_comes_back_from_a_sample_or_a_case():
    definitions = [Trial(case, case.dtypes[0], 0, Draws(0)).definition for case in CASES.values()]
    found = set()
    for definition in (samples.compiled(*samples.SAMPLES)._definition, *definitions):
        document, storages = document_of(definition)
        if "sizes" in document:  # the first reading gives each body dims of its own
            document, storages = document_of(definition_of(document, storages))
        document = json.loads(json.dumps(document))
        assert document_of(definition_of(document, storages))[0] == document
        found |= forms_in(document)
    assert found == forms_of_ops()


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_released_files_give_the_results_that_they_gave(folder, device):
    found = samples.second_run(gc.load(folder / "program.graphc", device))
    expected = gc.load_weights(folder / "results.safetensors")
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


def test_the_same_device_gives_the_same_bits(device, reloaded):
    program = samples.compiled(*samples.SAMPLES, device=device)
    loaded = reloaded(program)
    assert (loaded.inputs, loaded.dims) == (program.inputs, program.dims)
    found, expected = map(samples.second_run, (loaded, program))
    assert {name: y.tobytes() for name, y in found.items()} == {
        name: y.tobytes() for name, y in expected.items()
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHC_TEST_FILES", 25))))
def test_a_random_graph_loads_and_takes_every_size_that_it_took(seed, reloaded):
    graph = RandomGraph(seed)
    program = gc.compile([value.tensor for value in graph.outputs], "reference", False)
    loaded = reloaded(program)
    for run, sizes in enumerate(graph.sizes):
        values = {value.name: value.runs[run].value for value in graph.values if value.name in program.inputs}
        values |= {name: sizes[name] for name in program.dims}
        assert [y.tobytes() for y in loaded(values)] == [y.tobytes() for y in program(values)]


def test_training_goes_on_from_the_file_and_leaves_the_original_alone(reloaded, rng):
    model = gc.nn.Sequential(gc.nn.Linear(4, 8), gc.nn.BatchNorm1d(8), gc.nn.Dropout(0.3), gc.nn.Linear(8, 3))
    loss = gc.nn.cross_entropy(model(gc.input("x", ("n", 4))), gc.input("labels", ("n",), "int64"))
    step = gc.compile(loss, "cpu", updates=gc.optim.Adam(model.parameters(), lr=0.05).updates(loss))
    batch = {"x": rng.normal(size=(16, 4)), "labels": rng.integers(0, 3, 16)}

    def losses(program):
        gc.manual_seed(1)
        return [float(program(batch)) for _ in range(20)]

    first = losses(step)
    resumed = losses(reloaded(step))
    assert resumed == losses(step) and resumed[0] < first[0]


def test_saving_again_and_again_keeps_the_size(reloaded, path):
    program, sizes = samples.compiled(samples.views, samples.layers), []
    for _ in range(3):
        program = reloaded(program)
        sizes.append(len(saving.read(path)[0]["nodes"]))
    assert sizes[0] == sizes[1] == sizes[2]


def test_a_tied_weight_is_stored_once(reloaded, path):
    table = gc.Parameter(samples.data(500, 64))
    reloaded(gc.compile(table[gc.input("ids", ("n",), "int64")] @ table.T, "reference"))
    assert 500 * 64 * 4 < path.stat().st_size < 1.1 * 500 * 64 * 4


def test_an_input_that_was_set_may_still_be_left_out_or_given(reloaded):
    loaded = reloaded(gc.compile(gc.input("x", ("n",)).set([1, 2]) * 2, "reference"))
    assert (loaded().tolist(), loaded(x=[5]).tolist()) == ([2, 4], [10])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float64"])
def test_values_of_any_dtype_and_shape_keep_their_bits(dtype, reloaded):
    arrays = [np.arange(-3, 3).astype(dtype).reshape(2, 3).T, np.ones((), dtype), np.ones((0, 2), dtype)]
    for found, array in zip(reloaded(gc.compile(list(map(gc.tensor, arrays)), "reference"))(), arrays):
        assert_array_equal(found, array, strict=True)


def test_outputs_keep_their_structure(reloaded):
    x = gc.input("x", ())
    outputs = {
        "a/b": [x, (x + 1,)],
        3: gc.topk(x[None], 1),
        "none": (),
        "pair": namedtuple("P", "u v")(x, -x),
    }
    program = gc.compile(outputs, "reference")
    assert repr(reloaded(program)(x=2)) == repr(program(x=2))
    assert reloaded(gc.compile((), "reference"))() == ()


def test_requirements_and_index_checks_keep_their_errors_and_lines(reloaded, path):
    table, ids = gc.tensor(samples.data(4, 2)), gc.input("ids", ("n",), "int64")
    loaded = reloaded(gc.compile(table[ids] + table[: ids.shape[0]], "reference"))
    with pytest.raises(
        gc.IndexRangeError, match=r"index 4 is out of range.*built at <test_round_trip\.py>:\d+"
    ):
        loaded(ids=[0, 4])
    with pytest.raises(gc.ShapeError, match=r"add: shapes do not broadcast.*n = 5"):
        loaded(ids=[0] * 5)
    assert str(Path(__file__).parent).encode() not in path.read_bytes()


def test_options_are_kept_unless_others_are_given(reloaded):
    y = gc.exp(gc.input("x", (3,)) + 1) * 2
    fused = gc.compile(y, "cpu").stats.kernels
    for options, undone in (
        ({"optimize": False}, {"optimize": True}),
        ({"disable": ["fuse_elementwise"]}, {"disable": []}),
    ):
        program = gc.compile(y, "cpu", threads=1, **options)
        assert reloaded(program).stats.kernels == program.stats.kernels > fused
        assert reloaded(program, **undone).stats.kernels == fused
    assert reloaded(program)._threads == 1


def test_what_a_users_rule_rewrote_is_kept_and_further_rules_apply(reloaded):
    cheap_exp = gc.rule(op="exp", name="cheap_exp")(lambda x: 1 + x)
    cheap_sin = gc.rule(op="sin", name="cheap_sin")(lambda x: x)
    x = gc.input("x", ("n",))
    program = gc.compile(gc.exp(x) + gc.sin(x), "reference", rules=[cheap_exp])
    assert_allclose(reloaded(program)(x=[2]), 3 + np.sin(2), rtol=1e-6)
    loaded = reloaded(program, rules=[cheap_sin])
    assert loaded(x=[2]) == [5] and gc.compare(loaded, {"x": [2]}).culprit == "cheap_sin"


def test_names_stay_out_of_generated_source(device, reloaded):
    name = 'evil"; }\n*/ @x \\ é\0'
    x = gc.input(name, (name + "n",))
    loaded = reloaded(gc.compile({name: x[::-1] * x.shape[0]}, device))
    assert loaded({name: [1, 2]})[name].tolist() == [4, 2]
    assert device == "reference" or "evil" not in loaded.explain(source=0)


def test_a_deep_graph_needs_no_recursion(reloaded):
    y = gc.input("x", ())
    for _ in range(1500):
        y = -y
    assert reloaded(gc.compile(y, "reference"))(x=3) == 3


def test_what_could_not_be_loaded_is_not_saved(path):
    x = gc.input("x", ())
    nested = x
    for _ in range(40):
        nested = [nested]
    for outputs, message in (({(1, 2): x}, "strings or integers"), (nested, "nested too deeply")):
        with pytest.raises(gc.UsageError, match=message):
            gc.compile(outputs, "reference").save(path)
    with pytest.raises(gc.UsageError, match="is a folder"):
        gc.compile(x, "reference").save(path.parent)
    assert not list(path.parent.iterdir())


@pytest.mark.linux
def test_a_save_that_is_killed_leaves_the_old_file(path):
    gc.compile(gc.tensor([7]), "reference").save(path)
    script = f"""
import resource, signal, numpy, graphc
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
graphc.compile(graphc.tensor(numpy.ones(9999)), "reference").save({json.dumps(str(path))})
"""
    assert subprocess.run([sys.executable, "-B", "-c", script]).returncode == -signal.SIGXFSZ
    assert gc.load(path, "reference")() == [7]
