import argparse
import runpy
from pathlib import Path

import numpy as np
import pytest

BENCHES = Path(__file__).parents[2] / "benches"


def test_a_contender_with_another_result_fails_the_race():
    harness = runpy.run_path(str(BENCHES / "harness.py"))
    contenders = {
        "graphc": harness["Contender"](lambda: np.ones(3)),
        "peer": harness["Contender"](lambda: np.zeros(3)),
    }
    with pytest.raises(SystemExit, match="peer differs from graphc"):
        harness["race"]("ones", contenders, argparse.Namespace(warmups=1, runs=1), 1e-7)


@pytest.mark.parametrize("value", [0, np.nan])
def test_agreement_on_zeros_or_nan_is_no_pass(value):
    check = runpy.run_path(str(BENCHES / "harness.py"))["check"]
    with pytest.raises(SystemExit, match="has NaN, or only zeros"):
        check({"graphc": np.full(3, value), "peer": np.full(3, value)}, 1e-7)
