"""`Analyzer`, the entry point of the library."""

from __future__ import annotations

import math
import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from edgefer.engines.base import PROVIDERS, Device, EngineOptions
from edgefer.engines.registry import find_backend
from edgefer.engines.tensorrt.plan_cache import resolve_model
from edgefer.errors import InputError
from edgefer.kernels import Detection, Image
from edgefer.metadata.artifacts import (
    DEFAULT_ARBITER,
    DEFAULT_CHECKER,
    DEFAULT_FAST_FINDER,
    DEFAULT_FINDER,
    DEFAULT_FOLLOWER,
)
from edgefer.metadata.manifest import Task
from edgefer.vision.classifier import Classifier, get_fer_crop_region
from edgefer.vision.detector import MAX_FACES, Detector
from edgefer.vision.face import Face
from edgefer.vision.network import Network
from edgefer.vision.occlusion import OcclusionChecker
from edgefer.vision.output_heads import get_action_units
from edgefer.vision.track_checker import check_tracks
from edgefer.vision.tracker import Tracker

MAX_THREADS = 64
MIN_FACE_LIMIT_PX = 10
IMAGE_MIN_FACE_PX = 20
IMAGE_MIN_FACE_FRACTION = 1 / 70  # Of the longer side. It makes the cost of a search independent of the resolution.


class _ThreadState(threading.local):
    """Values that a caller reads after the lock is released, so that another thread must not overwrite them."""

    stage_s = (0.0, 0.0)


class Analyzer:
    """Detects, tracks and classifies faces. Use one per video. Calls from several threads are serialized.

    `engine` is a classifier's path or name, and runs on `threads` threads.
    `finder`, `follower` and `checker` replace the bundled face networks.
    `min_face_px` is the size of the smallest face to search for; a smaller value is slower.
    `provider` ("cpu", "cuda" or "tensorrt") runs ONNX files, and falls back to the CPU only if `allow_cpu_fallback`.

    The constructor and the methods raise `InputError` for an invalid argument, and `EngineError` if a model fails.
    """

    def __init__(
        self,
        engine: str | os.PathLike[str] | None = None,
        threads: int = 1,
        *,
        finder: str | os.PathLike[str] | None = None,
        follower: str | os.PathLike[str] | None = None,
        checker: str | os.PathLike[str] | None = None,
        min_face_px: float | None = None,
        provider: str = "cpu",
        allow_cpu_fallback: bool = False,
    ) -> None:
        if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads must be an integer from 1 to {MAX_THREADS}, got {threads!r}.")
        if min_face_px is not None and not min_face_px >= MIN_FACE_LIMIT_PX:
            raise InputError(f"min_face_px must be at least {MIN_FACE_LIMIT_PX}, got {min_face_px}.")
        if provider not in PROVIDERS:
            raise InputError(f"provider must be one of {', '.join(PROVIDERS)}, got {provider!r}.")
        classifier_path = resolve_model("nano" if engine is None else engine)
        finder_path = resolve_model(finder or DEFAULT_FINDER)
        follower_path = resolve_model(follower or DEFAULT_FOLLOWER)
        checker_path = resolve_model(checker or DEFAULT_CHECKER)
        backends = map(find_backend, (classifier_path, finder_path, follower_path, checker_path))
        if provider != "cpu" and not any(backend and backend.supports_providers for backend in backends):
            raise InputError(f"The provider '{provider}' runs only ONNX files. Choose an engine such as nano.onnx.")

        with ExitStack() as resources:

            def load_network(path: Path, task: Task, threads: int = 1) -> Network:
                options = EngineOptions(threads=threads, provider=provider, allow_cpu_fallback=allow_cpu_fallback)
                network = Network.load(path, task, options)
                resources.callback(network.close)
                return network

            # The face networks are too small to gain from threads, and idle pools would compete for cores.
            self.networks: tuple[Network, ...] = (
                load_network(classifier_path, "classify", threads),
                load_network(finder_path, "find"),
                load_network(follower_path, "follow"),
                load_network(checker_path, "follow"),
            )
            # A specified finder replaces both bundled ones. A follower without occlusion outputs needs no arbiter.
            fast_finder = None if finder else load_network(resolve_model(DEFAULT_FAST_FINDER), "find")
            _, finder_network, follower_network, checker_network = self.networks
            needs_arbiter = bool(follower_network.spec.named_outputs)
            arbiter = load_network(resolve_model(DEFAULT_ARBITER), "follow") if needs_arbiter else None
            self.networks += tuple(network for network in (fast_finder, arbiter) if network)
            self._detector = Detector(finder_network, follower_network, checker_network, fast_finder, arbiter)
            self._checker = OcclusionChecker(self._detector)
            self._resources: ExitStack | None = resources.pop_all()
        self._classifier = Classifier(self.networks[0])
        self._min_face_px = min_face_px
        self._lock = threading.Lock()
        self._thread_state = _ThreadState()
        self.reset()

    @property
    def labels(self) -> tuple[str, ...]:
        """The keys of `Face.probabilities`, in the model's order."""
        return self._classifier.labels

    @property
    def action_units(self) -> tuple[str, ...]:
        """The keys of `Face.action_units`. Empty for a model without action units."""
        return get_action_units(self._classifier.spec)

    @property
    def needs_colour(self) -> bool:
        """Whether any of the networks has a colour input."""
        return any(network.spec.input.colour != "grey" for network in self.networks)

    @property
    def devices(self) -> frozenset[Device]:
        """The kinds of device that the networks run on."""
        return frozenset(network.engine.device for network in self.networks)

    @property
    def stage_s(self) -> tuple[float, float]:
        """The seconds that this thread's last `process` or `analyze` call spent on locating, and on classifying."""
        return self._thread_state.stage_s

    @property
    def uses_gpu(self) -> bool:
        """Whether any of the networks runs on a GPU."""
        return "gpu" in self.devices

    def reset(self) -> None:
        """Delete every track. Call it before a new video."""
        with self._lock:
            self._tracker = Tracker(self._detector, self._min_face_px or math.inf)
            self._time_s = -math.inf

    def process(self, frame_bgr: np.ndarray | Image, time_s: float | None = None) -> list[Face]:
        """Return the faces in the next frame of a video, sorted by ID. `time_s` defaults to the monotonic clock."""
        if time_s is None:
            time_s = time.monotonic()
        elif not math.isfinite(time_s):
            raise InputError(f"time_s must be a finite number of seconds, got {time_s}.")
        with self._lock:
            image = self._require_image(frame_bgr)
            started_at = time.perf_counter()
            # If time_s did not increase, as after a seek, the interval between the frames is unknown.
            elapsed_s = time_s - self._time_s if time_s > self._time_s else math.inf
            self._time_s = time_s
            self._tracker.update(image, time_s, elapsed_s)
            tracks = check_tracks(self._checker, self._tracker, image, time_s)
            located_at = time.perf_counter()
            faces = self._classifier.classify_tracks(image, tracks, time_s, elapsed_s)
            self._thread_state.stage_s = located_at - started_at, time.perf_counter() - located_at
            return faces

    def analyze(self, image_bgr: np.ndarray | Image, boxes: Iterable[Sequence[float]] | None = None) -> list[Face]:
        """Return the faces in a single image, largest first. Tracks are neither read nor changed.

        With `boxes`, which are upright (x, y, width, height) rows, return one face per row instead of searching.
        """
        with self._lock:
            image = self._require_image(image_bgr)
            started_at = time.perf_counter()
            if boxes is None:
                default_px = max(IMAGE_MIN_FACE_PX, IMAGE_MIN_FACE_FRACTION * max(image.width, image.height))
                detections = self._detector.search(image, self._min_face_px or default_px)
                detections = sorted(detections, key=lambda face: -face.size)
            else:
                detections = convert_boxes(boxes, image)
            occlusions = self._checker.check_faces(image, detections)
            located_at = time.perf_counter()
            faces = self._classifier.classify_faces(image, detections, occlusions)
            self._thread_state.stage_s = located_at - started_at, time.perf_counter() - located_at
            return faces

    def classify(self, face_crop: np.ndarray | Image) -> dict[str, float]:
        """Return each label's probability for a `face_crop` that is framed like FER2013: from brow to chin."""
        with self._lock:
            image = self._require_image(face_crop)
            region = get_fer_crop_region(self._classifier.spec.input, image)
            (scores,) = self._classifier.score_crops([(image, region)])
            return dict(zip(self.labels, scores))

    def _require_image(self, pixels: np.ndarray | Image) -> Image:
        if self._resources is None:
            raise InputError("This Analyzer is closed. Create a new one.")
        return pixels if isinstance(pixels, Image) else Image.from_array(pixels)

    def close(self) -> None:
        """Release the models. Later calls of `process`, `analyze` and `classify` raise `InputError`."""
        with self._lock:
            if self._resources is not None:
                self._resources.close()
                self._resources = None

    def __enter__(self) -> Analyzer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def convert_boxes(boxes: Iterable[Sequence[float]], image: Image) -> list[Detection]:
    """Return a detection for each (x, y, width, height) in `boxes`. Raise `InputError` if one is invalid."""
    try:
        rows = [(float(x), float(y), float(width), float(height)) for x, y, width, height in boxes]
    except (TypeError, ValueError):
        raise InputError("boxes must be a list or array with rows of x, y, width and height.") from None
    if len(rows) > MAX_FACES:
        raise InputError(f"boxes must have at most {MAX_FACES} rows, got {len(rows)}.")
    detections = []
    for x, y, width, height in rows:
        centre_x = x + width / 2
        centre_y = y + height / 2
        has_valid_size = 1 <= width <= 2 * image.width and 1 <= height <= 2 * image.height
        if not (has_valid_size and 0 <= centre_x <= image.width and 0 <= centre_y <= image.height):
            raise InputError(
                f"The box {(x, y, width, height)} must have its centre in the {image.width}x{image.height} image, "
                "and a size from 1 pixel to twice the image's. Specify x, y, width and height in pixels."
            )
        size = math.sqrt(width * height)
        detections.append(
            Detection(score=1.0, x=centre_x, y=centre_y, width=width, height=height, angle=0.0, size=size, landmarks=())
        )
    return detections
