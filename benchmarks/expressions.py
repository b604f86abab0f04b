"""Each classifier's accuracy on FER+ PublicTest and portraits, in images and video, and its facial-action outputs.

DATA holds fer2013/, fairface/, portraits/, yawns/ and closed_eyes/. Without ENGINE, every bundled classifier is
measured, and then the peers.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Callable

import cv2
import numpy as np
from common import import_peers, print_table
from facial_actions import print_facial_action_tables

from edgefer import Analyzer, Face
from edgefer.datasets.fer2013 import IMAGE_SIZE, LABELS, FerSplit, load_fer2013
from edgefer.evaluation.metrics import compute_auc, compute_metrics
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.metadata.artifacts import BUNDLED_MODELS
from edgefer.metadata.manifest import FER_FRAMING

VIDEO_SIZE = (320, 240)
VIDEO_ZOOM = 2.5
VIDEO_FRAME_COUNT = 8
VIDEO_FRAME_RATE = 20
NOISE_STD = 3

ImageTransform = Callable[[np.ndarray], np.ndarray]
PORTRAIT_TRANSFORMS: dict[str, ImageTransform] = {
    "plain": lambda image: image,
    "a fifth of the brightness": lambda image: image // 5,
    "overexposed 1.6x": lambda image: cv2.convertScaleAbs(image, alpha=1.6),
    "on the side": np.rot90,
}


def classify_crops(analyzer: Analyzer, split: FerSplit) -> np.ndarray:
    """Return the class probabilities of each crop in `split`."""
    return np.array([list(analyzer.classify(image).values()) for image in split.images])


def analyze_crops(analyzer: Analyzer, split: FerSplit) -> list[Face]:
    """Return a `Face` per crop, from the box that makes the classifier sample exactly that crop."""
    size = IMAGE_SIZE / FER_FRAMING.scale
    box = ((IMAGE_SIZE - size) / 2, (IMAGE_SIZE - size) / 2 - FER_FRAMING.shift * size, size, size)
    return [analyzer.analyze(image, [box])[0] for image in split.images]


def render_video(crop: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Enlarge `crop` into frames with a drifting position, scale and roll, and sensor noise. Its edges repeat."""
    frames = []
    motion = rng.normal(0, (1.5, 1.5, 0.005, 0.7), (VIDEO_FRAME_COUNT, 4)).cumsum(0)
    for shift_x, shift_y, log_scale, degrees in motion:
        matrix = cv2.getRotationMatrix2D((IMAGE_SIZE / 2, IMAGE_SIZE / 2), degrees, VIDEO_ZOOM * np.exp(log_scale))
        matrix[:, 2] += (VIDEO_SIZE[0] - IMAGE_SIZE) / 2 + shift_x, (VIDEO_SIZE[1] - IMAGE_SIZE) / 2 + shift_y
        frame = cv2.warpAffine(crop, matrix, VIDEO_SIZE, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        noise = NOISE_STD * rng.standard_normal(frame.shape, np.float32)
        frames.append((frame + noise + 0.5).clip(0, 255).astype(np.uint8))
    return frames


def get_top_class(faces: list[Face]) -> int:
    """Return the most probable class of the largest face, or -1 without a face."""
    if not faces:
        return -1
    largest = max(faces, key=lambda face: face.box[2] * face.box[3])
    return int(np.argmax(list(largest.probabilities.values())))


def compare_video_with_images(analyzer: Analyzer, split: FerSplit, is_crop_correct: np.ndarray) -> list[list[str]]:
    """Score the last frame of each face's video through `process`, and the same frame through `analyze`."""
    rng = np.random.default_rng(0)
    predictions = []
    for crop in split.images:
        frames = render_video(crop, rng)
        analyzer.reset()
        results = [analyzer.process(frame, index / VIDEO_FRAME_RATE) for index, frame in enumerate(frames)]
        predictions.append((get_top_class(analyzer.analyze(frames[-1])), get_top_class(results[-1])))
    is_found = np.array(predictions) >= 0
    is_found_in_both = is_found.all(1)
    is_correct = np.array(predictions) == split.get_majority_labels()[:, None]
    accuracies = (is_crop_correct[is_found_in_both].mean(), *is_correct[is_found_in_both].mean(0))
    return [
        ["Found in a rendered frame: `analyze`; `process`", "; ".join(f"{rate:.1%}" for rate in is_found.mean(0))],
        [
            f"Accuracy on those (n = {is_found_in_both.sum()}): `classify`; `analyze`; `process`",
            "; ".join(f"{accuracy:.2%}" for accuracy in accuracies),
        ],
    ]


def format_eyes_auc(faces: list[Face], split: FerSplit) -> str:
    """Format the AUC of `eyes_closed` for an `eye_closure` target of at least 0.5 against one below 0.2."""
    scores = np.array([face.eyes_closed for face in faces], float)
    is_known = np.isfinite(scores)
    closed_scores = scores[is_known & (split.eye_closure >= 0.5)]
    open_scores = scores[is_known & (split.eye_closure < 0.2)]
    auc = compute_auc(closed_scores, open_scores)
    return "n/a" if auc is None else f"{auc:.3f}"


def measure_portrait_accuracy(analyzer: Analyzer, directory: Path, transform: ImageTransform) -> float:
    """Return the accuracy on `directory`/LABEL/*.jpg. A missed or "uncertain" face counts as an error."""
    is_correct = []
    for path in sorted(directory.glob("*/*.jpg")):
        faces = analyzer.analyze(transform(cv2.imread(str(path))))
        is_correct.append(bool(faces) and faces[0].label == path.parent.name)
    return float(np.mean(is_correct))


def compare_with_peers(test: FerSplit) -> list[list[str]]:
    """Return a row per peer: its accuracy on all faces, then its and the default model's on the peer's classes."""
    peers = import_peers()
    true_labels = np.array(LABELS)[test.get_majority_labels()]
    with Analyzer() as analyzer:
        is_default_correct = classify_crops(analyzer, test).argmax(1) == test.get_majority_labels()
    rows = []
    for name, peer_labels in (("opencv", peers.FER2013), ("openvino", peers.OpenVino.LABELS)):
        peer = peers.PEERS[name]()
        is_supported = np.isin(true_labels, peer_labels)
        predictions = np.array([peer.classify(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)) for image in test.images])
        is_peer_correct = predictions == true_labels
        columns = (is_peer_correct, is_peer_correct[is_supported], is_default_correct[is_supported])
        rows.append([name, *(f"{is_correct.mean():.1%}" for is_correct in columns)])
    return rows


def measure_accuracy(
    analyzer: Analyzer, test: FerSplit, training_images: set[bytes], with_video: bool
) -> list[list[str]]:
    """Return the table rows for the labelled faces in `test`."""
    probabilities = classify_crops(analyzer, test)
    is_correct = probabilities.argmax(1) == test.get_majority_labels()
    is_unseen = np.array([image.tobytes() not in training_images for image in test.images])
    is_low_confidence = probabilities.max(1) < 0.5
    report = compute_metrics(probabilities, test.get_majority_labels(), LABELS)
    recalls = {name: row for name, row in report["classes"].items() if row["faces"]}
    return [
        [f"FER+ accuracy (n = {len(test)})", f"{is_correct.mean():.2%}"],
        [f"Without copies of training images (n = {is_unseen.sum()})", f"{is_correct[is_unseen].mean():.2%}"],
        ["Mean recall", f"{report['mean_recall']:.1%}"],
        *([f"Recall, {name} (n = {row['faces']})", f"{row['recall']:.0%}"] for name, row in recalls.items()),
        ["Calibration error", f"{report['calibration']['ece']:.3f}"],
        ["Faces with confidence under 0.5", f"{is_low_confidence.mean():.1%}"],
        ["Accuracy of those", f"{is_correct[is_low_confidence].mean():.0%}"],
        *(compare_video_with_images(analyzer, test, is_correct) if with_video else []),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help="a bundled classifier's name, or a file")
    parser.add_argument("--limit", type=int, help="use only the first LIMIT images of each set, for a quick check")
    parser.add_argument("--no-video", action="store_true", help="skip the comparison of video with images")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    splits = load_fer2013(args.data / "fer2013")
    public_test = splits["publictest"][np.arange(len(splits["publictest"]))[: args.limit]]
    labelled = public_test[public_test.get_majority_labels() >= 0]
    training_images = {image.tobytes() for image in splits["training"].images}
    for engine in args.engines or [name for name in BUNDLED_MODELS if name in CLASSIFIERS]:
        with Analyzer(engine) as analyzer:
            faces = analyze_crops(analyzer, public_test)
            rows = measure_accuracy(analyzer, labelled, training_images, with_video=not args.no_video)
            rows.append(["Eyes closed, AUC", format_eyes_auc(faces, public_test)])
            for name, transform in PORTRAIT_TRANSFORMS.items():
                accuracy = measure_portrait_accuracy(analyzer, args.data / "portraits", transform)
                rows.append([f"Portraits, {name}", f"{accuracy:.0%}"])
            print_table([engine, "Result"], rows)
            print_facial_action_tables(analyzer, args.data, public_test, faces, args.limit)
    if not args.engines:
        print_table(
            ["Peer", "FER+ accuracy", "On its own classes", "The default on those"], compare_with_peers(labelled)
        )


if __name__ == "__main__":
    main()
