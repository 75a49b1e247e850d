"""A benchmark's figures as an SVG: contenders side by side, and each figure against its target."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from scripts.benchmarks.figures import Figure

_ROW, _LABELS, _BARS, _MARGIN = 18, 470, 300, 12
_OURS, _OTHER, _MISSED = "#1f6feb", "#9aa4af", "#d1242f"
_STATISTICS = ("median", "99th")
# A bar that is further past its target than this is cut off, so that the others stay legible.
_LONGEST = 3.0


class _Bar(NamedTuple):
    label: str
    length: float
    colour: str
    note: str


class _Panel(NamedTuple):
    title: str
    bars: list[_Bar]
    line: float | None = None


def svg(figures: Sequence[Figure]) -> str:
    rows, y = [], _MARGIN
    for panel in (*_comparisons(figures), _targets(figures)):
        if not panel.bars:
            continue
        rows.append(_text(_MARGIN, y + 13, panel.title, 'font-weight="bold"'))
        top = y = y + _ROW
        scale = _BARS / (max(panel.line or 0, *(bar.length for bar in panel.bars)) or 1)
        for bar in panel.bars:
            width = max(bar.length * scale, 1)
            rows += [
                _text(_LABELS - 6, y + 13, bar.label, 'text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y + 3}" width="{width:.0f}" height="12" '
                f'fill="{bar.colour}"/>',
                _text(_LABELS + _BARS + 6, y + 13, bar.note),
            ]
            y += _ROW
        if panel.line:
            x = _LABELS + panel.line * scale
            rows.append(f'<path d="M{x:.0f} {top}V{y}" stroke="black" stroke-dasharray="3"/>')
        y += _ROW // 2
    size = f'width="{_LABELS + _BARS + 110}" height="{y + _MARGIN}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
            'font-size="12">',
            f'<rect {size} fill="white"/>',
            *rows,
            "</svg>\n",
        ]
    )


def _comparisons(figures: Sequence[Figure]) -> Iterator[_Panel]:
    """Figures are compared if they are named "what, contender", perhaps with ", median" after."""
    groups: dict[tuple[str, str], list[tuple[str, Figure]]] = {}
    for figure in figures:
        parts = figure.name.split(", ")
        statistic = [parts.pop()] if parts[-1] in _STATISTICS else []
        if len(parts) > 1 and not figure.target:
            title = ", ".join(parts[:-1] + statistic)
            groups.setdefault((title, figure.unit), []).append((parts[-1], figure))
    for (title, _), members in groups.items():
        if len(members) > 1:
            bars = [
                _Bar(label, figure.value, _OTHER if number else _OURS, figure.shown)
                for number, (label, figure) in enumerate(members)
            ]
            yield _Panel(title, bars)


def _targets(figures: Sequence[Figure]) -> _Panel:
    bars = []
    for figure in figures:
        bound = figure.at_most or figure.at_least
        if bound or figure.met is False:
            share = figure.value / bound if bound else _LONGEST
            colour, note = (_OURS, "met") if figure.met else (_MISSED, "missed")
            label = f"{figure.name} ({figure.target})"
            bars.append(_Bar(label, min(share, _LONGEST), colour, note))
    return _Panel("Against the target, which is the dashed line", bars, 1)


def _text(x: int, y: int, text: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" {more}>{escape(text)}</text>'
