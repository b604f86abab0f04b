"""From a face network's name and data directories to its training task."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import torch

from edgefer.datasets.wider_face import ATTRIBUTES_FILE, LABELS_FILE, load_photos
from edgefer.errors import InputError
from edgefer.metadata.architectures import build_face_network_spec
from edgefer.metadata.artifacts import DEFAULT_FINDER, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import hash_file
from edgefer.metadata.recipe import Schedule
from edgefer.models.checkpoint import load_checkpoint
from edgefer.training.scenes.occluders import load_mask_templates
from edgefer.training.scenes.photo_bank import PhotoBank
from edgefer.training.scenes.sprites import SpriteBank, paint_sprites
from edgefer.training.tasks.finder import FinderTask
from edgefer.training.tasks.follower import CHECKER, FOLLOWER, FollowerTask
from edgefer.training.trainer import Task

SPLITS = ("training", "validation")
MAX_SPRITES = 3000
SAMPLES_PER_SPRITE = 100
# The layers that start from the bundled facefollower's weights, which shortens training on a CPU.
PRETRAINED_LAYERS = {
    "facechecker": ("features.", "head."),
    "facefollower-lite": ("features.0.", "features.1.", "features.2.", "features.3."),
}


def is_template_directory(path: Path) -> bool:
    """Return whether `path` holds PNG files and no label.txt."""
    return not (path / LABELS_FILE).exists() and any(path.glob("*.png"))


def load_initial_weights(architecture: str) -> dict[str, torch.Tensor]:
    """Return the weights of the bundled facefollower that `architecture` starts from."""
    weights = load_checkpoint(WEIGHTS_DIRECTORY / "facefollower.pt")[0].state_dict()
    prefixes = PRETRAINED_LAYERS.get(architecture, ())
    return {name: tensor for name, tensor in weights.items() if name.startswith(prefixes)}


def create_face_task(
    architecture: str, data_paths: Sequence[Path], schedule: Schedule, device: torch.device, finder_path: Path | None
) -> Task:
    """Return the task that trains `architecture`, with all of its data on `device`.

    Each of `data_paths` is a directory with label.txt, or one of RGBA mask templates. A follower or checker learns
    to reject the false proposals of the checkpoint `finder_path`, by default the bundled finder.
    """
    template_paths = [path for path in data_paths if is_template_directory(path)]
    photo_paths = [path for path in data_paths if path not in template_paths]
    if not photo_paths:
        raise InputError(f"No --data directory has a {LABELS_FILE}. {architecture} trains on photos with face labels.")
    photo_sets = [load_photos(path, SPLITS) for path in photo_paths]
    training, validation = (PhotoBank([photos[split] for photos in photo_sets], device) for split in SPLITS)
    label_files = [path / name for path in photo_paths for name in (LABELS_FILE, ATTRIBUTES_FILE)]
    fingerprint = "".join(hash_file(path) for path in label_files if path.exists())
    sprite_count = min(MAX_SPRITES, schedule.steps * schedule.batch_size // SAMPLES_PER_SPRITE)
    sprites = SpriteBank(paint_sprites(sprite_count, load_mask_templates(template_paths), schedule.seed), device)

    torch.manual_seed(schedule.seed)  # A resumed run must draw the same negatives and validation batch.
    spec = build_face_network_spec(architecture)
    if spec.task == "find":
        return FinderTask(spec, fingerprint, training, validation, sprites, schedule.batch_size)
    paired_finder = "facefinder" if architecture == "facefollower" else DEFAULT_FINDER
    finder_path = finder_path or WEIGHTS_DIRECTORY / f"{paired_finder}.pt"
    finder, finder_spec = load_checkpoint(finder_path)
    if finder_spec.task != "find":
        raise InputError(f"--finder must be a face finder's checkpoint, got {finder_path}.")
    objective = CHECKER if architecture == "facechecker" else FOLLOWER
    initial_weights = load_initial_weights(architecture)
    fingerprint += hash_file(finder_path)
    return FollowerTask(
        spec, fingerprint, training, validation, sprites, schedule, objective, finder.to(device), initial_weights
    )
