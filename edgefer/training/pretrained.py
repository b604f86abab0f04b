"""Pretrained weights: teachers, base models for fine-tuning, and external backbones."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edgefer.errors import InputError
from edgefer.metadata.labels import normalize_label
from edgefer.metadata.manifest import ModelSpec
from edgefer.models.checkpoint import load_classifier, load_classifier_spec, read_state_dict
from edgefer.training.devices import move_model
from edgefer.training.inputs import score_crops
from edgefer.training.trainer import Predict, create_predictor

HEAD_L2_PENALTY = 1e-3


def list_output_names(spec: ModelSpec) -> list[str]:
    """Return the name of each row of a classifier's head."""
    return [*map(normalize_label, spec.labels), *spec.sigmoid_outputs]


class PretrainedClassifier:
    """The classifier checkpoint at `path`. Its model is loaded to `device`, as `dtype`, on first use."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.path = path
        self.device = device
        self.dtype = dtype
        self.spec = load_classifier_spec(path)

    @cached_property
    def model(self) -> nn.Module:
        return move_model(load_classifier(self.path)[0].to(self.dtype), self.device)

    @cached_property
    def predict(self) -> Predict:
        return create_predictor(self.model)

    def predict_sigmoid_outputs(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        """Return each sigmoid output's values for `crops`, by name."""
        values = score_crops(self.predict, crops, self.spec, self.device).sigmoid().numpy()
        return {name: values[:, index] for name, index in self.spec.output_indices.items()}

    def transfer_weights(self, model: nn.Module, spec: ModelSpec) -> None:
        """Copy the feature weights to `model`, and the head's rows for the outputs that `spec` shares.

        Raise `InputError` if the architectures differ.
        """
        weights = self.model.state_dict()
        initial = model.state_dict()
        feature_names = [name for name in initial if not name.startswith("head.")]
        if weights.keys() != initial.keys() or any(weights[key].shape != initial[key].shape for key in feature_names):
            raise InputError(f"{self.path} has another architecture than the recipe's. Change model or start_from.")
        for name in ("head.weight", "head.bias"):
            rows = dict(zip(list_output_names(self.spec), weights[name]))
            initial_rows = zip(list_output_names(spec), initial[name])
            weights[name] = torch.stack([rows.get(output, initial_row) for output, initial_row in initial_rows])
        model.load_state_dict(weights)


def fit_head(
    model: nn.Module, batches: Iterable[tuple[Tensor, Sequence[Tensor]]], compute_loss: Callable[..., Tensor]
) -> None:
    """Fit only the head of `model` to `batches` with L-BFGS.

    At a learning rate that preserves the features, a new class would take thousands of steps.
    """
    head = model.get_submodule("head")
    predict = create_predictor(model)
    feature_batches = []
    target_batches = []
    with head.register_forward_pre_hook(lambda _, inputs: feature_batches.append(inputs[0].flatten(1))):
        for inputs, batch_targets in batches:
            predict(inputs)
            target_batches.append(batch_targets)
    features = torch.cat(feature_batches)
    targets = [torch.cat(tensors) for tensors in zip(*target_batches)]
    weight = head.get_parameter("weight")
    bias = head.get_parameter("bias")
    weight_change = features.new_zeros(len(weight), features.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([weight_change, bias], max_iter=100, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        solver.zero_grad()
        outputs = features @ (weight.detach().flatten(1) + weight_change).T + bias
        total = compute_loss(outputs, *targets) + HEAD_L2_PENALTY * weight_change.square().sum()
        total.backward()
        return total

    solver.step(compute_objective)
    weight.detach().add_(weight_change.detach().view(weight.shape))


def load_backbone(model: nn.Module, submodule_name: str, path: Path) -> None:
    """Load a submodule of `model` from the state dict at `path`, and freeze it if it has a `freeze` method.

    Extra keys are ignored. Raise `InputError` for an unknown `submodule_name`, a missing key or a wrong shape.
    """
    submodules = dict(model.named_children())
    if submodule_name not in submodules:
        raise InputError(f"backbones has the key '{submodule_name}', which is not one of {', '.join(submodules)}.")
    submodule = submodules[submodule_name]
    state = read_state_dict(path)
    expected = {name: value for name, value in submodule.state_dict().items() if "num_batches" not in name}
    for name, value in expected.items():
        if getattr(state.get(name), "shape", None) != value.shape:
            raise InputError(
                f"{path} has no {name} of shape {tuple(value.shape)}. Use weights for the {submodule_name} backbone."
            )
    submodule.load_state_dict({name: state[name] for name in expected}, strict=False)
    if callable(freeze := getattr(submodule, "freeze", None)):
        freeze()
