"""The inputs of a training run. This module does not import PyTorch."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Sequence


@dataclass(frozen=True)
class TrainingConfig:
    """The recipe, data, output directory and device for `train_models`."""

    recipe: str | Path  # A file, or a bundled recipe's name.
    data_paths: Sequence[Path]
    output_directory: Path
    public_paths: Sequence[Path] = ()  # Data sets that fill half of each batch, and are never validated on.
    unlabelled_paths: Sequence[Path] = ()  # Images and videos for the recipe's teachers to label.
    is_cropped: bool = False  # Whether the images are already face crops.
    cross_validate: bool = False  # Whether to train one model per fold.
    finder_path: Path | None = None  # The finder whose false proposals a follower learns to reject.
    device: Literal["cpu", "cuda"] = "cpu"
    thread_count: int = field(default_factory=lambda: os.cpu_count() or 1)
