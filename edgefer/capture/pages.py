"""Decoding an image file into its pages: one, or several for an animation or a multi-page file."""

from __future__ import annotations

import struct
import warnings
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, Generator, Iterator, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence

from edgefer.capture.base import Frame, PixelGrid
from edgefer.capture.geometry import build_pixel_grid, compute_square_size
from edgefer.capture.signatures import HEADER_BYTES, detect_format
from edgefer.errors import InputError, SourceError
from edgefer.kernels import Image

# Pillow warns about large images and non-standard tags that it then reads correctly. Its hard size limit still applies.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Pillow converts these to OSError only while it opens a file, not while it seeks to a later page.
PARSE_ERRORS = (SyntaxError, EOFError, TypeError, LookupError, struct.error, RuntimeError)
DECODE_ERRORS = (OSError, ValueError, PIL.Image.DecompressionBombError, *PARSE_ERRORS)
DEFAULT_REMEDY = "Copy it again, or save it as JPEG or PNG"
MISSING_DECODER_REMEDIES = {
    "HEIC": 'Install the decoder with `pip install ".[heic]"` in the edgefer checkout, or save it as JPEG',
    "AVIF": "Install Pillow 11.3 or newer, or save it as JPEG",
    "JPEG XL": "Save it as JPEG or PNG",
}
EXIF_ORIENTATION = 0x0112
FIRST_TRANSPOSING_ORIENTATION = 5
TIFF_NEW_SUBFILE_TYPE = 254
TIFF_THUMBNAIL_OR_MASK = 0b101
MPO_ENTRIES = 0xB002


class Page(NamedTuple):
    """One page of an image file, upright and with square pixels."""

    image: Image
    time_s: float  # Within an animation; otherwise 0.
    stored_grid: PixelGrid | None

    def build_frame(self, *, started_at: float, number: int, file: str) -> Frame:
        """Return this page of `file` as a frame, whose decoding began at the time.perf_counter value `started_at`."""
        return Frame.from_decoded_image(
            self.image,
            started_at=started_at,
            number=number,
            time_s=self.time_s,
            file=file,
            stored_grid=self.stored_grid,
        )


def open_image(content: BinaryIO, name: str) -> PIL.Image.Image:
    """Open `content`, loading the HEIC plug-in on demand. Raise `SourceError` if its decoder is missing."""
    try:
        return PIL.Image.open(content)
    except PIL.UnidentifiedImageError:
        content.seek(0)
        format_name = detect_format(content.read(HEADER_BYTES))
    if format_name == "HEIC" and register_heic_decoder():
        return PIL.Image.open(content)
    if format_name in MISSING_DECODER_REMEDIES and format_name not in PIL.Image.OPEN:
        raise SourceError(
            f"Cannot read the image {name}: no {format_name} decoder is installed. "
            f"{MISSING_DECODER_REMEDIES[format_name]}."
        )
    raise PIL.UnidentifiedImageError


def register_heic_decoder() -> bool:
    """Add HEIC to Pillow's formats. Return False if the `heic` extra is not installed."""
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener(thumbnails=False)
    return True


def is_auxiliary_page(file: Any) -> bool:
    """Return whether the current page is a thumbnail, mask, depth map or gain map of an earlier one."""
    if file.format == "MPO":
        return not file.mpinfo[MPO_ENTRIES][file.tell()]["Attribute"]["MPType"].startswith(("Multi-Frame", "Baseline"))
    return file.format == "TIFF" and bool(file.tag_v2.get(TIFF_NEW_SUBFILE_TYPE, 0) & TIFF_THUMBNAIL_OR_MASK)


def iterate_pages(file: Any) -> Iterator[PIL.Image.Image]:
    """Yield each page as an image that the caller may modify."""
    if not getattr(file, "is_animated", False):
        yield file
        return
    page_count = 0
    for page_count, _ in enumerate(PIL.ImageSequence.Iterator(file), 1):
        if page_count == 1 or not is_auxiliary_page(file):
            yield file.copy()  # The decoder draws the next page over this one.
    if page_count < file.n_frames:
        raise ValueError(f"it ends after {page_count} of {file.n_frames} pages")


def get_sample_aspect_ratio(pil_image: PIL.Image.Image) -> Fraction | None:
    """Return the ratio that FFmpeg stores as a unitless JPEG or PNG density, or None for square pixels."""
    tags = pil_image.info
    density_key = "jfif_density" if tags.get("jfif_unit") == 0 else "aspect"
    horizontal, vertical = tags.get(density_key, (1, 1))
    return Fraction(horizontal, vertical) if vertical and horizontal != vertical else None


def convert_pixels(pil_image: PIL.Image.Image, colour: bool) -> np.ndarray:
    """Return BGR pixels if `colour` is true, and otherwise grey. Integer grey modes keep 16 bits."""
    if pil_image.mode.startswith("I"):
        pixels: np.ndarray = np.asarray(pil_image).clip(0, 65535).astype(np.uint16)
        return pixels
    if pil_image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if colour:
        return np.asarray(pil_image.convert("RGB"))[..., ::-1]
    return np.asarray(pil_image if pil_image.mode == "L" else pil_image.convert("L"))


def decode_page(pil_image: PIL.Image.Image, colour: bool, time_s: float) -> Page:
    """Apply the orientation and the sample aspect ratio, and convert the pixels."""
    grid = None
    if ratio := get_sample_aspect_ratio(pil_image):
        is_transposed = pil_image.getexif().get(EXIF_ORIENTATION, 1) >= FIRST_TRANSPOSING_ORIENTATION
        grid = build_pixel_grid(*pil_image.size, ratio, rotation_steps=int(is_transposed))
    PIL.ImageOps.exif_transpose(pil_image, in_place=True)
    image = Image.from_array(convert_pixels(pil_image, colour))
    if grid:
        import cv2

        image = Image.from_array(cv2.resize(image.planes[0], compute_square_size(grid)))
    return Page(image=image, time_s=time_s, stored_grid=grid)


def read_pages(path: Path, colour: bool) -> Generator[Page, None, None]:
    """Decode each page of the file at `path` on demand. Raise `SourceError` if it is unreadable."""
    try:
        with path.open("rb") as content:
            yield from decode_pages(content, colour, str(path))
    except OSError as error:
        raise SourceError(f"Cannot read the image {path}: {error.strerror}. Check the path and permissions.") from None


def decode_pages(content: BinaryIO, colour: bool, name: str) -> Iterator[Page]:
    """Decode each page on demand. Without `colour`, a JPEG's chroma is never decoded. Errors mention `name`."""
    try:
        with open_image(content, name) as file:
            if not colour and not getattr(file, "is_animated", False):
                file.draft("L", None)
            time_s = 0.0
            for pil_image in iterate_pages(file):
                yield decode_page(pil_image, colour, time_s)
                time_s += pil_image.info.get("duration", 0) / 1000
    except InputError as error:
        raise SourceError(f"{name}: {error}") from None
    except DECODE_ERRORS as error:
        cause = str(error).strip()
        if isinstance(error, PIL.UnidentifiedImageError):
            cause = "it is empty, corrupt or in an unknown format"
        raise SourceError(f"Cannot read the image {name}: {cause}. {DEFAULT_REMEDY}.") from None


def has_multiple_pages(path: Path) -> bool:
    """Return whether the headers at `path` list several pages. Errors are left for `read_pages` to raise."""
    try:
        with path.open("rb") as content, open_image(content, str(path)) as file:
            pages = PIL.ImageSequence.Iterator(file) if getattr(file, "is_animated", False) else ()
            return any(index and not is_auxiliary_page(file) for index, _ in enumerate(pages))
    except (SourceError, *DECODE_ERRORS):
        return False
