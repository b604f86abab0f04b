"""The final report of a run."""

from __future__ import annotations

import json
import sys
from typing import Any, Sequence

from edgefer import __version__
from edgefer.errors import EdgeferError
from edgefer.pipeline.config import OutputConfig
from edgefer.pipeline.jobs import Job
from edgefer.pipeline.sinks.tables import STANDARD_OUTPUT
from edgefer.pipeline.statistics import Statistics
from edgefer.telemetry.power import PowerMeter
from edgefer.utils.stdio import escape_control_characters
from edgefer.utils.system_info import get_board_name

FORMAT_VERSION = 1
MIN_PRINTED_LAG_S = 0.5  # A smaller lag is network jitter.


def summarize_jobs(jobs: Sequence[Job], statistics: Statistics) -> dict[str, Any]:
    """Return the report's per-source keys for `jobs`, whose totals are `statistics`."""
    return {
        "source": ", ".join(job.name for job in jobs),
        **statistics.get_summary(),
        "dropped_frames": sum(job.reader.dropped for job in jobs),
        "dropped_backlogs": sum(job.reader.source.backlog_drop_count for job in jobs),
    }


def get_outcome(jobs: Sequence[Job], error: Exception | None) -> str:
    """Return the report's `ended` value. A closed pipe stops a run, and is not a failure."""
    if isinstance(error, EdgeferError):
        return "failed"
    if error is None and all(job.outcome == "complete" for job in jobs):
        return "complete"
    return "stopped"


def build_report(
    jobs: Sequence[Job], power_meter: PowerMeter, started_at: float, error: Exception | None
) -> dict[str, Any]:
    """Return the totals of `jobs`, at least one of which must have a frame. Several also get a `sources` list.

    `started_at` is the `time.perf_counter` value from which `startup_s` counts. `error` is what ended the run, if any.
    """
    statistics = Statistics.merge([job.statistics for job in jobs])
    outcome = get_outcome(jobs, error)
    power_w = power_meter.mean_w
    report = {
        "format_version": FORMAT_VERSION,
        "edgefer": __version__,
        "board": get_board_name(),
        "models": [network.get_summary() for network in jobs[0].analyzer.networks],
        "startup_s": round(statistics.first_result_at - started_at, 3),
        **summarize_jobs(jobs, statistics),
        "power_w": None if power_w is None else round(power_w, 3),
        "power_note": power_meter.note,
        "ended": outcome,
        "error": str(error) if outcome == "failed" else None,
    }
    if len(jobs) > 1:
        report["sources"] = [
            {**summarize_jobs([job], job.statistics), "ended": job.outcome, "error": job.error} for job in jobs
        ]
    return report


def format_values(values: dict[str, float], format_spec: str) -> str:
    """Return `values` as "name value, name value"."""
    return ", ".join(f"{name} {value:{format_spec}}" for name, value in values.items())


def format_power(power_w: float | None, note: str) -> str:
    """Return the mean power and what it covers, or the reason that it is unknown."""
    return f"unknown: {note}" if power_w is None else f"{power_w:.2f} W for {note}"


def format_report(report: dict[str, Any]) -> str:
    """Return `report` as lines for a terminal."""
    latency_ms = {name: report["latency_ms"][name] for name in ("p50", "p95", "p99")}
    classifier = report["models"][0]
    lines = {
        "Source": f"{report['source']} ({report['ended']})",
        "Model": f"{classifier['name']}, {classifier['precision']} on {classifier['backend']}",
        "Frames": f"{report['frames']} at {report['fps']:.1f} FPS, {report['dropped_frames']} dropped; "
        f"first result after {report['startup_s']:.2f} s",
        "Latency": f"{format_values(latency_ms, '.2f')} ms from capture to result",
        "Lag": f"{format_values(report['lag_s'], '.2f')} s behind the stream's timestamps; "
        f"{report['dropped_backlogs']} backlogs dropped",
        "Stages": f"{format_values(report['stage_ms'], '.2f')} ms a frame",
        "Power": format_power(report["power_w"], report["power_note"]),
        "Faces": format_values(report["labels"], "d") or "none",
    }
    if report["lag_s"]["max"] < MIN_PRINTED_LAG_S:
        del lines["Lag"]
    return "\n".join(escape_control_characters(f"{title:8} {text}") for title, text in lines.items())


def write_report(report: dict[str, Any], outputs: OutputConfig) -> None:
    """Write `report` as JSON to each of `outputs.reports`."""
    for path in outputs.reports:
        if path != STANDARD_OUTPUT:
            path.write_text(json.dumps(report, indent=2) + "\n")
    if STANDARD_OUTPUT in outputs.reports:  # Last, so that a closed pipe does not prevent the files.
        print(json.dumps(report))


def print_report(report: dict[str, Any], outputs: OutputConfig) -> None:
    """Print `report` as text: on stdout, or on stderr if one of `outputs` may be stdout."""
    paths = (*outputs.tables, *outputs.reports)
    may_use_stdout = any(path == STANDARD_OUTPUT or not path.is_file() for path in paths)
    print(format_report(report), file=sys.stderr if may_use_stdout else sys.stdout, flush=True)
