"""One evaluation, from a model's name and a data set's path to its report."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edgefer.datasets.faces import load_faces
from edgefer.engines.tensorrt.plan_cache import resolve_model
from edgefer.errors import InputError
from edgefer.evaluation.evaluator import build_report
from edgefer.evaluation.loading import open_classifier
from edgefer.metadata.artifacts import is_checkpoint
from edgefer.utils.extras import require_extra
from edgefer.utils.logs import MessageCollector, attach_handler
from edgefer.web.rendering import render_page


@dataclass(frozen=True)
class EvaluationConfig:
    """The arguments of one evaluation.

    Attributes:
        model: An engine file, a checkpoint, or the name of either.
        data: A data set. If it is split, only its test part is used.
        cropped: Whether the images are already face crops, framed like FER2013.
        provider: ONNX Runtime's execution provider, for an ONNX file.
        with_robustness: Whether to measure the accuracy under each perturbation.
        with_embedding: Whether to compute a t-SNE embedding. Only a checkpoint has one.
    """

    model: str | Path
    data: Path
    cropped: bool = False
    provider: str = "cpu"
    with_robustness: bool = True
    with_embedding: bool = False


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_model`.

    Attributes:
        report: The content of the JSON report.
        lowest_confidence_crops: The face crop of each entry in `report["doubtful"]`.
        embedding: The t-SNE points of each label, or None if they were not computed.
    """

    report: dict[str, Any]
    lowest_confidence_crops: list[np.ndarray]
    embedding: dict[str, list[list[float]]] | None

    def render_html(self, with_images: bool = False) -> str:
        """Return the report as a self-contained page. It contains face images only if `with_images` is true."""
        crops = self.lowest_confidence_crops if with_images else []
        images = [base64.b64encode(cv2.imencode(".png", crop)[1].tobytes()).decode() for crop in crops]
        return render_page("evaluation.html", report=self.report, clusters=self.embedding, pictures=images)


def evaluate_model(config: EvaluationConfig) -> Evaluation:
    """Score `config.model` on the labelled faces in `config.data`.

    Raises:
        EngineError: The model is missing, or cannot be loaded.
        InputError: The data set is invalid, or has no face with one of the model's labels.
    """
    path = resolve_model(config.model)
    with open_classifier(path, config.provider) as classifier:
        warnings = MessageCollector()
        with attach_handler(warnings):
            faces = load_faces(config.data, "test", classifier.labels, classifier.spec.input, config.cropped)
        faces = faces[faces.ground_truth >= 0]
        if not len(faces):
            raise InputError(f"{config.data} has no face labelled {', '.join(classifier.labels)}. Use other data.")
        report = build_report(faces, classifier, config.with_robustness)
        embedding = None
        if config.with_embedding and is_checkpoint(path):
            with require_extra("train", "t-SNE"):
                from edgefer.evaluation.embedding import compute_embedding
            embedding = compute_embedding(faces, classifier)
    return Evaluation(
        report={**report, "data": str(config.data), "notes": warnings.messages},
        lowest_confidence_crops=[faces.images[entry["index"]] for entry in report["doubtful"]],
        embedding=embedding,
    )
