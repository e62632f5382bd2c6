"""Results as JSON and as tables. A file holds runs; a run holds its hardware, its limits and its rows."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import harness
from rich.markup import escape
from rich.table import Table

from suite.peers import LIBRARIES, PEERS
from suite.race import Entry
from suite.rows import CPU_ROWS, FASTEST, GPU_ROWS, LIMIT, MEAN_GOALS, TEAMS, Row
from suite.work import Work

FORMAT, VERSION = "graphc benchmarks", 1
Record = dict[str, Any]
_COLOURS = {"met": "green", "missed": "red", "no result": "red"}


def limit(work: Work, limits: Record) -> Record | None:
    """The shortest time that arithmetic and memory allow, and which of them sets it."""
    bounds = {}
    if work.flops and "multiply-add" in limits:
        bounds["peak"] = work.flops / limits["multiply-add"]
    if work.bytes_read and "read" in limits:
        moved = (work.bytes_read + work.bytes_written) / max(limits["read"], limits["copy"])
        bounds["bandwidth"] = max(work.bytes_read / limits["read"], moved)
    return max(({"kind": kind, "seconds": bounds[kind]} for kind in bounds), key=_seconds, default=None)


def _seconds(record: Record) -> float:
    return record["seconds"]


def _verdict(value: float | None, goal: float | None) -> str:
    return "no result" if value is None else "" if goal is None else "met" if value >= goal else "missed"


def row_record(row: Row, entries: list[Entry], limits: Record) -> Record:
    timed = sorted((entry for entry in entries if entry.seconds), key=lambda entry: entry.median)
    # A peer's name stands for its fastest form, and a team's for its fastest peer.
    by_name = {entry.name: entry for entry in timed}
    for name, team in {**{peer: (peer,) for peer in PEERS}, **TEAMS}.items():
        if members := [entry for entry in timed if entry.library in team]:
            by_name[name] = members[0]
    times = {name: entry.median for name, entry in by_name.items()}
    bound = None if row.times_start else limit(row.work, limits)
    if bound:
        times[LIMIT] = bound["seconds"]

    targets = []
    for target in row.targets:
        value = None
        if times.keys() >= {*target.slow, *target.fast}:
            value = math.prod(map(times.get, target.slow)) / math.prod(map(times.get, target.fast))
        rival = by_name.get(target.label)
        label = LIBRARIES[rival.library].title if rival and target.label != rival.name else target.label
        label = LIBRARIES[label].title if label in LIBRARIES else label
        targets.append(
            {"against": label, "value": value, "goal": target.goal, "verdict": _verdict(value, target.goal)}
        )
    return {
        "name": row.name,
        "section": row.section,
        "work": repr(row.work),
        "flops": row.work.flops,
        "limit": bound,
        "fastest peer": by_name[FASTEST].name if FASTEST in by_name else None,
        "targets": targets,
        "entries": [asdict(entry) for entry in entries],
    }


def save(runs: list[Record], path: Path) -> None:
    path.write_text(json.dumps({"format": FORMAT, "version": VERSION, "runs": runs}, indent=1), "utf-8")


def load(path: Path) -> list[Record]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot read results from {path}: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise SystemExit(f"error: {path} does not hold benchmark results")
    if stored.get("version") != VERSION:
        raise SystemExit(f"error: {path} has version {stored.get('version')}, and this reads {VERSION}")
    return stored["runs"]


def merge(runs: list[Record]) -> list[Record]:
    """A later row replaces all of its namesake on the same hardware, since its rounds belong together."""
    latest = {(run["hardware"], row["name"]): row for run in runs for row in run["rows"]}
    kept = (
        run | {"rows": [row for row in run["rows"] if latest[run["hardware"], row["name"]] is row]}
        for run in runs
    )
    return [run for run in kept if run["rows"]]


def sections(runs: list[Record]) -> Iterator[tuple[str, str, list[Record]]]:
    """Each section's hardware, title and rows, in the suite's order."""
    order = [row.name for row in (*CPU_ROWS, *GPU_ROWS)]
    for hardware in dict.fromkeys(run["hardware"] for run in runs):
        rows = [row for run in runs if run["hardware"] == hardware for row in run["rows"]]
        rows.sort(key=lambda row: order.index(row["name"]) if row["name"] in order else len(order))
        for title in dict.fromkeys(row["section"] for row in rows):
            yield hardware, title, [row for row in rows if row["section"] == title]


def mean_target(title: str, rows: list[Record]) -> Record | None:
    """It is judged only if the whole section was run."""
    if title not in MEAN_GOALS or len(rows) < 2:
        return None
    targets = [row["targets"][0] for row in rows]
    values = [target["value"] for target in targets]
    value = statistics.geometric_mean(values) if all(values) else None
    whole = len(rows) == sum(row.section == title for row in CPU_ROWS)
    goal = MEAN_GOALS[title] if whole and all(target["goal"] for target in targets) else None
    return {
        "against": f"of {len(rows)} shapes",
        "value": value,
        "goal": goal,
        "verdict": _verdict(value, goal),
    }


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 10 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def _share(row: Record, entry: Entry) -> str:
    bound = row["limit"]
    return f"{bound['seconds'] / entry.median:.2f} of {bound['kind']}" if bound else ""


def _target(target: Record) -> str:
    value = "-" if target["value"] is None else f"{target['value']:.2f}"
    goal = "" if target["goal"] is None else f", goal {target['goal']:.3g}"
    colour = _COLOURS.get(target["verdict"], "default")
    return f"{value} {escape(target['against'])}{goal} [{colour}]{target['verdict']}[/]"


def _remarks(entry: Entry) -> str:
    if not entry.seconds:
        return f"{entry.status}: {entry.reason}"
    facts = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in entry.facts.items()
    )
    checked = entry.nmse is not None or entry.library == "loop"
    return "; ".join(
        [*["far behind"] * (entry.status == "slow"), *["output not checked"] * (not checked), *facts]
    )


def row_table(row: Record) -> Table:
    """Every contender, whether it has a time or not."""
    table = harness.table(row["name"], "", "median", "best", "rounds", "GFLOP/s", "share")
    table.add_column("remarks")
    table.caption = "\n".join(map(_target, row["targets"]))
    for entry in (Entry(**fields) for fields in row["entries"]):
        figures = [""] * 5
        if entry.seconds:
            rate = f"{row['flops'] / entry.median / 1e9:,.1f}" if row["flops"] else ""
            figures = [*map(_duration, (entry.median, min(entry.seconds))), str(len(entry.seconds))]
            figures += [rate, _share(row, entry)]
        table.add_row(entry.name, *figures, escape(_remarks(entry)))
    return table


def _summary_line(row: Record) -> list[str]:
    entries = [Entry(**fields) for fields in row["entries"]]
    ours, peer = entries[0], next((entry for entry in entries if entry.name == row["fastest peer"]), None)
    trouble = [entry for entry in entries if entry.status in ("missing", "failed", "out of time", "wrong")]
    return [
        row["name"],
        _duration(ours.median) if ours.seconds else ours.status,
        _share(row, ours) if ours.seconds else "",
        f"{LIBRARIES[peer.library].title} {_duration(peer.median)}" if peer else "",
        f"{peer.median / ours.median:.2f}" if peer and ours.seconds else "",
        "\n".join([*map(_target, row["targets"]), *(f"[yellow]{e.name}: {e.status}[/]" for e in trouble)]),
    ]


def summary(runs: list[Record]) -> Iterator[Table]:
    for hardware, title, rows in sections(runs):
        table = harness.table(escape(f"{title}: {hardware}"), "", "graphc", "share", "fastest peer", "speed")
        table.add_column("targets")
        for row in rows:
            table.add_row(*_summary_line(row))
        if mean := mean_target(title, rows):
            table.add_row("geometric mean", "", "", "", "", _target(mean))
        yield table
