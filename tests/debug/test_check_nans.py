import inspect

import numpy as np
import pytest

import graphc as gc

check_nans = gc.debug.check_nans


def next_line():
    return f"(built at {__file__}:{inspect.currentframe().f_back.f_lineno + 1})"


def complaint(program, *values):
    with pytest.raises(FloatingPointError) as caught:
        program(*values)
    assert isinstance(caught.value, gc.GraphcError)
    return str(caught.value)


def test_the_first_op_that_was_built_is_named_and_no_state_is_written(device):
    x, count = gc.input("x", ("n",)), gc.tensor(0)
    first = next_line()
    root = gc.sqrt(x)
    second = next_line()
    logarithm = gc.log(x - 1)
    program = gc.compile(check_nans({"y": logarithm + root}), device, updates={count: count + 1})
    assert complaint(program, [4, -1]) == f"sqrt made a NaN, in a result that is float32(n,) {first}"
    assert complaint(program, [4, 0.5]) == f"log made a NaN, in a result that is float32(n,) {second}"
    assert complaint(program, [np.nan]).startswith("input 'x' has a NaN")
    assert count.item() == 0
    assert program([1])["y"].tolist() == [-np.inf]
    assert count.item() == 1


def test_in_bodies_the_earliest_round_counts_and_only_the_taken_side(device):
    lines = []

    def step(total, row):
        lines.append(next_line())
        root = gc.sqrt(row[0])
        lines.append(next_line())
        return total + gc.cond(row[1] > -5, lambda: gc.log(row[1]), lambda: 0) + root, None

    program = gc.compile(check_nans(gc.scan(step, gc.zeros(()), gc.input("x", ("n", 2)))[0]), device)
    assert program([[4, 1], [9, -7]]) == 5
    assert (
        complaint(program, [[1, -1], [-1, 1]]) == f"log made a NaN, in a result that is float32() {lines[1]}"
    )
    assert complaint(program, [[-1, -1]]) == f"sqrt made a NaN, in a result that is float32() {lines[0]}"


def test_a_gradient_in_a_body_has_the_line_of_its_op():
    x = gc.input("x", ("n",))
    line = next_line()
    roots = gc.scan(lambda _, y: (None, gc.sqrt(y * y)), None, x)[1]
    program = gc.compile(check_nans(gc.grad(roots.sum(), x)), "reference")
    assert program([-2, 3]).tolist() == [-1, 1]
    assert complaint(program, [0, 3]).endswith(line)


def test_a_nan_ends_a_loop_that_it_would_make_endless():
    y = gc.while_loop(lambda y: ~(y > 9), gc.log, gc.tensor(2.0))
    assert complaint(gc.compile(check_nans(y), "reference")).startswith("log made")


def test_sizes_from_data_host_calls_and_parameters():
    x, weight = gc.input("x", ("n",)), gc.Parameter(1.0)
    scaled = gc.scan(lambda _, y: (None, y * weight), None, x)[1]
    program = gc.compile(check_nans(gc.linalg.inv(gc.diag(scaled[scaled > 0]))), "reference")
    assert program([2, -1]).tolist() == [[0.5]]
    assert complaint(program, [np.inf]).startswith("inv made a NaN")
    weight.set(np.nan)
    assert complaint(program, [2]).startswith("a parameter, float32(), has a NaN")


def test_the_checked_tensors_have_gradients_and_print_once(capsys):
    x = gc.tensor([1.0, 4])
    y = check_nans(gc.scan(lambda _, y: (None, gc.sqrt(gc.debug.print("{}", y))), None, x)[1])
    assert gc.grad(y.sum(), x).numpy(device="reference").tolist() == [0.5, 0.25]
    assert capsys.readouterr().out == "1.0\n4.0\n"


def test_a_transformer_and_its_gradients_have_no_nan_of_their_own(rng):
    layer = gc.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
    loss = gc.nn.cross_entropy(layer(gc.tensor(rng.normal(size=(3, 1, 8)), "float32"))[:, 0], [0, -100, 2])
    assert np.isfinite(
        gc.retrieve(*check_nans([loss, *gc.grad(loss, layer.parameters())]), device="reference")[0]
    )


def test_it_takes_tensors():
    with pytest.raises(gc.UsageError, match="not a function"):
        check_nans(lambda x: x)
