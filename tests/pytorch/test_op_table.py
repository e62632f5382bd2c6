"""A seeded part of PyTorch's table of ops. `make test-torch` runs all of it."""

from pathlib import Path

import pytest
import torch

from graphc.pytorch import registry
from graphc.tensors import random
from tests.pytorch import op_results
from tests.pytorch.op_table import Mode, Trial, chosen, outcome_of

# The float32 entries that do not pass, by their outcome.
LINES = Path(__file__).with_name("op_table_misses.txt").read_text().split("\n\n")
MISSES = {name: part.partition(":")[0] for part in LINES for name in part.partition(":")[2].split()}
PARTS = {
    "float32": (Mode(most_samples=2), 24),
    "gradients": (Mode(gradients=True, most_samples=1, seed=1), 6),
    "dynamic": (Mode(dynamic=True, most_samples=1, seed=2), 4),
    **{
        name: (Mode(getattr(torch, name), most_samples=1, seed=seed), 4)
        for seed, name in enumerate(["float64", "int64", "bool", "bfloat16"], 3)
    },
}
CASES = [
    pytest.param(name, mode, id=f"{part}-{name}")
    for part, (mode, count) in PARTS.items()
    for name in [name for name in chosen(mode, 5 * count) if name not in MISSES][:count]
]


def test_at_least_500_entries_are_held_to_pass():
    assert len(set(chosen(Mode())) - MISSES.keys()) >= 500


@pytest.mark.parametrize("name, mode", CASES)
def test_an_entry_passes(name, mode):
    assert outcome_of(name, mode)[:2] == ("pass", "")


@pytest.mark.parametrize("name", ["fft.rfft", "polar", "cholesky", "equal", "broadcast_shapes"])
def test_a_miss_is_counted_under_its_cause(name):
    assert outcome_of(name, Mode(most_samples=1))[0] == MISSES[name]


@pytest.mark.parametrize(
    "name, op, fault",
    [
        ("neg", "neg", lambda x: x * -1.001),
        ("randn", "randn.default", lambda shape, *, call: random.normal(call.shape, 0.5)),
        ("t", "t", lambda x: x.T.flip()),
    ],
)
def test_a_faulty_lowering_is_found(name, op, fault, monkeypatch):
    monkeypatch.delitem(registry._LOWERINGS, op)
    registry.lowers(op)(fault)
    assert outcome_of(name, Mode())[0] == "wrong"


def test_a_distribution_may_differ_by_eagers_rounding_error_and_no_more():
    trial = Trial("nn.functional.dropout", Mode())
    trial.eager = lambda samples: torch.nn.functional.dropout((samples[0] + 4096) - 4096)
    sample = torch.tensor([0.3])
    narrow, wide = (trial.eager_draws(sample, widened) for widened in (False, True))
    exact, off = ([[x.float() * scale] for (x,) in wide] for scale in (1, 1.02))
    assert op_results.distributed_otherwise(exact, narrow)
    assert not trial.distributed_otherwise(sample, exact, narrow)
    assert trial.distributed_otherwise(sample, off, narrow)
