"""The names and location of the bundled models."""

from __future__ import annotations

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
DEFAULT_FINDER = "facefinder"
DEFAULT_FAST_FINDER = "facefinder-lite"
DEFAULT_FOLLOWER = "facefollower-lite"
DEFAULT_CHECKER = "facechecker"
DEFAULT_ARBITER = "facefollower"
BUNDLED_MODELS = (
    "nano",
    "trivit",
    DEFAULT_FINDER,
    DEFAULT_FAST_FINDER,
    DEFAULT_FOLLOWER,
    DEFAULT_CHECKER,
    DEFAULT_ARBITER,
)


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` has the suffix of a PyTorch file."""
    return path.suffix.lower() in (".pt", ".pth")


def format_untrained_error(name: str) -> str:
    """Return the error message for an architecture `name` that has no bundled weights."""
    return (
        f"No weights are bundled for {name}. "
        f"Train it with `edgefer train {name} --data PATH --output runs/{name}`, and export the checkpoint."
    )
