"""The benchmark's HTML report."""

from __future__ import annotations

from typing import NamedTuple

from edgefer.bench.results import Results, Run
from edgefer.bench.tables import build_notes, build_tables
from edgefer.web.rendering import render_page

CITATIONS = (
    "TriViT-Lite's paper reports 15 FPS on a Jetson AGX Xavier.",
    "RERS-FoG's paper reports 28.1 FPS at 5.1 W on a Raspberry Pi 5 with a Coral.",
)
WINDOW_FIELD_BY_HEADING = {"FPS": "fps", "Watts": "watts", "Temperature, °C": "temperature_c"}


class BarChart(NamedTuple):
    """A case title and a value for each bar, and the format specification of the values."""

    rows: list[tuple[str, float | None]]
    format_spec: str


def build_time_series(runs: list[Run], field: str) -> dict[str, list[tuple[float, float]]]:
    """Return the end time and `field` of each window, by case title. Unknown values are omitted."""
    series = {}
    for run in runs:
        if points := [(window.end_s, value) for window in run.windows if (value := getattr(window, field))]:
            series[run.case.title] = points
    return series


def render_report(results: Results) -> str:
    """Return `results` as a self-contained HTML page."""
    runs = results.runs
    unthrottled_runs = [run for run in runs if not run.case.rate]
    bars = {
        "Frames per second": BarChart(rows=[(run.case.title, run.fps) for run in unthrottled_runs], format_spec=",.0f"),
        "Capture to result, p99 in ms": BarChart(
            rows=[(run.case.title, run.latency_ms["p99"]) for run in runs], format_spec=".2f"
        ),
        "Millijoules per frame": BarChart(
            rows=[(run.case.title, run.millijoules_per_frame) for run in runs if run.power_w], format_spec=".1f"
        ),
    }
    curves = {
        heading: build_time_series(unthrottled_runs or runs, field)
        for heading, field in WINDOW_FIELD_BY_HEADING.items()
    }
    return render_page(
        "bench.html",
        results=results,
        notes=build_notes(results),
        bars=bars,
        curves=curves,
        tables=build_tables(results),
        citations=CITATIONS,
    )
