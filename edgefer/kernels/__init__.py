"""The C kernels and their Python interfaces."""

try:
    from edgefer.kernels._native import CELL_VALUES, GEOMETRY_GAIN
except ModuleNotFoundError:
    raise ImportError(
        "Python imported edgefer from its source tree, where the C kernels are not built. "
        "Change to another directory, or run `pip install -e .`"
    ) from None
from edgefer.kernels.decoder import Decoder
from edgefer.kernels.geometry import Detection, SamplingRegion
from edgefer.kernels.image import Image
from edgefer.kernels.sampler import Sampler, get_face_region

__all__ = [
    "CELL_VALUES",
    "GEOMETRY_GAIN",
    "Decoder",
    "Detection",
    "Image",
    "Sampler",
    "SamplingRegion",
    "get_face_region",
]
