"""Synthetic hands: capsules in a height map, shaded by a random light. No data set of hands on faces was available."""

from __future__ import annotations

import cmath

import numpy as np

from edgefer.training.scenes.sprite_canvas import PX_PER_UNIT, Canvas, X, Y, blur, generate_noise, rasterize

SKIN_LUMA = 0.5  # A sprite's value for the face's own skin tone.
FINGER_LENGTHS = (0.44, 0.49, 0.45, 0.35)  # Index to little finger, in face sizes.
PHALANX_FRACTIONS = (0.45, 0.3, 0.25)
EMPTY_HEIGHT = -1.0


class HeightMap:
    """The surface nearest to the camera. Points are x + iy in face sizes."""

    def __init__(self, origin: complex, rotation: complex) -> None:
        self.origin = origin
        self.rotation = rotation
        self.height = np.full((Y.size, X.size), EMPTY_HEIGHT, np.float32)
        self.coverage = np.zeros_like(self.height)
        self.albedo = np.ones_like(self.height)

    def to_canvas(self, point: complex) -> complex:
        """Convert `point` from hand coordinates to canvas coordinates."""
        return self.origin + point * self.rotation

    def add_capsule(self, start: complex, end: complex, radius: float, depth: float, albedo: float = 1.0) -> None:
        """Add a rounded cylinder from `start` to `end`, whose axis is at height `depth`."""
        start, end = self.to_canvas(start), self.to_canvas(end)
        axis = end - start
        x, y = X - start.real, Y - start.imag
        along = np.clip((x * axis.real + y * axis.imag) / (abs(axis) ** 2 + 1e-9), 0, 1)
        distance = np.sqrt((x - along * axis.real) ** 2 + (y - along * axis.imag) ** 2)
        height = depth + min(1.0, 0.09 / radius) * np.sqrt(np.maximum(radius**2 - distance**2, 0))
        nearer = (distance < radius + 0.5 / PX_PER_UNIT) & (height > self.height)
        np.copyto(self.height, height, where=nearer)
        self.albedo[nearer] = albedo
        np.maximum(self.coverage, np.clip((radius - distance) * PX_PER_UNIT + 0.5, 0, 1), out=self.coverage)

    def add_crease(self, centre: complex, half_axis: complex, darkness: float) -> None:
        """Darken a thin line through `centre`."""
        ends = [self.to_canvas(centre + sign * half_axis) for sign in (-1, 1)]
        self.albedo *= 1 - darkness * rasterize([(end.real, end.imag) for end in ends], 0.01)

    def shade(self, rng: np.random.Generator) -> np.ndarray:
        """Return luma from Lambertian and ambient light, with darker gaps between the fingers."""
        height = blur(np.maximum(self.height, -0.02), rng.uniform(0.008, 0.02))
        slope_y, slope_x = np.gradient(height * PX_PER_UNIT)
        light_x, light_y = rng.normal(0, 0.6, 2).tolist()
        lambert = (1 + light_x * slope_x + light_y * slope_y) / np.sqrt(1 + slope_x**2 + slope_y**2)
        gaps = np.clip((blur(height, 0.03) - height) * rng.uniform(3, 30), 0, 0.65)
        directed = rng.uniform(0.15, 0.7)
        mottle = 1 + 0.07 * generate_noise(rng, 7, 7) + rng.uniform(0, 0.04) * generate_noise(rng, 40, 40)
        luma: np.ndarray = (1 - directed + directed * lambert.clip(0)) * (1 - gaps) * self.albedo * mottle
        return SKIN_LUMA * luma


def add_fingers(surface: HeightMap, knuckles: list[complex], rng: np.random.Generator) -> None:
    """Add four fingers in a random pose, starting at `knuckles`."""
    spread = rng.choice([-0.04, 0.0, 0.04, 0.1, 0.2], p=[0.2, 0.3, 0.25, 0.15, 0.1])
    curl = rng.choice([0.0, 0.3, 0.6, 1.1], p=[0.35, 0.25, 0.15, 0.25])  # Radians at each joint; the last is a fist.
    sideways = rng.normal(0, 0.1 + 0.35 * curl)  # A curled hand that is seen from the side bends in the image plane.
    radius = rng.uniform(0.048, 0.064)
    for index, (joint, length) in enumerate(zip(knuckles, FINGER_LENGTHS)):
        direction = -1j * cmath.exp(1j * (spread * (index - 1.5) + rng.normal(0, 0.03)))
        bend = curl + rng.normal(0, 0.12)
        for phalanx, fraction in enumerate(PHALANX_FRACTIONS):
            tip = joint + direction * length * fraction * np.cos(bend * (phalanx + 0.3))
            surface.add_capsule(joint, tip, radius * (1 - 0.08 * phalanx), 0.03 + 0.03 * curl * phalanx)
            surface.add_crease(joint, 0.6j * radius * direction, rng.uniform(0, 0.25))
            joint = tip
            direction *= cmath.exp(1j * sideways)
        surface.add_capsule(joint, joint - 0.03 * direction, 0.55 * radius, 0.06, albedo=rng.uniform(0.9, 1.25))


def paint_one_hand(canvas: Canvas, origin: complex, rotation: complex, rng: np.random.Generator) -> None:
    """Paint a hand whose knuckles are at `origin`, and whose fingers point up before `rotation`."""
    surface = HeightMap(origin, rotation)
    pitch = rng.uniform(0.075, 0.12)  # Between knuckles. It is smaller for a hand that is seen obliquely.
    wrist = complex(rng.normal(0, 0.04), rng.uniform(0.36, 0.5))
    knuckles = [complex(pitch * (index - 1.5), 0.018 * (index - 1) ** 2) for index in range(4)]
    forearm = 1j * cmath.exp(1j * rng.normal(0, 0.35))
    surface.add_capsule(wrist, wrist + 2 * forearm, rng.uniform(0.15, 0.2), 0.0)
    surface.add_capsule(0.19j, wrist - 0.1j, 1.5 * pitch + 0.065, 0.0)
    for knuckle in knuckles:
        surface.add_capsule(knuckle, wrist + 0.5 * knuckle.real, 0.07, rng.uniform(0.005, 0.025))
    thumb_base = wrist - 0.12 - 0.06j
    thumb_joint = thumb_base - 0.27j * cmath.exp(-1j * rng.uniform(0.2, 0.9))
    surface.add_capsule(thumb_base, thumb_joint, 0.085, 0.0)
    surface.add_capsule(thumb_joint, thumb_joint - 0.22j * cmath.exp(1j * rng.uniform(-0.8, 0.6)), 0.06, 0.02)
    add_fingers(surface, knuckles, rng)
    if rng.random() < 0.5:
        cuff = wrist + forearm * rng.uniform(0.25, 0.6)
        surface.add_capsule(cuff, cuff + 2 * forearm, rng.uniform(0.2, 0.27), 0.1, albedo=rng.uniform(0.1, 1.9))
    canvas.paint_with_shadow(surface.coverage, surface.shade(rng), rng)


def paint_hands(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint one hand, or sometimes a pair, over the origin."""
    if rng.random() < 0.2:
        gap, tilt = rng.uniform(0.14, 0.3), rng.uniform(0, 0.6)
        for side in (-1, 1):
            paint_one_hand(canvas, complex(side * gap, rng.uniform(0.1, 0.3)), cmath.exp(-1j * side * tilt), rng)
    else:
        rotation = cmath.exp(1j * rng.normal(0, 0.9))
        paint_one_hand(canvas, 1j * rng.uniform(-0.12, 0.27) * rotation, rotation, rng)
