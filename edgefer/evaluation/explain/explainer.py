"""One explanation, from a model's name and an image's path to heat maps."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np

from edgefer.capture.images import read_image
from edgefer.datasets.faces import find_subject_region
from edgefer.engines.tensorrt.plan_cache import resolve_model
from edgefer.errors import InputError
from edgefer.evaluation.explain.lime import compute_lime_map
from edgefer.evaluation.explain.methods import METHOD_TITLES
from edgefer.evaluation.explain.regions import HEAT_MAP_SIZE, compute_region_fractions
from edgefer.evaluation.loading import open_classifier
from edgefer.kernels import Image, SamplingRegion
from edgefer.kernels.sampler import render_region
from edgefer.metadata.artifacts import is_checkpoint
from edgefer.metadata.manifest import Preprocessing
from edgefer.utils.extras import require_extra
from edgefer.vision.classifier import Classifier
from edgefer.vision.detector import open_bundled_detector


@dataclass(frozen=True)
class ExplanationConfig:
    """The arguments of one explanation.

    Attributes:
        model: An engine file, a checkpoint, or the name of either.
        image: An image file, whose largest face is explained.
        methods: Any of "gradcam", "attention" and "lime". By default, all that the model supports.
        label: A label, or another output such as "AU04". By default, the predicted label.
        cropped: Whether the image is already a face crop, framed like FER2013.
        provider: ONNX Runtime's execution provider, for an ONNX file.
    """

    model: str | Path
    image: Path
    methods: Sequence[str] = ()
    label: str | None = None
    cropped: bool = False
    provider: str = "cpu"


@dataclass(frozen=True)
class HeatMap:
    """One method's non-negative `values` over the face crop, and the fraction of their sum in each face region."""

    title: str
    values: np.ndarray
    region_fractions: dict[str, float]


@dataclass(frozen=True)
class Explanation:
    """The explained output's `label` and `score`, the aligned face, and the heat maps by method name."""

    label: str
    score: float
    face_bgr: np.ndarray
    heat_maps: dict[str, HeatMap]

    @property
    def title(self) -> str:
        """The label with its score as a percentage."""
        return f"{self.label} {self.score:.0%}"


def find_face_region(image: Image, preprocessing: Preprocessing, config: ExplanationConfig) -> SamplingRegion:
    """Return the region of the largest face in `image`. Raise `InputError` if it has none."""
    with open_bundled_detector() as detector:
        region = find_subject_region(image, preprocessing, None if config.cropped else detector)
    if region is None:
        raise InputError(f"No face was found in {config.image}. If it is already a face crop, pass --cropped.")
    return region


def compute_heat_maps(
    classifier: Classifier, image: Image, region: SamplingRegion, output_index: int, methods: Sequence[str]
) -> dict[str, HeatMap]:
    """Return the heat map of each of `methods` that the classifier supports, in the order of `methods`."""
    preprocessing = classifier.spec.input
    values = {}
    if is_checkpoint(classifier.network.path):
        with require_extra("train", "Grad-CAM"):
            from edgefer.evaluation.explain.saliency import compute_saliency_maps
        values = compute_saliency_maps(classifier.network, (image, region), output_index)
    if "lime" in methods:
        pixels = render_region(image, region, preprocessing.width, preprocessing.height)
        values["lime"] = compute_lime_map(pixels, classifier, output_index)
    return {
        method: HeatMap(
            title=METHOD_TITLES[method],
            values=values[method],
            region_fractions=compute_region_fractions(values[method], preprocessing),
        )
        for method in methods
        if method in values
    }


def render_face(image: Image, region: SamplingRegion, preprocessing: Preprocessing) -> np.ndarray:
    """Return `region` as a BGR image, `HEAT_MAP_SIZE` pixels high."""
    x, y, step, angle = region
    zoom = HEAT_MAP_SIZE / preprocessing.height
    return render_region(image, (x, y, step / zoom, angle), round(preprocessing.width * zoom), HEAT_MAP_SIZE)


def explain_image(config: ExplanationConfig) -> Explanation:
    """Compute which parts of the largest face in `config.image` determine one output of `config.model`.

    Raises:
        EngineError: The model is missing, or cannot be loaded.
        SourceError: The image cannot be read.
        InputError: The image has no face, or the model lacks `config.label` or one of `config.methods`.
    """
    for method in config.methods:
        if method not in METHOD_TITLES:
            raise InputError(f"methods must be among {', '.join(METHOD_TITLES)}, got '{method}'.")
    path = resolve_model(config.model)
    with open_classifier(path, config.provider) as classifier:
        preprocessing = classifier.spec.input
        image = read_image(config.image, colour=True)
        output_names = (*classifier.labels, *classifier.spec.sigmoid_outputs)
        if config.label and config.label not in output_names:
            raise InputError(f"{path} has no label '{config.label}'. Choose from {', '.join(output_names)}.")
        region = find_face_region(image, preprocessing, config)
        (scores,) = classifier.score_crops([(image, region)])
        predicted_index = int(np.argmax(scores[: len(classifier.labels)]))
        output_index = output_names.index(config.label) if config.label else predicted_index
        heat_maps = compute_heat_maps(classifier, image, region, output_index, config.methods or list(METHOD_TITLES))
    if unsupported := set(config.methods) - set(heat_maps):
        remedy = "Choose another --method." if is_checkpoint(path) else "Specify its checkpoint, such as trivit.pt."
        raise InputError(f"{path} does not support the method {min(unsupported)}. {remedy}")
    return Explanation(
        label=output_names[output_index],
        score=scores[output_index],
        face_bgr=render_face(image, region, preprocessing),
        heat_maps=heat_maps,
    )
