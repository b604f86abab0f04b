"""The monitor of one camera: a sink that turns results into alerts, a status and summaries."""

from __future__ import annotations

import threading
import time
import uuid
from typing import Callable, Iterable, NamedTuple

from edgefer.capture.base import Frame
from edgefer.kernels import Image
from edgefer.messaging.schema import FULL_FRAME, MAX_TEXT_LENGTH, SCHEMA, Alert, CameraStatus, Context, Summary
from edgefer.service import clock
from edgefer.service.alerts.condition import Cause
from edgefer.service.alerts.observer import Observer
from edgefer.service.alerts.people import contains_centre, get_relative_box
from edgefer.service.alerts.policy import CAMERA_DOWN, FACE_LOST, UNWATCHED, AlertKey, Policy, Transition
from edgefer.service.alerts.text import describe_face_alert, format_duration
from edgefer.service.config import Thresholds
from edgefer.service.open_alerts import NO_LONGER_WATCHED, OpenAlerts
from edgefer.service.stream_timing import MAX_LAG_S, StreamTiming
from edgefer.service.summary import SummaryTotals, YawnCounter
from edgefer.vision.face import Face

VIEWING_STATES = ("watching", "uncertain", "no_face")


class MonitoredFrame(NamedTuple):
    """One frame's result, with the face that the monitor identified as the patient's."""

    frame: Frame
    faces: list[Face]
    patient: Face | None


class Monitor:
    """The camera's thread calls `write`, and the service's thread calls `tick`. One lock guards all state.

    `publish_alert` and `on_frame` are called under that lock, on either thread, so they must not block.
    """

    def __init__(
        self, robot: str, context: Context, thresholds: Thresholds, publish_alert: Callable[[Alert], None]
    ) -> None:
        self.robot = robot
        self.camera = context.camera or ""
        self.context = context
        self.policy = Policy(thresholds)
        self.observer = Observer(thresholds)
        self.open_alerts = OpenAlerts(robot, self.camera, publish_alert)
        # It gets each frame, and None when a pause or the end of the video requires the last one to be released.
        self.on_frame: Callable[[MonitoredFrame | None], None] | None = None
        self.quiet_hours = False
        self.is_closed = False
        self.source_error = ""
        self.frame_count = 0
        self.time_s = 0.0  # The last frame's own time.
        self.label: str | None = None
        self.ticked_at = time.monotonic()
        self.timing = StreamTiming(self.ticked_at)
        self.totals = SummaryTotals()
        self.yawns = YawnCounter()
        self.unwatched_since = self.ticked_at
        self.driving_since_s: float | None = None  # A frame's time, since a file plays faster than the clock.
        self.lock = threading.Lock()

    @property
    def patient(self) -> Face | None:
        """The patient's face in the last frame."""
        return self.observer.patient

    @property
    def frame_timeout_s(self) -> float:
        """The time without a frame after which the camera is down."""
        with self.lock:
            return self.timing.get_timeout_s(bool(self.source_error))

    @property
    def state(self) -> str:
        """The state for the status. Unless the camera has failed, an open alert about the patient overrides it."""
        if self.context.paused:
            return "paused"
        view_state = self.policy.view_state
        if view_state not in VIEWING_STATES:
            return view_state
        return next((key.kind for key in self.policy.raised_keys if key.face != "other"), view_state)

    @property
    def detail(self) -> str:
        """Why the camera is down or blind, or an empty string."""
        if self.policy.view_state == "camera_down":
            return self.source_error or ("The video has ended." if self.is_closed else "No frame has been analysed.")
        blindness = self.observer.camera_health.blindness
        return f"The image is {blindness.cause}." if blindness else ""

    def restore_open_alerts(self, alerts: Iterable[Alert]) -> None:
        """Continue the alerts that an earlier process left open, or clear those that no longer apply."""
        with self.lock:
            for alert in alerts:
                key = AlertKey(alert.kind)
                if key not in self.policy.conditions:
                    key = AlertKey(alert.kind, alert.face or "patient")
                is_bed_watched = alert.bed == (self.context.bed or "") and not self.is_unwatched
                if key not in self.policy.conditions or self.policy.conditions[key].is_raised:
                    self.open_alerts.publish_clearing(alert, "replaced")
                elif key.face and not is_bed_watched:
                    self.open_alerts.publish_clearing(alert, NO_LONGER_WATCHED)
                else:
                    self.open_alerts.restore_alert(key, alert)
                    self.policy.conditions[key].set_raised()
                    # Otherwise a calm face elsewhere in the room would become the patient, and clear the alert.
                    box = alert.box if key.face == "patient" else None
                    if box and contains_centre(self.context.region or FULL_FRAME, box):
                        self.observer.reset_patient(box)

    def write(self, frame: Frame, faces: list[Face]) -> None:
        """Process the result of one frame."""
        with self.lock:
            if self.context.paused:
                return
            self.frame_count += 1
            self.totals.frame_count += 1
            self.time_s = frame.time_s
            self.source_error = ""
            self.timing.add_frame(time.monotonic(), frame.lag_s)
            self.observer.identifier.is_face_lost = self.policy.conditions[FACE_LOST].is_raised
            observation = self.observer.observe_frame(frame.image, faces, frame.time_s, self.context, self.quiet_hours)
            transitions = self.policy.update(observation)
            if self.context.driving:
                if self.driving_since_s is None:
                    self.driving_since_s = frame.time_s
                transitions += self.policy.report_unwatched(self.get_unwatched_s(time.monotonic()))
            patient = self.observer.patient
            if patient and observation.blind_s is None:
                self.label = patient.label
                self.totals.add_face(patient)
                self.yawns.add_face(patient, frame.time_s)
            self.publish_transitions(transitions, frame.image)
            if self.on_frame:
                self.on_frame(MonitoredFrame(frame=frame, faces=faces, patient=patient))

    def set_source_error(self, message: str) -> None:
        """Record why the camera delivers no frames. The next frame resets it."""
        with self.lock:
            self.source_error = message

    def tick(self, context: Context, quiet_hours: bool) -> None:
        """Apply `context`, and raise the alerts that depend on the clock and not on frames."""
        with self.lock:
            now = time.monotonic()
            label = self.label if self.policy.view_state == "watching" else None
            self.totals.add_time(now - self.ticked_at, self.state, label)
            self.ticked_at = now
            self.quiet_hours = quiet_hours
            if context != self.context:
                self.apply_context(context, now)
            self.publish_transitions(self.policy.report_unwatched(self.get_unwatched_s(now)))
            timeout_s = self.timing.get_timeout_s(bool(self.source_error))
            if context.paused or now - self.timing.waiting_since < timeout_s:
                return
            self.observer.patient = None
            if self.is_closed:
                self.policy.view_state = "camera_down"
            else:
                self.publish_transitions(self.policy.report_camera_down())

    @property
    def is_unwatched(self) -> bool:
        """Whether the context keeps the camera from watching the bed."""
        return bool(self.context.paused or self.context.driving)

    def get_unwatched_s(self, now: float) -> float | None:
        """Return how long the bed has been unwatched, or None if it is watched."""
        if not self.is_unwatched:
            return None
        driving_s = 0.0 if self.driving_since_s is None else self.time_s - self.driving_since_s
        return max(now - self.unwatched_since, driving_s)

    def apply_context(self, context: Context, now: float) -> None:
        """Change to `context`, and end the alerts of a patient who is no longer watched."""
        previous = self.context
        if not self.is_unwatched:
            self.unwatched_since = now
            self.driving_since_s = None
        self.context = context
        has_moved = (context.bed, bool(context.driving)) != (previous.bed, bool(previous.driving))
        rest_box = self.observer.identifier.rest_box
        excludes_patient = rest_box and not contains_centre(context.region or FULL_FRAME, rest_box)
        if has_moved or (context.region != previous.region and excludes_patient):
            self.observer.reset_patient()
        if bool(context.paused) != bool(previous.paused):
            self.observer.discard_images()
            if self.on_frame:
                self.on_frame(None)
            self.timing = StreamTiming(now)
            self.source_error = ""
        elif not has_moved:
            return
        for transition in self.policy.reset_patient():
            self.open_alerts.clear_alert(transition.key, NO_LONGER_WATCHED)

    def publish_transitions(self, transitions: list[Transition], image: Image | None = None) -> None:
        """Publish an alert message for each of `transitions`. `image` is the frame that caused them, if any."""
        for key, cause in transitions:
            if cause is None:
                self.open_alerts.clear_alert(key, "ended")
            else:
                self.raise_alert(key, cause, image)

    def describe_alert(self, key: AlertKey, cause: Cause) -> str:
        """Return the sentence that follows the title in an alert's text."""
        if key.face:
            return describe_face_alert(key, cause)
        if key == UNWATCHED:
            reason = "paused" if self.context.paused else "driving"
            return f"The bed is unwatched: {reason} for {format_duration(cause.duration_s)}."
        return self.detail

    def raise_alert(self, key: AlertKey, cause: Cause, image: Image | None) -> None:
        """Open and publish the alert of `key`."""
        box = self.observer.identifier.rest_box if key.face == "patient" else None
        if cause.face and image:
            box = get_relative_box(cause.face, image)
        if key == CAMERA_DOWN:
            cause = cause._replace(duration_s=time.monotonic() - self.timing.waiting_since)
        self.open_alerts.raise_alert(key, cause, self.context.bed or "", self.describe_alert(key, cause), box)

    def get_status(self, fps: float) -> CameraStatus:
        """Return this camera's part of the status message."""
        with self.lock:
            lags_s = self.timing.get_recent_lags_s(time.monotonic())
            return CameraStatus(
                camera=self.camera,
                bed=self.context.bed or "",
                state=self.state,
                alerts=list(dict.fromkeys(key.kind for key in self.policy.raised_keys)),
                fps=round(fps, 1),
                detail=self.detail[:MAX_TEXT_LENGTH],
                lag_s=round(max(lags_s), 1) if lags_s else None,
            )

    def get_errors(self) -> list[str]:
        """Return the camera's current errors. A text does not change while its error lasts."""
        with self.lock:
            errors = [f"{self.camera}: waiting. {self.source_error}"] if self.source_error else []
            if self.timing.has_sustained_lag(time.monotonic()):
                errors.append(
                    f"{self.camera}: the stream lags more than {MAX_LAG_S:g} s behind its timestamps, so alerts are "
                    "late. Check the network, or lower the stream's resolution or frame rate."
                )
            return [error[:MAX_TEXT_LENGTH] for error in errors]

    def flush_summary(self, power_w: float | None, temperature_c: float | None) -> Summary | None:
        """Return the summary of the time since the last call, or None if that is under a second."""
        with self.lock:
            totals = self.totals
            self.totals = SummaryTotals()
            yawn_count = self.yawns.pop_count()
            bed = self.context.bed or ""
        total_s = sum(totals.state_seconds.values())
        if total_s < 1:
            return None
        has_pain_score = totals.pain_frame_count > 0
        return Summary(
            schema=SCHEMA,
            robot=self.robot,
            id=uuid.uuid4().hex,
            camera=self.camera,
            bed=bed,
            at=clock.get_utc_now(),
            seconds={state: round(seconds, 1) for state, seconds in totals.state_seconds.items()},
            labels={label: round(seconds, 1) for label, seconds in totals.label_seconds.items()},
            fps=round(totals.frame_count / total_s, 1),
            power_w=power_w,
            temperature_c=temperature_c,
            pain_expression_mean=round(totals.pain_sum / totals.pain_frame_count, 2) if has_pain_score else None,
            pain_expression_peak=round(totals.pain_peak, 2) if has_pain_score else None,
            yawn_count=yawn_count,
        )

    def close(self) -> None:
        """Record that the video has ended. An open alert stays open: stopping is not a recovery."""
        with self.lock:
            self.is_closed = True
            if self.on_frame:
                self.on_frame(None)
