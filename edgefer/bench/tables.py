"""Benchmark results as tables and notes, for both the terminal and the HTML report."""

from __future__ import annotations

from edgefer.bench.results import Results, Run
from edgefer.errors import InputError
from edgefer.web.charts import format_value


def format_speed_cells(run: Run) -> dict[str, str]:
    """Return the throughput and latency of `run`, by column heading."""
    return {
        "FPS": f"{run.fps:,.1f}",
        "spread": f"{run.spread:.0%}",
        **{f"{name} ms": f"{run.latency_ms[name]:.2f}" for name in ("p50", "p95", "p99", "max")},
        ">33 ms": f"{run.share_over_33_ms:.1%}",
        "drops": str(run.dropped_frames),
        "faces": f"{run.faces_per_frame:g}",
    }


def format_cost_cells(run: Run) -> dict[str, str]:
    """Return the resource usage of `run`, by column heading."""
    return {
        "start s": f"{run.startup_s:.2f}",
        "CPU": f"{run.cpu_percent:.0f}%",
        "MB": f"{run.peak_memory_mb:.0f}",
        "idle W": format_value(run.idle_w, ".2f"),
        "W": format_value(run.power_w, ".2f"),
        "mJ/frame": format_value(run.millijoules_per_frame, ".1f"),
        "°C": format_value(run.temperature_c, ".0f"),
        "throttled": {None: "n/a", True: "yes", False: "no"}[run.throttled],
    }


def format_stage_cells(run: Run) -> dict[str, str]:
    """Return the mean time of each stage of `run`, by column heading."""
    return {f"{stage} ms": f"{run.stage_ms[stage]:.3f}" for stage in ("capture", "locate", "classify")}


def build_tables(results: Results) -> dict[str, list[list[str]]]:
    """Return the rows of each table by its title. The first row is the header."""
    formatters = {"Speed": format_speed_cells, "Cost": format_cost_cells, "Stages": format_stage_cells}
    tables = {}
    for title, format_cells in formatters.items():
        header = [title, *format_cells(results.runs[0])]
        rows = [[run.case.title, *format_cells(run).values()] for run in results.runs]
        tables[title] = [header, *rows]
    return tables


def build_notes(results: Results) -> list[str]:
    """Return each distinct note on power, and the error of each skipped engine."""
    power_notes = [
        f"Power covers {run.power_note}." if run.power_w else f"Power is unknown: {run.power_note}."
        for run in results.runs
    ]
    skip_notes = [f"Skipped {name}: {message}" for name, message in results.skipped.items()]
    return [*dict.fromkeys(power_notes), *skip_notes]


def format_change(old: float | None, new: float | None, format_spec: str) -> str:
    """Return both values, and their relative change if both are known and non-zero."""
    text = f"{format_value(old, format_spec)} to {format_value(new, format_spec)}"
    return f"{text} ({new / old - 1:+.0%})" if old and new else text


def build_comparison_table(before: Results, after: Results) -> list[list[str]]:
    """Return a header, and a row for each case that is in both results. Raise `InputError` if there is none."""
    old_run_by_case = {run.case: run for run in before.runs}
    rows = [
        [
            new.case.title + ("" if old.models == new.models else " (different weights)"),
            format_change(old.fps, new.fps, ",.1f"),
            format_change(old.latency_ms["p99"], new.latency_ms["p99"], ".2f"),
            format_change(old.power_w, new.power_w, ".2f"),
            format_change(old.peak_memory_mb, new.peak_memory_mb, ".0f"),
        ]
        for new in after.runs
        if (old := old_run_by_case.get(new.case))
    ]
    if not rows:
        raise InputError("The two files have no case in common. Run both with the same engines, scenes and rates.")
    return [["Case", "FPS", "p99 ms", "W", "MB"], *rows]
