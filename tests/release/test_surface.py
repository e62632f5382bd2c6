"""A program written against any release keeps working. The stored lists are never written again."""

import json
from pathlib import Path

import pytest

from tests.release import surface

RELEASES = ["a342fec"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_names_arguments_defaults_and_flags_still_work(release):
    released = json.loads(Path(__file__).with_name(f"{release}.json").read_text("utf-8"))
    assert len(released) > 1000
    assert list(surface.breaks(released, surface.surface())) == []


def function(source):
    return {"f": {"arguments": surface._arguments(eval(f"lambda {source}: None"))}}


@pytest.mark.parametrize(
    ("old", "new", "works"),
    [
        ("a, b=1", "a, b=1, c=2, *, d=3", True),
        ("a, *, b=1", "a, b=1", True),
        ("a, /, **k", "b, /, c=1, **k", True),
        ("a", "a=1", True),
        ("a, b=1", "a", False),
        ("a, b=1", "a, c=1", False),
        ("a, b=1", "a, b=2", False),
        ("a, b=1", "a, *, b=1", False),
        ("a, b=1", "a, /, b=1", False),
        ("a, b=1", "a, c=0, b=1", False),
        ("a", "a, *, b", False),
        ("a, *rest", "a, b=0, *rest", False),
        ("**k", "", False),
    ],
)
def test_a_changed_function_is_judged_by_its_old_calls(old, new, works):
    assert (not list(surface.breaks(function(old), function(new)))) == works


FLAG = {"takes": ["_StoreAction", None], "default": "1", "required": False, "choices": ["1", "2"]}


@pytest.mark.parametrize(
    ("change", "works"),
    [
        ({"choices": ["1", "2", "3"]}, True),
        ({"choices": None}, True),
        ({"choices": ["1"]}, False),
        ({"default": "2"}, False),
        ({"takes": ["_StoreTrueAction", 0]}, False),
        ({"required": True}, False),
    ],
)
def test_a_changed_flag_is_judged_by_its_old_uses(change, works):
    old = {"$ c -h": {}, "$ c --n": FLAG}
    assert (not list(surface.breaks(old, old | {"$ c --n": FLAG | change}))) == works


def test_a_lost_name_or_base_class_is_a_break():
    old = {"E": {"bases": ["ValueError"]}, "x": {}}
    assert list(surface.breaks(old, {"E": {"bases": ["TypeError"]}})) == ["E is no ValueError", "x is gone"]
