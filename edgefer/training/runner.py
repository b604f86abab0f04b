"""Trains each job of a recipe, and writes its checkpoint."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import torch
from msgspec.structs import replace
from torch import nn

from edgefer.errors import InputError
from edgefer.metadata.recipe import Recipe, RecipeFile, find_recipe
from edgefer.models.checkpoint import save_checkpoint
from edgefer.models.config import ModelConfig
from edgefer.models.factory import create_model
from edgefer.training.config import TrainingConfig
from edgefer.training.devices import has_bfloat16, join_workers, move_model
from edgefer.training.jobs import JobFactory
from edgefer.training.pretrained import load_backbone
from edgefer.training.trainer import STATE_FILE, Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """A written checkpoint, and its validation scores by name."""

    checkpoint_path: Path
    scores: dict[str, float]


def build_model(recipe_file: RecipeFile, recipe: Recipe, model_config: ModelConfig) -> nn.Module:
    """Construct the recipe's model, and load its `backbones`."""
    try:
        model = create_model(recipe.model, model_config)
    except OSError as error:
        raise InputError(
            f"Cannot download {recipe.model}'s pretrained weights from Hugging Face ({type(error).__name__}). "
            f"Check the network, or set pretrained = false in {recipe_file.editable_location}."
        ) from None
    for submodule_name, path in recipe.design.backbones.items():
        load_backbone(model, submodule_name, recipe_file.resolve_path(path))
    return model


def train_models(config: TrainingConfig) -> Iterator[TrainingResult]:
    """Train or resume the recipe's model, once per fold with `config.cross_validate`, and yield each result.

    Under torchrun, only rank 0 writes and yields. Raise `InputError` for an invalid recipe, data set or saved state.
    """
    recipe_file = find_recipe(config.recipe)
    recipe = recipe_file.load()
    if recipe.training is None:
        raise InputError(f"{recipe_file.path} has no [training] table. See docs/training.md for its keys.")
    torch.set_num_threads(config.thread_count)
    with join_workers(config.device) as worker:
        schedule = recipe.training
        if schedule.bfloat16 is None:
            schedule = replace(schedule, bfloat16=has_bfloat16(worker.device))
        factory = JobFactory(config=config, recipe_file=recipe_file, recipe=recipe, schedule=schedule, worker=worker)
        for job in factory.create_jobs():
            is_new_run = job.state is None
            checkpoint_path = job.output_directory / f"{recipe_file.name}.pt"
            if checkpoint_path.name == STATE_FILE or (is_new_run and checkpoint_path.exists()):
                raise InputError(f"Training would overwrite {checkpoint_path}. Rename the recipe, or change --output.")

            torch.manual_seed(schedule.seed)
            model_config = ModelConfig(
                spec=job.task.spec, without=recipe.design.without, pretrained=recipe.design.pretrained and is_new_run
            )
            model = move_model(build_model(recipe_file, recipe, model_config), worker.device)
            if is_new_run:
                job.task.initialize_model(model)

            job.output_directory.mkdir(parents=True, exist_ok=True)
            if recipe.training.bfloat16 is None and not schedule.bfloat16 and worker.rank == 0:
                logger.info("Training in float32, since this processor has no bfloat16 instructions.")
            trainer = Trainer(model, job.task, recipe, schedule, job.output_directory, worker)
            if job.state is not None:
                trainer.restore_state(job.state)
            scores = trainer.fit()
            if worker.rank == 0:
                save_checkpoint(checkpoint_path, recipe.model, model_config, model.cpu())
                yield TrainingResult(checkpoint_path=checkpoint_path, scores=scores)
