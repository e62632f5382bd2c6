import numpy as np
import pytest

import graphc as gc


def test_the_condition_picks_a_side(device):
    x = gc.input("x", ("n",))
    found = gc.cond(x.sum() > 0, lambda x, k: {"a": x * k, "b": 1}, lambda x, k: {"b": 2.5, "a": x}, x, 3.0)
    program = gc.compile(found, device)
    for given, a, b in (([1, 2], [3, 6], 1), ([-1], [-1], 2.5)):
        assert {name: value.tolist() for name, value in program(x=given).items()} == {"a": a, "b": b}


def test_a_branch_that_is_not_taken_cannot_fail(device):
    x, at, which = gc.input("x", ("n",)), gc.input("at", (), "int64"), gc.input("which", (), "bool")
    indexed = gc.compile(gc.cond(which, lambda: x[at], lambda: 0), device)
    shaped = gc.compile(gc.cond(which, lambda: (x + gc.ones(3)).sum(), lambda: 0), device)
    huge = gc.compile(gc.cond(which, lambda: gc.arange(gc.dim("m")).cumsum(0)[-1:].sum(), lambda: 0), device)
    for program, values, error in (
        (indexed, {"x": [1], "at": 5}, gc.IndexRangeError),
        (shaped, {"x": [1, 2]}, gc.ShapeError),
        (huge, {"m": 2**44}, gc.LimitError),
    ):
        assert program(values, which=False) == 0
        with pytest.raises(error):
            program(values, which=True)
    assert indexed(x=[1, 2], at=1, which=True) == 2 and shaped(x=[1, 2, 3], which=True) == 9


def test_only_the_taken_side_has_its_effects(device):
    norm, x = gc.nn.BatchNorm1d(1), gc.tensor([[1.0], [3.0]])
    program = gc.compile(gc.cond(gc.input("which", (), "bool"), norm, lambda x: x, x), device)
    program(which=False)
    assert norm.running_mean.item() == 0
    program(which=True)
    assert norm.running_mean.item() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("other", "error"),
    [(lambda x: x[:1], gc.ShapeError), (lambda x: x > 0, gc.DTypeError), (lambda x: (x, x), gc.UsageError)],
)
def test_the_sides_must_agree(other, error):
    with pytest.raises(error, match="false_fun"):
        gc.cond(True, lambda x: x, other, np.ones(3, "float32"))


def test_the_taken_side_gives_a_size_from_data(device):
    x, count = gc.input("x", ("n",)), gc.input("count", (), "int64")
    y, z = gc.cond(
        count < 0, lambda: (x[x > 0], -x[x > 0]), lambda: (x[0] * gc.ones(count), x[:1] * gc.ones(count))
    )
    program = gc.compile([y * z, gc.grad((y**2).sum(), x)], device)
    for values, expected in (
        ({"x": [3, -1, 2], "count": -1}, [[-9, -4], [6, 0, 4]]),
        ({"x": [3, -1, 2], "count": 1}, [[9], [6, 0, 0]]),
        ({"x": [], "count": -1}, [[], []]),
    ):
        assert [found.tolist() for found in program(values)] == expected


def test_a_size_that_a_branch_chooses_has_the_larger_bound():
    x = gc.input("x", ("n",))
    program = gc.compile(gc.cond(x[0] > 0, lambda: x[x > 0], lambda: gc.unique(gc.tile(x, 9))), "reference")
    assert program.peak_memory(n=100) >= 900 * 4 and program.memory(n=100).outputs == 900 * 4
