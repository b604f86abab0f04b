"""Loading a PyTorch model from a checkpoint, a torch.export file, `timm:NAME` or `MODULE:FACTORY`."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from edgefer.errors import InputError
from edgefer.export.loaders.base import build_model_spec, check_no_description
from edgefer.export.loaders.torch import TorchSource
from edgefer.metadata.manifest import ModelSpec
from edgefer.metadata.recipe import ModelDescription
from edgefer.models.checkpoint import load_checkpoint, read_state_dict
from edgefer.utils.extras import require_extra


class ProgramWrapper(nn.Module):
    """Wraps a torch.export program, whose own `train` and `eval` methods raise."""

    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        self.program = program
        self.training = False

    def train(self, mode: bool = True) -> ProgramWrapper:
        return self

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.program(images)
        return scores


def load_weights(module: nn.Module, path: Path) -> None:
    """Load the state dict at `path` into `module`. Raise `InputError` if its keys or shapes differ."""
    try:
        module.load_state_dict(read_state_dict(path))
    except (RuntimeError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path} does not match the model: {cause} Check the architecture, --labels and --colour."
        ) from None


def build_timm_module(name: str, spec: ModelSpec) -> nn.Module:
    """Return timm's architecture `name` with the input and labels of `spec`, and random weights."""
    with require_extra("export", "A timm model"):
        import timm

        from edgefer.models.timm_classifier import create_timm_model
    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'. Choose one from timm.list_models().")
    input_size = (spec.input.width, spec.input.height)
    return create_timm_model(
        name, input_size, num_classes=len(spec.labels), in_chans=spec.input.channels, exportable=True
    )


def call_factory(specifier: str) -> nn.Module:
    """Import `MODULE:FACTORY`, searching the working directory first, and return the module that it builds."""
    module_name, _, factory_name = specifier.rpartition(":")
    working_directory = os.getcwd()
    sys.path.insert(0, working_directory)
    try:
        module = getattr(importlib.import_module(module_name), factory_name)()
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"Calling {specifier} failed with {type(error).__name__}: {error}. "
            "Specify a function without arguments, in a module that is importable from the working directory."
        ) from None
    finally:
        sys.path.remove(working_directory)
    if not isinstance(module, nn.Module):
        raise InputError(f"{specifier} must return a torch.nn.Module, got {type(module).__name__}.")
    return module


def load_program_source(path: Path, description: ModelDescription) -> TorchSource:
    """Load the torch.export file at `path`. The input size defaults to that of its example input."""
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback before it raises.
    try:
        program = torch.export.load(path)
        (example,), _ = program.example_inputs
        example_size = (example.shape[3], example.shape[2])
        module = ProgramWrapper(program.module())
    except Exception as error:  # A corrupt archive can fail anywhere in the loader.
        raise InputError(
            f"Cannot load {path} as a torch.export program that takes one batch of images ({error}). Save it again."
        ) from None
    return TorchSource(module, build_model_spec(path.stem, description, example_size))


def load_torch_source(model: str, weights: Path | None, description: ModelDescription) -> TorchSource:
    """Load the PyTorch model that `model` specifies. The arguments are those of `open_source`."""
    path = Path(model)
    if path.is_file():
        if path.suffix.lower() == ".pt2":
            return load_program_source(path, description)
        module, spec = load_checkpoint(path)
        check_no_description(model, description)
        return TorchSource(module, spec)
    spec = build_model_spec(model.rpartition(":")[2], description)
    if model.startswith("timm:"):
        if not weights:
            raise InputError(f"{model} would have random weights. Pass its state dict as --weights.")
        module = build_timm_module(spec.name, spec)
    else:
        module = call_factory(model)
    if weights:
        load_weights(module, weights)
    return TorchSource(module.float().eval(), spec)
