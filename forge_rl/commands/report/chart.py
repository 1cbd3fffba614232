"""A line chart as SVG, for the page or as a document of its own."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from forge_rl.commands.report.axis import Axis
from forge_rl.commands.report.curve import SHORT, Curve, Point
from forge_rl.commands.report.markup import render

_LETTER = 6.8  # pixels; a generous mean, as the reader's font is unknown
_KEY = 26  # pixels before a name in the legend
_ROW = 18


class _Line(NamedTuple):
    name: str
    place: int
    curve: Curve
    window: int
    raw: list[Point]
    smooth: list[Point]


class _Key(NamedTuple):
    line: _Line
    label: str
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    """A curve's place in `curves` sets its colour, so an empty one keeps the others' colours in place."""

    title: str
    curves: Mapping[str, Curve]
    subtitle: str = ""
    width: int = 400
    height: int = 250  # without the legend

    def document(self) -> str:
        """A whole SVG file, with its own background and styles for the light and the dark scheme."""
        return self._render(standalone=True)

    def inline(self) -> Markup:
        """For a page that includes chart.css."""
        return self._render(standalone=False)

    def _render(self, standalone: bool) -> Markup:
        lines = [_line(name, i, curve) for i, (name, curve) in enumerate(self.curves.items()) if curve]
        points = [point for line in lines for point in line.raw] or [(0, 0)]
        steps = Axis.of_steps(max(step for step, _ in points))
        values = Axis.of_values(min(value for _, value in points), max(value for _, value in points))
        left = round(22 + max(map(_width, values.ticks.values())))
        right = self.width - round(max(16, 4 + max(map(_width, steps.ticks.values())) / 2))
        top, bottom = 58 if self.subtitle else 42, self.height - 42
        legend = self._legend(lines) if len(self.curves) > 1 else []
        return render(
            "chart.svg",
            chart=self,
            standalone=standalone,
            height=legend[-1].y + _ROW if legend else self.height,
            frame={"left": left, "right": right, "top": top, "bottom": bottom},
            x=lambda step: round(left + steps.share(step) * (right - left), 1),
            y=lambda value: round(bottom - values.share(value) * (bottom - top), 1),
            steps=steps,
            values=values,
            lines=lines,
            legend=legend,
            note=_note(lines, nulls=sum(curve.nulls for curve in self.curves.values())),
            short=SHORT,
            fit=lambda text, size=1.0: _fitted(text, (self.width - 28) / size),
        )

    def _legend(self, lines: list[_Line]) -> list[_Key]:
        keys, x, y = [], 14.0, self.height + 10
        for line in lines:
            label = _fitted(line.name, self.width - 28 - _KEY)
            if x > 14 and x + _KEY + _width(label) > self.width - 14:
                x, y = 14, y + _ROW
            keys.append(_Key(line, label, round(x, 1), y))
            x += _KEY + _width(label) + 14
        return keys


def _line(name: str, place: int, curve: Curve) -> _Line:
    window = curve.window()
    return _Line(name, place, curve, window, curve.thinned(), curve.smoothed(window) if window > 1 else [])


def _note(lines: list[_Line], nulls: int) -> str:
    notes = []
    if windows := sorted({line.window for line in lines} - {1}):
        span = f"{windows[0]:,} to {windows[-1]:,}" if len(windows) > 1 else f"{windows[0]:,}"
        notes.append(f"smoothed over {span} points")
    if nulls:
        notes.append(f"{nulls:,} not finite")
    return ", ".join(notes)


def _width(text: str) -> float:
    return _LETTER * sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _fitted(text: str, pixels: float) -> str:
    """SVG does not wrap. Names differ at either end, so the middle goes."""
    if _width(text) <= pixels:
        return text
    half = max(1, int(len(text) * pixels / _width(text)) // 2 - 1)
    return f"{text[:half]}…{text[-half:]}"
