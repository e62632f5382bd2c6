"""The op-diff harness: ops on seeded inputs, on every device, against the reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from graphc.backends import describe_devices, open_device
from graphc.errors import DeviceError, UsageError
from graphc.ir.dtypes import DType, DTypeLike
from graphc.program.rehearsal import Draws
from graphc.program.rules import suggestions
from graphc.tensors.operands import as_int
from graphc.testing.cases import CASES
from graphc.testing.trial import Case, Trial, as_dtypes, measure

Progress = Callable[[int, int], object]

_SHARING_A_PROGRAM = 24  # a driver takes far longer to start a build than to add a kernel to it


@dataclass(frozen=True)
class Row:
    """One case in one dtype on one device."""

    case: str
    dtype: str
    device: str
    nmse: float | None  # None if it did not run; infinite if it raised
    tolerance: float
    problem: str | None = None  # why it did not run, or what it raised

    @property
    def ran(self) -> bool:
        return self.nmse is not None

    @property
    def ok(self) -> bool:
        return self.nmse is not None and self.nmse <= self.tolerance


@dataclass(frozen=True)
class DiffReport:
    """What `diff` found. Print it for a table."""

    rows: list[Row]
    required: tuple[str, ...] = ()  # the devices that were asked for by name

    @property
    def ok(self) -> bool:
        """Something ran, all that ran is within its tolerance, and so is all that was asked for."""
        judged = [row for row in self.rows if row.ran or row.device in self.required]
        return bool(judged) and all(row.ok for row in judged)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        devices = list(dict.fromkeys(row.device for row in self.rows))
        width = max(len(name) for name in ("case", *(row.case for row in self.rows)))
        cells: dict[tuple[str, str], list[str]] = {("case", "dtype"): ["allowed", *devices]}
        for row in self.rows:
            figure = f"{row.nmse:.1e}" if row.nmse else "0"
            cells.setdefault((row.case, row.dtype), [f"{row.tolerance:.0e}" if row.tolerance else "exact"])
            cells[row.case, row.dtype].append(
                figure if row.ok else f"FAIL {figure}" if row.ran else "not run"
            )
        lines = [
            f"{case:<{width}}  {dtype:<8}" + "".join(f"{cell:>14}" for cell in figures)
            for (case, dtype), figures in cells.items()
        ]
        for device in devices:
            own = [row for row in self.rows if row.device == device]
            passed, ran = sum(row.ok for row in own), sum(row.ran for row in own)
            lines.append(f"{device}: {passed} passed, {ran - passed} failed, {len(own) - ran} not run")
            lines += dict.fromkeys(
                f"  {f'{row.case} in {row.dtype}' if row.ran else 'not run'}: {row.problem}"
                for row in own
                if row.problem
            )
        return "\n".join(lines)


def _batches(trials: Sequence[Trial]) -> Iterator[list[Trial]]:
    by_dims: dict[object, list[Trial]] = {}
    for trial in trials:
        by_dims.setdefault(tuple(trial.case.dims.items()), []).append(trial)
    for group in by_dims.values():
        for start in range(0, len(group), _SHARING_A_PROGRAM):
            yield group[start : start + _SHARING_A_PROGRAM]


def _rows(trials: Sequence[Trial], device_name: str) -> dict[Trial, Row]:
    def row(trial: Trial, nmse: float | None, allowed: float, problem: str | None = None) -> Row:
        return Row(trial.case.name, str(trial.dtype), device_name, nmse, allowed, problem)

    try:
        device = open_device(device_name)
    except DeviceError as error:
        return {trial: row(trial, None, trial.tolerance, str(error)) for trial in trials}
    able = [trial for trial in trials if device.target.has_float64 or not trial.needs_float64]
    rows = {trial: row(trial, None, trial.tolerance, "the device has no float64") for trial in trials}
    try:
        return rows | {trial: row(trial, *worst) for trial, worst in zip(able, measure(able, device))}
    except Exception as error:  # the reference ran it, so this is the device's failure
        if len(able) == 1:
            return rows | {
                able[0]: row(able[0], math.inf, able[0].tolerance, f"{type(error).__name__}: {error}")
            }
    return {trial: _rows([trial], device_name)[trial] for trial in trials}


def _report(
    cases: Sequence[tuple[Case, DType]], seed: int, devices: Iterable[str] | None, progress: Progress | None
) -> DiffReport:
    seed = as_int(seed, "diff", "the seed") % 2**64
    draws = Draws(seed)
    trials = [Trial(case, dtype, seed, draws) for case, dtype in cases]
    required = tuple(dict.fromkeys([devices] if isinstance(devices, str) else devices or ()))
    names = required or [device.name for device in describe_devices() if device.name != "reference"]
    rows: dict[str, dict[Trial, Row]] = {name: {} for name in names}
    jobs = [(batch, name) for batch in _batches(trials) for name in names]
    with ThreadPoolExecutor() as threads:  # so that a GPU's programs are built side by side
        for (_, name), found in zip(jobs, threads.map(lambda job: _rows(*job), jobs)):
            rows[name] |= found
            if progress:
                progress(sum(map(len, rows.values())), len(trials) * len(names))
    return DiffReport([rows[name][trial] for trial in trials for name in names], required)


def diff(
    function: Callable[..., object],
    inputs: Sequence[object],
    seed: int = 0,
    *,
    dtypes: Iterable[DTypeLike] = ("float32",),
    devices: Iterable[str] | None = None,
    dims: Mapping[str, int] | None = None,
    weights: int = 0,
    tolerance: float | None = None,
) -> DiffReport:
    """Run `function` on every device, or on `devices`, and compare it with the reference device.

    Each of `inputs` is a shape, which gets seeded values in [-2, 2] in each of `dtypes`, or an array, which
    is used as it is. A name in a shape is a dynamic dim, whose size `dims` gives. The last `weights` inputs
    are held as weights are. The function returns tensors, or a dict from its inputs to their new values.
    Data movement and integers must be exact, and floats within one op's NMSE, or `tolerance`.
    """
    case = Case.checked(function, inputs, dtypes, dims, weights, tolerance)
    return _report([(case, dtype) for dtype in case.dtypes], seed, devices, None)


def diff_cases(
    names: Iterable[str] = (),
    *,
    devices: Iterable[str] | None = None,
    dtypes: Iterable[DTypeLike] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> DiffReport:
    """`diff` for the table of cases: those in `names`, or all. `progress` is told (done, total)."""
    chosen = list(dict.fromkeys([names] if isinstance(names, str) else names)) or list(CASES)
    for name in chosen:
        if name not in CASES:
            raise UsageError(f"diff: there is no case {name!r}; try {suggestions(name, CASES)}")
    wanted = None if dtypes is None else as_dtypes(dtypes)
    cases = [
        (CASES[name], dtype)
        for name in chosen
        for dtype in CASES[name].dtypes
        if wanted is None or dtype in wanted
    ]
    if not cases:
        raise UsageError(f"diff: none of these cases has a dtype among {[str(x) for x in wanted or ()]}")
    return _report(cases, seed, devices, progress)
