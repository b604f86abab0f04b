"""Seeded timelines of a patient, visitors, occlusions and camera faults, through the real tracker and monitor.

Only the networks are replaced. `SimulatedDetector` reproduces their errors: it follows the nearest face, misses
covered faces and drops frames.
"""

import functools
import math
import random
from dataclasses import dataclass, field

import cv2
import numpy as np

from edgefer import Image
from edgefer.kernels import Detection
from edgefer.vision.detector import overlaps_any
from edgefer.vision.tracker import Tracker
from support.bedside import CALM, CRYING, YAWNING, MonitorHarness, build_face, get_landmarks

WIDTH = 192
HEIGHT = 64
RATE_WEIGHTS = {0.2: 20, 0.5: 20, 1: 20, 2: 18, 5: 14, 10: 5, 30: 2, 60: 1}
# The delays of docs/service.md. Each also allows one frame interval.
STATE_DELAYS_S = {"absent": 1.0, "dark": 1.0, "covered": 1.0, "outage": 3.0, "frozen": 11.0}
RETURN_DELAY_S = 3.0  # And three frame intervals.
NOISE = np.random.default_rng(0).integers(0, 5, 8 * WIDTH * HEIGHT, np.uint8)
BACKGROUND = cv2.resize(np.random.default_rng(1).integers(90, 160, (8, 24), np.uint8), (WIDTH, HEIGHT))


@functools.lru_cache(4096)
def get_texture(identity, size):
    """Return a face's pixels. Half of their variance is common to all identities, as with real faces."""
    common, individual = (np.random.default_rng(seed).normal(0, 30, (9, 9)) for seed in (0, 1 + identity))
    return cv2.resize((125 + common + individual).clip(0, 245), (size, size)).astype(np.uint8)


@dataclass
class Actor:
    """A face that moves linearly between the (time, x) pairs of `path`, and is gone during `absences`."""

    identity: int
    size: int
    y: int
    path: list
    absences: list = field(default_factory=list)
    depth: int = 0  # Larger is nearer to the camera.

    def get_x(self, time_s):
        for (start_s, start_x), (end_s, end_x) in zip(self.path, self.path[1:]):
            if start_s <= time_s < end_s:
                return start_x + (end_x - start_x) * (time_s - start_s) / (end_s - start_s)
        return self.path[-1][1]

    def add_move(self, start_s, duration_s, x):
        self.path += [(start_s, self.path[-1][1]), (start_s + duration_s, x)]


def is_during(intervals, time_s):
    return any(start_s <= time_s < end_s for start_s, end_s in intervals)


class Timeline:
    """One generated scenario: `episode_count` episodes, between which the patient is in view."""

    def __init__(self, seed, episode_count):
        rng = self.rng = random.Random(seed)
        (self.rate,) = rng.choices(list(RATE_WEIGHTS), list(RATE_WEIGHTS.values()))
        self.is_strobed = self.rate >= 5 and rng.random() < 0.2
        self.miss_probability = rng.choice([0, 0.03]) if self.rate >= 5 else 0
        self.unit_s = max(1, 1 / self.rate)  # Long enough to hold a frame.
        self.faults = {"dark": [], "covered": [], "frozen": [], "outage": []}
        self.yawns = []
        self.crying = []
        identities = rng.sample(range(40), 4)
        self.bed_x = rng.randint(86, 106)
        self.patient = Actor(identities[0], rng.randint(17, 20), 36, [(0, self.bed_x)])
        self.side_x = self.bed_x + rng.choice([-1, 1]) * rng.randint(45, 60)
        self.visitor = Actor(identities[1], rng.randint(16, 22), rng.randint(33, 39), [(0, self.side_x)])
        self.visitor.depth = rng.choice([-1, 1])
        self.actors = [self.patient, self.visitor]
        if rng.random() < 0.5:
            portrait = Actor(identities[2], rng.randint(10, 15), 11, [(0, self.bed_x + rng.randint(-50, 50))], depth=-2)
            self.actors.append(portrait)
        self.stranger_identity = identities[3]
        self.end_s = 2 * self.unit_s
        episodes = [self.add_absence, self.add_crossing, self.add_substitution, self.add_stranger, self.add_fault]
        for _ in range(episode_count):
            rng.choice([*episodes, self.add_expression])(self.end_s)
            self.end_s += RETURN_DELAY_S + 3 / self.rate + 0.5
        self.actors.sort(key=lambda actor: actor.depth)

    def add_absence(self, start_s):
        """The patient is hidden. So, at times, is another face, which then returns first under a new id."""
        self.end_s += self.rng.choice([0.2, 1, 3, 6]) * self.unit_s
        self.patient.absences.append((start_s, self.end_s))
        self.rng.choice(self.actors[1:]).absences.append((start_s, self.rng.uniform(start_s, self.end_s)))

    def add_crossing(self, start_s):
        """The visitor passes in front of or behind the patient, and may stop there."""
        walk_s = self.rng.uniform(0.7, 2) * self.unit_s
        stop_s = self.rng.choice([0, 0, 3]) * self.unit_s
        self.side_x = 2 * self.bed_x - self.side_x
        self.visitor.add_move(start_s, walk_s, self.bed_x)
        self.visitor.add_move(start_s + walk_s + stop_s, walk_s, self.side_x)
        self.end_s += 2 * walk_s + stop_s

    def add_substitution(self, start_s):
        """The patient leaves, and the visitor takes the same position, perhaps out of sight on the way."""
        self.end_s += 9 * self.unit_s
        self.patient.absences.append((start_s, self.end_s))
        self.visitor.add_move(start_s, 2.5 * self.unit_s, self.bed_x)
        self.visitor.add_move(start_s + 7 * self.unit_s, self.unit_s, self.side_x)
        if self.rng.random() < 0.5:
            self.visitor.absences.append((start_s, start_s + 3 * self.unit_s))

    def add_stranger(self, start_s):
        """While the patient is away, someone new crosses the bed and stays beyond it."""
        self.end_s += 9 * self.unit_s
        self.patient.absences.append((start_s, self.end_s))
        self.visitor.absences.append((start_s, self.end_s))
        stranger = Actor(self.stranger_identity, self.patient.size, 36, [(0, 20)], depth=2)
        stranger.absences = [(0, start_s + 2 * self.unit_s), (self.end_s, math.inf)]
        stranger.add_move(start_s + 2 * self.unit_s, 3 * self.unit_s, self.bed_x + 50)
        self.actors.append(stranger)

    def add_fault(self, start_s):
        fault = self.rng.choice(list(self.faults))
        self.end_s += self.rng.choice([2, 18 if fault == "frozen" else 8]) + 2 / self.rate
        self.faults[fault].append((start_s, self.end_s))

    def add_expression(self, start_s):
        self.end_s += 6 + 2 / self.rate
        self.rng.choice([self.yawns, self.crying]).append((start_s, self.end_s))

    def get_fault(self, time_s):
        return next((fault for fault, intervals in self.faults.items() if is_during(intervals, time_s)), None)

    def render_scene(self, time_s):
        """Return the pixels, and the x of each actor whose face is uncovered."""
        pixels = BACKGROUND.copy()
        uncovered = []
        for actor in self.actors:
            if not is_during(actor.absences, time_s):
                x = round(actor.get_x(time_s))
                left = x - actor.size // 2
                top = actor.y - actor.size // 2
                pixels[top : top + actor.size, left : left + actor.size] = get_texture(actor.identity, actor.size)
                uncovered = [
                    (other, other_x)
                    for other, other_x in uncovered
                    if math.hypot(x - other_x, actor.y - other.y) > 0.7 * actor.size
                ]
                uncovered.append((actor, x))
        return pixels, uncovered


class SimulatedDetector:
    """A detector that reports `faces`, which the simulation sets for each frame."""

    def __init__(self):
        self.faces = []

    def follow(self, _image, known):
        return [self.find_nearest(candidate) for candidate in known]

    def find_nearest(self, candidate):
        nearest = min(self.faces, key=lambda face: math.hypot(face.x - candidate.x, face.y - candidate.y), default=None)
        is_near = nearest and math.hypot(nearest.x - candidate.x, nearest.y - candidate.y) < 0.8 * candidate.size
        return nearest if is_near else None

    def search(self, _image, _min_face_px, known, fast=False):
        return [face for face in self.faces if not overlaps_any(face, known)]


@dataclass
class TimelineResult:
    """`errors` is empty if the timeline met every expectation."""

    rate: float
    duration_s: float
    is_calm: bool = True
    errors: list = field(default_factory=list)
    max_state_delays_s: dict = field(default_factory=dict)  # By cause, less one frame interval.


class Simulation:
    """Plays `timeline` through a tracker and the monitor of `harness`, and checks them against the ground truth."""

    def __init__(self, timeline, harness):
        self.timeline = timeline
        self.harness = harness
        self.detector = SimulatedDetector()
        self.tracker = Tracker(self.detector, math.inf)
        self.result = TimelineResult(timeline.rate, timeline.end_s)
        self.scene = None
        self.frame_s = -math.inf
        self.cause = None  # Why the patient is out of view.
        self.cause_since_s = 0.0
        self.absent_s = 0.0
        self.patient_detected_s = 0.0

    def capture_frame(self, time_s, fault, is_unlit):
        """Return the pixels and the true faces that the camera delivers."""
        if fault == "frozen":
            return self.scene
        pixels, uncovered = self.timeline.render_scene(time_s)
        offset = self.timeline.rng.randrange(len(NOISE) - pixels.size)
        noise = NOISE[offset : offset + pixels.size].reshape(pixels.shape)
        if fault or is_unlit:
            return noise + np.uint8(110 if fault == "covered" else 2), []
        self.scene = pixels + noise, uncovered
        return self.scene

    def write_frame(self, time_s, pixels, uncovered):
        timeline = self.timeline
        expressions = {}
        for actor, true_x in uncovered:
            if timeline.rng.random() >= timeline.miss_probability:
                x = true_x + timeline.rng.uniform(-0.2, 0.2)
                size = actor.size * timeline.rng.uniform(0.97, 1.03)
                detection = Detection(1.0, x, actor.y, size, size, 0.0, size, get_landmarks(x, actor.y, size))
                expressions[detection] = CALM
                if actor is timeline.patient:
                    self.patient_detected_s = time_s
                if actor is timeline.patient and is_during(timeline.crying + timeline.yawns, time_s):
                    expressions[detection] = CRYING if is_during(timeline.crying, time_s) else YAWNING
        self.detector.faces = list(expressions)
        faces = []
        for track in self.tracker.update(Image.from_array(pixels), time_s, time_s - self.frame_s):
            face = track.detection
            faces.append(build_face(track.id, face.x, face.y, face.size, expressions[face]))
        self.frame_s = time_s
        self.harness.write_frame(pixels, faces)

    def check_state(self, time_s, cause):
        interval_s = 1 / self.timeline.rate
        if cause != self.cause:
            self.cause = cause
            self.cause_since_s = time_s
        elapsed_s = time_s - self.cause_since_s
        view_state = self.harness.monitor.policy.view_state  # An open alert would hide it in the status.
        if cause and view_state == "watching":
            longest = self.result.max_state_delays_s
            longest[cause] = max(longest.get(cause, 0), elapsed_s - interval_s)
            if longest[cause] > STATE_DELAYS_S[cause] + 1e-6:
                self.result.errors.append(f"{time_s:.1f} s: watching after {elapsed_s:.1f} s {cause}")
        is_missed = time_s - self.patient_detected_s > STATE_DELAYS_S["absent"] - 1e-6  # By the detector, repeatedly.
        if not cause and not is_missed and view_state != "watching" and elapsed_s > RETURN_DELAY_S + 3 * interval_s:
            self.result.errors.append(f"{time_s:.1f} s: {view_state} after {elapsed_s:.1f} s in view")
        self.absent_s += interval_s * bool(cause)

    def check_alerts(self):
        timeline = self.timeline
        durations_s = {fault: [end - start for start, end in spans] for fault, spans in timeline.faults.items()}
        blank_s = durations_s["dark"] + durations_s["covered"]
        tolerance_s = 2 / timeline.rate
        is_blind = max(blank_s, default=0) > 6 + tolerance_s or max(durations_s["frozen"], default=0) > 17 + tolerance_s
        required = {
            "distress": bool(timeline.crying),
            "camera_blind": is_blind,
            "camera_down": max(durations_s["outage"], default=0) > 4 + tolerance_s,
        }
        allowed = {
            "distress": bool(timeline.crying),
            "camera_blind": sum(blank_s) > 4 or max(durations_s["frozen"], default=0) > 10,
            "camera_down": bool(durations_s["outage"]),
            "face_lost": self.absent_s > 25,
        }
        self.result.is_calm = not any(allowed.values())
        raised = [alert for alert in self.harness.alerts if alert.event == "raised"]
        self.result.errors += [
            f"false alert: {alert.text}" for alert in raised if not allowed.get(alert.kind) or alert.face == "other"
        ]
        kinds = {alert.kind for alert in raised}
        self.result.errors += [f"no {kind}" for kind, is_due in required.items() if is_due and kind not in kinds]

    def run(self):
        timeline = self.timeline
        for index in range(math.ceil(timeline.end_s * timeline.rate)):
            time_s = self.harness.time_s
            fault = timeline.get_fault(time_s)
            is_unlit = timeline.is_strobed and index % 2 == 0
            if fault != "outage":
                pixels, uncovered = self.capture_frame(time_s, fault, is_unlit)
                self.write_frame(time_s, pixels, uncovered)
            is_in_view = any(actor is timeline.patient for actor, _ in self.scene[1]) if self.scene else False
            self.check_state(time_s, fault or (None if is_in_view else "absent"))
            self.harness.advance_time(1 / timeline.rate)
        self.check_alerts()
        return self.result


def simulate_timeline(seed, episode_count):
    """Generate the timeline of `seed`, play it under the default settings, and return its `TimelineResult`."""
    with MonitorHarness() as harness:
        return Simulation(Timeline(seed, episode_count), harness).run()
