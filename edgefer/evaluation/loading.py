"""Opening a classifier from an engine file or a checkpoint."""

from __future__ import annotations

from contextlib import closing, contextmanager
from pathlib import Path
from typing import Iterator

from edgefer.engines.base import EngineOptions
from edgefer.metadata.artifacts import is_checkpoint
from edgefer.utils.extras import require_extra
from edgefer.vision.classifier import Classifier
from edgefer.vision.network import Network


@contextmanager
def open_classifier(path: Path, provider: str = "cpu") -> Iterator[Classifier]:
    """Yield the classifier at `path`, and close it on exit. `provider` is ONNX Runtime's, for an ONNX file."""
    if is_checkpoint(path):
        with require_extra("train", "A checkpoint"):
            from edgefer.models.torch_engine import open_checkpoint
        network = open_checkpoint(path)
    else:
        network = Network.load(path, "classify", EngineOptions(provider=provider))
    with closing(network):
        yield Classifier(network)
