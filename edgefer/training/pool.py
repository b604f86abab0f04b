"""The pool: a file of augmented faces that the teachers labelled once, which any number of students share."""

from __future__ import annotations

from pathlib import Path

import torch
from tqdm import trange

from edgefer.errors import InputError
from edgefer.models.checkpoint import read_weights_only
from edgefer.training import augmentation
from edgefer.training.devices import seed_generators
from edgefer.training.distillation import Distiller
from edgefer.training.sampling import FaceSampler, compute_balanced_weights, concatenate_batches
from edgefer.training.targets import Examples, split_targets
from edgefer.utils.files import write_atomically
from edgefer.utils.serialization import check_format_version

FORMAT_VERSION = 1
MAX_POOL_BYTES = 40 * 2**30
BATCH_SIZE = 2048
UNLABELLED_FRACTION = 0.35
BALANCE = 0.4  # Rare classes are drawn more often. The teachers' outputs keep the true prior.
SEVERITY = 0.6  # A small student has little capacity for erased and blended faces.


def build_pool(labelled: Examples, unlabelled: Examples | None, distiller: Distiller, size: int) -> Examples:
    """Return `size` augmented faces with distilled targets. `unlabelled` already has the teachers' targets.

    Raise `InputError` if the images would exceed `MAX_POOL_BYTES`.
    """
    device = distiller.teachers[0].device
    batch_size = min(BATCH_SIZE, size)
    unlabelled_count = int(UNLABELLED_FRACTION * batch_size) if unlabelled else 0
    samplers = []
    for examples, count in ((labelled, batch_size - unlabelled_count), (unlabelled, unlabelled_count)):
        if examples and count:
            weights = compute_balanced_weights(split_targets(examples.targets, distiller.spec).soft_labels, BALANCE)
            samplers.append(FaceSampler(examples, weights, batch_size=count, seed=0, device=device))

    shape = torch.Size([size, *concatenate_batches(samplers)[0].shape[1:]])
    if shape.numel() > MAX_POOL_BYTES:
        raise InputError(
            f"A pool of {size} faces of {shape[3]}x{shape[2]} pixels exceeds {MAX_POOL_BYTES >> 30} GiB. "
            f"Set pool_size to at most {MAX_POOL_BYTES // shape[1:].numel()}."
        )
    pool = Examples(images=torch.empty(shape, dtype=torch.uint8), targets=torch.empty(size, labelled.targets.shape[1]))
    for start in trange(0, size, batch_size, desc="Labelling the pool", disable=None, leave=False):
        seed_generators(start, device)
        for sampler in samplers:
            sampler.load_batch(start // batch_size)
        images, targets = concatenate_batches(samplers)
        images, targets = augmentation.apply_mixup(augmentation.jitter_faces(images, SEVERITY), targets, SEVERITY)
        pixels = (127.5 * augmentation.stretch_contrast(images) + 128).byte()
        rows = pool[start : start + batch_size]
        rows.targets.copy_(distiller.apply_soft_targets(pixels / 255, targets)[: len(rows)])
        rows.images.copy_(pixels[: len(rows)])
    return pool


def save_pool(path: Path, pool: Examples, fingerprint: str) -> None:
    """Write `pool` to `path` atomically, with the `fingerprint` of its data, teachers and settings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        torch.save({"format_version": FORMAT_VERSION, "fingerprint": fingerprint, **vars(pool)}, temporary_path)


def load_pool(path: Path, fingerprint: str) -> Examples:
    """Memory-map the pool at `path`. Raise `InputError` if it was saved with another `fingerprint`."""
    content = read_weights_only(path, mmap=True)
    if not isinstance(content, dict) or content.get("fingerprint") != fingerprint:
        raise InputError(
            f"{path} is not a pool of this data, fold, teacher, teacher_share and pool_size. "
            "Restore them, or set another pool in the recipe."
        )
    check_format_version(path, content["format_version"], FORMAT_VERSION)
    return Examples(images=content["images"], targets=content["targets"])
