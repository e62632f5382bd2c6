"""What a program says about itself."""

import json

import networkx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gc


def four_ops():
    x = gc.input("x", ("batch", "seq"))
    return gc.tanh(gc.exp(x) * x - x)


def two_layers():
    weight = gc.tensor(np.ones((64, 64), "float32"))
    return gc.tanh(gc.input("x", ("rows", 64)) @ weight) @ weight


@pytest.mark.parametrize(
    ("options", "kernels"), [({}, 1), ({"optimize": False}, 4), ({"disable": ["fuse_elementwise"]}, 4)]
)
def test_stats_count_launches_and_one_sync(compiled_device, options, kernels, rng):
    program, x = gc.compile(four_ops(), compiled_device, **options), rng.normal(size=(3, 5))
    assert (program.stats.kernels, program.stats.syncs) == (kernels, 0)
    assert_allclose(program(x=x), np.tanh(np.exp(x) * x - x), atol=1e-6)
    assert program.stats.syncs == 1


def test_preparing_weights_adds_no_sync(device):
    program = gc.compile(
        gc.input("x", ("rows", 64)) @ gc.exp(gc.tensor(np.ones((64, 64), "float32"))), device
    )
    program(x=np.ones((3, 64), "float32"))
    assert program.stats.syncs == 1


def test_stats_count_the_wait_for_an_input_beyond_the_pinned_memory():
    program = gc.compile(gc.input("x", ("n",), "uint8")[:4], "opencl")
    for size, syncs in [(10, 1), (141_000_000, 2), (10, 1)]:
        program(x=np.zeros(size, "uint8"))
        assert program.stats.syncs == syncs


def test_a_rule_is_reported_and_can_be_disabled_by_that_name():
    y = gc.input("x", (2, 3)).T.T + 1

    def fired(disable):
        line = gc.compile(y, disable=disable).explain().partition("rules fired: ")[2].splitlines()[0]
        return {item.split()[0] for item in line.split(", ")} - {"none"}

    rules = fired([])
    assert rules and not rules & fired(rules)


def test_peak_memory_is_a_formula_in_the_dims():
    program = gc.compile(four_ops())
    formula = program.peak_memory()
    assert isinstance(formula, gc.Dim) and "batch" in str(formula) and "seq" in str(formula)
    assert "batch" not in str(program.peak_memory(batch=8))
    assert program.peak_memory(batch=8, seq=512) == 8 * 512 * 4  # the output alone
    assert gc.compile(four_ops(), optimize=False).peak_memory(batch=8, seq=512) >= 2 * 8 * 512 * 4
    with pytest.raises(gc.UsageError, match="no dim 'rows'"):
        program.peak_memory(rows=1)


def test_memory_counts_parameters_and_an_optimizers_state(device):
    model = gc.nn.Linear(300, 200)
    loss = model(gc.input("x", ("rows", 300))).sum()
    step = gc.compile(loss, device, updates=gc.optim.Adam(model.parameters()).updates(loss))
    use, parameters = step.memory(rows=8), 301 * 200 * 4
    assert parameters <= use.weights < parameters + 100  # and the learning rate
    assert 2 * parameters <= use.state < 2 * parameters + 100  # and the count of steps
    assert use.inputs == 8 * 300 * 4
    assert use.arena + use.outputs == step.peak_memory(rows=8)
    assert use.total == use.weights + use.state + use.inputs + use.outputs + use.arena + use.workspaces
    with pytest.raises(gc.UsageError, match=r"memory\(rows=...\)"):
        step.memory()


def test_memory_counts_packed_weights_and_each_threads_scratch():
    x = gc.input("x", ("rows", 256))
    y = x @ gc.tensor(np.ones((256, 512), "float32"))
    assert gc.compile(y, "cpu", disable="prepare_weights").memory(rows=64).weights == 256 * 512 * 4
    assert gc.compile(y, "cpu").memory(rows=64).weights == pytest.approx(2 * 256 * 512 * 4, rel=0.1)
    one, three = (gc.compile(x @ x.T, "cpu", threads=threads).memory(rows=64) for threads in (1, 3))
    assert three.workspaces == 3 * one.workspaces > 0


def test_intermediates_share_memory():
    x, weight = gc.input("x", ("rows", 64)), gc.tensor(np.ones((64, 64), "float32"))
    for _ in range(20):
        x = gc.tanh(x @ weight)
    assert gc.compile(x).peak_memory(rows=1024) <= 3 * 1024 * 64 * 4


def test_explain_names_the_fused_ops_their_line_and_the_source(compiled_device):
    program = gc.compile(four_ops(), compiled_device)
    text = program.explain()
    assert all(word in text for word in ("exp", "multiply", "subtract", "tanh", "test_inspection.py:"))
    assert str(program.peak_memory()) in text
    assert {"cpu": "define void", "opencl": "kernel"}[compiled_device] in program.explain(source=0)
    with pytest.raises(gc.UsageError, match="no launch 1"):
        program.explain(source=1)


def test_profile_has_a_row_for_each_kernel(compiled_device):
    profile = gc.compile(two_layers(), compiled_device).profile(x=np.ones((10, 64)))
    product = 2 * 10 * 64 * 64
    assert [row.flops for row in profile.kernels] == [product + 10 * 64, product]
    assert profile.seconds == sum(row.seconds for row in profile.kernels)
    assert "GFLOP/s" in str(profile) and "tanh" in str(profile)


def test_profile_writes_no_leaf(compiled_device):
    state = gc.tensor([1.0, 2.0])
    gc.compile((), compiled_device, updates={state: state + 1}).profile()
    assert state.numpy().tolist() == [1, 2]


def test_to_networkx_follows_the_data():
    x = gc.input("x", ("n",))
    shared = gc.exp(x)
    graph = gc.compile(gc.sin(shared) + gc.cos(shared), optimize=False).to_networkx()
    named = networkx.relabel_nodes(graph, dict(graph.nodes(data="ops")))
    assert set(named.edges) == {("exp", "sin"), ("exp", "cos"), ("sin", "add"), ("cos", "add")}


def test_programs_that_share_a_compilation_show_their_own_lines():
    first = gc.compile(gc.softmax(gc.input("x", (2, 3)) / 2), "reference")
    second = gc.compile(gc.softmax(gc.input("x", (2, 3)) / 2), "reference")
    lines = [int(p.to_networkx().nodes[0]["line"].partition(":")[2]) for p in (first, second, first)]
    assert lines[0] == lines[1] - 1 == lines[2]
    assert f"test_inspection.py:{lines[1]}]" in second.explain()


def test_profile_counts_only_the_bytes_that_a_kernel_touches():
    table, cache = gc.tensor(np.ones((1000, 8), "float32")), gc.tensor(np.ones((500, 8), "float32"))
    rows, past = table[gc.input("ids", (3,), "int64")], gc.dim("past")
    program = gc.compile((), updates={cache: cache.at[past : past + 3].set(rows)})
    last = program.profile(ids=[5, 6, 7], past=9).kernels[-1]
    assert last.bytes == 3 * 8 + 2 * 3 * 8 * 4
    assert last.gbps == last.bytes / last.seconds / 1e9


def test_a_profile_is_written_as_a_chrome_trace(tmp_path):
    profile = gc.compile(two_layers()).profile(x=np.ones((10, 64)))
    profile.export_chrome_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (first["ph"], first["name"], first["ts"]) == ("X", "matmul, tanh", 0)
    assert second["ts"] == first["dur"] == profile.kernels[0].seconds * 1e6
    assert second["args"]["GFLOP/s"] == profile.kernels[1].gflops


def test_arguments_of_the_wrong_form_are_explained():
    y = gc.input("x", ("n",)) + 1
    program = gc.compile(y)
    assert program.explain(source=0.0) == program.explain(source=0)
    with pytest.raises(gc.GraphcError, match=r"dims by name.*'n'"):
        program.peak_memory(3)
    with pytest.raises(gc.GraphcError, match="'cheap' is not a rule"):
        gc.compile(y, rules="cheap")
