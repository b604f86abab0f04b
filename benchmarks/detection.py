"""How many faces the bundled face networks find, and how many they flag as covered.

usage: detection.py DATA [validation] [SECTION...]
DATA holds the data sets of the model card. The default is the held-out test split and every section.
"""

from __future__ import annotations

import csv
import sys
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
from common import CHECKOUT, import_peers, print_table

from edgefer import Analyzer
from edgefer.metadata.labels import UNCERTAIN
from support.detection_rates import (
    BACKLIT_GAIN,
    HeldOutData,
    measure_backlight,
    measure_groups,
    measure_occlusion,
    measure_rolls,
)


def summarize(name: str, flags: Sequence[Any]) -> list[Any]:
    """Return a table row: `name`, the number of samples, and the rate of each column of `flags`."""
    return [name, len(flags), *(f"{rate:.1%}" for rate in np.atleast_1d(np.mean(flags, 0)))]


def report_rolls(analyzer: Analyzer, data: HeldOutData) -> None:
    """Print the recall at each 90-degree rotation, and the false faces in empty rooms."""
    found, false_faces = measure_rolls(analyzer, data)
    found["**all but portraits**"] = np.concatenate([flags for group, flags in found.items() if group != "portraits"])
    rows = [summarize(group, flags.tolist()) for group, flags in found.items()]
    rows.append([f"false faces in {len(false_faces)} empty rooms", "", *false_faces.sum(0)])
    print_table(["Photos", "Faces", "Upright", "90°", "180°", "270°"], rows)


def report_groups(analyzer: Analyzer, data: HeldOutData) -> None:
    """Print the recall in each FairFace age and ethnicity group."""
    rows = [summarize(group, flags) for group, flags in measure_groups(analyzer, data).items()]
    print_table(["FairFace", "Faces", "Found in a still", "Found in video"], rows)


def report_backlight(analyzer: Analyzer, data: HeldOutData) -> None:
    """Print the recall of backlit heads."""
    sets = {name: data.read_images("photos", name) for name in ("lfw", "genki4k")}
    sets["portraits"] = data.read_images("portraits")
    rows = [
        summarize(name, measure_backlight(analyzer, data, images.values())) for name, images in sets.items() if images
    ]
    print_table([f"Backlit, at {BACKLIT_GAIN:.0%}", "Faces", "Found in a still", "Found in video"], rows)


def read_covered_names(directory: str, attribute: str) -> set[str]:
    """Return the images of `directory` whose first face is model-labelled with `attribute`."""
    with (CHECKOUT / "export" / "attributes" / f"{directory}.csv").open(newline="") as file:
        return {row["path"] for row in csv.DictReader(file) if row[attribute] == "1" and row["face"] == "0"}


def report_occlusion(analyzer: Analyzer, data: HeldOutData) -> None:
    """Print how often covered and uncovered faces are flagged."""
    sets = {name: list(data.read_images(name).values()) for name in ("masks", "closed_eyes", "yawns", "portraits")}
    for directory in ("fairface", "fer2013"):
        images = data.read_images(directory)
        covered = read_covered_names(directory, "expression_hidden")
        hidden_eyes = read_covered_names(directory, "eyes_hidden")
        sets[f"{directory}, all"] = list(images.values())
        sets[f"{directory}, not labelled as covered"] = [images[name] for name in images.keys() - covered - hidden_eyes]
        sets[f"{directory}, labelled as covered"] = [images[name] for name in images.keys() & covered]
        sets[f"{directory}, labelled as hidden eyes"] = [images[name] for name in images.keys() & hidden_eyes]
    rows = [summarize(name, measure_occlusion(analyzer, images)) for name, images in sets.items() if images]
    print_table(["Set", "Faces", "Not readable", "Eyes unknown"], rows)


def report_pets(analyzer: Analyzer, data: HeldOutData) -> None:
    """Print how often a photo of a pet gives a face or a label."""
    with (CHECKOUT / "export" / "attributes" / "photos.csv").open(newline="") as file:
        people = {row["path"] for row in csv.DictReader(file) if row["not_human"] == "0"}
    images = [image for name, image in data.read_images("photos", "cats_dogs").items() if name not in people]
    results = [analyzer.analyze(variant) for image in images for variant in (image, image[:, ::-1])]
    flags = [(bool(faces), any(face.label != UNCERTAIN for face in faces)) for faces in results]
    print_table(["Set", "Photos", "With a face", "With a label"], [summarize("pets, and their mirror images", flags)])


SECTIONS: dict[str, Callable[[Analyzer, HeldOutData], None]] = {
    "rolls": report_rolls,
    "groups": report_groups,
    "backlight": report_backlight,
    "occlusion": report_occlusion,
    "pets": report_pets,
}


def main() -> None:
    root, *options = sys.argv[1:]
    data = HeldOutData(Path(root), "validation" if "validation" in options else "test", import_peers().reference_faces)
    with Analyzer() as analyzer:
        for name in [option for option in options if option != "validation"] or SECTIONS:
            SECTIONS[name](analyzer, data)


if __name__ == "__main__":
    main()
