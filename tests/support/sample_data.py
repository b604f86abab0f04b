"""Small recipes, and small data sets in the supported layouts that a model learns in seconds."""

from pathlib import Path

import cv2
import msgspec
import numpy as np

DEFAULT_SCHEDULE = {"steps": 2, "batch_size": 16, "learning_rate": 3e-3, "weight_decay": 0.05, "bfloat16": False}


def write_fer2013(directory, face_count):
    """Even rows are neutral, with a horizontal band and closed eyes. Odd rows are happy, with a vertical band."""
    rng = np.random.default_rng(0)
    faces = ["emotion,pixels,Usage"]
    votes = ["Usage,Image name,neutral,happiness,surprise,sadness,anger,disgust,fear,contempt,unknown,NF"]
    eye_closures = ["eye0_closed,eye1_closed"]
    for row in range(face_count):
        label = row % 2
        image = rng.integers(0, 60, (48, 48))
        (image.T if label else image)[20:28] = 250
        usage = "PublicTest" if row % 10 == 9 else "Training"
        faces.append(f"0,{' '.join(map(str, image.ravel()))},{usage}")
        votes.append(f"Training,fer{row}.png," + ",".join("10" if column == label else "0" for column in range(10)))
        eye_closure = "0.05,0.10" if label else "0.90,0.90"
        eye_closures.append("," if row % 7 == 6 else eye_closure)
    for name, lines in (("fer2013", faces), ("fer2013new", votes), ("fer2013cues", eye_closures)):
        (directory / f"{name}.csv").write_text("\n".join(lines) + "\n")


def write_band_images(directory, labels, images_per_label=10):
    """Write class directories. Each label has a bright band with its own orientation and pattern."""
    rng = np.random.default_rng(0)
    for label_index, label in enumerate(labels):
        Path(directory, label).mkdir(parents=True)
        for image_index in range(images_per_label):
            image = rng.integers(0, 60, (48, 48), np.uint8)
            (image.T if label_index % 2 else image)[20:28, :: 1 + label_index // 2 * 3] = 250
            cv2.imwrite(f"{directory}/{label}/{image_index}.png", image)


def write_photos(directory, portrait, image_count):
    """Write a face detection data set in WIDER FACE's layout. Every fourth image has no face."""
    (directory / "images").mkdir()
    landmarks = " ".join(f"{x} {y} 0.0" for x, y in ((203, 101), (247, 103), (224, 127), (202, 142), (244, 144)))
    lines = []
    for index in range(image_count):
        has_face = index % 4 != 0
        cv2.imwrite(str(directory / "images" / f"{index}.jpg"), portrait[:300] if has_face else portrait[300:])
        lines.append(f"# {index}.jpg")
        if has_face:
            lines.append(f"178 60 92 116 {landmarks} 0.95")
    (directory / "label.txt").write_text("\n".join(lines) + "\n")


def prepare_training(name, model="nano", classes=None, design=None, data=(".",), **schedule):
    """Write NAME.toml, and return the argv that trains it into NAME/. A `schedule` value of None omits its key."""
    training = {key: value for key, value in {**DEFAULT_SCHEDULE, **schedule}.items() if value is not None}
    recipe = {"model": model, "classes": classes or {}, "design": design or {}, "training": training}
    Path(f"{name}.toml").write_bytes(msgspec.toml.encode(recipe))
    return ["train", f"{name}.toml", "--data", *data, "--threads", "1", "--output", name]
