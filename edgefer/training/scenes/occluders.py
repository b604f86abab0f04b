"""Synthetic masks, bedding, eyewear and other objects. Each is painted around the origin, which is its anchor."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import cv2
import numpy as np

from edgefer.errors import InputError
from edgefer.training.scenes.sprite_canvas import (
    PX_PER_UNIT,
    SPRITE_PX,
    Canvas,
    X,
    Y,
    blur,
    generate_noise,
    rasterize,
    trace_arc,
    trace_ellipse,
)

EYE_OFFSET = 0.2  # From the middle of the face to an eye, in face sizes.


def load_mask_templates(directories: Sequence[Path]) -> list[np.ndarray]:
    """Return the RGBA PNG files of `directories` as float (height, width, 2) arrays of luma and alpha."""
    templates = []
    for path in (path for directory in directories for path in sorted(directory.glob("*.png"))):
        pixels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        if pixels is None or pixels.ndim != 3 or pixels.shape[2] != 4 or pixels.dtype != np.uint8:
            raise InputError(f"{path} is not an 8-bit RGBA mask template, and {path.parent} has no label.txt.")
        templates.append(
            np.dstack([cv2.cvtColor(pixels, cv2.COLOR_BGRA2GRAY), pixels[..., 3]]).astype(np.float32) / 255
        )
    return templates


def generate_fabric(rng: np.random.Generator) -> np.ndarray | float:
    """Return the luma of a plain, folded or patterned fabric."""
    luma = rng.uniform(0.03, 1)
    if rng.random() < 0.2:
        return luma
    folds = 1 + rng.uniform(0, 0.12) * generate_noise(rng, int(rng.integers(3, 12)), int(rng.integers(4, 36)))
    pattern = rng.choice(["plain", "print", "stripes"], p=[0.7, 0.2, 0.1])
    if pattern == "plain":
        return luma * folds
    if pattern == "print":
        cells = int(rng.integers(14, 60))
        foreground = generate_noise(rng, cells, cells) > rng.uniform(0, 1.2)
    else:
        foreground = np.sin(X * rng.normal(0, 30) + Y * rng.normal(0, 30)) > 0
    patterned: np.ndarray = np.where(foreground, rng.random(), luma).astype(np.float32) * folds
    return patterned


def paint_straps(canvas: Canvas, points: list[tuple[float, float]], thickness: float, luma: float) -> None:
    """Paint the polyline through `points` and its mirror image."""
    for side in (-1, 1):
        canvas.paint(rasterize(np.array(points) * (side, 1), thickness), luma)


def paint_mask(canvas: Canvas, rng: np.random.Generator, templates: Sequence[np.ndarray]) -> None:
    """Paint a face mask from `templates`, or a polygonal one, over the mouth at the origin."""
    half_width, top, bottom = rng.uniform(0.36, 0.5), rng.uniform(-0.36, -0.14), rng.uniform(0.26, 0.42)
    if rng.random() < 0.6:
        paint_straps(canvas, [(0.3, top + 0.12), (0.47, -0.38)], 0.015, rng.random())
    if templates and rng.random() < 0.5:
        template = templates[int(rng.integers(len(templates)))]
        scale_x = 2.3 * half_width * PX_PER_UNIT / template.shape[1]
        scale_y = 1.1 * (bottom - top) * PX_PER_UNIT / template.shape[0]
        left_px, top_px = SPRITE_PX / 2 + PX_PER_UNIT * np.array([-1.15 * half_width, 1.1 * top])
        placement = np.array([[scale_x, 0, left_px], [0, scale_y, top_px]])
        luma, coverage = cv2.split(cv2.warpAffine(cv2.blur(template, (2, 2)), placement, (SPRITE_PX, SPRITE_PX)))
        canvas.paint_with_shadow(coverage, luma * rng.uniform(0.3, 1.2), rng)
        return
    temple = half_width, top + rng.uniform(0, 0.16)
    jaw = half_width * rng.uniform(0.65, 1), bottom * rng.uniform(0.3, 1)
    coverage = rasterize([(0, top), temple, jaw, (0, bottom), (-jaw[0], jaw[1]), (-temple[0], temple[1])])
    rounded = np.clip((blur(coverage, rng.uniform(0.005, 0.08)) - 0.5) * 8 + 0.5, 0, 1)
    canvas.paint_with_shadow(rounded, generate_fabric(rng) * (1 - rng.uniform(0, 1.2) * X**2), rng)


def paint_blanket(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint bedding or a scarf that covers everything below a wavy edge above the origin."""
    edge = -0.18 + rng.uniform(0, 0.05) * generate_noise(rng, 8, 1) + rng.normal(0, 0.15) * X**2
    coverage = np.clip((Y - edge) * PX_PER_UNIT, 0, 1)
    canvas.paint_with_shadow(coverage, generate_fabric(rng), rng)


def paint_object(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint a cup, tissue, phone or similar convex object."""
    outline = trace_ellipse(0, 0, rng.uniform(0.16, 0.42), rng.uniform(0.14, 0.42), rng.uniform(1.5, 8))
    outline[:, 0] += rng.normal(0, 0.3) * outline[:, 1]
    canvas.paint_with_shadow(rasterize(outline), generate_fabric(rng) * (1 + rng.normal(0, 0.6) * X), rng)


def paint_eye_cover(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint a sleep mask, bandage or cloth over the eyes."""
    outline = trace_ellipse(
        0, rng.uniform(-0.06, 0), rng.uniform(0.38, 0.52), rng.uniform(0.1, 0.22), rng.uniform(2, 8)
    )
    canvas.paint_with_shadow(rasterize(outline), generate_fabric(rng), rng)


def paint_cannula(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint an oxygen tube under the nose. It hides nothing."""
    tube = trace_arc(0, rng.uniform(-0.42, -0.2), 0.46, 0)
    tube[:, 1] += (-0.11 - tube[0, 1]) * (1 - (tube[:, 0] / 0.46) ** 2)
    canvas.paint(rasterize(tube, rng.uniform(0.015, 0.045)) * rng.uniform(0.5, 1), rng.uniform(0.5, 1))


def paint_glasses(canvas: Canvas, rng: np.random.Generator, opaque: bool) -> None:
    """Paint sunglasses if `opaque`, else clear spectacles in the same frames."""
    radius_x, radius_y = rng.uniform(0.145, 0.205), rng.uniform(0.085, 0.165)
    exponent, droop, y = rng.uniform(1.9, 4), max(0.0, rng.uniform(-0.2, 0.25)), rng.uniform(0, 0.035)
    frame_luma, thickness = rng.random() ** 3, rng.uniform(0.01, 0.05)
    has_frame = rng.random() < 0.75 or not opaque
    if opaque:
        opacity = min(1.0, rng.uniform(0.82, 1.2))
        tint = rng.uniform(0, 0.16) if rng.random() < 0.8 else rng.uniform(0.1, 0.8)
        reflection = max(0.0, rng.uniform(-0.15, 0.3)) * generate_noise(rng, *rng.integers(10, 36, 2).tolist()).clip(0)
        lens_luma = tint * (1 + rng.uniform(0, 4) * Y) + reflection
    else:
        opacity = max(0.0, rng.uniform(-0.2, 0.25))
        lens_luma = rng.random() + 0.5 * generate_noise(rng, 20, 20)
    for side in (-1, 1):
        outline = trace_ellipse(EYE_OFFSET + 0.015, y, radius_x, radius_y, exponent)
        outline[:, 1] += droop * (outline[:, 0] - EYE_OFFSET) * (outline[:, 1] > y)
        outline[:, 0] *= side
        canvas.paint(opacity * rasterize(outline), lens_luma)
        if has_frame:
            canvas.paint(rasterize(outline, thickness) * min(1.0, thickness * 45), frame_luma)
    if has_frame or rng.random() < 0.5:
        paint_straps(canvas, [(0, -0.03), (EYE_OFFSET - radius_x + 0.02, -0.02)], thickness, frame_luma)
        paint_straps(canvas, [(EYE_OFFSET + radius_x, -0.03), (0.47, -0.04)], thickness, frame_luma)
