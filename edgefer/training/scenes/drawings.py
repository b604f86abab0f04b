"""Synthetic dolls, soft toys and cartoons: things with two eyes and a mouth that are not human faces."""

from __future__ import annotations

import numpy as np

from edgefer.training.scenes.sprite_canvas import Canvas, X, Y, generate_noise, rasterize, trace_arc, trace_ellipse


def paint_head(canvas: Canvas, skin: float, rng: np.random.Generator) -> None:
    """Paint a head of luma `skin`, with an optional body, ears and hair."""
    radius_x, radius_y = rng.uniform(0.42, 0.62), rng.uniform(0.5, 0.66)
    hair = rng.uniform(0, 0.7) * (1 + rng.uniform(0, 0.25) * generate_noise(rng, 48, 6))
    if rng.random() < 0.5:
        canvas.paint(rasterize(trace_ellipse(0, 1.3, rng.uniform(0.4, 1), 0.8)), rng.random())
    if rng.random() < 0.6:
        outline = trace_ellipse(0, rng.uniform(-0.25, 0), radius_x + rng.uniform(0.03, 0.2), radius_y + 0.1)
        canvas.paint(rasterize(outline), hair)
    if rng.random() < 0.35:
        ear_y, ear_radius = rng.uniform(-0.55, 0), rng.uniform(0.08, 0.22)
        for side in (-1, 1):
            canvas.paint(rasterize(trace_ellipse(side * radius_x * 0.9, ear_y, ear_radius, ear_radius)), 0.85 * skin)
    outline = trace_ellipse(0, 0, radius_x, radius_y, rng.uniform(1.8, 2.8))
    shading = 1 - max(0.0, rng.uniform(-0.5, 1)) * ((X - rng.normal(0, 0.15)) ** 2 + (Y - rng.normal(0, 0.15)) ** 2)
    fur = 1 + max(0.0, rng.uniform(-0.15, 0.1)) * generate_noise(rng, 64, 64)
    canvas.paint(rasterize(outline), skin * shading * fur)
    if rng.random() < 0.3:
        canvas.paint(rasterize(outline, rng.uniform(0.01, 0.05)), 0.2 * skin)
    if rng.random() < 0.3:
        canvas.paint(rasterize(trace_ellipse(0, -radius_y + 0.08, 0.9 * radius_x, rng.uniform(0.12, 0.26))), hair)


def paint_eyes(canvas: Canvas, ink: float, rng: np.random.Generator) -> None:
    """Paint a pair of eyes in a random style, with lines of luma `ink`."""
    x, y = rng.uniform(0.16, 0.26), rng.uniform(-0.2, -0.03)
    radius_x = rng.uniform(0.035, 0.12)
    radius_y = radius_x * rng.uniform(0.55, 1.4)
    style = rng.choice(["dot", "iris", "arc"], p=[0.45, 0.45, 0.1])
    pupil, sag = rng.uniform(0.4, 0.9) * min(radius_x, radius_y), rng.normal(0, 0.04)
    has_glint, has_brows = rng.random(2) < 0.45
    brow_slope, thickness = rng.normal(0, 0.3), rng.uniform(0.015, 0.045)
    for side in (-1, 1):
        outline = trace_ellipse(side * x, y, radius_x, radius_y)
        if style == "arc":
            canvas.paint(rasterize(trace_arc(side * x, y, 0.09, sag), thickness), ink)
        elif style == "dot":
            canvas.paint(rasterize(outline), ink)
        else:
            canvas.paint(rasterize(outline), 0.95)
            canvas.paint(rasterize(outline[20 * has_glint :], 0.01), ink)
            canvas.paint(rasterize(trace_ellipse(side * x, y, pupil, pupil)), ink)
        if has_glint:
            canvas.paint(rasterize(trace_ellipse(side * x + 0.015, y - 0.015, 0.008, 0.008)), 1.0)
        if has_brows:
            brow = trace_arc(side * x, y - radius_y - 0.07, 0.09, -0.02)
            brow[:, 1] += side * brow_slope * (brow[:, 0] - side * x)
            canvas.paint(rasterize(brow, thickness), ink)


def paint_nose_and_mouth(canvas: Canvas, skin: float, ink: float, rng: np.random.Generator) -> None:
    """Paint an optional muzzle, cheeks and nose, and a mouth."""
    if rng.random() < 0.2:
        canvas.paint(rasterize(trace_ellipse(0, 0.22, *rng.uniform(0.16, 0.26, 2))), skin * rng.uniform(0.7, 1.4))
    if rng.random() < 0.3:
        for side in (-1, 1):
            canvas.paint(0.25 * rasterize(trace_ellipse(side * 0.28, 0.15, 0.08, 0.07)), ink)
    nose_y, nose_luma = rng.uniform(0.04, 0.15), rng.uniform(ink, skin) if ink < skin else ink
    if rng.random() < 0.55:
        canvas.paint(rasterize(trace_ellipse(0, nose_y, *rng.uniform(0.015, 0.07, 2))), nose_luma)
    elif rng.random() < 0.6:
        canvas.paint(rasterize([(0, -0.08), (0.05, nose_y), (-0.03, nose_y + 0.01)], 0.015), nose_luma)
    y, half_width = rng.uniform(0.24, 0.38), rng.uniform(0.07, 0.25)
    lip = trace_arc(0, y, half_width, rng.uniform(-0.12, 0.12))
    if rng.random() < 0.6:
        canvas.paint(rasterize(lip, rng.uniform(0.015, 0.06)), ink)
    else:
        outline = np.vstack([lip, trace_arc(0, y, half_width, rng.uniform(0.05, 0.18))[::-1]])
        canvas.paint(rasterize(outline), rng.choice([ink, 0.6 * skin, 0.95]))
        canvas.paint(rasterize(outline, 0.01), ink)


def paint_drawing(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint a head of face size 1 at the origin, sometimes on a plain background."""
    if rng.random() < 0.4:
        canvas.paint(np.ones_like(canvas.alpha), rng.random())
    skin = rng.uniform(0.3, 1)
    ink = skin * rng.uniform(0, 0.45)
    paint_head(canvas, skin, rng)
    paint_eyes(canvas, ink, rng)
    paint_nose_and_mouth(canvas, skin, ink, rng)
