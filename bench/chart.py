"""Draws every race of a run, and prints its tables. Later results replace earlier ones.

python bench/chart.py .bench/results/RUN.json [MORE.json ...] docs/performance.svg
"""

import math
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from racing import Race, Results

WIN, LOSS, OWN = "#2a78b5", "#d9480f", "#8a929a"
LEGEND = {WIN: "h5fast wins", LOSS: "h5fast loses", OWN: "h5fast against itself"}
PANEL_ROWS = 125
# In inches. A panel has titles, bars, and room for the labels of the longest bars.
ROW, TITLES, BARS, LABELS, TOP, BOTTOM = 0.16, 3.9, 3.0, 1.4, 1.15, 0.35


class Row(NamedTuple):
    """Without a ratio, it is a heading."""

    title: str
    ratio: float | None = None
    label: str = ""
    colour: str = ""


def loses(ratio: float) -> bool:
    return round(ratio, 2) < 1


def rows_of(race: Race) -> list[Row]:
    """The baseline, the fastest rival, and any other that beats us or has a target."""
    rivals, leads = race.rivals, race.leads
    names = [name for name, lead in rivals.items() if loses(lead) or name in race.other_targets]
    names += sorted(rivals, key=rivals.__getitem__)[:1]
    rows: list[Row] = []
    for name in dict.fromkeys([race.baseline, *names]):
        lead = leads[name]
        label = f"{lead:.{2 if lead < 2 else 1 if lead < 20 else 0}f}× {name}"
        label += f" ({race.share})" if race.share and not rows else ""
        colour = OWN if name not in rivals else LOSS if loses(lead) else WIN
        rows.append(Row("" if rows else race.title.replace("`", ""), lead, label, colour))
    return rows


def panels_of(races: list[Race]) -> list[list[Row]]:
    """Of about equal length, with each subject in one piece. Bulk reads, with limits, lead."""
    subjects: dict[str, list[Row]] = {race.subject: [] for race in races if race.share}
    for race in races:
        subjects.setdefault(race.subject, []).extend(rows_of(race))
    total = sum(len(rows) + 2 for rows in subjects.values())
    count, done = math.ceil(total / PANEL_ROWS), 0
    panels: list[list[Row]] = [[] for _ in range(count)]
    for subject, rows in subjects.items():
        panels[(done + len(rows) // 2) * count // total] += [Row(""), Row(subject), *rows]
        done += len(rows) + 2
    return [panel[1:] for panel in panels if panel]


def draw_panel(axes: Axes, rows: list[Row], span: tuple[float, float]) -> None:
    axes.set_xscale("log")
    ticks = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set(xlim=span, ylim=(len(rows), -1), yticks=[], frame_on=False, axisbelow=True)
    axes.tick_params(which="both", length=0, labeltop=True)
    axes.grid(axis="x", color="0.9")
    axes.axvline(1, color="0.2", linewidth=0.8)
    for y, (title, ratio, label, colour) in enumerate(rows):
        ink = LOSS if colour == LOSS else "0.1"
        style = {"color": ink} if ratio else {"weight": "bold", "size": 10}
        axes.text(
            -0.02, y, title, transform=axes.get_yaxis_transform(), **style, ha="right", va="center"
        )
        if ratio:
            axes.barh(y, ratio - 1, 0.72, left=1, color=colour)
            axes.text(max(ratio, 1) * 1.08, y, label, color=ink, va="center")


def headline(races: list[Race]) -> str:
    closest = [min(race.rivals.values()) for race in races if race.rivals]
    lost = list(filter(loses, closest))
    return (
        f"Against the fastest rival in each of {len(closest)} races, h5fast wins or ties "
        f"{len(closest) - len(lost)} and loses {len(lost)} "
        f"({sum(ratio < 0.95 for ratio in lost)} by over 5%)"
    )


@matplotlib.rc_context({"font.size": 7.5, "svg.fonttype": "none", "svg.hashsalt": "h5fast"})
def draw(races: list[Race], picture: Path) -> None:
    panels = panels_of(races)
    ratios = [row.ratio for panel in panels for row in panel if row.ratio]
    span = min(0.5, *ratios) / 1.2, max(30, *ratios) * 1.2
    step = TITLES + BARS + LABELS
    width, height = step * len(panels), TOP + ROW * max(map(len, panels)) + BOTTOM
    figure = Figure((width, height), dpi=120)
    for number, rows in enumerate(panels):
        left, tall = number * step + TITLES, ROW * (len(rows) + 1)
        box = left / width, 1 - (TOP + tall) / height, BARS / width, tall / height
        draw_panel(figure.add_axes(box), rows, span)
    figure.suptitle(headline(races), y=1 - 0.1 / height, size=10, weight="bold")
    figure.legend(
        handles=[Patch(color=colour, label=label) for colour, label in LEGEND.items()],
        title="A bar shows how many times as fast h5fast is as the one that it names",
        loc="upper center", bbox_to_anchor=(0.5, 1 - 0.35 / height), ncols=3, frameon=False,
    )  # fmt: skip
    metadata = {"Date": None} if picture.suffix == ".svg" else None
    figure.savefig(picture, metadata=metadata, bbox_inches="tight")


if __name__ == "__main__":
    *runs, output = map(Path, sys.argv[1:])
    results = Results.load(runs)
    print(results.tables())
    draw(results.races, output)
