import os
import re
import subprocess
import sys

import pytest

import graphc as gc
from graphc.cli import main


def graphc(*arguments, **environment):
    command = [sys.executable, "-m", "graphc", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture
def no_driver(tmp_path):
    return {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": "", "COLUMNS": "300"}


def test_the_demo_runs_every_size_on_every_compiled_device(capsys, monkeypatch):
    monkeypatch.setattr("graphc.cli.demo._SIZES", ((1, 3), (2, 5), (1, 9)))  # PoCL runs the real ones slowly
    main(["demo"])
    text = capsys.readouterr().out
    names = re.findall(r"^(cpu|opencl:\d+): ", text, re.MULTILINE)
    assert names[0] == "cpu" and len(names) > 1
    kernels = re.findall(r"\d+ x \d+ +(\d+) -> (\d+)", text)
    assert len(kernels) == 3 * len(names)
    assert all(int(fused) < int(plain) for plain, fused in kernels)
    assert "agree at every size" in text


def test_the_demo_needs_no_driver_and_no_unicode(no_driver):
    done = graphc("demo", PYTHONIOENCODING="ascii", **no_driver)
    assert done.returncode == 0, done.stderr
    assert "opencl is left out" in done.stdout and "agree at every size" in done.stdout


def test_the_demo_fails_if_results_differ(monkeypatch):
    monkeypatch.setattr("graphc.program.experiment.nmse", lambda reference, result: 1.0)
    with pytest.raises(SystemExit, match="differ on cpu"):
        main(["demo", "--device", "cpu"])


def test_devices_lists_those_that_work(capsys):
    main(["devices"])
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert listed >= set(gc.devices()) - {"opencl"} >= {"cpu", "reference", "opencl:0"}


def test_devices_says_what_to_install(no_driver):
    done = graphc("devices", **no_driver)
    assert done.returncode == 0 and "not usable" in done.stdout and "pocl-opencl-icd" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: graphc"),
        (["dmeo"], "invalid choice"),
        (["demo", "--device", "abacus"], "no device 'abacus'"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, message):
    done = graphc(*arguments)
    assert done.returncode != 0 and message in done.stderr and "Traceback" not in done.stderr


def test_version():
    assert graphc("--version").stdout.split() == ["graphc", gc.__version__]
