"""Checking a back end without data: a fixed input, whose expected outputs each manifest stores as `probe`."""

from __future__ import annotations

import numpy as np

from edgefer.kernels import Image
from edgefer.vision.network import TAPS, Network

MIN_PROBE_VALUES = 16
PATTERN_SIZE = 256
FIXED_POINT_ONE = 1 << 14
MAX_PROBE_ERROR = 0.1  # Relative error. Int8 kernels round differently from one CPU or accelerator to another.


def to_fixed_point(position: np.ndarray | float) -> np.ndarray:
    """Return `position` in units of 1 / FIXED_POINT_ONE."""
    fixed_position: np.ndarray = np.floor(position * FIXED_POINT_ONE + 0.5).astype(int)
    return fixed_position


def create_pattern() -> np.ndarray:
    """Return the BGR test pattern."""
    y, x, channel = np.indices((PATTERN_SIZE, PATTERN_SIZE, 3))
    pattern: np.ndarray = (
        128 + 70 * np.sin(x / 17 + channel) * np.cos(y / 23) + 50 * np.sin(np.hypot(x - 100, y - 140) / 13)
    )
    return pattern.astype(np.uint8)


def select_taps(pattern: np.ndarray, width: int, height: int, tap_count: int) -> np.ndarray:
    """Return `tap_count` by `tap_count` pixels of `pattern` for each pixel of a `width` by `height` tensor."""
    step = PATTERN_SIZE / width
    tap_offsets = to_fixed_point((np.arange(tap_count) + 0.5) / tap_count * step)

    def get_indices(starts: np.ndarray) -> np.ndarray:
        indices: np.ndarray = (starts[:, None] + tap_offsets).ravel() // FIXED_POINT_ONE
        return indices.clip(0, PATTERN_SIZE - 1)

    rows = get_indices(to_fixed_point(PATTERN_SIZE / 2 - step * height / 2 + np.arange(height) * step))
    columns = get_indices(np.arange(width) * to_fixed_point(step))
    taps: np.ndarray = pattern[rows][:, columns]
    return taps


def compute_probe_outputs(network: Network) -> tuple[float, ...]:
    """Return the first outputs of `network` for the pattern.

    Users' manifests store this result, so neither the pattern nor the pixels that are read from it may ever change.
    """
    spec = network.spec
    pattern = create_pattern()
    step: float = PATTERN_SIZE / spec.input.width
    if step >= 2:  # Selecting the taps here makes the result independent of where the kernel positions its own.
        tap_count = min(int(step + 0.5), TAPS[spec.task].per_axis)
        pattern = select_taps(pattern, spec.input.width, spec.input.height, tap_count)
        step = tap_count
    region = (pattern.shape[1] / 2, pattern.shape[0] / 2, step, 0.0)
    (output,) = network.run([(Image.from_array(pattern), region)])
    values = network.dequantize(output).ravel()
    if not spec.named_outputs:
        values = values[:MIN_PROBE_VALUES]
    elif spec.task == "classify":
        values = values[: max(MIN_PROBE_VALUES, spec.outputs)]  # Every score, but not all of the state.
    return tuple(round(value, 4) for value in values.tolist())


def measure_probe_error(network: Network) -> float:
    """Return the relative L2 error of the outputs of `network` against those in its manifest."""
    expected = np.array(network.manifest.probe)
    error = float(np.linalg.norm(compute_probe_outputs(network) - expected))
    return error / max(float(np.linalg.norm(expected)), 1e-6)
