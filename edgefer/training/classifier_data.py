"""Builds one fold's training examples from a classifier's data sets, with the teachers' targets."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Callable, Sequence

import numpy as np
from msgspec import structs

from edgefer.datasets.faces import FaceSet, concatenate_face_sets
from edgefer.errors import InputError
from edgefer.metadata.manifest import EYES_CLOSED, ModelSpec, Preprocessing, hash_file
from edgefer.metadata.recipe import ClassifierConfig, Schedule
from edgefer.training.devices import Worker
from edgefer.training.distillation import Distiller
from edgefer.training.inputs import stack_crops
from edgefer.training.pool import build_pool, load_pool, save_pool
from edgefer.training.pretrained import PretrainedClassifier
from edgefer.training.splits import split_faces
from edgefer.training.targets import Examples, build_targets, get_sigmoid_targets, split_targets

MAX_TEACHER_CONFIDENCE = 0.9  # Without a pool, unlabelled faces above this are skipped: their gradients are small.


@dataclass(frozen=True)
class ClassifierData:
    """The training and validation data of one fold."""

    spec: ModelSpec
    example_sets: list[Examples]  # The primary set, then any public set. With a pool, only the pool.
    validation: FaceSet
    class_frequencies: np.ndarray  # Of the labelled training faces.
    distiller: Distiller | None
    fingerprint: str


@dataclass(frozen=True)
class ClassifierSources:
    """The data sets and checkpoints that all folds share."""

    name: str
    input: Preprocessing
    labels: tuple[str, ...]
    primary: FaceSet  # From --data.
    public: FaceSet | None
    unlabelled_paths: Sequence[Path]
    load_unlabelled: Callable[[Preprocessing], FaceSet]  # Slow, and not needed once a pool exists.
    base_model: PretrainedClassifier | None  # The recipe's `start_from`.
    teachers: Sequence[PretrainedClassifier]

    @cached_property
    def unlabelled(self) -> FaceSet:
        """The unlabelled faces, cropped to the shape of the labelled set that they are appended to."""
        crop = (self.public or self.primary).images[0]
        spec = structs.replace(self.input, width=crop.shape[1], height=crop.shape[0])
        if crop.ndim == 2:
            spec = structs.replace(spec, colour="grey", mean=(0.5,), std=(0.5,))
        return self.load_unlabelled(spec)

    def build_spec(self, named_outputs: tuple[str, ...] | None) -> ModelSpec:
        """Return a spec with exactly the sigmoid outputs that the data, base model or teachers provide targets for.

        A resumed run passes the `named_outputs` that it began with.
        """
        names = [name for faces in (self.primary, self.public) if faces for name in get_sigmoid_targets(faces)]
        for model in filter(None, (self.base_model, *self.teachers)):
            names += model.spec.sigmoid_outputs
        if named_outputs is None:
            named_outputs = tuple(sorted(set(names) - {EYES_CLOSED}))
        return ModelSpec(
            name=self.name,
            task="classify",
            input=self.input,
            labels=self.labels,
            scores="logits",
            eyes_closed=EYES_CLOSED in names,
            named_outputs=named_outputs,
        )

    def build_examples(self, faces: FaceSet, spec: ModelSpec) -> Examples:
        """Return `faces` as tensors. The base model labels the outputs that they lack, so fine-tuning keeps those."""
        sigmoid_targets = get_sigmoid_targets(faces)
        if self.base_model and set(self.base_model.spec.sigmoid_outputs) - set(sigmoid_targets):
            sigmoid_targets = {**self.base_model.predict_sigmoid_outputs(faces.images), **sigmoid_targets}
        return Examples(
            images=stack_crops(faces.images, spec.input),
            targets=build_targets(faces.soft_labels, sigmoid_targets, spec),
        )


def compute_fingerprint(face_sets: Sequence[FaceSet], classes: ClassifierConfig) -> str:
    """Return a string that identifies the faces, labels and sampling options. Saved runs and pools store it."""
    checksums = [zlib.crc32(array.tobytes()) for faces in face_sets for array in (faces.ground_truth, faces.names)]
    return repr((classes.labels, checksums, classes.alpha, classes.balance))


def open_pool(
    path: Path,
    sources: ClassifierSources,
    faces: FaceSet,
    classes: ClassifierConfig,
    distiller: Distiller,
    worker: Worker,
) -> tuple[Examples, str]:
    """Return the pool and its fingerprint. The first worker builds it if it is missing."""
    spec = distiller.spec
    fingerprint = repr(
        (
            compute_fingerprint([faces], structs.replace(classes, balance=0.0)),
            spec.sigmoid_outputs,
            [hash_file(teacher.path) for teacher in sources.teachers],
            [directory.resolve().name for directory in sources.unlabelled_paths],
            classes.teacher_share,
            classes.pool_size,
        )
    )
    if worker.rank == 0 and not path.exists():
        sources = replace(sources, base_model=None)  # The pool must not depend on which student builds it.
        unlabelled = None
        if sources.unlabelled_paths:
            unlabelled = distiller.label_examples(sources.build_examples(sources.unlabelled, spec))
        pool = build_pool(sources.build_examples(faces, spec), unlabelled, distiller, classes.pool_size)
        save_pool(path, pool, fingerprint)
    worker.broadcast(None)  # A barrier.
    return load_pool(path, fingerprint), fingerprint


def append_unlabelled_faces(faces: FaceSet, sources: ClassifierSources, distiller: Distiller) -> FaceSet:
    """Return `faces`, followed by the unlabelled faces below `MAX_TEACHER_CONFIDENCE` with the teachers' labels."""
    examples = distiller.label_examples(sources.build_examples(sources.unlabelled, distiller.spec))
    soft_labels = split_targets(examples.targets, distiller.spec).soft_labels.numpy()
    labelled = replace(sources.unlabelled, soft_labels=soft_labels, ground_truth=soft_labels.argmax(1))
    return concatenate_face_sets([faces, labelled[soft_labels.max(1) < MAX_TEACHER_CONFIDENCE]])


def build_classifier_data(
    sources: ClassifierSources, spec: ModelSpec, classes: ClassifierConfig, schedule: Schedule, worker: Worker
) -> ClassifierData:
    """Return the data of fold `classes.fold`. `classes.pool` must be relative to the working directory, or absolute.

    Raise `InputError` if a label has no training face, or if the pool is from other data.
    """
    training, validation = split_faces(sources.primary, classes.folds, classes.fold, schedule.seed)
    face_sets = [training, sources.public] if sources.public else [training]
    for index, label in enumerate(spec.labels):
        if not any((faces.ground_truth == index).any() for faces in face_sets):
            raise InputError(f"The label '{label}' has no training face. Add faces of several subjects, or remove it.")
    class_frequencies = np.concatenate([faces.soft_labels for faces in face_sets]).mean(0)
    distiller = None
    if sources.teachers:
        distiller = Distiller(teachers=sources.teachers, teacher_weight=classes.teacher_share, spec=spec)

    if distiller and classes.pool:
        pool, fingerprint = open_pool(
            Path(classes.pool), sources, concatenate_face_sets(face_sets), classes, distiller, worker
        )
        example_sets = [pool[: schedule.steps * schedule.batch_size * worker.count]]
    else:
        if distiller and sources.unlabelled_paths:
            face_sets[-1] = append_unlabelled_faces(face_sets[-1], sources, distiller)
        fingerprint = compute_fingerprint(face_sets, classes)
        example_sets = [sources.build_examples(faces, spec) for faces in face_sets]
        if distiller and not classes.teach_each_step:
            example_sets = [distiller.label_examples(examples) for examples in example_sets]
    return ClassifierData(
        spec=spec,
        example_sets=example_sets,
        validation=validation,
        class_frequencies=class_frequencies,
        distiller=distiller,
        fingerprint=fingerprint,
    )
