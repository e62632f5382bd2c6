"""Freeing graphc's objects runs no Python code, in which Ctrl-C would be handled and then discarded."""

import gc as collector
import sys
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import graphc as gc
from graphc.backends.llvm import jit
from graphc.weak import WeakKeys, WeakValues, watched, when_freed


def python_run_by_dropping(things):
    calls, callbacks = [], collector.callbacks.copy()
    collector.callbacks.clear()  # Hypothesis leaves one
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        things.clear()
        while collector.collect():
            pass
    finally:
        sys.setprofile(None)
        collector.callbacks.extend(callbacks)
    return calls


class Thing:
    pass


def test_the_standard_containers_do_run_python():
    things = [Thing()]
    members = weakref.WeakSet(things)
    assert python_run_by_dropping(things) and not members


def a_graph_with_a_requirement():
    return gc.input("x", ("rare",))[:5].reshape(-1, 1) + gc.input("y", (gc.dim("rarer") // 3, 1))


def a_program_with_packed_weights_and_a_large_result():
    program = gc.compile(gc.input("x", (600, 128)) @ gc.tensor(np.ones((128, 512), "float32")), "cpu")
    return program, program(x=np.ones((600, 128)))


def a_tensor_that_has_run():
    y = gc.tensor([1.0]) * 2
    return y, y.numpy()


def a_graph_after_autocast():
    x = gc.input("x", (3, 3))
    y = gc.tanh(x @ x) @ x
    return y, gc.autocast(y)


def machine_code():
    return jit.load_text("define i32 @seven() { ret i32 7 }", ["seven"])


@pytest.mark.parametrize(
    "make",
    [
        a_graph_with_a_requirement,
        a_program_with_packed_weights_and_a_large_result,
        a_tensor_that_has_run,
        a_graph_after_autocast,
        machine_code,
    ],
)
def test_dropping_runs_no_python(make):
    python_run_by_dropping([])  # what other tests left
    things = [make()]
    assert python_run_by_dropping(things) == []


@dataclass(frozen=True)
class Key:
    number: int  # -1 and -2 have one hash


@pytest.mark.parametrize("dropped", [0, 1])
def test_keys_with_one_hash_keep_their_own_values_and_go_with_them(dropped):
    table, keys, values = WeakValues(), [Key(-1), Key(-2)], [Thing(), Thing()]
    assert hash(keys[0]) == hash(keys[1])
    for at in range(2):
        table[keys[at]] = values[at]
    assert [table.get(Key(-1)), table.get(Key(-2))] == values
    values[dropped], key = None, weakref.ref(keys.pop(dropped))
    assert [table.get(Key(-1)), table.get(Key(-2))] == values
    assert key() is None


def test_a_weak_keys_value_goes_with_it():
    table, key = WeakKeys(), Thing()
    table[key] = Thing()
    table[key] = Thing()
    value = weakref.ref(table[key])
    assert key in table and table.get(Thing()) is None
    del key
    assert value() is None


def test_a_finalizer_runs_once_and_lets_go_of_its_arguments():
    item, found = Thing(), []
    when_freed(item, found.append, Thing())
    assert not found
    del item
    argument = weakref.ref(found.pop())
    assert not found and argument() is None


def test_a_finalizer_that_the_collector_ran_lets_go_of_its_arguments():
    item, argument, received = Thing(), Thing(), []
    item.itself, watcher = item, weakref.ref(argument)
    when_freed(item, received.append, argument)
    del item, argument
    collector.collect()
    assert watcher() is not None
    received.clear()
    assert watcher() is None


def test_a_watched_item_hands_on_its_argument_when_it_goes():
    item, argument, received = Thing(), Thing(), []
    watched(item, received.append, argument)
    assert not received
    del item
    assert received == [argument]
