"""PyTorch's own table of ops, through `torch.compile` with graphc in strict mode, against eager PyTorch.

Run it as `python -m tests.pytorch.op_table`. An entry passes if every one of its samples does.
"""

import argparse
import copy
import json
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import graphc as gc
from graphc.importing.refusals import UnsupportedError
from tests.pytorch import op_results

# It would forbid setting PyTorch's flags for the rest of the process, which other tests do.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal import common_methods_invocations

ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}
OUTCOMES = {
    "pass": "match eager PyTorch",
    "bypassed": "match, but give graphc nothing to run",
    "refused": "are refused by graphc",
    "untraceable": "cannot be traced by PyTorch",
    "no samples": "have no sample that eager PyTorch runs",
    "crash": "raise some other error",
    "wrong": "give a wrong result",
}
SAMPLES_IN_A_GRAPH, DRAWS = 48, 400
TRIED_ALONE = 4  # samples of a refused graph, since the others may still be right or wrong


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype = torch.float32
    gradients: bool = False
    dynamic: bool = False
    most_samples: int | None = None
    seed: int = 0

    def applies_to(self, entry):
        if self.gradients:
            return entry.supports_autograd and self.dtype in entry.supported_backward_dtypes("cpu")
        return self.dtype in entry.supported_dtypes("cpu")


def _copied(sample, widened=False):
    """With the same strides and offsets."""

    def copied(x):
        own = copy.deepcopy(x.detach()) if x.layout == torch.strided else x.detach().clone()
        own = own.double() if widened and own.is_floating_point() else own
        return own.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copied, sample)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _each(op):
    def run(samples):
        # Without a copy, PyTorch would make a view of an input by itself.
        return [_cloned(op(*args, **kwargs)) for args, kwargs in samples]

    return run


def _cloned(result):
    if isinstance(result, torch.Tensor):
        return result.clone()
    return [_cloned(part) for part in result] if isinstance(result, tuple | list) else result


def _observed(function, samples, mode, widened=False):
    """For each sample: its results, its inputs afterwards, and their gradients."""
    samples = _copied(samples, widened)
    results = function(samples)
    outputs, weights = [], []
    for result in results:
        generator = torch.Generator().manual_seed(0)
        for x in _tensors(result):
            if mode.gradients and x.requires_grad:
                outputs.append(x)
                weights.append(torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype))
    torch.autograd.backward(outputs, weights)
    return [
        {
            "result": result,
            "input": _tensors(sample),
            "gradient": [
                torch.zeros_like(x) if x.grad is None else x.grad for x in _tensors(sample) if x.requires_grad
            ],
        }
        for sample, result in zip(samples, results)
    ]


class Trial:
    """Of one entry."""

    def __init__(self, name, mode):
        self.name, self.mode, self.eager = name, mode, _each(ENTRIES[name].op)
        self.findings, self.compared, self.reached = {}, 0, False

    def samples(self):
        mode = self.mode
        torch.manual_seed(mode.seed)
        found = ENTRIES[self.name].sample_inputs("cpu", mode.dtype, requires_grad=mode.gradients)
        samples = [((x.input, *x.args), dict(x.kwargs)) for x in found]
        if mode.most_samples and len(samples) > mode.most_samples:
            return random.Random(mode.seed).sample(samples, mode.most_samples)
        return samples

    def run(self):
        cases = []
        for sample in self.samples():
            state = torch.get_rng_state()
            try:
                (expected,) = _observed(self.eager, [sample], self.mode)
            except Exception as error:
                self.eager_error = error
                continue
            cases.append((sample, expected, not torch.equal(state, torch.get_rng_state())))
        for start in range(0, len(cases), SAMPLES_IN_A_GRAPH):
            part = cases[start : start + SAMPLES_IN_A_GRAPH]
            if not self._ran(part):
                for case in random.Random(self.mode.seed).sample(part, min(len(part) - 1, TRIED_ALONE)):
                    self._ran([case])
                break
        if not cases:
            return "no samples", str(getattr(self, "eager_error", ""))
        for outcome in ("wrong", "crash", "refused", "untraceable"):
            if outcome in self.findings:
                return outcome, self.findings[outcome]
        return "pass" if self.reached else "bypassed", ""

    def _ran(self, cases):
        torch._dynamo.reset()
        before, samples = gc.pytorch.programs(), [sample for sample, _, _ in cases]
        options = {"strict": True}
        fast = torch.compile(
            self.eager, backend="graphc", options=options, fullgraph=True, dynamic=self.mode.dynamic
        )
        try:
            observed = _observed(fast, samples, self.mode)
        except Exception as error:
            outcome, why = _blamed(error)
            self.findings.setdefault(
                "untraceable" if outcome == "crash" and self._fails_anyway(samples) else outcome, why
            )
            return False
        self.reached |= any(program not in before for program in gc.pytorch.programs())
        self.compared += len(cases)
        draws = []
        if any(is_random for _, _, is_random in cases):
            inputs = _copied(samples)
            draws = [[function(inputs) for _ in range(DRAWS)] for function in (fast, self.eager)]
        for at, ((sample, expected, is_random), actual) in enumerate(zip(cases, observed)):
            if is_random:
                sides = ([_tensors(draw[at]) for draw in side] for side in draws)
                fault = op_results.unlike(actual, expected) or self.distributed_otherwise(sample, *sides)
            else:
                fault = op_results.different(self.name, sample, actual, expected, self._exact(sample))
            if fault:
                self.findings.setdefault("wrong", f"{fault}, for {op_results.described(sample)}")
        return True

    def eager_draws(self, sample, widened):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(self.mode.seed)
            inputs = _copied([sample], widened)
            return [_tensors(self.eager(inputs)) for _ in range(DRAWS)]

    def distributed_otherwise(self, sample, actual, expected):
        """Beyond eager's own rounding error, which a saturated softmax makes large."""
        if not op_results.distributed_otherwise(actual, expected):
            return None
        noise = op_results.rounding_error(*(self.eager_draws(sample, widened) for widened in (False, True)))
        return op_results.distributed_otherwise(actual, expected, noise)

    def _fails_anyway(self, samples):
        """Whether PyTorch's own traced graph raises too."""
        torch._dynamo.reset()
        traced = torch.compile(self.eager, backend="aot_eager", fullgraph=True, dynamic=self.mode.dynamic)
        try:
            _observed(traced, samples, self.mode)
        except Exception:
            return True
        return False

    def _exact(self, sample):
        return lambda: _observed(self.eager, [sample], self.mode, widened=True)[0]


def _blamed(error):
    chain = [error]
    while (
        cause := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__ or chain[-1].__context__
    ):
        chain.append(cause)
    for cause in chain:
        if isinstance(cause, UnsupportedError):
            return "refused", " ".join(
                line.rpartition(" (/")[0].strip() for line in str(cause).splitlines()[1:]
            )
    text = f"{type(chain[-1]).__name__}: {chain[-1]}".partition("\n")[0][:400]
    frames = [frame for cause in chain for frame, _ in traceback.walk_tb(cause.__traceback__)]
    ours = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("graphc.")]
    # Every error in tracing passes through the back end's entry.
    ours = [frame for frame in ours if frame.f_code.co_name not in ("backend", "compiled", "decomposed")]
    is_tracing = isinstance(error, torch._dynamo.exc.TorchDynamoException)
    if is_tracing and not ours:
        return "untraceable", text
    return "crash", text + "".join(f" ({frame.f_code.co_filename}:{frame.f_lineno})" for frame in ours[-3:])


def outcome_of(name, mode):
    """One of `OUTCOMES`, what led to it, and the number of samples that were compared."""
    trial = Trial(name, mode)
    # The table seeds each random op, which Dynamo cannot trace.
    with (
        mock.patch.object(common_methods_invocations, "wrapper_set_seed", _unseeded),
        warnings.catch_warnings(action="ignore"),
    ):
        return *trial.run(), trial.compared


def _unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def chosen(mode, count=None):
    names = [name for name, entry in ENTRIES.items() if mode.applies_to(entry)]
    return random.Random(mode.seed).sample(names, count) if count else names


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries; by default, all that have the dtype")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true", help="compare the inputs' gradients too")
    parser.add_argument("--dynamic", action="store_true", help="compile with dynamic=True")
    parser.add_argument("--entries", type=int, help="take this many entries, by the seed")
    parser.add_argument("--samples", type=int, help="take at most this many samples of each, by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="add each outcome to this file, and skip the entries in it")
    given = parser.parse_args(arguments)
    mode = Mode(getattr(torch, given.dtype), given.gradients, given.dynamic, given.samples, given.seed)
    lines = given.log.read_text().splitlines() if given.log and given.log.exists() else []
    known = {line["name"]: line["outcome"] for line in map(json.loads, lines) if line["mode"] == repr(mode)}
    names = given.names or chosen(mode, given.entries)
    for name in (name for name in names if name not in known):
        start = time.process_time()
        known[name], why, samples = outcome_of(name, mode)
        if known[name] != "pass":
            print(f"{name}: {known[name]}: {why}", flush=True)
        if given.log:
            line = {"name": name, "mode": repr(mode), "outcome": known[name], "why": why, "samples": samples}
            with given.log.open("a") as log:
                print(json.dumps(line | {"seconds": round(time.process_time() - start, 2)}), file=log)
    counts = Counter(known[name] for name in names)
    print(
        f"\nOf {len(names)} entries:",
        *(f"{counts[key]:5} {text}" for key, text in OUTCOMES.items()),
        sep="\n",
    )
    return bool(counts["wrong"] or counts["crash"])


if __name__ == "__main__":
    sys.exit(main())
