"""Drawing an explanation: the face, then one panel per heat map."""

from __future__ import annotations

import cv2
import numpy as np

from edgefer.evaluation.explain.explainer import Explanation, HeatMap
from edgefer.evaluation.explain.regions import HEAT_MAP_SIZE, REGIONS, upsample_heat_map
from edgefer.pipeline.sinks.drawing import FONT, TEXT_BGR

# Layout, in pixels.
PANEL_SIZE = HEAT_MAP_SIZE
MARGIN = 12
LINE_HEIGHT = 22
PANEL_TOP = 2 * MARGIN + LINE_HEIGHT
PERCENTAGE_OFFSET = 84
BAR_OFFSET = 132
BAR_HEIGHT = 12

BAR_BGR = (178, 114, 0)
TITLE_FONT_SCALE = 0.65


def draw_text(figure: np.ndarray, text: str, x: int, baseline: int, font_scale: float = 0.5) -> None:
    """Draw `text` on `figure`, in place."""
    cv2.putText(figure, text, (x, baseline), FONT, font_scale, TEXT_BGR, 1, cv2.LINE_AA)


def draw_panel(figure: np.ndarray, left: int, title: str, pixels: np.ndarray) -> None:
    """Draw the square `pixels` under `title`, starting at column `left`."""
    figure[PANEL_TOP : PANEL_TOP + PANEL_SIZE, left : left + PANEL_SIZE] = pixels
    draw_text(figure, title, left, PANEL_TOP - MARGIN, TITLE_FONT_SCALE)


def draw_region_bars(figure: np.ndarray, left: int, region_fractions: dict[str, float]) -> None:
    """Draw a labelled bar for each region, below the panel that starts at column `left`."""
    bar_left = left + BAR_OFFSET
    for line_number, (region, fraction) in enumerate(region_fractions.items(), 1):
        baseline = PANEL_TOP + PANEL_SIZE + LINE_HEIGHT * line_number
        draw_text(figure, region, left, baseline)
        draw_text(figure, f"{fraction:.0%}", left + PERCENTAGE_OFFSET, baseline)
        bar_width = round(fraction * (PANEL_SIZE - BAR_OFFSET))
        figure[baseline + 1 - BAR_HEIGHT : baseline + 1, bar_left : bar_left + bar_width] = BAR_BGR


def overlay_heat_map(face: np.ndarray, heat_map: HeatMap) -> np.ndarray:
    """Return `face` blended with the colours of `heat_map`."""
    values = upsample_heat_map(heat_map.values)
    levels = (255 * values / max(values.max(), 1e-12)).astype(np.uint8)
    return cv2.addWeighted(face, 0.45, cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), 0.55, 0)


def draw_explanation(explanation: Explanation) -> np.ndarray:
    """Return `explanation` as a BGR image."""
    height = PANEL_TOP + PANEL_SIZE + 2 * MARGIN + LINE_HEIGHT * len(REGIONS)
    width = MARGIN + (PANEL_SIZE + MARGIN) * (1 + len(explanation.heat_maps))
    figure = np.full((height, width, 3), 255, np.uint8)
    face = cv2.resize(explanation.face_bgr, (PANEL_SIZE, PANEL_SIZE), interpolation=cv2.INTER_CUBIC)
    draw_panel(figure, MARGIN, explanation.title, face)
    for column, heat_map in enumerate(explanation.heat_maps.values(), 1):
        left = MARGIN + column * (PANEL_SIZE + MARGIN)
        draw_panel(figure, left, heat_map.title, overlay_heat_map(face, heat_map))
        draw_region_bars(figure, left, heat_map.region_fractions)
    return figure
