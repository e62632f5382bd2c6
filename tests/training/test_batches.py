import pickle
from pathlib import Path

import numpy as np
import pytest

import graphc as gc

ROWS = np.arange(10)


def epoch_of(batches):
    return [batch["x"].tolist() for batch in batches]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    batches = gc.Batches({"x": ROWS, "y": -ROWS}, 4, seed=0)
    first, second = epoch_of(batches), epoch_of(batches)
    assert (len(batches), batches.epoch, list(map(len, first))) == (3, 2, [4, 4, 2])
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(ROWS)
    assert second != first == epoch_of(gc.Batches({"x": ROWS}, 4, seed=0))
    assert all((batch["x"] == -batch["y"]).all() for batch in batches)


def test_a_loop_that_was_left_goes_on_with_the_next_batch():
    batches = gc.Batches({"x": ROWS}, 3, shuffle=False, drop_last=True)
    assert next(iter(batches))["x"].tolist() == [0, 1, 2]
    assert epoch_of(batches) == [[3, 4, 5], [6, 7, 8]]


def test_the_short_last_batch_compiles_nothing():
    program = gc.compile(gc.input("x", ("batch",), "int64").sum())
    compilations = program.stats.compilations
    assert sum(program(batch) for batch in gc.Batches({"x": ROWS}, 3)) == 45
    assert program.stats.compilations == compilations


@pytest.mark.parametrize(
    ("arrays", "size", "message"),
    [
        ({"x": ROWS, "y": ROWS[1:]}, 2, r"'x' is \(10,\), 'y' is \(9,\)"),
        ({"x": 3}, 2, "one row for each example"),
        ({"x": ROWS[:0]}, 2, "0 examples make no batch"),
        ({"x": ROWS}, 0, "at least 1"),
        ((ROWS, ROWS), 2, "dict from input names"),
    ],
)
def test_bad_input_is_named(arrays, size, message):
    with pytest.raises(gc.GraphcError, match=message):
        gc.Batches(arrays, size)


def test_batches_that_a_release_pickled_in_mid_epoch_go_on():
    batches = pickle.loads((Path(__file__).parents[1] / "fixtures" / "batches_a342fec.pickle").read_bytes())
    assert type(batches) is gc.Batches is gc.data.Batches
    assert epoch_of(batches) == [[1, 5, 6, 3], [8, 2]]
