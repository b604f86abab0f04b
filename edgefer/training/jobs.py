"""Loads the data that a recipe and a `TrainingConfig` specify, and creates one job per model to train."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Iterator, Sequence

import torch
from msgspec.structs import replace

from edgefer.datasets.faces import FaceSet, concatenate_face_sets, list_labels, load_faces
from edgefer.datasets.unlabelled import load_unlabelled
from edgefer.errors import InputError
from edgefer.metadata.architectures import get_architecture
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.labels import UNCERTAIN
from edgefer.metadata.recipe import Recipe, RecipeFile, Schedule, list_bundled_recipes
from edgefer.training.classifier_data import ClassifierSources, build_classifier_data
from edgefer.training.config import TrainingConfig
from edgefer.training.devices import Worker
from edgefer.training.pretrained import PretrainedClassifier
from edgefer.training.tasks.classifier import ClassifierTask
from edgefer.training.tasks.face_networks import create_face_task
from edgefer.training.trainer import STATE_FILE, Task, read_state


@dataclass(frozen=True)
class Job:
    """One model to train."""

    output_directory: Path
    task: Task
    state: dict[str, Any] | None  # That of an earlier run in `output_directory`.


def find_state(directory: Path) -> dict[str, Any] | None:
    """Return the training state in `directory`, or None if it has none."""
    path = directory / STATE_FILE
    return read_state(path) if path.exists() else None


def find_checkpoint(recipe_file: RecipeFile, key: str, name: str) -> Path:
    """Return the path of `name`, the value of the recipe's `key`. Raise `InputError` if the file is missing."""
    if name in BUNDLED_MODELS:
        return WEIGHTS_DIRECTORY / f"{name}.pt"
    path = recipe_file.resolve_path(name)
    if path.exists():
        return path
    remedy = "Check the path."
    if path.stem in list_bundled_recipes():
        remedy = f"Create it with the recipe {path.stem}: `edgefer train {path.stem} --output {path.parent} ...`."
    raise InputError(f"The {key} checkpoint {path} of the recipe {recipe_file.name} does not exist. {remedy}")


def check_labels(labels: tuple[str, ...], teachers: Sequence[PretrainedClassifier]) -> None:
    """Raise `InputError` if `labels` cannot be trained, or differ from those of one of `teachers`."""
    if len(labels) < 2 or UNCERTAIN in labels:
        raise InputError(f"Training requires two or more labels, none of them '{UNCERTAIN}', got {', '.join(labels)}.")
    for teacher in teachers:
        if teacher.spec.labels != labels:
            raise InputError(
                f"The teacher {teacher.path} has the labels {', '.join(teacher.spec.labels)}. "
                f"Use one with {', '.join(labels)}."
            )


@dataclass(frozen=True)
class JobFactory:
    """Creates the jobs for `recipe`, the content of `recipe_file`. `schedule.bfloat16` is not None."""

    config: TrainingConfig
    recipe_file: RecipeFile
    recipe: Recipe
    schedule: Schedule
    worker: Worker

    def create_jobs(self) -> Iterator[Job]:
        """Yield one job, or one per fold. Raise `InputError` for invalid data, or options that the model lacks."""
        if get_architecture(self.recipe.model, self.recipe.design.without).task == "classify":
            yield from self.create_classifier_jobs()
        else:
            yield self.create_face_network_job()

    def create_face_network_job(self) -> Job:
        config = self.config
        if config.public_paths or config.unlabelled_paths or config.is_cropped or config.cross_validate:
            raise InputError(
                f"{self.recipe.model} trains on --data alone. "
                "Remove --public, --unlabelled, --cropped and --cross-validate."
            )
        task = create_face_task(
            self.recipe.model, config.data_paths, self.schedule, self.worker.device, config.finder_path
        )
        return Job(output_directory=config.output_directory, task=task, state=find_state(config.output_directory))

    def create_classifier_jobs(self) -> Iterator[Job]:
        classes = self.recipe.classes
        if self.config.unlabelled_paths and not classes.teacher_names:
            raise InputError(
                f"--unlabelled requires a teacher. Set one under [classes] in {self.recipe_file.editable_location}."
            )
        if classes.pool and (self.config.public_paths or self.config.cross_validate):
            raise InputError(
                "A pool holds one fold of --data. "
                f"Remove --public and --cross-validate, or remove pool from {self.recipe_file.editable_location}."
            )
        sources = self.load_classifier_sources()
        pool_path = str(self.recipe_file.resolve_path(classes.pool)) if classes.pool else None
        directories = {classes.fold: self.config.output_directory}
        if self.config.cross_validate:
            directories = {fold: self.config.output_directory / f"fold-{fold}" for fold in range(classes.folds)}
        for fold, directory in directories.items():
            state = find_state(directory)
            spec = sources.build_spec(None if state is None else tuple(state.get("named_outputs", ())))
            fold_classes = replace(classes, labels=sources.labels, fold=fold, pool=pool_path)
            data = build_classifier_data(sources, spec, fold_classes, self.schedule, self.worker)
            task = ClassifierTask(data, fold_classes, self.schedule, sources.base_model, self.worker)
            yield Job(output_directory=directory, task=task, state=state)

    def open_classifier(self, key: str, name: str, dtype: torch.dtype) -> PretrainedClassifier:
        return PretrainedClassifier(find_checkpoint(self.recipe_file, key, name), self.worker.device, dtype)

    def load_classifier_sources(self) -> ClassifierSources:
        config = self.config
        classes = self.recipe.classes
        model_input = get_architecture(self.recipe.model).get_input(self.recipe.design.side)
        base_model = None
        if classes.start_from:
            base_model = self.open_classifier("start_from", classes.start_from, torch.float32)
        teacher_dtype = torch.bfloat16 if self.schedule.bfloat16 else torch.float32
        teachers = [self.open_classifier("teacher", name, teacher_dtype) for name in classes.teacher_names]
        labels = classes.labels or list_labels([*config.data_paths, *config.public_paths])
        check_labels(labels, teachers)

        def load_face_sets(paths: Sequence[Path]) -> FaceSet:
            face_sets = [load_faces(path, "training", labels, model_input, config.is_cropped) for path in paths]
            return concatenate_face_sets(face_sets)

        return ClassifierSources(
            name=self.recipe_file.name,
            input=model_input,
            labels=labels,
            primary=load_face_sets(config.data_paths),
            public=load_face_sets(config.public_paths) if config.public_paths else None,
            unlabelled_paths=config.unlabelled_paths,
            load_unlabelled=partial(
                load_unlabelled, config.unlabelled_paths, len(labels), process_count=config.thread_count
            ),
            base_model=base_model,
            teachers=teachers,
        )
