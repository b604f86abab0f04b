"""Runs a checkpoint as an `Engine`, so that checkpoints and engine files share the evaluation code."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch

from edgefer.engines.base import MAX_BATCH, Device, TensorSpec
from edgefer.metadata.manifest import FORMAT_VERSION, Manifest, Verification, hash_file
from edgefer.models.checkpoint import load_classifier
from edgefer.vision.network import Network, get_output_shape


class CheckpointEngine:
    """An `Engine` that runs the classifier checkpoint at `path` with PyTorch, in float32 on the CPU."""

    backend = "pytorch"
    device: Device = "cpu"
    max_batch = MAX_BATCH

    def __init__(self, path: Path) -> None:
        model, self.spec = load_classifier(path)
        self.model = model.to(memory_format=torch.channels_last)
        self.buffer = np.empty(self.spec.input.get_shape("NCHW", MAX_BATCH), np.float32)
        self.input = TensorSpec(shape=self.buffer.shape[1:], dtype=self.buffer.dtype)
        self.output = TensorSpec(shape=get_output_shape(self.spec), dtype=self.buffer.dtype)

    def get_input_buffer(self) -> np.ndarray:
        return self.buffer

    @torch.no_grad()
    def infer(self, count: int) -> np.ndarray:
        outputs: np.ndarray = self.model(torch.from_numpy(self.buffer[:count])).numpy()
        return outputs

    def close(self) -> None:
        """Do nothing: garbage collection frees the model."""


def open_checkpoint(path: Path) -> Network:
    """Return the checkpoint at `path` as a `Network`. Raise `InputError` unless it is a classifier's."""
    engine = CheckpointEngine(path)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        sha256=hash_file(path),
        model=engine.spec,
        layout="NCHW",
        precision="fp32",
        verification=Verification(status="unverified", detail="a checkpoint"),
        built_with={},
        rebuild="",
        probe=(),
    )
    return Network(path, manifest, engine)
