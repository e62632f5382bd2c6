"""Whatever a file holds, it is refused or runs inside its buffers.

`GRAPHC_TEST_DAMAGE=20000:50` tries 20,000 damaged graphs of each sample, and compiles one in 50 for the CPU.
"""

import copy
import itertools
import json
import os
import pickle
import random
import signal
import zlib
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytest
import safetensors.numpy

import graphc as gc
from graphc.backends import checked
from graphc.ir import structured, views
from graphc.ir.checks import Malformed
from graphc.ir.control import deep_walk
from graphc.ir.graph import walk
from graphc.ir.node import OPS
from graphc.program import saving
from graphc.program.saving.reading import definition_of
from graphc.program.saving.writing import document_of
from graphc.symbolic import Evaluator, variables
from graphc.tensors.operands import wrap
from tests.saving import samples

ROUNDS, COMPILE_EVERY = map(int, os.environ.get("GRAPHC_TEST_DAMAGE", "120:10").split(":"))
# Not DeviceError, which is how the checked mode reports a stray access.
REFUSALS = (
    gc.FormatError,
    gc.ShapeError,
    gc.DTypeError,
    gc.IndexRangeError,
    gc.LimitError,
    gc.UsageError,
    Malformed,
)
ODD_VALUES = [None, True, 0.5, "", "\ud800", [], [[]], {}, {"formula": 0}, -1, 2**31, 2**62, -(2**63), 2**64]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graphc"


@cache
def parts_of(sample):
    document, storages = document_of(samples.compiled(sample)._definition)
    return document, {name: storage.snapshot() for name, storage in storages.items() if storage.contents}


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places_in(value[key])


def damage(document, choose):
    """Mostly a value near the right one, since only those get far."""
    op = choose.choice(sorted({str(node[0]) for node in document["nodes"]}))
    node = choose.choice([node for node in document["nodes"] if str(node[0]) == op])
    part = choose.choice([node[2], node[2], node[2], node[1], node, document["formulas"], document])
    holder, key = choose.choice(list(places_in(part)) or [(node, 0)])
    old = holder[key]
    if choose.random() < 0.1:
        holder[key] = copy.deepcopy(choose.choice(ODD_VALUES))
    elif isinstance(old, bool):
        holder[key] = not old
    elif isinstance(old, int):
        formula = {"formula": choose.randrange(len(document["formulas"]))}
        holder[key] = choose.choice([old + 1, old - 1, -old, 2 * old, choose.randint(0, abs(old)), formula])
    elif isinstance(old, str):
        kin = [name for name in OPS if old in OPS and OPS[name].saved.attributes == OPS[old].saved.attributes]
        holder[key] = choose.choice(
            kin or ["bool", "uint8", "int64", "float16", "float64", "//", "%", "min", "<=", "stack", "dim"]
        )
    elif isinstance(old, list) and old:
        holder[key] = choose.choice([old[1:], old[:-1], old[::-1], [*old, copy.deepcopy(old[-1])]])
    else:
        holder[key] = choose.randint(0, 9)


def assert_views_stay_inside(trace, sizes):
    """From the index arithmetic that kernels are made of, at each corner of each view."""
    for node in walk(trace.graph.roots):
        if not all(str(x) in trace.dims for own in (node, *node.inputs) for x in variables(*own.formulas)):
            continue  # a size from data, which only a run knows
        seen = node.inputs[1].shape if node.op is structured.ASSIGN else node.shape
        assert min(sizes.shape(node.shape), default=0) >= 0
        if node.op is views.RESHAPE:
            assert sizes(node.size) == sizes(node.inputs[0].size)
        elif (isinstance(node.op, views.View) or node.op is structured.ASSIGN) and all(sizes.shape(seen)):
            view = views.SLICE if node.op is structured.ASSIGN else node.op
            for corner in itertools.product(*({0, size - 1} for size in sizes.shape(seen))):
                index, shape = map(sizes.shape, (view.source_index(node, corner), node.inputs[0].shape))
                assert all(0 <= at < size for at, size in zip(index, shape, strict=True)), node


class Endless(Exception):
    pass


@contextmanager
def ended_if_endless():
    """A loop that never ends is a valid program."""

    def end(*_):
        raise Endless

    before = signal.signal(signal.SIGVTALRM, end)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)
    try:
        with suppress(Endless):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def is_small(graph, n):
    nodes = deep_walk(graph.roots)
    sizes = Evaluator({str(x): n for node in nodes for x in variables(*node.formulas)})
    return all(sizes(node.size) < 10**5 for node in nodes)


def run(definition, device):
    """How many of its calls were taken."""
    trace, taken = definition.traced(), 0
    for n in (0, 1, 5, 8):
        sizes = Evaluator(dict.fromkeys(trace.dims, n))
        with suppress(*REFUSALS):
            for requirement in trace.requirements:
                requirement.check(sizes, "")
            assert_views_stay_inside(trace, sizes)
            if device and n == 5 and is_small(trace.graph, n):
                updates = {wrap(leaf): wrap(new) for leaf, new in definition.updates.items()}
                program = gc.compile(list(map(wrap, definition.outputs)), device, updates=updates, threads=1)
                with ended_if_endless():
                    program({name: x for name, x in samples.values(n).items() if name in program.inputs})
            taken += 1
    return taken


@pytest.mark.parametrize("sample", samples.SAMPLES, ids=lambda sample: sample.__name__)
def test_a_damaged_graph_is_refused_or_safe(sample, monkeypatch):
    monkeypatch.setattr(checked, "enabled", True)
    (whole, values), loaded, taken = parts_of(sample), 0, 0
    for seed in range(ROUNDS):
        choose, document = random.Random(seed), json.loads(json.dumps(whole))
        damage(document, choose)
        with suppress(TypeError, IndexError, KeyError, ValueError):  # it may be past further damage
            while choose.random() < 0.2:
                damage(document, choose)
        try:
            with suppress(*REFUSALS):
                definition = definition_of(document, {name: array.copy() for name, array in values.items()})
                loaded += 1
                taken += run(definition, None if loaded % COMPILE_EVERY else "cpu")
        except Exception as error:
            changed = [(old, new) for old, new in zip(whole["nodes"], document["nodes"]) if old != new]
            error.add_note(f"seed {seed}: {changed}")
            raise
    assert taken and ROUNDS / 20 < loaded < ROUNDS * 0.8


def test_a_file_cut_anywhere_is_refused(path):
    gc.compile(gc.input("x", (2,)) * gc.tensor([3.0, 5.0]), "reference").save(path)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(gc.FormatError, match="truncated" if at else "empty"):
            gc.load(path, "reference")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (pickle.dumps({}), "is a pickle"),
        (b"\x08\x09\x12\x07pytorch", "not a saved program"),
        (safetensors.numpy.save({"w": np.ones(2)}), "holds weights, but no graph"),
        (safetensors.numpy.save({}, {"graphc.program": "3"}), "newer graphc .* version 3"),
        (safetensors.numpy.save({}, {"graphc.program": "1"}), "checksum"),
    ],
    ids=["lfs", "pickle", "onnx", "weights", "newer", "hollow"],
)
def test_another_file_is_named_for_what_it_is(contents, message, path):
    path.write_bytes(contents)
    with pytest.raises(gc.FormatError, match=rf"model\.graphc: .*{message}"):
        gc.load(path)


@pytest.mark.parametrize(
    "text", [b"[" * 10**5, b"9" * 10**5, b"\xff", b"[]", b"{}"], ids=lambda text: text[:2]
)
def test_a_graph_that_is_no_graph_is_refused_under_a_right_checksum(text, path):
    metadata = {"graphc.program": "1", "graphc.crc32": f"{zlib.crc32(text):08x}"}
    safetensors.numpy.save_file({"program": np.frombuffer(text, "uint8")}, path, metadata)
    with pytest.raises(gc.FormatError, match=r"damaged: (its graph is not JSON|expected dict|an object has)"):
        gc.load(path)


def forged(path, *nodes, formulas=()):
    """Node 0 is a weight of 4 floats, formula 0 is the dim n, and the last node is the output."""
    weight = ["leaf", [], {"storage": {"name": None, "random": False}, "shape": [4], "dtype": "float32"}]
    document = {
        "formulas": [["dim", "n"], *formulas],
        "places": [["forged", 1]],
        "nodes": [[*node, 0] for node in (weight, *nodes)],
        "outputs": len(nodes),
        "updates": [],
        "options": {"optimize": True, "disable": ["a_rule_of_long_ago"], "threads": 10**9},
    }
    saving.write(document, {"0": np.arange(4, dtype="float32")}, path)
    return gc.load(path, "cpu")


N = {"formula": 0}


def cut(start, step=1, count=1, source=0):
    return ["slice", [source], {"starts": [start], "steps": [step], "shape": [count]}]


def window(count):
    return ["window", [0], {"axis": 0, "size": 2, "step": 1, "dilation": 1, "count": count}]


@pytest.mark.parametrize(
    "node",
    [
        cut(4),
        cut(-1),
        cut(1, -1, 3),
        cut(0, 2**62, 5),
        window(4),
        ["reshape", [0], {"shape": [5]}],
        ["reshape", [0], {"shape": [-2, -2]}],
        ["relabel", [0], {"shape": [5]}],
        ["broadcast", [0], {"shape": [8]}],
        ["assign", [0, 0], {"starts": [1], "steps": [1]}],
        ["gather", [0, 0], {"axis": 0}],
        ["exp", [1], {}],
        ["packed", [0], {"shape": [99]}],
        ["parameter", [], {"number": 0, "shape": [], "dtype": "float32"}],
        ["leaf", [], {"storage": {"name": None, "random": False}, "shape": [2**40], "dtype": "float32"}],
    ],
    ids=str,
)
def test_what_is_wrong_at_every_size_is_refused_on_loading(node, path):
    with pytest.raises(gc.FormatError, match="damaged"):
        forged(path, node)


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        (cut(N), 3, 4),
        (cut(0, N, 2), 3, 4),
        (cut(3, -1, N), 4, 5),
        (window(N), 3, 4),
        (["reshape", [0], {"shape": [N, 2]}], 2, 3),
        (["assign", [0, 0], {"starts": [N], "steps": [1]}], 0, 1),
    ],
    ids=str,
)
def test_what_is_wrong_at_some_sizes_is_refused_at_those(node, good, bad, path):
    program = forged(path, node)
    assert set(program(n=good).flat) <= {0, 1, 2, 3}
    with pytest.raises(gc.ShapeError, match=f"n = {bad}"):
        program(n=bad)


def test_an_offset_that_overflows_only_in_a_kernel_is_refused(path):
    formulas = [["sum", [2**61 + 2, N]], ["%", {"formula": 1}, 3]]
    program = forged(path, cut({"formula": 2}), formulas=formulas)
    assert program(n=2) == [(2**62 + 4) % 3]
    with pytest.raises(gc.ShapeError, match="overflows"):
        program(n=5)


def test_a_size_that_overflows_is_refused(path):
    with pytest.raises(gc.LimitError, match="overflows"):
        forged(path, ["broadcast", [0], {"shape": [2**62, 4]}], ["sum", [1], {"axes": [0]}])


def test_no_weight_is_prepared_under_a_requirement_that_fails(path):
    shapes = [["reshape", [at], {"shape": [size]}] for at, size in enumerate([N, 2**40])]
    live = ["iota", [], {"size": N}], ["cast", [5], {"dtype": "float32"}], ["concat", [4, 6], {"axis": 0}]
    program = forged(path, *shapes, cut(2**40 - 4, 1, 4, source=2), ["exp", [3], {}], *live)
    with pytest.raises(gc.ShapeError):
        program(n=4)


@pytest.mark.parametrize(
    "step",
    [
        lambda last: ["sum", [1, last, last], [1]],
        lambda last: ["sum", [2**63, last]],
        lambda last: ["%", last, {"formula": 1}],
    ],
    ids=["squared", "scaled", "nested"],
)
def test_a_formula_that_grows_without_end_is_refused(step, path):
    formulas = [["dim", "m"], ["dim", "k"], *(step({"formula": at}) for at in range(2, 5000))]
    with pytest.raises(gc.FormatError, match="too large"):
        forged(path, formulas=formulas)
