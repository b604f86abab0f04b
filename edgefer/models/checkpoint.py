"""Checkpoints: half-precision weights, with the architecture's name and the model's spec."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from edgefer.errors import InputError
from edgefer.metadata.manifest import ModelSpec
from edgefer.models.config import ModelConfig
from edgefer.models.factory import create_model
from edgefer.utils.files import write_atomically
from edgefer.utils.serialization import check_format_version

FORMAT_VERSION = 2  # Version 1 has no `named_outputs` in its spec.
REQUIRED_KEYS = {"format_version", "architecture", "spec", "weights"}
STATE_DICT_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")  # Those of common training frameworks.


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file."""

    architecture: str
    config: ModelConfig
    weights: dict[str, Tensor]


def save_checkpoint(path: Path, architecture: str, config: ModelConfig, model: nn.Module) -> None:
    """Write `model`, which `create_model(architecture, config)` constructed, to `path` atomically."""
    # Vectors stay float32: they add little to the size, and a running variance can overflow float16.
    weights = {
        name: value.contiguous().half() if value.ndim > 1 else value for name, value in model.state_dict().items()
    }
    content = {
        "format_version": FORMAT_VERSION,
        "architecture": architecture,
        "spec": msgspec.to_builtins(config.spec),
        "without": config.without,
        "weights": weights,
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)


def read_weights_only(path: Path, mmap: bool = False) -> Any:
    """Load tensors and plain values from `path`, never pickled code. Raise `InputError` if that fails."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception:  # A corrupt file can raise any exception in the unpickler.
        raise InputError(
            f"{path} is corrupt, or holds more than weights. Save it with torch.save(model.state_dict(), path)."
        ) from None


def read_state_dict(path: Path) -> dict[str, Any]:
    """Return an external state dict, without wrapper keys or the "module." prefix. Raise `InputError` if invalid."""
    state = read_weights_only(path)
    if not isinstance(state, dict):
        raise InputError(f"{path} holds no state dict. Save it with torch.save(model.state_dict(), path).")
    for key in STATE_DICT_WRAPPER_KEYS:
        if isinstance(state.get(key), dict):
            state = state[key]
    nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    return dict(state)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read `path` without constructing its model. Raise `InputError` unless it is a supported checkpoint."""
    content = read_weights_only(path)
    if not isinstance(content, dict) or not content.keys() >= REQUIRED_KEYS:
        raise InputError(f"{path} is not an edgefer checkpoint. Name its architecture, and pass the file as --weights.")
    check_format_version(path, content["format_version"], FORMAT_VERSION)
    config = ModelConfig(spec=msgspec.convert(content["spec"], ModelSpec), without=tuple(content.get("without", ())))
    return Checkpoint(architecture=content["architecture"], config=config, weights=content["weights"])


def load_checkpoint(path: Path) -> tuple[nn.Module, ModelSpec]:
    """Return the model at `path` in evaluation mode, and its spec. Raise `InputError` as `read_checkpoint` does."""
    checkpoint = read_checkpoint(path)
    model = create_model(checkpoint.architecture, checkpoint.config)
    model.load_state_dict(checkpoint.weights)
    return model.eval(), checkpoint.config.spec


def check_is_classifier(path: Path, spec: ModelSpec) -> None:
    """Raise `InputError` if `spec`, read from `path`, is not a classifier's."""
    if spec.task != "classify":
        raise InputError(f"{path} is not a classifier: its task is '{spec.task}'. Name a checkpoint such as nano.pt.")


def load_classifier_spec(path: Path) -> ModelSpec:
    """Return the spec of the checkpoint at `path`. Raise `InputError` unless it is a classifier's."""
    spec = read_checkpoint(path).config.spec
    check_is_classifier(path, spec)
    return spec


def load_classifier(path: Path) -> tuple[nn.Module, ModelSpec]:
    """Like `load_checkpoint`, but raise `InputError` unless the model is a classifier."""
    model, spec = load_checkpoint(path)
    check_is_classifier(path, spec)
    return model, spec
