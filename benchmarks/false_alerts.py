"""Alerts under the default settings: on the crying video, and on faces that should raise none.

usage: false_alerts.py DATA [MINUTES]. DATA holds the unpacked data sets. MINUTES, 15 by default, is the time for each
group of faces. Videos are looped and images are held, under changing light and framing, at 10 frames a second.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

import cv2
import numpy as np
from common import print_table, read_video

from edgefer import Analyzer, Image
from edgefer.capture.base import Frame
from edgefer.messaging.schema import FULL_FRAME, Alert, Context
from edgefer.service.config import Thresholds
from edgefer.service.monitor import Monitor

FRAME_RATE = 10
MAX_WIDTH = 640
IMAGE_HEIGHT = 200
CALM_VIDEOS = (
    "webcam_720p.mp4",
    "hand_over_mouth.mkv",
    "skull_print_shirt.mkv",
    "two_faces_head_roll.mp4",
    "head_turn.mp4",
    "three_faces.mp4",
)
SMILING_VIDEOS = ("neutral_to_smile.mp4", "smile_man.mp4")
CLOSED_EYES_S = 15  # For each image: longer than any alert on an expression takes.
YAWN_S = 6


class Outcome(NamedTuple):
    """`alerts` are those raised, with their times. `watched_s` is the time with the patient's face readable."""

    alerts: list[tuple[float, Alert]]
    watched_s: float


def load_video(name: str) -> list[np.ndarray]:
    """Return the video in grey at `FRAME_RATE`."""
    frames, rate = read_video(name)
    selected = (frames[int(index)] for index in np.arange(0, len(frames), rate / FRAME_RATE))
    scale = min(MAX_WIDTH / frames[0].shape[1], 1)
    return [cv2.resize(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), None, fx=scale, fy=scale) for frame in selected]


def load_images(directory: Path, count: int) -> list[list[np.ndarray]]:
    """Return up to `count` evenly spaced images, each with a margin and as a video of one frame."""
    paths = sorted(path for path in directory.iterdir() if path.suffix in (".jpg", ".png"))
    videos = []
    for index in np.linspace(0, len(paths) - 1, min(max(count, 1), len(paths))).astype(int):
        image = cv2.imread(str(paths[index]), cv2.IMREAD_GRAYSCALE)
        scale = IMAGE_HEIGHT / len(image)
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        videos.append([cv2.copyMakeBorder(image, 60, 60, 120, 120, cv2.BORDER_CONSTANT, value=int(image.mean()))])
    return videos


def generate_frames(video: list[np.ndarray], start_s: float, duration_s: float) -> Iterator[np.ndarray]:
    """Loop `video` with 0.3 to 1.6 times the light, 12 degrees of roll and 10% zoom and pan, at different periods."""
    height, width = video[0].shape
    for index, frame in zip(range(round(duration_s * FRAME_RATE)), itertools.cycle(video + video[::-1])):
        time_s = start_s + index / FRAME_RATE
        light, roll, zoom, pan = (math.sin(2 * math.pi * time_s / period_s) for period_s in (97, 61, 43, 29))
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 12 * roll, 1 + 0.1 * zoom)
        matrix[0, 2] += 0.1 * width * pan
        moved = cv2.warpAffine(frame, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
        yield cv2.convertScaleAbs(moved, alpha=0.95 + 0.65 * light)


def monitor_frames(analyzer: Analyzer, frames: Iterable[np.ndarray]) -> Outcome:
    """Play `frames` as a new patient."""
    alerts = []

    def record_alert(alert: Alert) -> None:
        if alert.event == "raised":
            alerts.append((monitor.time_s, alert))

    context = Context(camera="main", bed="1", driving=False, paused=False, region=FULL_FRAME)
    monitor = Monitor("robot", context, Thresholds(), record_alert)
    analyzer.reset()
    watched_count = 0
    for index, image in enumerate(map(Image.from_array, frames)):
        monitor.write(Frame(index, index / FRAME_RATE, image, None, 0, 0), analyzer.process(image, index / FRAME_RATE))
        watched_count += bool(monitor.patient and monitor.patient.readable)
    return Outcome(alerts, watched_count / FRAME_RATE)


def measure_group(analyzer: Analyzer, videos: list[list[np.ndarray]], video_s: float) -> list[object]:
    """Return the table cells for `videos`, each played for `video_s`."""
    outcomes = [
        monitor_frames(analyzer, generate_frames(video, index * video_s, video_s)) for index, video in enumerate(videos)
    ]
    total_s = len(videos) * video_s
    counts = Counter(alert.kind for outcome in outcomes for _, alert in outcome.alerts)
    return [
        len(videos),
        f"{total_s / 60:.1f}",
        f"{sum(outcome.watched_s for outcome in outcomes) / total_s:.0%}",
        ", ".join(f"{count} {kind}" for kind, count in counts.most_common()) or "none",
    ]


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    data_directory = Path(sys.argv[1])
    group_s = 60 * (float(sys.argv[2]) if len(sys.argv) > 2 else 15)
    image_count = round(group_s / CLOSED_EYES_S)
    calm_videos = [load_video(name) for name in CALM_VIDEOS]
    neutral_images = load_images(data_directory / "portraits" / "neutral", image_count)
    smiles = [load_video(name) for name in SMILING_VIDEOS] + load_images(
        data_directory / "portraits" / "happy", image_count
    )
    groups = {
        "Calm and talking videos": (calm_videos, group_s / len(calm_videos)),
        "Neutral portraits": (neutral_images, group_s / len(neutral_images)),
        "Smiling videos and portraits": (smiles, group_s / len(smiles)),
        "Closed eyes": (load_images(data_directory / "closed_eyes", image_count), CLOSED_EYES_S),
        "Yawns": (load_images(data_directory / "yawns", image_count), YAWN_S),
    }
    with Analyzer() as analyzer:
        if not analyzer.action_units:
            print("The default model has no action units, so it cannot raise pain_expression or recognise a yawn.\n")
        crying = monitor_frames(analyzer, load_video("emoting_woman.mp4"))
        print_table(["Crying video, s", "Alert"], [[time_s, alert.text] for time_s, alert in crying.alerts])
        rows = [[name, *measure_group(analyzer, *group)] for name, group in groups.items()]
    print_table(["Faces", "Sources", "Minutes", "Patient readable", "Alerts"], rows)


if __name__ == "__main__":
    main()
