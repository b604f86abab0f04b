"""Scheduling the checker for each track. It costs three times as much as the follower, so it skips most frames."""

from __future__ import annotations

from edgefer.kernels import Image
from edgefer.vision.occlusion import OcclusionChecker
from edgefer.vision.tracker import Track, Tracker

ROUTINE_INTERVAL_S = 0.6
UNSIGNALLED_INTERVAL_S = 0.2  # With a follower that has no occlusion scores, and after a rejection.
MIN_INTERVAL_S = 0.06
SIGNAL_CHANGE = 0.2  # A change this large in the sum of the follower's occlusion scores triggers a check.
MAX_REJECTIONS = 3  # Consecutive rejections that end a track.


def check_tracks(checker: OcclusionChecker, tracker: Tracker, image: Image, time_s: float) -> list[Track]:
    """Update the occlusion of the tracks that are due, drop those that are not faces, and return the rest."""
    for track in tracker.tracks:
        state = track.check
        signal = sum(track.detection.named_scores)
        if state.checked_s <= time_s < state.due_s and (
            -SIGNAL_CHANGE < signal - state.signal < SIGNAL_CHANGE or time_s - state.checked_s < MIN_INTERVAL_S
        ):
            continue
        state.occlusion = checker.check_face(image, track.detection, state.occlusion)
        state.rejection_count = state.rejection_count + 1 if state.occlusion.is_rejected else 0
        is_routine = track.detection.named_scores and not state.rejection_count
        state.due_s = time_s + (ROUTINE_INTERVAL_S if is_routine else UNSIGNALLED_INTERVAL_S)
        state.checked_s = time_s
        state.signal = signal
        if state.rejection_count >= MAX_REJECTIONS:
            tracker.drop_track(track.id)
    return tracker.tracks
