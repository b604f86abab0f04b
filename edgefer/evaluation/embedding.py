"""A t-SNE embedding of the input features of a checkpoint's classification head."""

from __future__ import annotations

import numpy as np
from sklearn.manifold import TSNE

from edgefer.datasets.faces import FaceSet
from edgefer.evaluation.evaluator import compute_scores
from edgefer.models.torch_engine import CheckpointEngine
from edgefer.vision.classifier import Classifier

MIN_FACE_COUNT = 8
MAX_FACE_COUNT = 1000
MAX_PERPLEXITY = 30


def compute_embedding(faces: FaceSet, classifier: Classifier) -> dict[str, list[list[float]]]:
    """Return the (x, y) points of each label's faces, from 0 to 1. It is empty below `MIN_FACE_COUNT` faces."""
    engine = classifier.network.engine
    assert isinstance(engine, CheckpointEngine)
    if len(faces) < MIN_FACE_COUNT:
        return {}
    faces = faces[np.random.default_rng(0).permutation(len(faces))[:MAX_FACE_COUNT]]
    features: list[np.ndarray] = []
    head = engine.model.get_submodule("head")
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1).numpy())):
        compute_scores(faces, classifier)
    tsne = TSNE(perplexity=min(MAX_PERPLEXITY, len(faces) / 4), random_state=0, init="random")
    points = tsne.fit_transform(np.concatenate(features))
    points = (points - points.min(0)) / np.ptp(points, axis=0).clip(1e-9)
    return {label: points[faces.ground_truth == index].tolist() for index, label in enumerate(classifier.labels)}
