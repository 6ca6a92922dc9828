"""Turns timings into a table, JSON and a bar chart."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

from .measure import Timing

OURS = "fused_mha"


@dataclass(frozen=True)
class Row:
    """One case in one mode."""

    timings: Sequence[Timing]

    @property
    def first(self) -> Timing:
        return self.timings[0]

    @property
    def times(self) -> dict[str, float]:
        return {t.entrant: t.microseconds for t in self.timings if t.microseconds is not None}

    @property
    def best_peer(self) -> str | None:
        peers = [t.entrant for t in self.timings if t.is_peer and t.microseconds is not None]
        return min(peers, key=self.times.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        if self.best_peer is None or OURS not in self.times:
            return None
        return self.times[self.best_peer] / self.times[OURS]


def _rows(timings: Sequence[Timing]) -> list[Row]:
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.mode, timing.case].append(timing)
    return [Row(groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def _means(rows: Sequence[Row]) -> dict[str, float]:
    groups = defaultdict(list)
    for row in rows:
        if row.speed_up is not None:
            groups[f"{row.first.case.family} {row.first.mode}"].append(row.speed_up)
    return {name: statistics.geometric_mean(ratios) for name, ratios in groups.items()}


def table(timings: Sequence[Timing], machine: str) -> str:
    rows = _rows(timings)
    entrants = list(dict.fromkeys(t.entrant for t in timings if t.microseconds is not None))
    cells = []
    for row in rows:
        case, mode, ours = row.first.case, row.first.mode, row.times.get(OURS)
        rate = ours and row.first.flops / ours / 1e6
        times = [row.times.get(name) for name in entrants]
        cells.append([case.name, mode, *times, rate, row.best_peer, row.speed_up])
    headers = ["case", "mode", *entrants, "our TFLOP/s", "best peer", "speed-up"]
    formats = [".0f"] * (len(headers) - 1) + [".2f"]
    lines = [f"Microseconds on {machine}.", ""]
    lines += [tabulate(cells, headers, "github", floatfmt=formats, missingval="-"), ""]
    lines += [f"Geometric mean, {name}: {mean:.2f}x" for name, mean in _means(rows).items()]
    lines += [
        f"{t.entrant} on {t.case.name} {t.mode}: {t.failure}"
        for t in timings
        if t.failure and not t.failure.startswith("refused")
    ]
    return "\n".join(lines)


def _chart(rows: Sequence[Row], machine: str) -> Figure:
    rows = [row for row in rows if row.speed_up is not None]
    ratios = [row.speed_up or 0 for row in rows]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row.first.case.name} {row.first.mode}" for row in rows],
        ratios,
        color=["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios],
    )
    labels = [f"{row.speed_up:.2f}x {row.best_peer}" for row in rows]
    axes.bar_label(bars, labels, padding=3)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.margins(x=0.25, y=0.02)
    axes.invert_yaxis()
    axes.set(xlabel="speed-up over the best peer")
    figure.suptitle(machine)
    return figure


def write(timings: Sequence[Timing], machine: str, folder: Path) -> None:
    rows = _rows(timings)
    results = {
        "machine": machine,
        "geometric_means": _means(rows),
        "timings": [asdict(timing) for timing in timings],
    }
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text(table(timings, machine) + "\n")
    _chart(rows, machine).savefig(folder / "results.png", dpi=110)
