"""NumPy reference implementations of the C kernels."""

import numpy as np

from edgefer.metadata.manifest import STRETCH_MIN_RANGE

FIXED_POINT_ONE = 1 << 14  # Positions are fixed-point, so that every CPU selects the same pixels.


def to_fixed_point(value):
    return np.floor(value * FIXED_POINT_ONE + 0.5).astype(np.int64)


def sample_plane(plane, full_shape, region, width, height, taps):
    x, y, step, angle = region
    if plane.ndim == 3:
        plane = plane @ (np.array([29, 150, 77]) / 256)
    plane_scales = [0.5 if size < full_size else 1 for size, full_size in zip(plane.shape, full_shape)]
    step_cos, step_sin = step * np.cos(angle), step * np.sin(angle)
    u, v = (width - 1) / 2, (height - 1) / 2
    rows, columns = np.indices((height, width))
    max_fitting_taps = min(int(step + 0.5), *plane.shape)
    tap_counts = [2 if step < 2 else min(taps.per_axis, max_fitting_taps)] * 2
    if taps.single_row and angle == 0 and tap_counts == [2, 2] and max_fitting_taps >= 4:
        tap_counts = [1, 4]

    def get_axis_taps(size, plane_scale, count, origin, per_column, per_row):
        """Return each tap's pixel index and weight on one axis."""
        spacing = 1 if step < 2 else np.clip(int(plane_scale * step / count + 0.5), 1, (size - 1) // max(count - 1, 1))
        span = (count - 1) * spacing
        first = to_fixed_point(
            plane_scale * origin - span / 2 + rows * (plane_scale * per_row)
        ) + columns * to_fixed_point(plane_scale * per_column)
        if step >= 2:
            return [
                ((first // FIXED_POINT_ONE).clip(0, size - 1 - span) + tap * spacing, 1 / count) for tap in range(count)
            ]
        fraction = first % FIXED_POINT_ONE // 128 / 128
        return [
            ((first // FIXED_POINT_ONE + tap).clip(0, size - 1), weight)
            for tap, weight in enumerate([1 - fraction, fraction])
        ]

    origin_y = y - step_sin * u - step_cos * v
    origin_x = x - step_cos * u + step_sin * v
    row_taps = get_axis_taps(plane.shape[0], plane_scales[0], tap_counts[0], origin_y, step_sin, step_cos)
    column_taps = get_axis_taps(plane.shape[1], plane_scales[1], tap_counts[1], origin_x, step_cos, -step_sin)
    return sum(
        plane[row, column] * (row_weight * column_weight)
        for row, row_weight in row_taps
        for column, column_weight in column_taps
    )


def sample_image(image, region, spec, taps):
    """Return the unquantized CHW tensor, and the change in it that one source grey level can cause."""
    planes = image.planes[:1] if spec.colour == "grey" else image.get_colour_planes()
    sampled = np.stack([sample_plane(p, planes[0].shape, region, spec.width, spec.height, taps) for p in planes])
    mix = image.encoding.mix[spec.colour]
    levels = (np.tensordot(mix[:, : len(planes)], sampled, 1) + mix[:, 3, None, None]).clip(0, 255)
    gain = np.abs(mix[:, :3]).sum(1).max()
    if spec.centre_stretch:
        rows, columns = (slice(size // 3, size - size // 3) for size in (spec.height, spec.width))
        centre = levels[0, rows, columns]
        margin = max(np.ptp(centre), 16)
        levels = levels.clip(centre.min() - margin, centre.max() + margin)
        gain *= 3
    if spec.stretch:
        stretch = 255 / max(np.ptp(levels), STRETCH_MIN_RANGE)
        levels = (levels - (levels.min() + levels.max()) / 2) * stretch + 127.5
        gain *= 3 * stretch
    mean, std = (np.array(values)[:, None, None] for values in (spec.mean, spec.std))
    return (levels / 255 - mean) / std, gain / 255 / std.min()


def decode_faces(values, region, min_score):
    """Return rows of score, x, y, width, height and ten landmark values, from a grid of dequantized values."""
    cells_per_axis = 1 if values.shape[2] == 15 else 2
    cells = values.reshape(*values.shape[:2], cells_per_axis, cells_per_axis, 15).transpose(0, 2, 1, 3, 4)
    cells = cells.reshape(len(values) * cells_per_axis, -1, 15)
    logits = cells[..., 0]
    transform = region[2] * np.exp(1j * region[3])
    faces = []
    for row, column in np.argwhere(logits >= np.float32(np.log(min_score / (1 - min_score)))):
        top, left = max(row - 1, 0), max(column - 1, 0)
        neighbourhood = logits[top : row + 2, left : column + 2]
        if np.unravel_index(neighbourhood.argmax(), neighbourhood.shape) != (row - top, column - left):
            continue
        shape = cells[row, column, 1:].astype(float) / 16
        sizes = 32 * np.exp(shape[2:4])
        size = np.sqrt(sizes.prod())
        cell = 8 * complex(column + 0.5 - logits.shape[1] / 2, row + 0.5 - len(logits) / 2)
        centre = complex(*region[:2]) + transform * (cell + size * complex(*shape[:2]))
        landmarks = centre + transform * size * shape[4:].view(complex)
        score = 1 / (1 + np.exp(-float(logits[row, column])))
        faces.append([score, centre.real, centre.imag, *sizes * region[2], *landmarks.view(float)])
    return np.array(faces).reshape(-1, 15)
