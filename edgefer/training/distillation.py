"""Knowledge distillation: soft targets from trained classifiers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor

from edgefer.metadata.manifest import ModelSpec
from edgefer.training.inputs import score_images
from edgefer.training.pretrained import PretrainedClassifier
from edgefer.training.targets import Examples, split_targets

TEMPERATURE = 1.5  # A calibrated model is more confident than the FER+ vote distribution by about this factor.
LABELLING_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Distiller:
    """Computes a student's targets from an ensemble of `teachers`."""

    teachers: Sequence[PretrainedClassifier]
    teacher_weight: float  # In each known target. The data's own label has the remaining weight.
    spec: ModelSpec  # The student's.

    def apply_soft_targets(self, images: Tensor, targets: Tensor, use_both_views: bool = False) -> Tensor:
        """Blend `targets` with the teachers' mean outputs for `images`, which also replace unknown targets.

        Teachers alternate between the flipped and the original image, or each scores both with `use_both_views`. The
        flipped image is first, since the original gives no gradient to a student initialized from its teacher.
        """
        views = images.flip(3), images
        label_logits = []
        sigmoid_logits: dict[str, list[Tensor]] = {name: [] for name in self.spec.sigmoid_outputs}
        for teacher_index, teacher in enumerate(self.teachers):
            for view in views if use_both_views else [views[teacher_index % 2]]:
                outputs = score_images(teacher.predict, view, teacher.spec.input)
                label_logits.append(outputs[:, : len(self.spec.labels)])
                for name, index in teacher.spec.output_indices.items():
                    sigmoid_logits.get(name, []).append(outputs[:, index])

        blended = targets.clone()
        soft_labels, values, weights = split_targets(blended, self.spec)
        soft_labels *= 1 - self.teacher_weight
        teacher_probabilities = (torch.stack(label_logits).mean(0) / TEMPERATURE).softmax(1)
        soft_labels += (1 - soft_labels.sum(1, keepdim=True)) * teacher_probabilities
        for index, logits in enumerate(sigmoid_logits.values()):
            if logits:
                effective_weight = 1 - (1 - self.teacher_weight) * weights[:, index]
                values[:, index] *= 1 - self.teacher_weight
                values[:, index] += effective_weight * torch.stack(logits).mean(0).sigmoid()
                weights[:, index].fill_(1)
        return blended

    def label_examples(self, examples: Examples) -> Examples:
        """Return `examples` with distilled targets, so that the teachers add nothing to the cost of a step."""
        targets = []
        for start in range(0, len(examples), LABELLING_BATCH_SIZE):
            batch = examples[start : start + LABELLING_BATCH_SIZE].to(self.teachers[0].device)
            targets.append(self.apply_soft_targets(batch.images / 255, batch.targets, use_both_views=True).cpu())
        return Examples(images=examples.images, targets=torch.cat(targets))
