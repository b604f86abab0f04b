"""The training task of a classifier, for any list of labels."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.metadata.manifest import EYES_CLOSED
from edgefer.metadata.recipe import ClassifierConfig, Schedule
from edgefer.training import augmentation
from edgefer.training.classifier_data import ClassifierData
from edgefer.training.devices import Worker
from edgefer.training.inputs import build_input, convert_images, score_crops
from edgefer.training.pretrained import PretrainedClassifier, fit_head, list_output_names
from edgefer.training.sampling import FaceSampler, compute_balanced_weights, concatenate_batches
from edgefer.training.targets import get_sigmoid_targets, split_targets
from edgefer.training.trainer import Predict, create_predictor

SIGMOID_LOSS_WEIGHT = 0.5
FINAL_STEPS_FRACTION = 0.08
FINAL_SEVERITY = 0.25  # In the final steps, few faces are erased or blended.
POOL_POSE_MAGNITUDE = 0.15  # Small, since the pool's targets are for its unmodified images.
MIN_CONTRAST_GAIN = 0.45
FITTING_FACE_COUNT = 4000  # For a new head, or for a PCA projection.
LOGIT_GAINS = np.geomspace(0.5, 3, 60)  # The inverse temperatures that calibration compares.


def select_logit_gain(logits: Tensor, ground_truth: Tensor) -> float:
    """Return the element of `LOGIT_GAINS` that minimizes the cross-entropy of `logits`."""
    # As in Platt scaling, label smoothing bounds the confidence when a small validation set has no error.
    smoothing = 1 / (len(ground_truth) + 1)
    losses = [functional.cross_entropy(logits * gain, ground_truth, label_smoothing=smoothing) for gain in LOGIT_GAINS]
    return float(LOGIT_GAINS[int(torch.stack(losses).argmin())])


class ClassifierTask:
    """A `Task` with cross-entropy on the labels, and binary cross-entropy on the sigmoid outputs.

    `base_model` provides the initial weights, if the recipe has `start_from`.
    """

    def __init__(
        self,
        data: ClassifierData,
        classes: ClassifierConfig,
        schedule: Schedule,
        base_model: PretrainedClassifier | None,
        worker: Worker,
    ) -> None:
        self.data = data
        self.spec = data.spec
        self.fingerprint = data.fingerprint
        self.classes = classes
        self.schedule = schedule
        self.base_model = base_model
        self.worker = worker
        self.frame_count = 2 if self.spec.input.memory else 1  # A model with memory learns from jittered pairs.
        face_count = max(schedule.batch_size // (len(data.example_sets) * self.frame_count), 1)
        self.samplers = []
        for examples in data.example_sets:
            soft_labels = split_targets(examples.targets, self.spec).soft_labels
            weights = compute_balanced_weights(soft_labels, classes.balance) if classes.balance else None
            self.samplers.append(FaceSampler(examples, weights, face_count, schedule.seed, worker.device))
        # The loss is linear in its targets, so scaling them gives alpha * primary loss + (1 - alpha) * public loss.
        self.set_weights = [classes.alpha, 1 - classes.alpha] if len(data.example_sets) > 1 else [1.0]
        target_scales = len(data.example_sets) * torch.tensor(self.set_weights, device=worker.device)
        self.target_scales = target_scales.repeat_interleave(face_count * self.frame_count)[:, None]
        self.severity = torch.ones((), device=worker.device)

    def initialize_model(self, model: nn.Module) -> None:
        """Copy the base model's weights and fit any new outputs, or fit the PCA projection of a model with one."""
        if self.base_model:
            self.base_model.transfer_weights(model, self.spec)
            if set(list_output_names(self.spec)) - set(list_output_names(self.base_model.spec)):
                batch_count = min(FITTING_FACE_COUNT // self.schedule.batch_size + 1, self.schedule.steps)
                predict = create_predictor(model)
                batches = (self.sample_step(predict, step) for step in range(batch_count))
                fit_head(model, batches, self.compute_loss)
        elif callable(fit_projection := getattr(model, "fit_projection", None)):
            examples = self.data.example_sets[0]
            images = examples.images[torch.randint(len(examples), (FITTING_FACE_COUNT,))].to(self.worker.device)
            fit_projection(build_input(convert_images(images / 255, self.spec.input), self.spec.input))

    def sample_step(self, predict: Predict, step: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        self.begin_step(predict, step)
        return self.sample_batch()

    def begin_step(self, predict: Predict, step: int) -> None:
        is_final = step >= math.ceil((1 - FINAL_STEPS_FRACTION) * self.schedule.steps)
        self.severity.fill_(FINAL_SEVERITY if is_final else 1)
        for sampler in self.samplers:
            sampler.load_batch(step * self.worker.count + self.worker.rank)

    def sample_batch(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        images, targets = (
            tensor.repeat_interleave(self.frame_count, 0) for tensor in concatenate_batches(self.samplers)
        )
        if self.classes.pool:
            images = augmentation.jitter_pose(images, POOL_POSE_MAGNITUDE, "bicubic").clamp_(0, 1)
        else:
            images = augmentation.jitter_faces(images, self.severity)
        signed = augmentation.jitter_contrast(convert_images(images, self.spec.input), MIN_CONTRAST_GAIN)
        if not self.classes.pool:
            signed, targets = augmentation.apply_mixup(signed, targets, self.severity, self.frame_count)
        if self.data.distiller and self.classes.teach_each_step:
            targets = self.data.distiller.apply_soft_targets((signed + 1) / 2, targets)
        inputs = build_input(signed, self.spec.input)
        if self.frame_count > 1:
            inputs = inputs.unflatten(0, (-1, self.frame_count))
        return inputs, (targets * self.target_scales,)

    def compute_loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        soft_labels, values, weights = split_targets(targets[0], self.spec)
        label_logits, sigmoid_logits = outputs.flatten(0, -2).tensor_split([len(self.spec.labels)], 1)
        sigmoid_losses: Tensor = weights * functional.softplus(sigmoid_logits) - values * sigmoid_logits
        return functional.cross_entropy(label_logits, soft_labels) + SIGMOID_LOSS_WEIGHT * sigmoid_losses.sum(1).mean()

    def predict_validation_logits(self, predict: Predict) -> Tensor:
        return score_crops(predict, self.data.validation.images, self.spec, self.worker.device)

    def validate(self, predict: Predict) -> dict[str, float]:
        return self.compute_scores(self.predict_validation_logits(predict))

    def compute_scores(self, outputs: Tensor) -> dict[str, float]:
        """Return the validation scores of `outputs`, which has one row of logits per validation face."""
        logits = outputs[:, : len(self.spec.labels)]
        ground_truth = torch.from_numpy(self.data.validation.ground_truth)
        is_correct = (logits.argmax(1) == ground_truth).float()
        recalls = [is_correct[ground_truth == label].mean() for label in ground_truth.unique()]
        scores = {
            "held_out_loss": functional.cross_entropy(logits, ground_truth).item(),
            "accuracy": is_correct.mean().item(),
            "mean_recall": torch.stack(recalls).mean().item(),
        }
        errors = [
            np.nanmean(np.abs(outputs[:, self.spec.output_indices[name]].sigmoid().numpy() - values))
            for name, values in get_sigmoid_targets(self.data.validation).items()
            if name != EYES_CLOSED and name in self.spec.named_outputs
        ]
        if errors:
            scores["action_unit_error"] = float(np.mean(errors))
        return scores

    def compute_prior(self) -> Tensor:
        """Return the class frequencies that the model learned. A pool's resampling keeps its teachers' prior."""
        if self.classes.pool:
            return torch.from_numpy(self.data.class_frequencies)
        prior = torch.zeros(len(self.spec.labels))
        for examples, set_weight in zip(self.data.example_sets, self.set_weights):
            soft_labels = split_targets(examples.targets, self.spec).soft_labels
            weights = compute_balanced_weights(soft_labels, self.classes.balance)
            prior += set_weight * weights @ soft_labels / weights.sum()
        return prior

    @torch.no_grad()
    def finalize_model(self, model: nn.Module, predict: Predict) -> dict[str, float]:
        """Apply the prior correction and temperature scaling to the head, and return the validation scores.

        Soft labels and mixup leave the model underconfident.
        """
        label_count = len(self.spec.labels)
        weight = model.get_parameter("head.weight")[:label_count]
        bias = model.get_parameter("head.bias")[:label_count]
        log_prior = self.compute_prior().clamp_min(1e-4).log()
        bias -= self.classes.prior_correction * (log_prior - log_prior.mean()).to(bias)
        outputs = self.predict_validation_logits(predict)
        gain = select_logit_gain(outputs[:, :label_count], torch.from_numpy(self.data.validation.ground_truth))
        weight *= gain
        bias *= gain
        outputs[:, :label_count] *= gain  # The head is linear, so no further forward pass is needed.
        return self.compute_scores(outputs)
