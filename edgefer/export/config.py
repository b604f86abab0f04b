"""Export settings: the caller's values merged with a recipe, and validated before the conversion starts."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Sequence, get_args

from edgefer.engines.registry import find_backend, list_suffixes
from edgefer.errors import InputError
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import Precision, hash_file
from edgefer.metadata.recipe import ModelDescription, find_recipe
from edgefer.utils.serialization import merge_overrides

DEFAULT_MIN_TPU_FRACTION = 0.8
ONNX_BASED_TARGETS = ("onnx", "plan")


@dataclass(frozen=True)
class ExportConfig:
    """The arguments of one export. A field that is None takes the recipe's value, or else its default.

    Attributes:
        model: A bundled name, a checkpoint, a recipe, an .onnx or .pt2 file, `timm:NAME` or `MODULE:FACTORY`.
        output: The file to write. Its suffix selects the target format.
        precision: By default, fp32 for ONNX, fp16 for a plan and int8 for TFLite.
        calibration: A directory of face images, or of the FER2013 files.
        weights: A state dict, for `timm:NAME` or `MODULE:FACTORY`.
        description: The labels and preprocessing of an external model.
        dla_core: The Jetson DLA core to build a plan for.
        min_tpu_fraction: The minimum fraction of operations that the Edge TPU compiler must map.
        overwrite: Whether to replace an existing output.
    """

    model: str | Path
    output: Path
    precision: Precision | None = None
    calibration: Path | None = None
    weights: Path | None = None
    description: ModelDescription = field(default_factory=ModelDescription)
    dla_core: int | None = None
    min_tpu_fraction: float | None = None
    overwrite: bool = False

    def format_rebuild_command(self) -> str:
        """Return the shell command that repeats this export and replaces its output."""

        def join_values(values: Sequence[object] | None, separator: str = ",") -> str | None:
            return None if values is None else separator.join(map(str, values))

        options = {
            "--output": self.output,
            "--precision": self.precision,
            "--calibration": self.calibration,
            "--weights": self.weights,
            "--dla": self.dla_core,
            "--min-tpu-share": self.min_tpu_fraction,
            "--labels": join_values(self.description.labels),
            "--size": join_values(self.description.size, "x"),
            "--colour": self.description.colour,
            "--mean": join_values(self.description.mean),
            "--std": join_values(self.description.std),
            "--scores": self.description.scores,
            "--crop-scale": self.description.crop_scale,
        }
        argv = ["edgefer", "export", str(self.model)]
        for flag, value in options.items():
            if value is not None:
                # A separate argument with a leading hyphen would be parsed as a flag.
                argv += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
        return shlex.join([*argv, "--overwrite"])


@dataclass(frozen=True)
class ExportJob:
    """A validated `ExportConfig`, with its recipe, its defaults and any bundled model's name resolved."""

    model: str
    output: Path
    target: str
    precision: Precision
    calibration: Path | None
    weights: Path | None
    description: ModelDescription
    dla_core: int | None
    min_tpu_fraction: float
    overwrite: bool
    rebuild_command: str


def apply_recipe(config: ExportConfig) -> ExportConfig:
    """Return `config` with the recipe that `config.model` names merged in. Values in `config` take precedence."""
    recipe_file = find_recipe(str(config.model))
    recipe = recipe_file.load()
    settings = recipe.export

    def resolve_path(relative_path: str | None) -> Path | None:
        return recipe_file.resolve_path(relative_path) if relative_path else None

    model_path = recipe_file.resolve_path(recipe.model)
    return replace(
        config,
        model=model_path if model_path.is_file() else recipe.model,
        precision=config.precision or settings.precision,
        calibration=config.calibration or resolve_path(settings.calibration),
        weights=config.weights or resolve_path(settings.weights),
        description=merge_overrides(recipe.description, config.description),
        dla_core=settings.dla if config.dla_core is None else config.dla_core,
        min_tpu_fraction=settings.min_tpu_share if config.min_tpu_fraction is None else config.min_tpu_fraction,
    )


def find_bundled_name(model: str) -> str | None:
    """Return the name of the bundled model that `model` names, or whose checkpoint it is a copy of."""
    if model in BUNDLED_MODELS:
        return model
    path = Path(model)
    bundled_path = WEIGHTS_DIRECTORY / path.name
    if path.suffix == ".pt" and path.is_file() and bundled_path.exists() and hash_file(path) == hash_file(bundled_path):
        return path.stem
    return None


def select_source_file(model: str, target: str, precision: Precision, has_calibration: bool) -> str:
    """Replace a bundled model by its ONNX or int8 file where possible: those need no calibration data or PyTorch."""
    name = find_bundled_name(model)
    # A bundled checkpoint with calibration data is converted again. The bundled files are built that way.
    if name is None or (has_calibration and model != name):
        return model
    if target in ONNX_BASED_TARGETS:
        suffix = ".onnx"
    elif precision == "int8" and not has_calibration:
        suffix = ".tflite"
    else:
        suffix = ".pt"
    return str(WEIGHTS_DIRECTORY / (name + suffix))


def resolve_export_job(config: ExportConfig) -> ExportJob:
    """Resolve and validate `config`. Raise `InputError` for an unknown output format or conflicting settings."""
    backend = find_backend(config.output)
    if backend is None:
        raise InputError(f"--output must end in one of {', '.join(list_suffixes())}, got {config.output}.")
    rebuild_command = config.format_rebuild_command()
    if str(config.model).lower().endswith(".toml"):
        config = apply_recipe(config)

    precision = config.precision or backend.default_precision
    min_tpu_fraction = DEFAULT_MIN_TPU_FRACTION if config.min_tpu_fraction is None else config.min_tpu_fraction
    if precision not in get_args(Precision):
        raise InputError(f"precision must be one of {', '.join(get_args(Precision))}, got '{precision}'.")
    if backend.target == "edgetpu" and precision != "int8":
        raise InputError(f"An Edge TPU supports only int8, got {precision}. Omit --precision.")
    if config.dla_core is not None and not (backend.target == "plan" and precision == "fp16"):
        raise InputError(f"--dla requires a .plan output at fp16, got {config.output} at {precision}.")
    if not 0 <= min_tpu_fraction <= 1:
        raise InputError(f"--min-tpu-share must be from 0 to 1, got {min_tpu_fraction}.")

    model = str(config.model)
    weights = config.weights
    if weights and (model in BUNDLED_MODELS or model in CLASSIFIERS):
        # The weights of edgefer's own architectures are checkpoints, which name their architecture.
        model = str(weights)
        weights = None
    return ExportJob(
        model=select_source_file(model, backend.target, precision, has_calibration=config.calibration is not None),
        output=config.output,
        target=backend.target,
        precision=precision,
        calibration=config.calibration,
        weights=weights,
        description=config.description,
        dla_core=config.dla_core,
        min_tpu_fraction=min_tpu_fraction,
        overwrite=config.overwrite,
        rebuild_command=rebuild_command,
    )
