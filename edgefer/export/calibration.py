"""Face crops for calibrating and verifying an export, sampled as the runtime samples them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np

from edgefer.capture.images import list_images, read_image
from edgefer.datasets import astronaut
from edgefer.datasets.faces import MIN_FACE_FRACTION, find_fer_directory
from edgefer.datasets.fer2013 import LABELS, load_fer2013
from edgefer.datasets.wider_face import get_split
from edgefer.errors import InputError
from edgefer.export.loaders.base import ModelSource
from edgefer.kernels import Image, SamplingRegion, get_face_region
from edgefer.kernels.sampler import render_region
from edgefer.kernels.texture import open_sampler
from edgefer.metadata.manifest import MEMORY_GAIN, Layout, ModelSpec
from edgefer.vision.classifier import get_fer_crop_region
from edgefer.vision.detector import Detector, open_bundled_detector
from edgefer.vision.network import TAPS, Crop
from edgefer.vision.tiles import get_search_regions

MAX_CALIBRATION_COUNT = 200
MIN_CROP_COUNT = 8
BUILT_IN_CROP_COUNT = 48
MAX_DETECTED_CHECK_COUNT = 1000  # Lower than for FER2013, since each face must be detected first.
MAX_IMAGES_PER_CROP = 5  # Bounds the time spent on a directory with few faces.
MAX_PROPOSALS_PER_IMAGE = 3
BATCH_SIZE = 16


class Sample(NamedTuple):
    """A model input: the `region` of `image`. It is a valid `Crop`."""

    image: Image
    region: SamplingRegion


class StreamingSample(NamedTuple):
    """A streaming model's input, with its `state` from the previous frame. It is a valid `Crop`."""

    image: Image
    region: SamplingRegion
    state: np.ndarray


@dataclass(frozen=True)
class Samples:
    """The inputs of one export."""

    origin: str  # A description of the data, for the manifest.
    checks: Sequence[Sample | StreamingSample]  # For the comparison with the source.
    calibration: Sequence[Sample | StreamingSample] = ()  # Disjoint from `checks`. Empty without calibration data.
    ground_truth: np.ndarray | None = None  # The class of each of `checks`, or -1.


def iter_batches(crops: Sequence[Crop], spec: ModelSpec, layout: Layout) -> Iterator[np.ndarray]:
    """Yield `crops` as preprocessed float32 batches in `layout`."""
    fill_tensor: Callable[..., None] = open_sampler(spec.input, layout, taps=TAPS[spec.task]).fill
    for start in range(0, len(crops), BATCH_SIZE):
        batch_crops = crops[start : start + BATCH_SIZE]
        batch = np.empty(spec.input.get_shape(layout, len(batch_crops)), np.float32)
        for tensor, crop in zip(batch, batch_crops):
            fill_tensor(tensor, *crop)
        yield batch


def add_streaming_states(samples: Samples, source: ModelSource) -> Samples:
    """For a streaming model, give every second sample the state that `source` returns for that same sample.

    The export is then calibrated and verified both with and without a state.
    """
    spec = source.spec
    if not spec.input.memory:
        return samples

    def add_states(originals: Sequence[Sample | StreamingSample]) -> list[Sample | StreamingSample]:
        selected = originals[::2]
        outputs = (output for batch in iter_batches(selected, spec, source.layout) for output in source.run(batch))
        result = list(originals)
        result[::2] = [
            StreamingSample(sample.image, sample.region, state=output[spec.outputs :] / MEMORY_GAIN)
            for sample, output in zip(selected, outputs)
        ]
        return result

    return replace(samples, checks=add_states(samples.checks), calibration=add_states(samples.calibration))


def get_check_count(spec: ModelSpec) -> int:
    """Return the number of samples to compare: enough to resolve 0.5% of accuracy, but fewer for a large input."""
    return max(64, min(4000, 10_000_000 // (spec.input.width * spec.input.height)))


def load_built_in_samples(spec: ModelSpec) -> Samples:
    """Return seeded variations of the bundled portrait in gamma, position, size and angle, for comparison only."""
    rng = np.random.default_rng(0)
    portrait = astronaut.load_portrait_bgr()
    checks = []
    for _ in range(BUILT_IN_CROP_COUNT):
        gamma = math.exp(rng.uniform(-0.5, 0.5))
        image = Image.from_array((255 * (portrait / 255) ** gamma).astype(np.uint8))
        x, y = rng.normal((astronaut.FACE_X, astronaut.FACE_Y), 0.05 * astronaut.FACE_SIZE)
        face_size = astronaut.FACE_SIZE * rng.uniform(0.9, 1.1)
        angle = rng.normal(0, 0.15)
        scene_step = rng.uniform(1.5, 3)
        if spec.task == "find":
            region = (x, y + 80, scene_step, angle)
        else:
            region = get_face_region(spec.input, x, y, face_size, angle)
        checks.append(Sample(image, region))
    return Samples(origin="variations of one public-domain image", checks=checks)


def load_fer_samples(directory: Path, spec: ModelSpec) -> Samples:
    """Return a seeded selection of the Training rows of the FER2013 files in `directory`."""
    training = load_fer2013(directory).get("training")
    if training is None or len(training) < MIN_CROP_COUNT:
        raise InputError(f"{directory} has fewer than {MIN_CROP_COUNT} Training rows. Use the published FER2013 files.")
    shuffled_rows = np.random.default_rng(0).permutation(len(training))
    selected = training[shuffled_rows[: MAX_CALIBRATION_COUNT + get_check_count(spec)]]
    samples = [
        Sample(image, get_fer_crop_region(spec.input, image)) for image in map(Image.from_array, selected.images)
    ]
    calibration_count = min(MAX_CALIBRATION_COUNT, len(samples) // 2)
    return Samples(
        origin="FER2013 Training faces",
        checks=samples[calibration_count:],
        calibration=samples[:calibration_count],
        ground_truth=selected.get_majority_labels()[calibration_count:] if spec.labels == LABELS else None,
    )


def find_input_regions(image: Image, spec: ModelSpec, detector: Detector) -> list[SamplingRegion]:
    """Return the regions of `image` that the runtime would pass to this model."""
    if spec.task == "find":
        return list(get_search_regions((image.width, image.height), (spec.input.width, spec.input.height), math.inf))
    if spec.task == "follow":
        faces = detector.propose(image, math.inf)[:MAX_PROPOSALS_PER_IMAGE]
    else:
        faces = detector.search(image, MIN_FACE_FRACTION * min(image.width, image.height))
    return [get_face_region(spec.input, face.x, face.y, face.size, face.angle) for face in faces]


def extract_sample(image: Image, region: SamplingRegion, spec: ModelSpec) -> Sample:
    """Copy `region` at the model's input size, so that a large `image` need not stay in memory."""
    width, height = spec.input.width, spec.input.height
    pixels = render_region(image, region, width, height, taps=TAPS[spec.task])
    return Sample(Image.from_array(pixels), (width / 2, height / 2, 1.0, 0.0))


def load_image_samples(directory: Path, spec: ModelSpec) -> Samples:
    """Return samples from a seeded selection of the images in `directory`."""
    paths = list_images(directory)
    if (directory / "label.txt").exists():  # A detector's data set, whose test split must not be used.
        paths = [
            path for path in paths if get_split(Path(*path.relative_to(directory).parts[1:]).as_posix()) == "training"
        ]
    requested_count = MAX_CALIBRATION_COUNT + min(get_check_count(spec), MAX_DETECTED_CHECK_COUNT)
    samples: list[Sample] = []
    with open_bundled_detector() as detector:
        for index in np.random.default_rng(0).permutation(len(paths))[: MAX_IMAGES_PER_CROP * requested_count]:
            image = read_image(paths[index], colour=spec.input.colour != "grey")
            samples += [extract_sample(image, region, spec) for region in find_input_regions(image, spec, detector)]
            if len(samples) >= requested_count:
                break
    if len(samples) < MIN_CROP_COUNT:
        raise InputError(
            f"--calibration must contain at least {MIN_CROP_COUNT} faces, found {len(samples)} in {directory}. "
            "Several hundred are recommended."
        )
    calibration_count = min(MAX_CALIBRATION_COUNT, len(samples) * 2 // 3)
    return Samples(
        origin="the calibration images", checks=samples[calibration_count:], calibration=samples[:calibration_count]
    )


def load_samples(directory: Path | None, spec: ModelSpec) -> Samples:
    """Return samples from `directory`, or the built-in ones for None. Raise `InputError` if it has too few faces."""
    if directory is None:
        return load_built_in_samples(spec)
    if spec.task == "classify" and (fer_directory := find_fer_directory(directory)):
        return load_fer_samples(fer_directory, spec)
    return load_image_samples(directory, spec)
