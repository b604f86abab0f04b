"""Running a model on regions of images."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Callable, Sequence, Tuple, Union

import numpy as np

from edgefer.engines.base import Engine, EngineOptions
from edgefer.engines.registry import open_engine
from edgefer.errors import EngineError, IncompatiblePlanError
from edgefer.kernels import CELL_VALUES, Image, SamplingRegion
from edgefer.kernels.decoder import CELL_SIZE
from edgefer.kernels.sampler import COARSE, COARSE_SINGLE_ROW, FINE
from edgefer.kernels.texture import open_sampler
from edgefer.metadata.artifacts import is_checkpoint
from edgefer.metadata.manifest import MEMORY_GAIN, Manifest, ModelSpec, Task, load_manifest

# (image, region), or (image, region, state) for a streaming model, where a state of None means no earlier frame.
# It is a plain tuple because several are created per face and frame, and a named tuple is slower to create.
Crop = Union[Tuple[Image, SamplingRegion], Tuple[Image, SamplingRegion, Union[np.ndarray, None]]]

TASK_DESCRIPTIONS = {"classify": "an expression classifier", "find": "a face finder", "follow": "a face follower"}
# Locating a face needs less anti-aliasing than classifying its expression.
TAPS = {"classify": FINE, "find": COARSE_SINGLE_ROW, "follow": COARSE}


def get_output_shape(spec: ModelSpec) -> tuple[int, ...]:
    """Return the shape of one sample's output for a model with `spec`."""
    if spec.task == "classify":
        return (spec.outputs + spec.input.memory_size,)
    if spec.task == "follow":
        return 1, 1, CELL_VALUES + len(spec.named_outputs)
    return spec.input.height // (2 * CELL_SIZE), spec.input.width // (2 * CELL_SIZE), 4 * CELL_VALUES


class Network:
    """An `engine` with the preprocessing that its `manifest` specifies. `path` names it in errors.

    Raises `EngineError`, and closes `engine`, if its tensor shapes differ from those in `manifest`.
    """

    def __init__(self, path: Path, manifest: Manifest, engine: Engine) -> None:
        self.path = path
        self.manifest = manifest
        self.spec = manifest.model
        self.engine = engine
        input_shape = self.spec.input.get_shape(manifest.layout)[1:]
        output_shape = get_output_shape(self.spec)
        if engine.input.shape != input_shape or engine.output.shape != output_shape:
            self.close()
            raise EngineError(
                f"{path} has input shape {engine.input.shape} and output shape {engine.output.shape}, but its size and "
                f"labels call for {input_shape} and {output_shape}. Export it again with the correct size and labels."
            )
        taps = TAPS[self.spec.task]
        sampler = open_sampler(self.spec.input, manifest.layout, engine.input.scale, engine.input.zero_point, taps)
        self.fill: Callable[..., None] = sampler.fill

    @classmethod
    def open(cls, path: Path, manifest: Manifest, options: EngineOptions) -> Network:
        """Open the file at `path`, which `manifest` describes. Raise `EngineError` on failure."""
        try:
            return cls(path, manifest, open_engine(path, replace(options, dla_core=manifest.dla_core)))
        except IncompatiblePlanError as error:
            raise EngineError(f"{error} Rebuild it on this machine: {manifest.rebuild}") from None

    @classmethod
    def load(cls, path: Path, task: Task, options: EngineOptions) -> Network:
        """Read the manifest of `path`, and open the file. Raise `EngineError` on failure, or if `task` differs."""
        if is_checkpoint(path):
            raise EngineError(f"{path} is a PyTorch file. Convert it first: edgefer export {path} --output model.onnx")
        manifest = load_manifest(path)
        if manifest.model.task != task:
            raise EngineError(
                f"{path} is {TASK_DESCRIPTIONS[manifest.model.task]}, but {TASK_DESCRIPTIONS[task]} is required."
            )
        return cls.open(path, manifest, options)

    def run(self, crops: Sequence[Crop]) -> list[np.ndarray]:
        """Return one output per crop, not yet dequantized."""
        engine = self.engine
        outputs: list[np.ndarray] = []
        if engine.max_batch == 1:  # The default engine's path, with the fewest Python operations per face.
            for crop in crops:
                self.fill(engine.get_input_buffer()[0], *crop)
                outputs.append(engine.infer(1)[0])
            return outputs
        for start in range(0, len(crops), engine.max_batch):
            batch = crops[start : start + engine.max_batch]
            for index, crop in enumerate(batch):
                self.fill(engine.get_input_buffer()[index], *crop)
            # Iterating over an array ends with an IndexError, which is slow.
            outputs += map(engine.infer(len(batch)).__getitem__, range(len(batch)))
        return outputs

    def dequantize(self, output: np.ndarray) -> np.ndarray:
        """Return the real values of an `output` of `run`."""
        values: np.ndarray = (output.astype(np.float32) - self.engine.output.zero_point) * self.engine.output.scale
        return values

    def extract_state(self, output: np.ndarray) -> np.ndarray:
        """Return the state in a streaming model's `output`, from -1 to 1."""
        state: np.ndarray = self.dequantize(output[self.spec.outputs :]) / MEMORY_GAIN
        return state

    def get_summary(self) -> dict[str, str]:
        """Return this model's entry in a report."""
        return {
            "name": self.spec.name,
            "backend": self.engine.backend,
            "precision": self.manifest.precision,
            "sha256": self.manifest.sha256,
            **getattr(self.engine, "details", {}),
        }

    def close(self) -> None:
        """Close the engine."""
        self.engine.close()
