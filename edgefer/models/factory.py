"""Constructs a registered architecture by name."""

from __future__ import annotations

from importlib import import_module

from torch import nn

from edgefer.metadata.architectures import get_architecture
from edgefer.models.config import ModelConfig


def create_model(name: str, config: ModelConfig) -> nn.Module:
    """Return an untrained model of the architecture `name`. Raise `InputError` for an unknown name or ablation."""
    module_name, _, constructor_name = get_architecture(name, config.without).constructor.partition(":")
    module = import_module(f"edgefer.models.{module_name}")
    model: nn.Module = getattr(module, constructor_name)(config)
    return model
