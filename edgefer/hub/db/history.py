"""Queries for the history page and its CSV export. Days are in the hub's local time zone."""

from __future__ import annotations

import csv
import io
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, Iterator, NamedTuple, Sequence

import sqlalchemy as sa

from edgefer.hub.db.dashboard import get_natural_sort_key
from edgefer.hub.db.schema import alerts, beds, summaries
from edgefer.messaging.schema import PATIENT_KINDS
from edgefer.pipeline.sinks.tables import escape_spreadsheet_cell

DAY_START = time(12)  # Noon, so that no night spans two days.
MAX_LISTED_ALERTS = 300
MAX_LISTED_LABELS = 12
MAX_MERGED_GAP_S = 5
MIN_POINT_SPACING_H = 1 / 6
PAIN_METRIC = "Peak pain expression"
METRIC_COLUMNS = {PAIN_METRIC: "pain_expression_peak", "FPS": "fps", "Watts": "power_w", "°C": "temperature_c"}
BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to detect UTF-8.
CSV_BATCH_SIZE = 1000
CSV_COLUMNS = (
    "raised_at",
    "bed",
    "robot",
    "camera",
    "kind",
    "text",
    "cleared_at",
    "acknowledged_at",
    "acknowledged_by",
    "note",
    "escalated_at",
    "clock_synchronised",
    "face",
    "expressions",
    "score",
    "duration_s",
    "last_acknowledged_at",
    "last_acknowledged_by",
)


class Period(NamedTuple):
    """The `day_count` days that start at noon on `first_day`, for one `bed` or, if it is None, for all beds."""

    first_day: date
    day_count: int
    bed: str | None

    @property
    def last_day(self) -> date:
        return self.first_day + timedelta(days=self.day_count - 1)

    @property
    def start(self) -> float:
        return self.get_timestamp(0)

    @property
    def end(self) -> float:
        return self.get_timestamp(24 * self.day_count)

    def get_timestamp(self, hours: int) -> float:
        """Return the Unix time that is `hours` wall-clock hours after the start."""
        return (datetime.combine(self.first_day, DAY_START) + timedelta(hours=hours)).timestamp()

    def build_condition(self, time_column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        """Return the SQL condition that selects this period's rows from the table of `time_column`."""
        condition = (time_column >= self.start) & (time_column < self.end)
        if self.bed is not None:
            condition &= time_column.table.c.bed == self.bed
        return condition


@dataclass
class StateInterval:
    """A time range in which a camera had one state."""

    start: float
    end: float
    state: str


class MetricPoint(NamedTuple):
    """One chart point."""

    hours: float  # Since the start of the day.
    value: float


class Timeline(NamedTuple):
    """One bed's summaries for one day, aggregated for charts."""

    intervals: dict[str, list[StateInterval]]  # By camera.
    label_minutes: list[tuple[str, float]]
    metrics: dict[str, dict[str, list[MetricPoint]]]  # By metric, then by camera.
    yawn_count: int


def get_current_day() -> date:
    """Return the date on which the current noon-to-noon day started."""
    return (datetime.now() - timedelta(hours=DAY_START.hour)).date()


def load_bed_names(connection: sa.Connection) -> list[str]:
    """Return every bed name that has appeared in an alert or summary, in natural order."""
    return sorted(connection.scalars(sa.select(beds.c.name)), key=get_natural_sort_key)


def load_alert_statistics(connection: sa.Connection, period: Period) -> Sequence[Any]:
    """Return one row per alert kind in `period`. A response time runs from `received_at` to `acknowledged_at`."""
    response_s = alerts.c.acknowledged_at - alerts.c.received_at
    query = sa.select(
        alerts.c.kind,
        sa.func.count().label("raised_count"),
        sa.func.count(response_s).label("acknowledged_count"),
        sa.func.avg(response_s).label("mean_response_s"),
        sa.func.max(response_s).label("max_response_s"),
        sa.func.count(alerts.c.escalated_at).label("escalated_count"),
    ).where(period.build_condition(alerts.c.raised_at))
    return connection.execute(query.group_by(alerts.c.kind).order_by(alerts.c.kind)).all()


def _select_alerts(period: Period) -> sa.Select[Any]:
    return sa.select(alerts).where(period.build_condition(alerts.c.raised_at)).order_by(alerts.c.raised_at.desc())


def load_alerts(connection: sa.Connection, period: Period) -> Sequence[Any]:
    """Return the newest `MAX_LISTED_ALERTS` alerts that were raised in `period`."""
    return connection.execute(_select_alerts(period).limit(MAX_LISTED_ALERTS)).all()


def _get_dominant_state(state_seconds: dict[str, float]) -> str:
    """Return a patient alert kind if one was active at all, and otherwise the state that lasted longest."""
    for kind in PATIENT_KINDS:
        if state_seconds.get(kind):
            return kind
    return max(state_seconds, key=state_seconds.__getitem__, default="")


def _add_interval(intervals: list[StateInterval], summary: Any) -> None:
    """Append the interval of `summary`, or extend the last one if it is adjacent and has the same state."""
    state = _get_dominant_state(summary.seconds)
    start = summary.at - sum(summary.seconds.values())
    if intervals and intervals[-1].state == state and start - intervals[-1].end < MAX_MERGED_GAP_S:
        intervals[-1].end = summary.at
    else:
        intervals.append(StateInterval(start=start, end=summary.at, state=state))


def _add_point(points: list[MetricPoint], point: MetricPoint, keeps_peak: bool) -> None:
    """Append `point`, downsampled to `MIN_POINT_SPACING_H`. With `keeps_peak`, a point is its window's maximum."""
    if not points or point.hours - points[-1].hours >= MIN_POINT_SPACING_H:
        points.append(point)
    elif keeps_peak and point.value > points[-1].value:
        points[-1] = points[-1]._replace(value=point.value)


def load_timeline(connection: sa.Connection, period: Period) -> Timeline:
    """Return the timeline of `period.bed` for the last day of `period`."""
    day = period._replace(first_day=period.last_day, day_count=1)
    day_start = day.start
    intervals: dict[str, list[StateInterval]] = {}
    metrics: dict[str, dict[str, list[MetricPoint]]] = {}
    label_seconds: Counter[str] = Counter()
    yawn_count = 0
    query = sa.select(summaries).where(day.build_condition(summaries.c.at)).order_by(summaries.c.at)
    for summary in connection.execute(query):
        camera = f"{summary.robot}, {summary.camera}"
        _add_interval(intervals.setdefault(camera, []), summary)
        label_seconds.update(summary.labels)
        yawn_count += summary.yawn_count or 0
        for metric, column in METRIC_COLUMNS.items():
            if (value := getattr(summary, column)) is not None:
                points = metrics.setdefault(metric, {}).setdefault(camera, [])
                point = MetricPoint(hours=(summary.at - day_start) / 3600, value=max(value, 0))
                _add_point(points, point, keeps_peak=metric == PAIN_METRIC)
    label_minutes = [(label, seconds / 60) for label, seconds in label_seconds.most_common(MAX_LISTED_LABELS)]
    return Timeline(intervals=intervals, label_minutes=label_minutes, metrics=metrics, yawn_count=yawn_count)


def _format_csv_cell(column: str, value: Any) -> Any:
    if value and column.endswith("_at"):
        return datetime.fromtimestamp(value).astimezone().isoformat(" ", "seconds")
    if isinstance(value, dict):
        value = ", ".join(f"{name} {strength:.2f}" for name, strength in value.items())
    return escape_spreadsheet_cell(value) if isinstance(value, str) else value


def generate_csv(database: sa.Engine, period: Period) -> Iterator[str]:
    """Yield a CSV of every alert in `period`, newest first, in chunks of `CSV_BATCH_SIZE` rows."""
    yield BYTE_ORDER_MARK + ",".join(CSV_COLUMNS) + "\r\n"
    query = _select_alerts(period).with_only_columns(*(alerts.c[column] for column in CSV_COLUMNS))
    with database.connect() as connection:
        for rows in connection.execution_options(yield_per=CSV_BATCH_SIZE).execute(query).partitions():
            chunk = io.StringIO()
            csv.writer(chunk).writerows(map(_format_csv_cell, CSV_COLUMNS, row) for row in rows)
            yield chunk.getvalue()
