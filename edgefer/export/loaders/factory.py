"""Selection of the loader for a model specifier."""

from __future__ import annotations

from pathlib import Path

from edgefer.errors import InputError
from edgefer.export.loaders.base import ModelSource
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.metadata.artifacts import format_untrained_error
from edgefer.metadata.recipe import ModelDescription
from edgefer.utils.extras import require_extra


def open_source(
    model: str, weights: Path | None, description: ModelDescription, use_onnxruntime: bool = True
) -> ModelSource:
    """Load `model`: a file, `timm:NAME` or `MODULE:FACTORY`. Raise `InputError` if it is missing or invalid.

    `weights` is a state dict for the last two forms. `description` is for a model without metadata. An ONNX file is
    evaluated with NumPy unless `use_onnxruntime` is true.
    """
    path = Path(model)
    if path.is_file():
        if weights:
            raise InputError(f"{path} contains its own weights. Omit --weights.")
    elif model in CLASSIFIERS:
        raise InputError(format_untrained_error(model))
    elif ":" not in model:
        raise InputError(
            f"There is no model '{model}'. Specify a name from `edgefer models`, a checkpoint, a recipe, "
            "an .onnx or .pt2 file, timm:NAME or MODULE:FACTORY."
        )
    if path.suffix.lower() == ".onnx":
        with require_extra("onnx", "Export from ONNX"):
            from edgefer.export.loaders.onnx import OnnxSource
        return OnnxSource(path, description, use_onnxruntime)
    with require_extra("export", "Export from PyTorch"):
        from edgefer.export.loaders.torch_specifiers import load_torch_source
    return load_torch_source(model, weights, description)
