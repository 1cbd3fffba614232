"""The templates. Every text that passes through them is escaped and made literal."""

import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forge_rl.system.text import literal

NOTHING = "\N{EN DASH}"
COLOURS, DASHES = 7, ("solid", "dashed", "dotted")  # as chart.css has them


def render(template: str, **values: Any) -> Markup:
    return Markup(_ENVIRONMENT.get_template(template).render(values))


def figure(value: float | None) -> str:
    """Three significant digits, or a whole number."""
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    units = ((7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (-math.inf, 1e-3, "ms"))
    return next(f"{figure(seconds / size)} {unit}" for least, size, unit in units if seconds >= least)


def _pen(place: int) -> str:
    return f"colour{place % COLOURS} {DASHES[place // COLOURS % len(DASHES)]}"


def _finalize(value: Any) -> Any:
    return value if isinstance(value, Markup) else literal(str(value))


_ENVIRONMENT = Environment(
    loader=PackageLoader("forge_rl.commands.report"),
    autoescape=True,
    finalize=_finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"figure": figure, "duration": duration, "pen": _pen}
_ENVIRONMENT.globals["nothing"] = NOTHING
