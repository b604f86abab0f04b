"""The LBP and HOG kernels, against NumPy and scikit-image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import hog, local_binary_pattern

from edgefer.kernels.texture import compute_hog_maps, compute_lbp_maps

CLOCKWISE_OFFSETS = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]


@st.composite
def grey_images(draw, min_size=2):
    shape = 2, draw(st.integers(min_size, 70)), draw(st.integers(min_size, 70))
    levels = draw(st.sampled_from([1, 3, 256]))  # Few levels cause ties.
    return np.random.default_rng(draw(st.integers(0, 999))).integers(0, levels, shape).astype(np.uint8)


def reorder_skimage_bits(codes):
    """Convert from scikit-image's order, which is anticlockwise from the right, lowest bit first."""
    return sum((codes.astype(int) >> bit & 1) << (bit + 4) % 8 for bit in range(8))


@given(grey_images())
def test_square_lbp_compares_each_neighbour_clockwise(grey):
    padded = np.pad(grey, ((0, 0), (1, 1), (1, 1)), "edge")
    _, height, width = grey.shape
    comparisons = [padded[:, 1 + dy :, 1 + dx :][:, :height, :width] >= grey for dy, dx in CLOCKWISE_OFFSETS]
    np.testing.assert_array_equal(compute_lbp_maps(grey), np.packbits(comparisons, 0)[0])


def test_lbp_matches_scikit_image(portrait):
    grey = np.ascontiguousarray(portrait[None, 40:263, 120:345, 1])
    expected = reorder_skimage_bits(local_binary_pattern(grey[0], 8, 1))[1:-1, 1:-1]
    # Its floating-point interpolation breaks exact ties at random.
    assert np.mean(compute_lbp_maps(grey, circular=True)[0, 1:-1, 1:-1] == expected) > 0.995
    np.testing.assert_array_equal(compute_lbp_maps(grey)[0, 1:-1, 1:-1] & 0b01010101, expected & 0b01010101)


@given(grey_images(min_size=8))
def test_hog_maps_match_scikit_image_histograms(grey):
    image = grey[1].astype(float)
    cells = hog(image, 9, (8, 8), (1, 1), "L2", feature_vector=False)[:, :, 0, 0]
    dy, dx = np.zeros((2, *image.shape))
    dy[1:-1] = image[2:] - image[:-2]
    dx[:, 1:-1] = image[:, 2:] - image[:, :-2]
    rows, columns = np.indices(8 * np.array(cells.shape[:2]))
    bins = (np.degrees(np.arctan2(dy, dx)) % 180 // 20).astype(int)[rows, columns]
    maps = compute_hog_maps(grey)
    np.testing.assert_allclose(maps[1, rows, columns], cells[rows // 8, columns // 8, bins], atol=1e-4)
    assert 0 <= maps.min() <= maps.max() <= 1.0001


@pytest.mark.parametrize("kernel", [compute_lbp_maps, compute_hog_maps])
@pytest.mark.parametrize("grey", [np.zeros((1, 1, 9), np.uint8), np.zeros((1, 2, 2049), np.uint8), np.zeros((1, 9, 9))])
def test_invalid_shape_or_type_is_rejected(kernel, grey):
    with pytest.raises(ValueError, match="images must be"):
        kernel(grey)
