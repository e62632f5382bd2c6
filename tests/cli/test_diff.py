"""`graphc diff`."""

import pytest

from graphc.testing import harness
from graphc.testing.cases import CASES


@pytest.fixture
def script(tmp_path):
    yield tmp_path / "cases.py"
    CASES.pop("doubled", None)


def test_a_users_case_is_listed_and_checked(script, command):
    script.write_text(
        "import graphc as gc\nprint('hi')\n@gc.testing.case([(3, 5)])\ndef doubled(x): return x + x"
    )
    done = command("diff", "doubled", "--cases", script, "--device", "cpu", "--dtype", "float32", "--json")
    assert done.code == 0 and [(row["case"], row["ok"]) for row in done.json["rows"]] == [("doubled", True)]
    assert {"doubled", "matmul"} <= set(command("diff", "--list").out.split())


def test_a_wrong_result_or_a_device_that_did_not_run_fails(command, monkeypatch):
    done = command("diff", "exp", "--device", "abacus")
    assert done.code == 1 and "not run" in done.out
    monkeypatch.setattr(harness, "measure", lambda trials, device: [(1.0, 1e-10)] * len(trials))
    done = command("diff", "exp", "--device", "cpu")
    assert done.code == 1 and "FAIL" in done.out


def test_a_mistake_is_named(script, command):
    script.write_text("\n1 / 0")
    for arguments, message in (
        (["matmull"], "try matmul"),
        (["--cases", script], "cases.py:2: ZeroDivision"),
    ):
        done = command("diff", *arguments)
        assert done.code == 2 and message in done.err
