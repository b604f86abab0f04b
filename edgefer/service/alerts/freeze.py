"""Distinguishing a frozen video from a live, motionless scene.

Frame equality is not a valid test. An encoder quantises a frozen image differently at each key frame and draws a
running clock over it, and it removes most sensor noise between the key frames of a live one. But sensor noise never
brings a textured block back to exactly an earlier value, and requantisation does.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from typing import NamedTuple, Sequence

import numpy as np

from edgefer.kernels import Image
from edgefer.vision.face import Face

FROZEN_AFTER_S = 10.0  # Also the longest supported interval between key frames.
BLOCK_SIZE = 8
MAX_BLOCK_ROWS = 27
MAX_BLOCK_COLUMNS = 48
HISTORY_LENGTH = 40  # Samples.
RECENT_SAMPLE_COUNT = 6
MOTION_LEVELS = 6.0  # Change of one block's mean that quantisation cannot cause.
LIGHTING_LEVELS = 0.5  # The same for the median block.
ROUNDING_LEVELS = 0.6  # Mean change of a pixel when an almost lossless encoder requantises it.
OVERLAY_ROW_FRACTION = 0.25  # Changes confined to this fraction of the rows may be an on-screen clock.
TEXTURED_PERCENTILE = 75
KEY_FRAME_CHANGED_FRACTION = 0.3
MIN_REPEATED_FRACTION = 0.04
STATIC_FRACTION = 0.1
REFINEMENT_S = 2.0
RETURN_SAMPLE_COUNT = 20
MIN_RETURNED_FRACTION = 0.1  # Of the textured blocks, as a mean over `RETURN_SAMPLE_COUNT` samples.
HASH_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, row + 1, 2**64) for row in range(BLOCK_SIZE)], np.uint64)


class BlockGrid(NamedTuple):
    """Unscaled pixel blocks from all over one image. Scaling would average the noise away."""

    pixels: np.ndarray  # Shaped (rows, columns, BLOCK_SIZE, BLOCK_SIZE).
    means: np.ndarray
    hashes: np.ndarray


def sample_blocks(image: Image) -> BlockGrid:
    """Return up to `MAX_BLOCK_ROWS` by `MAX_BLOCK_COLUMNS` evenly spaced luma blocks, in upright order."""
    plane = image.planes[0]
    luma = np.rot90(plane[..., 1] if plane.ndim == 3 else plane, -image.rotation_steps)
    if min(luma.shape) < BLOCK_SIZE:
        luma = np.pad(luma, (0, BLOCK_SIZE))
    row_count, column_count = (size // BLOCK_SIZE for size in luma.shape)
    blocks = luma[: row_count * BLOCK_SIZE, : column_count * BLOCK_SIZE].reshape(row_count, BLOCK_SIZE, -1, BLOCK_SIZE)
    rows = np.linspace(0, row_count - 1, min(row_count, MAX_BLOCK_ROWS)).astype(int)
    columns = np.linspace(0, column_count - 1, min(column_count, MAX_BLOCK_COLUMNS)).astype(int)
    pixels = np.ascontiguousarray(blocks[rows[:, None], :, columns])
    packed_rows = pixels.view(np.uint64)[..., 0]
    hashes = (packed_rows ^ (packed_rows >> np.uint64(29))) @ HASH_MULTIPLIERS
    return BlockGrid(pixels=pixels, means=pixels.sum((2, 3), np.int32) / BLOCK_SIZE**2, hashes=hashes)


def select_textured_blocks(grid: BlockGrid) -> np.ndarray:
    """Return a mask of the blocks with the most detail. A flat block or a straight edge repeats even under noise."""
    mixed_derivative = np.diff(np.diff(grid.pixels.astype(np.int16), axis=2), axis=3)
    texture = np.abs(mixed_derivative).sum((2, 3))
    return np.asarray(texture > np.percentile(texture, TEXTURED_PERCENTILE))


def exceeds_overlay(rows: np.ndarray) -> bool:
    """Return whether the boolean `rows` marks more block rows than on-screen text can occupy."""
    return bool(rows.mean() > OVERLAY_ROW_FRACTION)


def measure_returned_fraction(grid: BlockGrid, returned: np.ndarray) -> float:
    """Return the fraction of textured blocks that the mask `returned` marks, outside the rows with the highest one.

    On-screen text has no noise, so its blocks return in a live video too.
    """
    if not exceeds_overlay(returned.any(1)):
        return 0.0
    textured = select_textured_blocks(grid)
    textured_counts = textured.sum(1)
    returned_counts = (returned & textured).sum(1)
    row_order = np.argsort(returned_counts / np.maximum(textured_counts, 1))
    scene_rows = row_order[: round(len(row_order) * (1 - OVERLAY_ROW_FRACTION))]
    return float(returned_counts[scene_rows].sum() / max(textured_counts[scene_rows].sum(), 1))


def has_scene_changed(difference: np.ndarray, image: Image, faces: Sequence[Face]) -> bool:
    """Return whether `difference`, of two samples' block means, shows motion or a change of lighting."""
    moved = np.abs(difference) > MOTION_LEVELS
    if abs(np.median(difference)) >= LIGHTING_LEVELS or exceeds_overlay(moved.any(1)):
        return True
    rows, columns = np.nonzero(moved)
    block_x = (columns + 0.5) * image.width / moved.shape[1]
    block_y = (rows + 0.5) * image.height / moved.shape[0]
    return any(
        ((x < block_x) & (block_x < x + width) & (y < block_y) & (block_y < y + height)).any()
        for x, y, width, height in (face.box for face in faces)
    )


class FreezeDetector:
    """Detects a freeze from about two images a second of one video."""

    def __init__(self) -> None:
        self.previous: BlockGrid | None = None
        self.history: deque[np.ndarray] = deque(maxlen=HISTORY_LENGTH)
        self.changed_fractions: deque[float] = deque(maxlen=RECENT_SAMPLE_COUNT)
        self.dense_flags: deque[bool] = deque(maxlen=RECENT_SAMPLE_COUNT)
        self.sparse_rows: deque[np.ndarray] = deque(maxlen=RECENT_SAMPLE_COUNT)
        self.returned_fractions: deque[float] = deque(maxlen=RETURN_SAMPLE_COUNT)
        self.scene_changed_s = -math.inf
        self.noise_s = -math.inf  # When sensor noise was last seen.
        self.repeat_s = -math.inf  # When a key frame last repeated earlier blocks.
        self.unconfirmed_noise_s = -math.inf
        self.live_s = -math.inf
        self.sampled_s = -math.inf
        self.is_frozen = False
        self.is_conclusive = False  # False until there is enough evidence for either result.

    def update(self, image: Image, faces: Sequence[Face], time_s: float) -> float | None:
        """Return the time from which the video counts as frozen, or None while it is live."""
        previous = self.previous
        grid = self.previous = sample_blocks(image)
        if previous is None or previous.means.shape != grid.means.shape:
            self.history.clear()
            self.sparse_rows.clear()
            self.returned_fractions.clear()
            self.scene_changed_s = self.live_s = time_s
        elif has_scene_changed(grid.means - previous.means, image, faces):
            self.returned_fractions.clear()
            self.scene_changed_s = self.live_s = time_s
            self.is_conclusive = True
        elif time_s - self.sampled_s > FROZEN_AFTER_S and not self.is_frozen:  # An outage is no evidence.
            self.live_s = time_s
        elif self.detect_noise(grid, previous, time_s):
            self.record_noise(time_s)
        self.history.append(grid.hashes)
        self.sampled_s = time_s
        self.is_conclusive |= time_s - self.scene_changed_s >= FROZEN_AFTER_S
        has_noise = self.noise_s > self.repeat_s and time_s - self.noise_s < FROZEN_AFTER_S
        frozen_s = self.live_s + FROZEN_AFTER_S
        self.is_frozen = time_s >= frozen_s and not has_noise
        return frozen_s if self.is_frozen else None

    def record_noise(self, time_s: float) -> None:
        """Count noise as evidence of a live video, unless one requantised key frame explains it."""
        if self.is_frozen:
            if time_s - self.unconfirmed_noise_s > FROZEN_AFTER_S + REFINEMENT_S:
                self.unconfirmed_noise_s = time_s
            if time_s - self.unconfirmed_noise_s <= REFINEMENT_S:
                return
        self.noise_s = time_s
        # For some seconds after a scene change, an encoder still refines the image, which looks like noise.
        if time_s - self.scene_changed_s > FROZEN_AFTER_S:
            self.live_s = time_s

    def detect_requantisation(self, grid: BlockGrid, returned: np.ndarray) -> bool:
        """Return whether blocks keep returning to earlier values, as when a capped bit rate varies the quantiser."""
        self.returned_fractions.append(measure_returned_fraction(grid, returned))
        min_fraction = MIN_RETURNED_FRACTION / 2 if self.is_frozen else MIN_RETURNED_FRACTION  # Hysteresis.
        return sum(self.returned_fractions) / RETURN_SAMPLE_COUNT >= min_fraction

    def detect_noise(self, grid: BlockGrid, previous: BlockGrid, time_s: float) -> bool:
        """Return whether `grid` differs from earlier samples as only sensor noise makes it. Updates `repeat_s`."""
        changed = grid.hashes != previous.hashes
        novel = (np.array(self.history) != grid.hashes).all(0)
        is_dense = exceeds_overlay(novel.any(1))
        self.dense_flags.append(is_dense)
        self.sparse_rows.append(novel.any(1) & (not is_dense))
        self.changed_fractions.append(float(changed.mean()))
        if self.detect_requantisation(grid, changed & ~novel):
            self.repeat_s = time_s
            # The apparent noise of the averaged samples was requantisation too.
            self.live_s = min(self.live_s, max(self.scene_changed_s, time_s - FROZEN_AFTER_S))
            return False
        min_changed_fraction = min(self.changed_fractions)
        if exceeds_overlay(changed.any(1)) and self.changed_fractions[-1] > 2 * min_changed_fraction:
            textured = select_textured_blocks(grid)
            if changed[textured].sum() > KEY_FRAME_CHANGED_FRACTION * textured.sum():
                if (~novel[textured]).mean() < MIN_REPEATED_FRACTION:
                    return True
                # A block that the encoder skipped is a repeat only if noise is not what changed the others.
                has_returned = (changed & ~novel)[textured].mean() >= MIN_REPEATED_FRACTION
                is_static = statistics.median_low(self.changed_fractions) < STATIC_FRACTION
                difference = np.abs(grid.pixels.astype(np.int16) - previous.pixels)[changed & textured].mean()
                is_rounding = difference < ROUNDING_LEVELS and min_changed_fraction < STATIC_FRACTION
                if has_returned or is_static or is_rounding:
                    self.repeat_s = time_s
        if time_s - self.repeat_s < FROZEN_AFTER_S and min_changed_fraction < STATIC_FRACTION:
            return False  # Between repeating key frames, a few new blocks are refinement.
        if is_dense:
            return sum(self.dense_flags) >= 2
        # What an encoder leaves of weak noise is a few new blocks at a time, but in ever different rows.
        return bool(novel.any()) and exceeds_overlay(np.sum(self.sparse_rows, 0) >= 2)
