"""The results as one picture: a bar for each row, from level with its rival, and a mark at its goal."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from suite.results import Record, mean_target, sections

_COLOURS = {"met": "#2a7fb8", "missed": "#d9730d", "": "#8a929a"}
_LEFT, _RIGHT = 0.4, 3  # a longer bar is cut, and its label still has its value
Line = tuple[str, Record | None]  # a heading has no target


def _blocks(runs: list[Record]) -> list[list[Line]]:
    blocks = []
    on_gpu = {run["hardware"] for run in runs if run["device"] != "cpu"}
    for hardware, title, rows in sections(runs):
        lines: list[Line] = [(title + " on the GPU" * (hardware in on_gpu), None)]
        for row in rows:
            # Of two targets against one rival, the first is the harder.
            shown = {target["against"]: target for target in reversed(row["targets"])}.values()
            lines += [(row["name"].removeprefix("matmul-"), target) for target in reversed(shown)]
        if mean := mean_target(title, rows):
            lines.append(("geometric mean", mean))
        blocks.append(lines)
    return blocks


def _panel(axes: Any, lines: list[Line], height: int) -> None:
    beside = axes.get_yaxis_transform()  # x as a share of the panel, y in lines
    for y, (name, target) in enumerate(lines):
        if target is None:
            axes.text(-0.42, y, name, transform=beside, va="center", weight="bold")
            continue
        axes.text(-0.02, y, name, transform=beside, va="center", ha="right")
        value, goal = target["value"], target["goal"]
        figure = "no result" if value is None else f"{value:.{2 if value < 10 else 1}f}"
        far_goal = f" (goal {goal:.3g})" if goal and goal > _RIGHT else ""
        colour = _COLOURS.get(target["verdict"], _COLOURS["missed"])
        axes.text(1.02, y, figure, transform=beside, va="center", weight="bold", color=colour)
        if value is not None:
            axes.text(1.17, y, target["against"] + far_goal, transform=beside, va="center", color="#555")
            axes.barh(y, min(max(value, _LEFT), _RIGHT) - 1, 0.7, left=1, color=colour)
        if goal and not far_goal:
            axes.plot([goal, goal], [y - 0.42, y + 0.42], color="black", linewidth=1.6)
    axes.set(xscale="log", xlim=(_LEFT, _RIGHT), ylim=(height - 0.4, -0.6), yticks=[])
    axes.set_xticks([0.5, 0.7, 1, 1.5, 2, 3], ["0.5", "0.7", "1", "1.5", "2", "3"])
    axes.minorticks_off()
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.axvline(1, color="#777", linewidth=0.8)
    axes.spines[["left", "right", "top"]].set_visible(False)


def draw(runs: list[Record], path: Path) -> None:
    columns: list[list[Line]] = [[], []]
    for block in _blocks(runs):
        min(columns, key=len).extend(block)
    columns = [column for column in columns if column]
    lines, hardware = max(map(len, columns)), list(dict.fromkeys(run["hardware"] for run in runs))
    top, bottom = 0.65 + 0.2 * len(hardware), 0.8  # inches
    height = top + 0.23 * lines + bottom
    figure = Figure(figsize=(7.6 * len(columns), height))
    for number, column in enumerate(columns):
        place = (number + 0.2) / len(columns), bottom / height, 0.43 / len(columns), 0.23 * lines / height
        _panel(figure.add_axes(place), column, lines)
    title = "graphc's speed over its rival's: right of 1 is faster"
    figure.text(0.01, 1 - 0.15 / height, title, va="top", size=14, weight="bold")
    figure.text(0.01, 1 - 0.47 / height, "\n".join(hardware), va="top", color="#555")
    names = {"met": "target met", "missed": "target missed", "": "no target"}
    keys = [Patch(color=_COLOURS[verdict], label=name) for verdict, name in names.items()]
    keys.append(Line2D([], [], color="black", marker="|", markersize=12, linestyle="", label="target"))
    figure.legend(handles=keys, loc="lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=110)
