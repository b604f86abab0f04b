"""Format detection from magic bytes, for inputs whose suffix is missing or wrong."""

from __future__ import annotations

HEADER_BYTES = 64
JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
FORMAT_BY_SIGNATURE = {
    JPEG_SIGNATURE: "JPEG",
    PNG_SIGNATURE: "PNG",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"II+\0": "TIFF",  # BigTIFF
    b"MM\0+": "TIFF",
    b"\xff\x0a": "JPEG XL",
    b"\0\0\0\x0cJXL ": "JPEG XL",
}
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# FFmpeg reads only the first page or tile of these, or nothing.
PILLOW_ONLY_FORMATS = ("TIFF", "WebP", "HEIC", "AVIF")


def detect_format(header: bytes) -> str | None:
    """Return the image format that `header` starts, "MP4" for any other ISO media file, or None."""
    if header[4:8] == b"ftyp":
        box_size = int.from_bytes(header[:4], "big")
        brands = header[8:box_size]
        if brands.startswith((b"avif", b"avis")) or (brands.startswith(HEIC_BRANDS) and b"avif" in brands):
            return "AVIF"
        return "HEIC" if brands.startswith(HEIC_BRANDS) else "MP4"
    if header.startswith(b"RIFF") and header[8:12] == b"WEBP":
        return "WebP"
    return next((name for signature, name in FORMAT_BY_SIGNATURE.items() if header.startswith(signature)), None)
