"""Finding engine files by path or by model name."""

from __future__ import annotations

import os
from pathlib import Path

from edgefer.engines.registry import find_backend, list_suffixes
from edgefer.errors import EngineError
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY, format_untrained_error

ENGINES_DIRECTORY = Path("engines")  # Relative to the working directory.


def list_built_engines() -> list[Path]:
    """Return the engine files in `ENGINES_DIRECTORY`, sorted by name."""
    return sorted(path for path in ENGINES_DIRECTORY.glob("*") if find_backend(path))


def locate_model(model: str | os.PathLike[str]) -> Path:
    """Return the file for `model`, which is a path or a name.

    A name is looked up among the bundled models, then in `ENGINES_DIRECTORY`, then among the bundled files.
    Raises `EngineError` if no file matches, or if several files in `ENGINES_DIRECTORY` do.
    """
    path = Path(model)
    if path.is_file():
        return path
    if len(path.parts) == 1:
        if path.name in BUNDLED_MODELS:
            return WEIGHTS_DIRECTORY / f"{path.name}.tflite"
        candidates = [ENGINES_DIRECTORY / (path.name + suffix) for suffix in ("", *list_suffixes())]
        matches = [candidate for candidate in candidates if candidate.is_file()]
        if len(matches) > 1:
            raise EngineError(f"'{path}' could be {' or '.join(map(str, matches))}. Specify one of these files.")
        if matches:
            return matches[0]
        if (WEIGHTS_DIRECTORY / path).is_file():
            return WEIGHTS_DIRECTORY / path
        if path.name in CLASSIFIERS:
            raise EngineError(format_untrained_error(path.name))
    raise EngineError(
        f"There is no model '{model}' in the working directory or in {ENGINES_DIRECTORY}/. "
        "Create it with `edgefer export`, or specify one that `edgefer models` lists."
    )
