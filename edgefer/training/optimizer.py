"""The optimizers that a recipe can name, their learning rate, and sharpness-aware steps."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edgefer.metadata.recipe import Schedule

WARM_UP_FRACTION = 0.02
SGD_MOMENTUM = 0.9
DEPTH_GROUP_COUNT = 12  # For `layer_decay`.


def get_learning_rate(schedule: Schedule, step: int) -> float:
    """Return the learning rate at `step`: a linear warm-up, then cosine decay to zero."""
    progress = (step + 1) / (schedule.steps + 1)
    return schedule.learning_rate * min(progress / WARM_UP_FRACTION, 1.0) * (1 + math.cos(math.pi * progress)) / 2


def get_rate_scales(model: nn.Module, layer_decay: float) -> dict[Tensor, float]:
    """Return each parameter's learning rate multiplier: `layer_decay` to the power of its depth from the output."""
    parameters = list(model.parameters())
    return {
        parameter: layer_decay ** (DEPTH_GROUP_COUNT * depth // len(parameters))
        for depth, parameter in enumerate(reversed(parameters))
    }


def view_as_matrix(filters: Tensor) -> Tensor:
    """Return `filters` with one row per output channel. The result is a view, since they are channels-last."""
    return filters.movedim(1, -1).flatten(1)


class WithoutBfloat16(TorchFunctionMode):
    """Skips casts to bfloat16. PyTorch's Muon always casts, and emulating that takes a third of a CPU step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.bfloat16 or (func is Tensor.to and kwargs.get("dtype") is torch.bfloat16):
            return args[0].clone()
        return func(*args, **kwargs)


class Optimizer:
    """The optimizer that `schedule` names. "muon" uses Muon for the hidden dense layers, and AdamW for the rest.

    Learning rates are device tensors, so that a captured `step` follows `set_learning_rate`.
    """

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        self.model = model
        self.schedule = schedule
        device = next(model.parameters()).device
        dense_weights = [
            layer.weight
            for layer in model.modules()
            if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        ]
        hidden_weights = [weight for weight in dense_weights[1:-1] if weight.requires_grad]
        self.muon_weights = hidden_weights if schedule.optimiser == "muon" else []
        # Muon reads its rate on the host. So it writes a unit step into these matrices, which `step` then scales.
        self.muon_updates = [nn.Parameter(torch.zeros_like(view_as_matrix(weight))) for weight in self.muon_weights]
        scales = get_rate_scales(model, schedule.layer_decay)
        self.rates = {scale: torch.zeros((), device=device) for scale in scales.values()}
        self.muon_rates = [self.rates[scales[weight]] for weight in self.muon_weights]

        muon_weights = set(self.muon_weights)
        grouped: defaultdict[tuple[bool, float], list[Tensor]] = defaultdict(list)
        for parameter in model.parameters():
            if parameter not in muon_weights:
                grouped[parameter.ndim <= 1, scales[parameter]].append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": parameters, "lr": self.rates[scale], "weight_decay": 0.0 if is_vector else schedule.weight_decay}
            for (is_vector, scale), parameters in sorted(grouped.items(), key=lambda item: item[0])
        ]
        self.optimizers: list[torch.optim.Optimizer] = []
        if self.muon_weights:
            self.optimizers.append(
                torch.optim.Muon(self.muon_updates, lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
            )
        if schedule.optimiser == "sgd":
            self.optimizers.append(torch.optim.SGD(groups, momentum=SGD_MOMENTUM, fused=True))
        else:
            self.optimizers.append(torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda"))

    def set_learning_rate(self, step: int) -> None:
        """Update the rate tensors in place for `step`."""
        for scale, rate in self.rates.items():
            rate.fill_(scale * get_learning_rate(self.schedule, step))

    def get_state(self) -> list[dict[str, Any]]:
        """Return the state dict of each underlying optimizer."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state(self, state_dicts: list[dict[str, Any]]) -> None:
        """Restore the moments from a result of `get_state`. Rates and options stay those of this run's device."""
        for optimizer, state_dict in zip(self.optimizers, state_dicts):
            groups = optimizer.param_groups
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state_dict["state"]})
            optimizer.param_groups = groups

    def step(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Update the weights, and return the loss before the update."""
        loss = self.compute_gradients(compute_loss)
        if self.schedule.sam_radius:
            self.compute_sharpness_aware_gradients(compute_loss)
        for update, weight in zip(self.muon_updates, self.muon_weights):
            update.grad = None if weight.grad is None else view_as_matrix(weight.grad)
        with nullcontext() if self.schedule.bfloat16 else WithoutBfloat16():
            for optimizer in self.optimizers:
                optimizer.step()
        with torch.no_grad():
            for update, weight, rate in zip(self.muon_updates, self.muon_weights, self.muon_rates):
                matrix = view_as_matrix(weight)
                matrix.addcmul_(update.sub_(matrix, alpha=self.schedule.weight_decay), rate)
                update.zero_()
        return loss

    def compute_gradients(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        self.model.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss.detach()

    def compute_sharpness_aware_gradients(self, compute_loss: Callable[[], Tensor]) -> None:
        """SAM: take the gradients after a gradient ascent step, then restore the weights and batch norm statistics."""
        state = {name: value.clone() for name, value in self.model.state_dict().items()}
        gradients = {parameter: parameter.grad for parameter in self.model.parameters() if parameter.grad is not None}
        step_size = self.schedule.sam_radius / (nn.utils.get_total_norm(gradients.values()) + 1e-12)
        for parameter, gradient in gradients.items():
            parameter.detach().addcmul_(gradient, step_size)
        self.compute_gradients(compute_loss)
        self.model.load_state_dict(state)
