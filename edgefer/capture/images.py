"""Image files and image directories."""

from __future__ import annotations

import itertools
import logging
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Iterable, Iterator

from edgefer.capture.base import IMAGE_SUFFIXES, Frame, Source
from edgefer.capture.pages import has_multiple_pages, read_pages
from edgefer.errors import SourceError
from edgefer.kernels import Image
from edgefer.utils.concurrency import WORKER_COUNT, Result, map_ordered

logger = logging.getLogger(__name__)

# Videos and camera raw files in a directory are skipped with a warning.
SKIPPED_MEDIA_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg", ".ts", ".mts", ".3gp", ".flv"),
    *(".mjpeg", ".mjpg", ".h264", ".h265", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)


def read_image(path: Path, colour: bool) -> Image:
    """Return the first page of the image at `path`, upright. Raise `SourceError` if it is unreadable."""
    with closing(read_pages(path, colour)) as pages:
        return next(pages).image


def list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files under `directory` that have one of `suffixes`, in name order. Hidden files are skipped."""

    def raise_error(error: OSError) -> None:
        raise SourceError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    root = directory.resolve()
    link_targets: set[Path] = set()

    def should_visit(path: Path) -> bool:
        """Follow a symbolic link unless the walk reaches its target anyway, which also prevents cycles."""
        if not path.is_symlink():
            return not link_targets or path.resolve() not in link_targets
        target = path.resolve()
        target_and_parents = {target, *target.parents}
        if root in target_and_parents or target_and_parents & link_targets or target in root.parents:
            return False
        link_targets.add(target)
        return True

    paths = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        visible_subdirectories = sorted(name for name in subdirectories if not name.startswith("."))
        subdirectories[:] = [name for name in visible_subdirectories if should_visit(Path(parent, name))]
        paths += [
            Path(parent, name) for name in sorted(names) if name.lower().endswith(suffixes) and not name.startswith(".")
        ]
    return paths


def list_images(directory: Path) -> list[Path]:
    """Return the images under `directory`, and log skipped media files. Raise `SourceError` if there is no image."""
    paths = list_files(directory, IMAGE_SUFFIXES + SKIPPED_MEDIA_SUFFIXES)
    image_paths = [path for path in paths if path.name.lower().endswith(IMAGE_SUFFIXES)]
    if not image_paths:
        raise SourceError(f"{directory} contains no images. Pass a directory of JPEG or PNG files, or a video file.")
    if len(image_paths) < len(paths):
        example = next(path for path in paths if not path.name.lower().endswith(IMAGE_SUFFIXES))
        logger.warning(
            f"Skipping {len(paths) - len(image_paths)} video or camera raw files in {directory}, such as {example}. "
            "Pass each video as a separate --input, and convert raw files to JPEG."
        )
    return image_paths


class ImageSource(Source):
    """Every page of the image at `path`, or of each image in the directory `path`.

    An unreadable file in a directory is logged and skipped, and `SourceError` is raised after the last file.
    """

    is_image_set = True

    def __init__(self, path: Path, colour: bool) -> None:
        self.name = str(path)
        self.directory = path if path.is_dir() else None
        self.paths = list_images(path) if self.directory else [path]
        self.total_frames = len(self.paths)  # Incremented for each further page of a file.
        self.colour = colour

    def is_single_image(self) -> bool:
        return len(self.paths) == 1 and not has_multiple_pages(self.paths[0])

    def read_frames(self) -> Iterator[Frame]:
        return (frame._replace(number=number) for number, frame in self.enumerate_pages(self.prefetch_files()))

    def read_file(self, index: int) -> Iterator[Frame | SourceError]:
        """Yield a frame for each page of `paths[index]`, and then the error if one ends the file early."""
        path = self.paths[index]
        relative_path = path.relative_to(self.directory) if self.directory else path.name
        file = os.fsencode(relative_path).decode(errors="backslashreplace")
        started_at = time.perf_counter()
        try:
            for page in read_pages(path, self.colour):
                yield page.build_frame(started_at=started_at, number=index, file=file)
                started_at = time.perf_counter()
        except SourceError as error:
            yield error

    def prefetch_files(self) -> Iterator[Iterator[Frame | SourceError]]:
        """Yield `read_file` for each file. Threads decode first pages ahead; later pages are decoded on demand."""

        def prefetch_file(index: int) -> Iterator[Frame | SourceError]:
            pages = self.read_file(index)
            first_page = list(itertools.islice(pages, 1))
            return itertools.chain(first_page, pages)

        return map_ordered(prefetch_file, range(len(self.paths)), thread_count=min(WORKER_COUNT, len(self.paths)))

    def enumerate_pages(self, files: Iterable[Iterable[Result | SourceError]]) -> Iterator[tuple[int, Result]]:
        """Yield the frame number and value of each page of `files`. Errors are logged, and raised at the end."""
        frame_number = -1
        error_count = 0
        for pages in files:
            for page_index, page in enumerate(pages):
                frame_number += 1
                if not isinstance(page, SourceError):
                    if page_index:
                        self.total_frames = (self.total_frames or 0) + 1
                    yield frame_number, page
                elif len(self.paths) == 1:
                    raise page
                else:
                    logger.warning(str(page))
                    error_count += 1
        if error_count:
            raise SourceError(
                f"{error_count} of {len(self.paths)} images in {self.name} could not be read. "
                "The results for the others are kept; replace the files listed above."
            )
