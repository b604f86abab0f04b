"""A `Monitor` on simulated time, and generated ward scenes as its input."""

import dataclasses
import functools
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
from msgspec.structs import replace

from edgefer import Face, Image
from edgefer.capture.base import Frame
from edgefer.datasets import astronaut
from edgefer.messaging.schema import FULL_FRAME, Context
from edgefer.service.config import Thresholds
from edgefer.service.monitor import Monitor

CONTEXT = Context(camera="main", bed="4", driving=False, paused=False, region=FULL_FRAME)
WIDTH = 480
HEIGHT = 272
CALM = {
    "label": "neutral",
    "probabilities": {"neutral": 0.95, "sad": 0.05},
    "eyes_closed": 0.0,
    "readable": True,
    "pain_expression": 0.1,
    "action_units": {"AU04": 0.1, "AU26": 0.0},
    "yawning": False,
}
ASLEEP = {**CALM, "eyes_closed": 1.0}
CRYING = {**CALM, "label": "sad", "probabilities": {"neutral": 0.1, "sad": 0.7, "fear": 0.2}}
GRIMACING = {**CALM, "pain_expression": 0.8, "action_units": {"AU04": 0.9, "AU07": 0.6, "AU26": 0.0}}
YAWNING = {**CRYING, "pain_expression": 0.8, "eyes_closed": 1.0, "yawning": True}
OCCLUDED = {**CRYING, "label": "uncertain", "readable": False, "eyes_closed": None, "pain_expression": None}


class MonitorHarness:
    """Drives a `Monitor` as the service does. Use it as a context manager, which replaces the monitor's clock."""

    def __init__(self, context=CONTEXT, **thresholds):
        self.context = context
        self.thresholds = Thresholds(**thresholds)
        self.time_s = 0.0
        self.alerts = []
        self.events = []  # Of time, and "+kind" or "-kind".
        self.patches = ExitStack()

    def __enter__(self):
        clock = SimpleNamespace(monotonic=lambda: self.time_s)
        for module in ("monitor", "open_alerts"):
            self.patches.enter_context(mock.patch(f"edgefer.service.{module}.time", clock))
        self.start_monitor()
        return self

    def __exit__(self, *_):
        self.patches.close()

    def start_monitor(self):
        self.monitor = Monitor("robot", self.context, self.thresholds, self.record_alert)

    def restart_monitor(self, **context_changes):
        """Replace the monitor as a restart does, and pass the new one the open alerts."""
        cleared_ids = {alert.alert_id for alert in self.alerts if alert.event == "cleared"}
        self.context = replace(self.context, **context_changes)
        self.start_monitor()
        self.monitor.restore_open_alerts([alert for alert in self.alerts if alert.alert_id not in cleared_ids])

    def record_alert(self, alert):
        self.alerts.append(alert)
        self.events.append((self.time_s, ("+" if alert.event == "raised" else "-") + alert.kind))

    @property
    def event_names(self):
        return [name for _, name in self.events]

    @property
    def state(self):
        return self.monitor.get_status(0).state

    def set_context(self, **changes):
        self.context = replace(self.context, **changes)
        self.monitor.tick(self.context, False)

    def write_frame(self, pixels, faces, **frame_fields):
        self.monitor.write(Frame(0, self.time_s, Image.from_array(pixels), None, 0, 0, **frame_fields), faces)

    def advance_time(self, duration_s):
        """Let `duration_s` pass without a frame."""
        end_s = self.time_s + duration_s
        while self.time_s < end_s:
            self.time_s = min(self.time_s + 0.25, end_s)
            self.monitor.tick(self.context, False)

    def play_scene(self, duration_s, get_frame, rate=5, **frame_fields):
        """Write the pixels and faces of `get_frame(time_s)`. Return the state after each frame."""
        states = []
        for _ in range(round(duration_s * rate)):
            self.write_frame(*get_frame(self.time_s), **frame_fields)
            states.append(self.state)
            self.advance_time(1 / rate)
        return states


@functools.lru_cache
def get_head(identity):
    """Return a 256-pixel grey image with the astronaut's head in the centre, altered for each `identity` above 0."""
    grey = cv2.cvtColor(astronaut.load_portrait_bgr(), cv2.COLOR_BGR2GRAY)
    head = cv2.getRectSubPix(grey, (256, 256), (astronaut.FACE_X, astronaut.FACE_Y))
    if identity:
        rng = np.random.default_rng(identity)
        shading = cv2.resize(rng.uniform(0.6, 1.15, (18, 18)), (256, 256), interpolation=cv2.INTER_CUBIC)
        head = (head[:, ::-1] * shading).clip(0, 255).astype(np.uint8)
    return cv2.GaussianBlur(head, (0, 0), 0.7)


@functools.lru_cache
def get_background():
    tiles = np.random.default_rng(0).integers(70, 190, (HEIGHT // 16, WIDTH // 16), np.uint8)
    return cv2.GaussianBlur(cv2.resize(tiles, (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST), (0, 0), 1)


@dataclasses.dataclass(frozen=True)
class Head:
    """One head in a scene, with the expression that is scripted for it."""

    x: float
    y: float = HEIGHT / 2
    size: float = 64
    identity: int = 0
    expression: dict = dataclasses.field(default_factory=lambda: CALM)


def render_room(heads, background=None):
    """Return a grey room with `heads`, the last one in front."""
    pixels = (get_background() if background is None else background).copy()
    for head in heads:
        scale = head.size / astronaut.FACE_SIZE
        matrix = np.array([[scale, 0, head.x - 128 * scale], [0, scale, head.y - 128 * scale]])
        mask = np.zeros_like(pixels)
        axes = round(0.55 * head.size), round(0.8 * head.size)
        cv2.ellipse(mask, (round(head.x), round(head.y - 0.08 * head.size)), axes, 0, 0, 360, 1, cv2.FILLED)
        cv2.copyTo(cv2.warpAffine(get_head(head.identity), matrix, (WIDTH, HEIGHT)), mask, pixels)
    return pixels


NOISE = np.random.default_rng(0).standard_normal(4 * WIDTH * HEIGHT, np.float32)


def add_noise(pixels, rng, sigma=2.0):
    """Return `pixels` with Gaussian sensor noise."""
    offset = rng.integers(len(NOISE) - pixels.size)
    noise = NOISE[offset : offset + pixels.size].reshape(pixels.shape)
    return cv2.addWeighted(pixels, 1, noise, sigma, 0, dtype=cv2.CV_8U)


def get_landmarks(x, y, size):
    offsets = (-0.2, -0.12), (0.2, -0.12), (0, 0.08), (-0.17, 0.26), (0.17, 0.26)
    return tuple((x + dx * size, y + dy * size) for dx, dy in offsets)


def build_face(track_id, x, y, size, expression):
    box = x - size / 2, y - size / 2, size, size
    return Face(track_id, box, get_landmarks(x, y, size), confidence=0.9, **expression)


def script_room(*heads, first_id=1):
    """Return a `get_frame` of a still, noisy room whose faces are scripted."""
    pixels = render_room(heads)
    faces = [
        build_face(track_id, head.x, head.y, head.size, head.expression)
        for track_id, head in enumerate(heads, first_id)
    ]
    return lambda time_s: (add_noise(pixels, np.random.default_rng(round(1000 * time_s))), faces)


def analyse_room(analyzer, get_heads, transform=lambda pixels, _: pixels, background=None):
    """Return a `get_frame` whose faces `analyzer` locates and tracks. Each takes the nearest head's expression."""
    rng = np.random.default_rng(0)

    def get_frame(time_s):
        heads = get_heads(time_s)
        pixels = add_noise(transform(render_room(heads, background), time_s), rng)
        faces = []
        for face in analyzer.process(pixels, time_s):
            x = face.box[0] + face.box[2] / 2
            covering = [head for head in heads if abs(head.x - x) < 0.3 * head.size]
            head = covering[-1] if covering else min(heads, key=lambda head: abs(head.x - x))
            faces.append(dataclasses.replace(face, **head.expression))
        return pixels, faces

    return get_frame
