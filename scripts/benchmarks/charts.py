"""Draws the benchmarks that have too many figures to compare in a table. That is only `fleet`."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes

from scripts.benchmarks.figures import Figure
from scripts.benchmarks.fleet.scenarios import SCENARIOS, UNTUNED
from scripts.benchmarks.fleet.simulation import BY_ADDRESS, BY_ENI, OURS

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {OURS: "#0072b2", BY_ENI: "#e69f00", BY_ADDRESS: "#999999"}
# By the figure's name: the panel's title, and the format of a value.
_PANELS = {
    "p99 wait": ("Wait for an address, p99 (s)", "{:,.0f}"),
    "EC2 calls": ("EC2 calls", "{:,.0f}"),
    "idle addresses": ("Idle addresses per node", "{:.1f}"),
}
_GROUPS = {
    "5,000 simulated nodes. Shorter is better": list(SCENARIOS),
    "1,000 simulated nodes, in scenarios that routed-eni was not tuned to": list(UNTUNED),
}
_BAR = 0.27
# Text stays text, and the same figures give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "routed-eni", "font.size": 10}


def draw_fleet(figures: Sequence[Figure], path: Path) -> None:
    values = {figure.name: figure.value for figure in figures}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        picture = matplotlib.figure.Figure(figsize=(10, 8.5), layout="constrained")
        grid = picture.add_gridspec(2, 1, height_ratios=list(map(len, _GROUPS.values())))
        for row, (title, scenarios) in enumerate(_GROUPS.items()):
            part = picture.add_subfigure(grid[row])
            part.suptitle(title)
            panels = part.subplots(1, len(_PANELS), sharey=True, squeeze=False)[0]
            for axes, what in zip(panels, _PANELS, strict=True):
                _draw_panel(axes, what, scenarios, values)
            panels[0].set_yticks(range(len(scenarios)), [name.capitalize() for name in scenarios])
            panels[0].invert_yaxis()
        handles, labels = panels[0].get_legend_handles_labels()
        picture.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
        picture.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, what: str, scenarios: list[str], values: dict[str, float]) -> None:
    title, shown = _PANELS[what]
    for offset, (policy, colour) in enumerate(_COLOURS.items(), -1):
        places = [row + offset * _BAR for row in range(len(scenarios))]
        lengths = [values[f"{scenario}: {what}, {policy}"] for scenario in scenarios]
        label = "routed-eni" if policy == OURS else policy
        bars = axes.barh(places, lengths, _BAR, color=colour, label=label)
        weight = "bold" if policy == OURS else "normal"
        axes.bar_label(bars, fmt=shown, padding=3, fontsize=9, fontweight=weight)
    axes.set_title(title, loc="left", fontsize=11)
    axes.margins(x=0.25)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
