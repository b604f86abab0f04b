"""The optimization loop that every task shares. It resumes from its last saved step."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Callable, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from edgefer.errors import InputError
from edgefer.metadata.manifest import ModelSpec
from edgefer.metadata.recipe import Recipe, Schedule
from edgefer.models.checkpoint import read_weights_only
from edgefer.training.cuda_graph import GraphedFunction
from edgefer.training.devices import Worker, keep_depthwise_in_float32, seed_generators
from edgefer.training.optimizer import Optimizer
from edgefer.utils.files import write_atomically
from edgefer.utils.serialization import check_format_version

STATE_FILE = "state.pt"
LOG_FILE = "log.jsonl"
STATE_VERSION = 2
PREDICTION_BATCH_VALUES = {"cpu": 600_000, "cuda": 20_000_000}  # Input elements per batch.
LOSS_CHECK_INTERVAL = 50  # Steps. Reading the loss waits for the GPU.

Predict = Callable[[Tensor], Tensor]


class Task(Protocol):
    """The batches, loss and validation of one model.

    On a GPU, `sample_batch` and `compute_loss` are captured in a CUDA graph. They must use static shapes, tensors on
    the model's device and PyTorch's global generator, and never copy to or from the host.
    """

    spec: ModelSpec
    fingerprint: str  # Of the data and its settings. A run resumes only on the same ones.

    def initialize_model(self, model: nn.Module) -> None:
        """Set the initial weights of `model`, which is on its device."""

    def begin_step(self, predict: Predict, step: int) -> None:
        """Do the host's work for `step`. Tensors that `sample_batch` reads may only change in place."""

    def sample_batch(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the network input and the targets for one step."""

    def compute_loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """Return the scalar loss of `outputs` for the `targets` from `sample_batch`."""

    def validate(self, predict: Predict) -> dict[str, float]:
        """Return scores on data held out of training, with `held_out_loss` among them."""

    def finalize_model(self, model: nn.Module, predict: Predict) -> dict[str, float] | None:
        """Adjust the trained `model` in place. Return its validation scores if they are known, otherwise None."""


def create_predictor(model: nn.Module) -> Predict:
    """Return a function that runs `model` on any number of inputs. Its outputs are float32, on the model's device."""

    @torch.no_grad()
    def predict(inputs: Tensor) -> Tensor:
        weight = next(model.eval().parameters())
        batch_size = max(1, PREDICTION_BATCH_VALUES[weight.device.type] // inputs[0].numel())
        return torch.cat([model(batch.to(weight)) for batch in inputs.split(batch_size)]).float()

    return predict


def read_state(path: Path) -> dict[str, Any]:
    """Read a saved training state. Raise `InputError` if it is corrupt or has an unsupported version."""
    state: dict[str, Any] = read_weights_only(path)
    check_format_version(path, state["format_version"], STATE_VERSION)
    return state


class Trainer:
    """Trains `model`, which is on the worker's device, and writes `STATE_FILE` and `LOG_FILE` to `directory`."""

    def __init__(
        self, model: nn.Module, task: Task, recipe: Recipe, schedule: Schedule, directory: Path, worker: Worker
    ) -> None:
        self.model = model
        self.task = task
        self.schedule = schedule
        self.directory = directory
        self.worker = worker
        # The prior correction is applied after the last step, so a resumed run may change it.
        classes = msgspec.structs.replace(recipe.classes, prior_correction=0.0)
        self.recipe = Recipe(recipe.model, design=recipe.design, classes=classes)
        if worker.device.type == "cpu":
            keep_depthwise_in_float32(model)
        self.optimizer = Optimizer(model, schedule)
        self.predict = create_predictor(model)
        self.step = 0
        self.best: dict[str, Any] = {"loss": math.inf, "step": 0, "model": None}
        self.loss_sum = torch.zeros((), device=worker.device)  # Since the last validation.
        self.network: Callable[[Tensor], Tensor] = worker.wrap_model(model)
        if schedule.compile:
            self.network = torch.compile(self.network, dynamic=False)
        # DistributedDataParallel's gradient hooks run on the host.
        is_capturable = worker.device.type == "cuda" and worker.count == 1
        self.run_batch = GraphedFunction(self.train_on_batch) if is_capturable else self.train_on_batch

    def fit(self) -> dict[str, float]:
        """Train the model in place, and return its validation scores. Raise `InputError` if the loss diverges."""
        validated_step = self.step
        disable_progress = True if self.worker.rank else None  # None shows it only on a terminal.
        with tqdm(initial=self.step, total=self.schedule.steps, disable=disable_progress) as progress:
            while self.step < self.schedule.steps and not self.should_stop_early():
                self.run_step()
                progress.update()
                should_validate = self.step % self.schedule.save_every == 0 or self.step == self.schedule.steps
                if (should_validate or self.step % LOSS_CHECK_INTERVAL == 0) and not self.loss_sum.isfinite():
                    raise InputError(f"The loss is not finite at step {self.step}. Lower the recipe's learning_rate.")
                if should_validate:
                    mean_loss = self.loss_sum.item() / (self.step - validated_step)
                    progress.set_postfix(self.validate_and_save(mean_loss))
                    self.loss_sum.zero_()
                    validated_step = self.step
        if self.best["model"]:
            self.model.load_state_dict(self.best["model"])
        return self.task.finalize_model(self.model, self.predict) or self.task.validate(self.predict)

    def run_step(self) -> None:
        # Seeded by step, so that a resumed run draws the same batches, and by rank, so that workers differ.
        entropy = np.random.SeedSequence([self.schedule.seed, self.step, self.worker.rank])
        seed_generators(int(entropy.generate_state(1)[0]), self.worker.device)
        self.task.begin_step(self.predict, self.step)
        self.optimizer.set_learning_rate(self.step)
        self.run_batch()
        self.step += 1

    def train_on_batch(self) -> None:
        inputs, targets = self.task.sample_batch()
        if inputs.ndim == 4:
            inputs = inputs.to(memory_format=torch.channels_last)
        self.model.train()

        def compute_loss() -> Tensor:
            with torch.autocast(self.worker.device.type, torch.bfloat16, enabled=bool(self.schedule.bfloat16)):
                outputs = self.network(inputs)
            return self.task.compute_loss(outputs.float(), *targets)

        self.loss_sum += self.optimizer.step(compute_loss)

    def should_stop_early(self) -> bool:
        return bool(0 < self.schedule.patience * self.schedule.save_every <= self.step - self.best["step"])

    def validate_and_save(self, loss: float) -> dict[str, float]:
        scores = self.worker.broadcast({"step": self.step, "loss": loss, **self.task.validate(self.predict)})
        if self.schedule.patience and scores["held_out_loss"] < self.best["loss"]:
            weights = {name: value.clone() for name, value in self.model.state_dict().items()}
            self.best = {"loss": scores["held_out_loss"], "step": self.step, "model": weights}
        if self.worker.rank == 0:
            self.save_state()
            with (self.directory / LOG_FILE).open("a") as log:
                print(json.dumps(scores), file=log)
        return scores

    def save_state(self) -> None:
        state = {
            "format_version": STATE_VERSION,
            "schedule": msgspec.to_builtins(self.schedule),
            "recipe": msgspec.to_builtins(self.recipe),
            "fingerprint": self.task.fingerprint,
            "named_outputs": self.task.spec.named_outputs,
            "step": self.step,
            "best": self.best,
            "model": self.model.state_dict(),
            "optimiser": self.optimizer.get_state(),
        }
        with write_atomically(self.directory / STATE_FILE) as temporary_path:
            torch.save(state, temporary_path)

    def restore_state(self, state: dict[str, Any]) -> None:
        """Continue from `state`. Raise `InputError` if it is from a run with other settings or data."""
        same_data = state.get("fingerprint") == self.task.fingerprint
        same_outputs = tuple(state.get("named_outputs", ())) == self.task.spec.named_outputs
        same_recipe = "recipe" not in state or msgspec.convert(state["recipe"], Recipe) == self.recipe
        # Weights are float32 either way, so a run may move to a device with other arithmetic.
        device_options = {"bfloat16": self.schedule.bfloat16, "compile": self.schedule.compile}
        same_schedule = msgspec.convert({**state["schedule"], **device_options}, Schedule) == self.schedule
        if not (same_data and same_outputs and same_recipe and same_schedule):
            raise InputError(
                f"{self.directory / STATE_FILE} is from a run with other settings or data. "
                "Restore them, or change --output."
            )
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state(state["optimiser"])
        self.step = state["step"]
        self.best = state["best"]
