"""Rendering HTML templates. Values are escaped, and no page loads an external resource."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import jinja2

from edgefer.web import charts

DURATION_UNITS_S = {"days": 86_400, "h": 3600, "min": 60}


def format_duration(duration_s: float | None) -> str:
    """Format `duration_s`, rounded down, in the largest unit that gives 2 or more. Return "" for None."""
    if duration_s is None:
        return ""
    for unit, unit_s in DURATION_UNITS_S.items():
        if duration_s >= 2 * unit_s:
            return f"{int(duration_s // unit_s)} {unit}"
    return f"{max(int(duration_s), 0)} s"


def format_time(timestamp: float, time_format: str = "%a %d %b %H:%M") -> str:
    """Format the Unix `timestamp` in the local time zone, with the strftime pattern `time_format`."""
    return datetime.fromtimestamp(timestamp).astimezone().strftime(time_format)


ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("edgefer.web"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
ENVIRONMENT.globals.update(Axis=charts.Axis, get_series_color=charts.get_series_color)
ENVIRONMENT.filters.update(format_value=charts.format_value, format_duration=format_duration, format_time=format_time)


def render_page(template_name: str, **context: Any) -> str:
    """Render templates/`template_name`. Raise `jinja2.UndefinedError` if it reads a variable that `context` lacks."""
    return ENVIRONMENT.get_template(template_name).render(context)
