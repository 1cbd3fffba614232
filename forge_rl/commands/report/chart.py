"""A line chart, which matplotlib draws as SVG.

The drawing holds only numbers. Titles and names are HTML beside it, where they wrap and stay text.
"""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from markupsafe import Markup

from forge_rl.commands.report.curve import SHORT, SLICES, Curve, Point, mean_and_range
from forge_rl.commands.report.markup import COLOURS, DASHES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each colour is drawn as a stand-in, which then becomes the page's variable for its light or dark scheme.
_VARIABLES = [*(f"c{n}" for n in range(COLOURS)), "muted", "grid"]
_STAND_INS = {name: f"#0000{n + 1:02x}" for n, name in enumerate(_VARIABLES)}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "forge-rl",
    "font.size": 8.5,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), _STAND_INS["muted"]),
    **dict.fromkeys(("grid.color", "axes.edgecolor"), _STAND_INS["grid"]),
}


@dataclass(frozen=True)
class Chart:
    """A name has one curve for each seed. Its place sets its colour, even if its curves are empty."""

    title: str
    curves: Mapping[str, Sequence[Curve]]
    subtitle: str = ""

    @property
    def legend(self) -> dict[str, int]:
        """The names that are drawn, with their places."""
        named = enumerate(self.curves.items())
        return {name: place for place, (name, seeds) in named if any(seeds) and len(self.curves) > 1}

    @property
    def note(self) -> str:
        notes, lines = [], [mean_and_range(seeds)[0] for seeds in self.curves.values()]
        if windows := sorted({line.window() for line in lines} - {1}):
            span = f"{windows[0]:,} to {windows[-1]:,}" if len(windows) > 1 else f"{windows[0]:,}"
            notes.append(f"smoothed over {span} points")
        if nulls := sum(curve.nulls for seeds in self.curves.values() for curve in seeds):
            notes.append(f"{nulls:,} not finite")
        return ", ".join(notes)

    def svg(self) -> Markup:
        from matplotlib import style
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        with style.context(["default", _STYLE]):
            figure, text = Figure(figsize=(4.2, 2.3)), io.StringIO()
            axes = figure.add_axes((0.135, 0.18, 0.825, 0.74), xlabel="step")
            for place, seeds in enumerate(self.curves.values()):
                _draw(axes, seeds, place)
            axes.set_xlim(0, max(1, axes.dataLim.x1))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
        svg = text.getvalue()
        svg = re.sub(r'(?s)<style.*?</style>|(?<=<g) id="\w+"', "", svg[svg.index("<svg") :])
        for name, stand_in in _STAND_INS.items():
            svg = svg.replace(f": {stand_in}", f": var(--{name})")
        return Markup(re.sub(r"(\.\d\d)\d+(?=[^<>]*>)|\s*\n\s*", lambda found: found[1] or " ", svg))


def _draw(axes: "Axes", seeds: Sequence[Curve], place: int) -> None:
    mean, lowest, highest = mean_and_range(seeds)
    if not mean:
        return
    colour, window = _STAND_INS[f"c{place % COLOURS}"], mean.window()

    def points(curve: Curve) -> list[Point]:
        return curve.smoothed(window) if window > 1 or len(curve) > 2 * SLICES else list(curve.points())

    if len(seeds) > 1:
        (steps, low), (_, high) = (zip(*points(curve), strict=True) for curve in (lowest, highest))
        axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
    elif window > 1:
        axes.plot(*zip(*mean.thinned(), strict=True), color=colour, alpha=0.22, linewidth=0.7)
    axes.plot(
        *zip(*(points(mean) if window > 1 else mean.thinned()), strict=True),
        color=colour,
        linestyle=DASHES[place // COLOURS % len(DASHES)],
        marker="o" if len(mean) <= SHORT else "",
        markersize=2.5,
        clip_on=False,
    )
