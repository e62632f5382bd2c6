import runpy
import sys
from pathlib import Path

import pytest

from graphc.llm.decoder import Decoder

BENCHES = Path(__file__).parents[2] / "benches"


def test_the_decoding_benchmark_checks_its_tokens_and_runs_to_its_end(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHES)
    monkeypatch.setattr("harness._HANDICAPS", ())  # or it would restart the process
    monkeypatch.setattr("machine.read_bandwidth", lambda threads, tries: 1e9)  # which takes seconds
    arguments = f"--no-peer --threads 1 --shapes tiny --formats F16 --runs 1 --folder {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["decode.py", *arguments.split()])
    runpy.run_path(str(BENCHES / "decode.py"), run_name="__main__")
    assert capsys.readouterr().out.count("tokens/s: graphc") == 3
    call = Decoder._call
    monkeypatch.setattr(Decoder, "_call", lambda *arguments: call(*arguments) // 2)
    with pytest.raises(SystemExit, match="behind the likeliest"):
        runpy.run_path(str(BENCHES / "decode.py"), run_name="__main__")
