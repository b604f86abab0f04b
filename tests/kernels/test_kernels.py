"""The C kernels, against NumPy references and with invalid arguments."""

import math
import sys
import threading
import tracemalloc
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from edgefer.kernels import Decoder, Detection, Image, Sampler, _native
from edgefer.kernels.geometry import create_framer, create_overlap_test, is_in_bounds, measure_face
from edgefer.kernels.image import BGR, GREY
from edgefer.kernels.sampler import COARSE_SINGLE_ROW, Taps, create_raw_preprocessing, render_region
from edgefer.metadata.manifest import Framing, Preprocessing
from support import kernel_reference

RAW_GREY = create_raw_preprocessing(48, 48)


def create_padded_array(rng, height, width, depth, padding):
    """Return random rows with `padding` bytes after all but the last, so that a sanitizer detects any overrun."""
    stride = width * depth + padding
    memory = rng.integers(0, 256, (height - 1) * stride + width * depth, np.uint8)
    return np.ndarray((height, width, depth), np.uint8, memory, 0, (stride, depth, 1))


@st.composite
def images(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    height = draw(st.integers(4, 90))
    width = draw(st.integers(4, 700))
    padding = draw(st.integers(0, 9))
    pixel_format = draw(st.sampled_from(["bgr", "bgra", "grey", "yuyv", "nv12", "i420"]))
    if pixel_format in ("bgr", "bgra", "grey"):
        return Image.from_array(
            create_padded_array(rng, height, width, {"bgr": 3, "bgra": 4, "grey": 1}[pixel_format], padding)
        )
    if pixel_format == "i420":
        sizes = [(height, width)] + [((height + 1) // 2, (width + 1) // 2)] * 2
        planes = [create_padded_array(rng, *size, 1, padding)[..., 0] for size in sizes]
        return Image.from_yuv(*planes, bt709=draw(st.booleans()), full_range=draw(st.booleans()))
    height, width = height // 2 * 2, width // 2 * 2
    if pixel_format == "yuyv":
        return Image.from_yuyv(create_padded_array(rng, height, width, 2, padding))
    return Image.from_nv12(create_padded_array(rng, height * 3 // 2, width, 1, padding)[..., 0])


@st.composite
def preprocessing_specs(draw, widths):
    colour = draw(st.sampled_from(["grey", "rgb", "bgr"]))
    channels = 1 if colour == "grey" else 3
    mean = (0.5, 0.4, 0.3)[:channels]
    std = (0.5, 0.25, 0.3)[:channels]
    stretch = draw(st.booleans())
    centre_stretch = stretch and colour == "grey" and draw(st.booleans())
    return Preprocessing(
        width=draw(widths),
        height=draw(st.integers(1, 19)),
        colour=colour,
        stretch=stretch,
        mean=mean,
        std=std,
        framing=None,
        centre_stretch=centre_stretch,
    )


def float_range(low, high):
    """Return a strategy for floats in steps of 0.01, offset so that none lies on a rounding boundary."""
    return st.integers(round(low * 100), round(high * 100)).map(lambda value: value / 100 + 0.00123)


ROTATED_REGIONS = st.tuples(float_range(-150, 850), float_range(-60, 150), float_range(0.1, 9), float_range(-7, 7))
REDUCTION_REGIONS = st.tuples(float_range(-150, 850), float_range(-60, 150), float_range(2, 9), st.just(0.0))
TENSOR_FORMATS = st.tuples(
    st.sampled_from(["NCHW", "NHWC"]),
    st.sampled_from([(np.float32, 1, 0), (np.int8, 0.012, -9), (np.uint8, 0.02, 120)]),
)


def assert_matches_reference(image, region, spec, tensor_format, taps, tolerance_levels):
    layout, (dtype, scale, zero_point) = tensor_format
    tensor = np.empty(spec.get_shape(layout)[1:], dtype)
    Sampler(spec, layout, scale, zero_point, taps).fill(tensor, image, region)
    expected, one_level = kernel_reference.sample_image(image, region, spec, taps)
    expected = expected / scale + zero_point
    tolerance = tolerance_levels * one_level / scale
    if dtype != np.float32:
        expected = expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        tolerance += 0.5
    np.testing.assert_allclose(tensor.transpose(2, 0, 1) if layout == "NHWC" else tensor, expected, 0, tolerance)


@settings(max_examples=250)
@given(images(), ROTATED_REGIONS, preprocessing_specs(st.integers(1, 300)), TENSOR_FORMATS, st.integers(2, 3))
def test_crop_matches_reference(image, region, spec, tensor_format, max_taps):
    assert_matches_reference(image, region, spec, tensor_format, Taps(max_taps), tolerance_levels=0.01)


@settings(max_examples=150)
@given(images(), REDUCTION_REGIONS, preprocessing_specs(st.integers(1, 330)), TENSOR_FORMATS, st.booleans())
def test_reduction_matches_reference(image, region, spec, tensor_format, single_row):
    # The kernel rounds each of two successive means up.
    assert_matches_reference(image, region, spec, tensor_format, Taps(2, single_row), tolerance_levels=1.01)


@pytest.mark.parametrize("taps", [Taps(2), Taps(3), COARSE_SINGLE_ROW])
@pytest.mark.parametrize("angle", [0, 0.3, math.pi / 2])
@pytest.mark.parametrize("step", [0.7, 2.1, 3.7, 4.1])
def test_taps_are_centred_on_their_pixel(taps, angle, step):
    """On a linear ramp, the mean of the taps equals their mean position."""
    ramp = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    offsets = np.arange(48) - 23.5
    for pixels, get_component in ((ramp, np.real), (ramp.T, np.imag)):
        tensor = np.empty((1, 48, 48), np.float32)
        Sampler(RAW_GREY, taps=taps).fill(tensor, Image.from_array(pixels), (128.2, 128.2, step, angle))
        errors = tensor - (127.7 + get_component((offsets + 1j * offsets[:, None]) * step * np.exp(1j * angle)))
        assert abs(errors.mean()) < (0.6 if angle == 0 else 0.1)  # Means of entire rows are rounded up.
        assert np.abs(errors).max() <= (1.5 if angle == 0 else 0.51)


@given(
    st.integers(0, 2**16),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([(np.float32, 0), (np.int8, -7), (np.uint8, 121)]),
)
def test_scores_are_a_softmax_and_a_sigmoid(seed, label_count, has_eyes_output, quantization):
    dtype, zero_point = quantization
    steps = np.random.default_rng(seed).integers(-120, 120, label_count + 3)
    exponentials = np.exp(steps * 0.25)
    expected = [
        *exponentials[:label_count] / exponentials[:label_count].sum(),
        *[exponentials[label_count] / (1 + exponentials[label_count])][:has_eyes_output],
    ]
    decode = partial(
        _native.decode_scores,
        (0.25, zero_point, label_count, label_count + has_eyes_output, True),
        (steps + zero_point).astype(dtype),
    )
    np.testing.assert_allclose(decode([], 0.25), expected)
    np.testing.assert_allclose(decode([1.0] * len(expected), 0.25), 0.75 * np.array(expected) + 0.25)


@pytest.mark.parametrize(
    ("values", "logits"),
    [([0, math.nan, 0], True), ([0, 0, math.nan], True), ([math.inf, 0, 0], True), ([0] * 3, False)],
)
def test_non_finite_or_zero_output_returns_no_scores(values, logits):
    assert _native.decode_scores((1, 0, 2, 3, logits), np.float32(values), [], 0) == []


def test_output_shorter_than_score_count_is_rejected():
    with pytest.raises(ValueError, match="every score"):
        _native.decode_scores((1, 0, 8, 9, True), np.zeros(8, np.int8), [], 0)


@given(
    st.integers(0, 2**16),
    st.tuples(st.integers(1, 13), st.integers(1, 21), st.sampled_from([15, 60])),
    st.sampled_from([(np.float32, 0), (np.int8, -7), (np.uint8, 121)]),
    ROTATED_REGIONS,
    float_range(0.3, 0.95),
)
def test_decoding_matches_reference(seed, shape, quantization, region, min_score):
    dtype, zero_point = quantization
    grid = (np.random.default_rng(seed).integers(-12, 12, shape) + zero_point).astype(dtype)  # Few values: many ties.
    faces = Decoder(0.25, zero_point).decode_faces(grid, region, min_score)
    actual = np.array([[*face[:5], *np.ravel(face.landmarks)] for face in faces]).reshape(-1, 15)
    expected = kernel_reference.decode_faces((grid.astype(np.float32) - zero_point) * 0.25, region, min_score)
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-4)
    np.testing.assert_allclose([face.size**2 for face in faces], expected[:, 3] * expected[:, 4], 1e-5)


@given(float_range(-3, 3))
def test_roll_follows_the_landmarks(angle):
    upright = np.array([-0.2 - 0.13j, 0.2 - 0.13j, 0.1j, -0.17 + 0.27j, 0.17 + 0.27j])
    cell = np.float32([5, 0, 0, 0, 0, *(16 * upright * np.exp(1j * angle)).view(float)])
    (face,) = Decoder().decode_faces(cell.reshape(1, 1, 15), (0, 0, 1, 0), 0.5)
    assert face.angle == pytest.approx(angle, abs=1e-5)


def test_every_peak_of_a_dense_grid_is_returned():
    grid = np.full((41, 61, 15), -9, np.int8)
    grid[::2, ::2, 0] = 9
    assert len(Decoder().decode_faces(grid, (0, 0, 1, 0), 0.5)) == 21 * 31


def test_logits_after_a_followers_cell_become_named_scores():
    cell = np.float32([5, *range(14), 0, math.log(3)]).reshape(1, 1, -1)
    (face,) = Decoder().decode_faces(cell, (0, 0, 1, 0), 0.5)
    assert face.named_scores == pytest.approx((0.5, 0.75))
    assert Decoder().decode_faces(cell[..., :15].copy(), (0, 0, 1, 0), 0.5) == [face._replace(named_scores=())]


@pytest.mark.parametrize("shape", [(1, 1, 14), (1, 1, 32), (2, 1, 17), (1, 15)])
def test_invalid_grid_shape_is_rejected(shape):
    with pytest.raises(ValueError, match="grid must"):
        Decoder().decode_faces(np.zeros(shape, np.int8), (0, 0, 1, 0), 0.5)


def project_face(yaw, pitch, roll):
    """Return the orthographic projection of a rigid face, after rotations in degrees."""
    x, y, forward = np.array([(-21, -15, 0), (21, -15, 0), (0, 9, 23), (-17, 27, 0), (17, 27, 0)], float).T
    yawed = (x + 1j * forward) * np.exp(-1j * math.radians(yaw))
    x, forward = yawed.real, yawed.imag
    y = ((y + 1j * forward) * np.exp(1j * math.radians(pitch))).real
    points = 100 + 100j + (x + 1j * y) * np.exp(1j * math.radians(roll))
    return Detection(
        score=1.0,
        x=100,
        y=100,
        width=90,
        height=110,
        angle=math.radians(roll),
        size=99.5,
        landmarks=tuple(zip(points.real, points.imag)),
    )


@given(float_range(-70, 70), float_range(-179, 179))
def test_yaw_and_roll_match_a_projected_face(yaw, roll):
    pose = measure_face(project_face(yaw, 0, roll), 200, 200).head_pose
    assert (pose.yaw, pose.roll) == pytest.approx((yaw, roll), abs=0.5)


def test_pitch_is_positive_when_the_nose_moves_towards_the_eyes():
    lowered, level, raised = (
        measure_face(project_face(0, pitch, 30), 200, 200).head_pose.pitch for pitch in (-10, 0, 10)
    )
    assert abs(level) < 5
    assert lowered < level - 10
    assert raised > level + 10


def test_coincident_landmarks_give_a_finite_pose():
    face = project_face(0, 0, 0)._replace(landmarks=((5.0, 5.0),) * 5)
    assert np.isfinite(measure_face(face, 200, 200).head_pose).all()


@pytest.mark.parametrize(
    ("x", "roll", "box", "visible_fraction"),
    [(100, 0, (55, 45, 90, 110), 1), (100, 90, (45, 55, 110, 90), 1), (0, 0, (0, 45, 45, 110), 0.5)],
)
def test_the_box_follows_the_roll_and_is_clipped(x, roll, box, visible_fraction):
    geometry = measure_face(project_face(0, 0, roll)._replace(x=x), 200, 200)
    assert geometry.box == pytest.approx(box)
    assert geometry.visible_fraction == pytest.approx(visible_fraction)


@pytest.mark.parametrize("landmarks", [None, ((1, 2),), ((1, 2, 3),) * 5, (("a", "b"),) * 5])
def test_malformed_landmarks_are_rejected(landmarks):
    with pytest.raises((ValueError, TypeError), match=r"landmarks|number"):
        measure_face(project_face(0, 0, 0)._replace(landmarks=landmarks), 200, 200)


def test_region_follows_framing_and_ignores_roll_below_min_angle():
    frame_face = create_framer(replace(RAW_GREY, framing=Framing(scale=1.2, shift=0.1)), min_angle=0.2)
    face = Detection(score=1.0, x=50, y=60, width=70, height=90, angle=0.1, size=80, landmarks=())
    assert frame_face(face) == pytest.approx((50, 68, 2, 0))
    assert frame_face(face._replace(angle=math.pi / 2)) == pytest.approx((42, 60, 2, math.pi / 2))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"x": 144}, True),
        ({"x": 146}, False),
        ({"y": 54}, False),
        ({"y": 54, "width": 100}, True),
        ({"x": math.nan}, False),
    ],
)
def test_overlap_is_relative_to_the_wider_face(changes, expected):
    face = project_face(0, 0, 0)
    assert create_overlap_test(0.5)(face, iter([face._replace(x=900), face._replace(**changes)])) is expected


@pytest.mark.parametrize("changes", [{"x": -1}, {"x": 300}, {"y": 200}, {"y": math.nan}, {"size": 8}, {"size": 401}])
def test_a_face_outside_the_image_or_the_size_range_is_out_of_bounds(changes):
    face = project_face(0, 0, 0)
    assert is_in_bounds(face, 300, 200, 9)
    assert not is_in_bounds(face._replace(**changes), 300, 200, 9)


def test_the_result_bindings_leak_no_memory():
    cell = np.float32([5, *range(16)]).reshape(1, 1, -1)
    decoder = Decoder()
    tracemalloc.start()
    try:
        for _ in range(5000):
            (face,) = decoder.decode_faces(cell, [0, 0, 1, 0], 0.5)
            measure_face(face, 200, 200)
            _native.decode_scores((1, 0, 8, 16, True), cell, [0.5] * 16, 0.5)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 60_000  # One leaked float per iteration would be 120,000.


def test_centre_stretch_keeps_the_contrast_of_a_dark_subject_on_a_bright_background():
    pixels = np.full((48, 48), 250, np.uint8)
    pixels[12:36, 12:36] = np.linspace(5, 25, 24)
    ranges = []
    for centre_stretch in (False, True):
        tensor = np.empty((1, 48, 48), np.float32)
        spec = replace(RAW_GREY, stretch=True, centre_stretch=centre_stretch)
        Sampler(spec).fill(tensor, Image.from_array(pixels), (24, 24, 1, 0))
        ranges.append(np.ptp(tensor[0, 12:36, 12:36]))
    assert ranges[1] > 6 * ranges[0]


def test_identity_region_reproduces_the_image(portrait):
    np.testing.assert_array_equal(render_region(Image.from_array(portrait), (256, 256, 1, 0), 512, 512), portrait)


@pytest.mark.parametrize("rotation_steps", range(4))
def test_rotation_steps_equal_rotating_the_pixels(portrait, rotation_steps):
    stored = portrait[:301, :200]
    upright = np.rot90(stored, -rotation_steps)
    height, width = upright.shape[:2]
    rendered = render_region(Image((stored,), BGR, rotation_steps), (width / 2, height / 2, 1, 0), width, height)
    np.testing.assert_array_equal(rendered, upright)


@pytest.mark.parametrize("pixel_format", ["yuyv", "nv12"])
def test_yuv_colours_agree_with_opencv(portrait, pixel_format):
    planar = cv2.cvtColor(cv2.GaussianBlur(portrait, (0, 0), 3), cv2.COLOR_BGR2YUV_I420)
    luma = planar[:512]
    chroma = np.stack(planar[512:].reshape(2, 256, 256), -1).reshape(256, 512)
    if pixel_format == "nv12":
        raw = np.vstack([luma, chroma])
        image = Image.from_nv12(raw)
        expected = cv2.cvtColor(raw, cv2.COLOR_YUV2BGR_NV12)
    else:
        raw = np.dstack([luma, chroma.repeat(2, 0)])
        image = Image.from_yuyv(raw)
        expected = cv2.cvtColor(raw, cv2.COLOR_YUV2BGR_YUYV)
    difference = render_region(image, (256, 256, 1, 0), 512, 512).astype(int) - expected
    assert np.abs(difference).mean() < 1


def test_downsampling_averages_one_pixel_stripes():
    stripes = np.tile(np.uint8([0, 255]), (200, 100))
    tensor = np.empty((1, 48, 48), np.float32)
    Sampler(RAW_GREY).fill(tensor, Image.from_array(stripes), (100, 100, 2, 0))
    np.testing.assert_allclose(tensor, 127.5, atol=0.5)


@pytest.mark.parametrize(
    "region", [(math.nan, 0, 1, 0), (0, 0, 0, 0), (0, 0, 1, math.inf), (1e9, 0, 1, 0), (0, 0, 1e6, 0)]
)
def test_invalid_region_is_rejected(portrait, region):
    with pytest.raises(ValueError, match="region"):
        Sampler(RAW_GREY).fill(np.empty((1, 48, 48), np.float32), Image.from_array(portrait), region)


@pytest.mark.parametrize(
    ("plane", "tensor"),
    [
        (np.zeros((8, 8), np.uint8)[::-1], np.empty((1, 48, 48), np.float32)),
        (np.zeros((8, 8), np.int16), np.empty((1, 48, 48), np.float32)),
        (np.zeros((8, 80), np.uint8)[:, ::10], np.empty((1, 48, 48), np.float32)),
        (np.zeros((8, 8), np.uint8), np.empty((1, 49, 48), np.float32)),
        (np.zeros((8, 8), np.uint8), np.empty((3, 48, 48), np.float32)),
        (np.zeros((8, 8), np.uint8), np.empty((1, 48, 48), np.float64)),
    ],
)
def test_invalid_plane_or_tensor_is_rejected(plane, tensor):
    with pytest.raises(ValueError, match="must"):
        Sampler(RAW_GREY).fill(tensor, Image((plane,), GREY), (0, 0, 1, 0))


def test_oversized_grid_is_rejected():
    with pytest.raises(ValueError, match="cells"):
        Decoder().decode_faces(np.zeros((80, 80, 60), np.int8), (0, 0, 1, 0), 0.5)


def test_sampling_releases_the_gil(portrait):
    """With a very long switch interval, another thread runs only if this one releases the GIL."""
    sampler = Sampler(create_raw_preprocessing(512, 512))
    tensor = np.empty((1, 512, 512), np.float32)
    image = Image.from_array(portrait)
    sampler.fill(tensor, image, (256, 256, 3, 1))
    lock = threading.Lock()
    acquisitions = []
    lock.acquire()
    thread = threading.Thread(target=lambda: acquisitions.append(lock.acquire()))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        lock.release()
        for _ in range(500):
            if not acquisitions:
                sampler.fill(tensor, image, (256, 256, 3, 1))
        assert acquisitions
    finally:
        sys.setswitchinterval(interval)
        thread.join()
