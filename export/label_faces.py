"""Write a model-labelled label.txt for a set of face close-ups, so that the face networks can train on it.

usage: label_faces.py YUNET_ONNX DIRECTORY OUTPUT_FILE
DIRECTORY holds images, directly or under images/, or fer2013.csv.
"""

from __future__ import annotations

import sys
from pathlib import Path

import cv2
import numpy as np

from edgefer.datasets.wider_face import ImageSet

IGNORE_SCORE = 0.4
CLOSE_UP_MAX_PX = 112  # An image up to this size is one face, and is resized to CLOSE_UP_PX.
CLOSE_UP_PX = 80
BORDER_PX = 24  # YuNet needs context around a face that fills the image.


def label_image(detector: cv2.FaceDetectorYN, pixels: np.ndarray) -> list[str]:
    """Return one label.txt line for each face in the grey image `pixels`."""
    scale = CLOSE_UP_PX / max(pixels.shape) if max(pixels.shape) <= CLOSE_UP_MAX_PX else 1.0
    resized = cv2.resize(pixels, None, fx=scale, fy=scale)
    padded = cv2.copyMakeBorder(resized, BORDER_PX, BORDER_PX, BORDER_PX, BORDER_PX, cv2.BORDER_REPLICATE)
    detector.setInputSize(padded.shape[::-1])
    faces = detector.detect(cv2.cvtColor(padded, cv2.COLOR_GRAY2BGR))[1]
    lines = []
    for face in () if faces is None else faces:
        box = [*(face[:2] - BORDER_PX) / scale, *face[2:4] / scale]
        landmarks = (face[4:14].reshape(5, 2) - BORDER_PX) / scale
        fields = [f"{value:.1f}" for value in box] + [f"{x:.1f} {y:.1f} 0" for x, y in landmarks]
        lines.append(" ".join([*fields, f"{face[14]:.2f}"]))
    return lines


def main() -> None:
    model_path, directory, output_path = sys.argv[1:]
    detector = cv2.FaceDetectorYN.create(model_path, "", (128, 128), IGNORE_SCORE, 0.3)
    images = ImageSet(Path(directory))
    with Path(output_path).open("w") as output:
        for name in images.list_names():
            # Every image has a face, so one without a detection is omitted, not stored as background.
            if lines := label_image(detector, images.read_pixels(name)):
                print(f"# {name}", *lines, sep="\n", file=output)


if __name__ == "__main__":
    main()
