"""The dim algebra and its proofs, against Python's integers."""

import itertools
import math
import operator

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from graphc.errors import ShapeError
from graphc.symbolic import (
    Evaluator,
    Formulas,
    Requirement,
    at_most,
    axes_of,
    axis,
    ceiling,
    dim,
    equal,
    largest,
    linear_in,
    recombine,
    reshape_index,
    smallest,
    substitute,
)
from graphc.symbolic.bounds import interval

# A seeded run, so that a failure repeats.
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

ON_INTEGERS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "min": min, "max": max,
}  # fmt: skip
ON_FORMULAS = ON_INTEGERS | {"min": smallest, "max": largest}
VARIABLES = {"a": dim("a"), "b": dim("b"), "i": axis("i", dim("a")), "j": axis("j", 4)}
POINTS = [
    {"a": a, "b": b, "i": i, "j": j}
    for a, b, j in itertools.product([1, 2, 5, 48], [0, 1, 3, 12], [0, 1, 3])
    for i in {0, a // 2, a - 1}
]

trees = st.recursive(
    st.sampled_from(list(VARIABLES)) | st.sampled_from([0, 1, 2, 3, 4, 6, 12, -1, -2, -5]),
    lambda parts: st.tuples(st.sampled_from(list(ON_INTEGERS)), parts, parts),
    max_leaves=10,
)


def value(tree, variables, operators=ON_INTEGERS):
    if isinstance(tree, tuple):
        return operators[tree[0]](*(value(part, variables, operators) for part in tree[1:]))
    return variables.get(tree, tree)


def defined(tree, points=POINTS):
    """The points where the tree divides by no 0, each with its value there."""
    found = []
    for point in points:
        try:
            found.append((point, value(tree, point)))
        except ZeroDivisionError:
            continue
    assume(found)
    return found


def formula(tree):
    return value(tree, VARIABLES, ON_FORMULAS)


@seeded
@given(trees)
def test_a_formula_has_the_value_of_its_arithmetic_within_its_interval(tree):
    points, size = defined(tree), formula(tree)
    low, high = interval(size)
    as_function = Formulas([size, 0])
    for point, expected in points:
        assert as_function(Evaluator(point)) == [expected, 0]
        assert abs(expected) <= ceiling(max(point.values()))(size)
        assert Evaluator(point)(size) == Evaluator(point)(recombine(size)) == expected
        assert low <= expected <= high
        assert eval(str(size), dict(point)) == expected


@seeded
@given(trees, trees)
def test_what_is_proved_or_refuted_is_so_at_every_size(first, second):
    gaps = [gap for _, gap in defined(("-", second, first))]
    left, right = formula(first), formula(second)
    assert not at_most(left, right) or min(gaps) >= 0
    assert not equal(left, right) or set(gaps) == {0}
    for relation, holds in (("<=", [gap >= 0 for gap in gaps]), ("==", [gap == 0 for gap in gaps])):
        try:
            is_open = Requirement(left, relation, right, "refuted").is_open()
        except ShapeError:
            assert not any(holds)
        else:
            assert is_open or all(holds)


@seeded
@given(trees, st.sampled_from([0, 3, ("+", "b", 1), ("*", "a", 4), ("//", "a", 2), ("min", "a", "b")]))
def test_substituting_a_formula_is_substituting_its_value(tree, replacement):
    moved = [point | {"b": value(replacement, point), "before": point} for point in POINTS]
    points = defined(tree, moved)
    size = substitute(formula(tree), {dim("b"): formula(replacement)})
    for point, expected in points:
        assert Evaluator(point["before"])(size) == expected


@seeded
@given(trees)
def test_a_linear_step_is_the_difference_between_neighbours(tree):
    points = [(point, at) for point, at in defined(tree) if point["j"] == 0]
    step = linear_in(formula(tree), VARIABLES["j"])
    assume(step is not None)
    for point, start in points:
        for moved, expected in defined(tree, [point | {"j": 3}]):
            assert expected - start == 3 * Evaluator(moved)(step)


@seeded
@given(st.lists(st.sampled_from([1, 2, 3, dim("a"), dim("b"), dim("a") + 1]), max_size=4), st.randoms())
def test_a_reshaped_index_names_the_element_that_numpy_does(factors, random):
    def grouped(sizes):
        cuts = [0, *(at for at in range(1, len(sizes)) if random.random() < 0.6), len(sizes)]
        return tuple(math.prod(sizes[start:stop]) for start, stop in itertools.pairwise(cuts))

    shape, other = grouped(factors), grouped(random.sample(factors, len(factors)))
    index = reshape_index(axes_of(shape), shape, other)
    for dims in ({"a": 1, "b": 2}, {"a": 2, "b": 3}):
        sizes = Evaluator(dims)
        for offset, place in enumerate(np.ndindex(sizes.shape(shape))):
            at = Evaluator(dims | {f"i{number}": position for number, position in enumerate(place)})
            assert at.shape(index) == np.unravel_index(offset, sizes.shape(other))


def test_clamps_of_clamps_do_not_nest():
    a = shrunk = grown = VARIABLES["a"]
    for _ in range(2000):
        shrunk, grown = largest(shrunk - 1, 0), smallest(grown + 2, 5000)
    assert (shrunk, grown) == (largest(a - 2000, 0), smallest(a + 4000, 5000))


def test_the_facts_that_kernels_rely_on_are_proved():
    a, b, i, j = VARIABLES.values()
    assert (a + b) * (a - b) == a * a - b * b
    assert divmod(i * 4 + j, 4) == (i, j)
    assert divmod(b * a + i, a) == (b, i)
    assert a * b * 6 // (b * 2) == a * 3
    assert a // 2 // 3 == a // 6
    assert recombine(a // 8 * 8 + a % 8) == a
    assert at_most(i * 4 + j + 1, a * 4)
    assert at_most(a // 2 * 2, a)
    assert at_most(a % 3, 2)
    assert at_most(smallest(a, 512), largest(a, b))
    assert not at_most(a, a * b)
