from typing import Iterable, Mapping, TypeVar

import numpy as np

from edgefer.kernels.image import Encoding, Image

_Result = TypeVar("_Result")

MAX_FRAME_SIZE: int
MAX_PIXEL_STRIDE: int
CELL_VALUES: int
GEOMETRY_GAIN: int

def sample_image(
    options: tuple[int, bool, int, bool, bool],
    coefficients: Mapping[Encoding, memoryview],
    scratch: memoryview,
    tensor: np.ndarray,
    image: Image,
    region: tuple[float, float, float, float],
    /,
) -> None: ...
def decode_faces(
    detection_type: type[_Result],
    parameters: tuple[float, float, float, float],
    grid: np.ndarray,
    region: tuple[float, float, float, float],
    min_score: float,
    /,
) -> list[_Result]: ...
def decode_scores(
    parameters: tuple[float, float, int, int, bool], output: np.ndarray, previous: list[float], weight: float, /
) -> list[float]: ...
def measure_face(
    geometry_type: type[_Result],
    pose_type: type[tuple[float, ...]],
    detection: tuple[object, ...],
    image_width: float,
    image_height: float,
    /,
) -> _Result: ...
def frame_face(
    framing: tuple[float, float, float, float], detection: tuple[object, ...], /
) -> tuple[float, float, float, float]: ...
def overlaps_any(max_distance: float, face: tuple[object, ...], others: Iterable[tuple[object, ...]], /) -> bool: ...
def is_in_bounds(face: tuple[object, ...], image_width: float, image_height: float, min_size: float, /) -> bool: ...
def compute_lbp(grey: np.ndarray, codes: np.ndarray, circular: bool, /) -> None: ...
def compute_hog(grey: np.ndarray, weights: np.ndarray, /) -> None: ...
