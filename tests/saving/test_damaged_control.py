"""Each thing that a run trusts about loops, branches and sizes from data, broken by hand in a file."""

import json

import numpy as np
import pytest
import safetensors.numpy

import graphc as gc
from graphc.backends import checked
from graphc.program import saving

N, D = {"formula": 0}, {"formula": 1}  # a dim of calls, and one from data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graphc"


def typed(shape=(), dtype="float32"):
    return {"shape": list(shape), "dtype": dtype}


def argument(number, *like):
    return ["argument", [], {"number": number, **typed(*like)}]


def body(arguments, outputs, sizes=()):
    return {"arguments": arguments.split(), "outputs": outputs.split(), "sizes": list(sizes)}


def loop(inputs="zero weight", region=None, **changes):
    """By default, it adds up the weight's rows, and stacks them."""
    regions = [region or body("a0 a1", "added a1")]
    usual = {"regions": regions, "constants": 0, "carries": 1, "length": 4, "reverse": False, "most": None}
    return ["loop", inputs.split(), usual | changes]


def branch(inputs="false zero", *regions):
    return ["branch", inputs.split(), {"regions": list(regions or [body("a0", "a0")] * 2)}]


def result(kind="final", number=0, *like, of="token"):
    return ["result_of", [of], {"kind": kind, "number": number, **typed(*like)}]


def size(scalar="three", dim=D):
    return ["size", [scalar], {"dim": dim, "name": "count", "most": None}]


def total(source):
    return ["sum", [source], {"axes": [0]}]


COMMON = {
    "weight": ["leaf", [], {"storage": {"name": None, "random": False}, **typed([4])}],
    "zero": ["constant", [], {"bits": 0, **typed()}],
    "false": ["constant", [], {"bits": 0, **typed([], "bool")}],
    "three": ["constant", [], {"bits": 3, **typed([], "int64")}],
    "nine": ["constant", [], {"bits": 9, **typed([], "int64")}],
    "ones": ["constant", [], {"bits": 0x3F800000, **typed([D])}],
    "a0": argument(0),
    "a1": argument(1),
    "going": argument(0, [], "bool"),
    "added": ["add", ["a0", "a1"], {}],
}


def forged(path, sizes=(), dim="n", **own):
    """Nodes refer to others by name. The last is the output."""
    nodes = COMMON | own
    document = {
        "formulas": [["dim", dim], ["data", "count"]],
        "places": [["forged", 1]],
        "nodes": [[*node, 0] for node in nodes.values()],
        "outputs": len(nodes) - 1,
        "updates": [],
        "sizes": list(sizes),
        "options": {"optimize": True, "disable": [], "threads": None},
    }
    text = json.dumps(document)
    for number, name in enumerate(nodes):
        text = text.replace(f'"{name}"', str(number))
    saving.write(json.loads(text), {"0": np.arange(4, dtype="float32")}, path)
    return gc.load(path, "cpu")


def test_the_parts_are_sound(path):
    assert forged(path, token=loop(), y=result())() == 6
    assert forged(path, token=loop(), y=result("history", 0, [4]))().tolist() == [0, 0, 1, 3]
    assert forged(path, token=branch(), y=result())() == 0
    assert forged(path, ["d"], d=size(), y=total("ones"))() == 3


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (loop(length=5), "one row a round"),
        (loop(length=N), "one row a round"),
        (loop(length=None), "one row a round"),
        (loop("zero zero"), "one row a round"),
        (loop("zero", body("a0", "a0"), length=-1), "negative"),
        (loop("zero", body("a0", "a0"), length=2**63), "overflows"),
        (loop(constants=2), "too few inputs"),
        (loop(regions=[]), "one body"),
        (loop("zero weight weight"), "not like its inputs"),
        (loop("three weight"), "not like its inputs"),
        (loop(region=body("a1 a0", "added")), "out of order"),
        (loop(region=body("zero a1", "a1")), "out of order"),
        (loop(region=body("a0 a1", "three")), "carry changes"),
        (loop(region=body("a0 a1", "ones")), "carry changes"),
        (loop(region=body("a0 a1", "")), "carry changes"),
        (loop(region=body("a0 a1", "added weight")), "holds a leaf"),
        (loop("zero", body("a0", "added")), "outside its body"),
        (loop("zero", body("a0", "a0"), length=None), "no bool scalar"),
        (loop("false", body("going", "going zero"), length=None), "needs a length"),
        (loop(region=body("a0 a1", "added ones", ["d"])), "used outside it"),
        (loop(region=body("a0 a1", "added", ["three"])), "another op"),
        (loop(region=body("a0 a1", "added d")), "used as a value"),
        (branch("zero zero"), "no bool scalar"),
        (branch("false"), "not like its inputs"),
        (branch("false zero", body("a0", "a0")), "two bodies"),
        (branch("false zero", body("a0", "a0"), body("a0", "three")), "results differ"),
        (branch("false zero", body("a0", "a0"), body("a0", "a0 a0")), "results differ"),
    ],
)
def test_a_loop_or_a_branch_that_does_not_fit_its_body_is_refused(token, message, path):
    with pytest.raises(gc.FormatError, match=f"damaged: .*{message}"):
        forged(path, d=size(), token=token, y=result())


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (result("final", 1), "no such result"),
        (result("stack", 1, [4]), "no such result"),
        (result("other"), "no such result"),
        (result("stack", 0, [5]), "not like that result"),
        (result("final", 0, [], "float64"), "not like that result"),
        (result(of="zero"), "no loop or branch"),
        (["cast", ["token"], {"dtype": "float32"}], "used as a value"),
        (branch(), "used as a value"),
        (argument(0), "outside its body"),
    ],
)
def test_a_result_that_is_none_is_refused(y, message, path):
    with pytest.raises(gc.FormatError, match=f"damaged: .*{message}"):
        forged(path, token=loop(), y=y)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"sizes": []}, "nothing defines it"),
        ({"sizes": ["d", "e"], "e": size("nine")}, "defined twice"),
        ({"d": size("zero")}, "no int64 scalar"),
        ({"d": size(dim=3)}, "is no dim"),
        ({"d": size(dim=N)}, "a dim that calls give"),
        ({"dim": "count#0"}, "named like a size from data"),
        ({"sizes": ["e"], "f": ["formula", [], {"formula": D}], "e": size("f")}, "depends on itself"),
        (
            {
                "x": ["leaf", [], {"storage": {"name": "input", "random": False}, **typed([D])}],
                "e": ["add", ["x", "ones"], {}],
                "y": total("e"),
            },
            "an input's shape",
        ),
    ],
)
def test_a_size_without_one_clear_value_is_refused(parts, message, path):
    parts = {"sizes": ["d"], "d": size()} | parts
    with pytest.raises(gc.FormatError, match=f"damaged: .*{message}"):
        forged(path, **parts, **({} if "y" in parts else {"y": total("ones")}))


def test_a_body_that_defines_an_outer_size_again_leaves_that_alone(path, monkeypatch):
    """The view outside moves into the body, where its start must still be 3."""
    monkeypatch.setattr(checked, "enabled", True)
    program = forged(
        path,
        ["d"],
        d=size(),
        e=size("nine"),
        last=["slice", ["weight"], {"starts": [D], "steps": [1], "shape": [1]}],
        given=argument(0, [1]),
        inner=total("given"),
        counted=total("ones"),
        both=["add", ["inner", "counted"], {}],
        token=branch("false last", *[body("given", "both", ["e"])] * 2),
        y=result(),
    )
    assert program() == 3 + 9


@pytest.mark.parametrize("start", [N, D], ids=["of a call", "from data"])
def test_a_slice_in_a_body_is_checked_at_its_sizes(start, path):
    program = forged(
        path,
        e=size("nine"),
        given=argument(0, [4]),
        cut=["slice", ["given"], {"starts": [start], "steps": [1], "shape": [1]}],
        inner=total("cut"),
        token=loop("weight", body("given", "inner", ["e"]), constants=1, carries=0),
        y=result("stack", 0, [4]),
    )
    with pytest.raises(gc.ShapeError, match=r"does not fit in its input.* = 9"):
        program(dict.fromkeys(program.dims, 9))


@pytest.mark.parametrize("length", [N, D], ids=["of a call", "from data"])
def test_no_weight_is_prepared_for_a_branch_that_cannot_run(length, path):
    program = forged(
        path,
        ["d"],
        d=size(),
        given=argument(0, [4]),
        loose=["reshape", ["given"], {"shape": [length]}],
        huge=["reshape", ["loose"], {"shape": [2**40]}],
        cut=["slice", ["huge"], {"starts": [2**40 - 4], "steps": [1], "shape": [4]}],
        costly=["exp", ["cut"], {}],
        token=branch("false weight", body("given", "costly"), body("given", "given")),
        y=result("final", 0, [4]),
    )
    assert program(dict.fromkeys(program.dims, 4)).tolist() == [0, 1, 2, 3]


def test_a_version_that_is_too_old_for_its_graph_is_refused(path):
    forged(path, token=loop(), y=result())
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {"graphc.program": "1", "graphc.crc32": file.metadata()["graphc.crc32"]}
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, metadata)
    with pytest.raises(gc.FormatError, match="newer than its version"):
        gc.load(path)
