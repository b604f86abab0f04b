"""Comparison of an artifact's outputs with its source's outputs on the same samples."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from edgefer.errors import ExportError
from edgefer.export.calibration import Sample, Samples, StreamingSample, iter_batches
from edgefer.export.loaders.base import ModelSource
from edgefer.kernels import CELL_VALUES
from edgefer.metadata.manifest import ModelSpec, Task, Verification
from edgefer.vision.detector import PROPOSAL_SCORE
from edgefer.vision.network import Network, get_output_shape

MAX_RELATIVE_ERROR = {"fp32": 0.001, "fp16": 0.02, "int8": 0.1}
MAX_NAMED_OUTPUT_ERROR = {"fp32": 0.001, "fp16": 0.01, "int8": 0.05}  # Root mean square, on the scale of 0 to 1.
MAX_CHANGED_LABEL_FRACTION = 0.03
MIN_CONFIDENT_MARGIN = 0.1  # Between the top two probabilities. Below it, rounding may change the label.
MAX_ACCURACY_LOSS = 0.005
FP32_REMEDY = "Try another format, and check the model for an operation that amplifies rounding errors, such as top-k."
REDUCED_PRECISION_REMEDY = "Use a higher --precision, or calibrate on more varied faces."


class SplitOutputs(NamedTuple):
    """A model's outputs without any streaming state, one row per sample."""

    primary: np.ndarray
    named: np.ndarray  # From 0 to 1, one column per name in `ModelSpec.named_outputs`.


class LabelComparison(NamedTuple):
    """How an artifact's top labels differ from its source's. Each value is a fraction of the samples."""

    agreement: float
    changed_fraction: float  # Counts only the labels that the source was confident of.
    accuracy_change: float | None  # None without ground truth.


def compute_reference_outputs(source: ModelSource, samples: Samples) -> np.ndarray:
    """Return the outputs of `source` for `samples.checks`. Raise `ExportError` if they contradict `source.spec`."""
    spec = source.spec
    outputs = np.concatenate([source.run(batch) for batch in iter_batches(samples.checks, spec, source.layout)])
    if outputs.shape[1:] != get_output_shape(spec):
        other_scores = f" and {len(spec.sigmoid_outputs)} other scores" if spec.sigmoid_outputs else ""
        raise ExportError(
            f"{spec.name} returns shape {outputs.shape[1:]}, but has {len(spec.labels)} labels{other_scores}. "
            "Specify one label per score."
        )
    if not np.isfinite(outputs).all():
        raise ExportError(f"{spec.name} returns NaN or infinity. Check its weights, --mean and --std.")
    if spec.task == "classify":
        scores = outputs[:, : len(spec.labels)]
        is_distribution = scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-3)
        score_type = "probabilities" if is_distribution else "logits"
        if score_type != spec.scores:
            raise ExportError(
                f"The outputs of {spec.name} are {score_type}, not {spec.scores}. Pass --scores {score_type}."
            )
    return outputs


def compute_artifact_outputs(network: Network, samples: Samples) -> np.ndarray:
    """Return the dequantized outputs of `network` for `samples.checks`.

    Each streaming state is recomputed by `network` itself, so that an error in its state affects its scores.
    """

    def recompute_state(sample: StreamingSample) -> StreamingSample:
        (output,) = network.run([Sample(sample.image, sample.region)])
        return sample._replace(state=network.extract_state(output))

    crops = [recompute_state(sample) if isinstance(sample, StreamingSample) else sample for sample in samples.checks]
    return network.dequantize(np.stack(network.run(crops)))


def compute_relative_error(actual: np.ndarray, expected: np.ndarray, task: Task) -> float:
    """Return the norm of `actual - expected` over the norm of `expected`, for the values that the runtime reads."""
    if task == "classify":
        difference = actual - expected
        magnitude = expected - expected.mean(1, keepdims=True)
    else:
        # Every cell's score is read, but its geometry only if the score exceeds PROPOSAL_SCORE.
        cells = expected.reshape(-1, CELL_VALUES)
        proposal_logit = math.log(PROPOSAL_SCORE / (1 - PROPOSAL_SCORE))
        is_read = (np.arange(CELL_VALUES) == 0) | (cells[:, :1] > proposal_logit)
        difference = (actual.reshape(cells.shape) - cells)[is_read]
        magnitude = cells[is_read]
    return float(np.linalg.norm(difference) / max(float(np.linalg.norm(magnitude)), 1e-9))


def split_outputs(outputs: np.ndarray, spec: ModelSpec) -> SplitOutputs:
    """Separate the named outputs, whose large negative logits would mask an error in the others."""
    end = spec.outputs if spec.task == "classify" else outputs.shape[-1]
    start = end - len(spec.named_outputs)
    named = outputs[..., start:end].reshape(len(outputs), -1)
    if spec.scores == "logits":
        named = 0.5 + 0.5 * np.tanh(named / 2)  # The sigmoid, without overflow.
    return SplitOutputs(primary=outputs[..., :start], named=named)


def compute_margins(scores: np.ndarray, are_logits: bool) -> np.ndarray:
    """Return the difference between the top two probabilities in each row of `scores`."""
    weights = np.exp(scores - scores.max(1, keepdims=True)) if are_logits else scores
    probabilities = weights / weights.sum(1, keepdims=True)
    ranked = np.sort(np.pad(probabilities, ((0, 0), (1, 0))), 1)  # The padding handles a single label.
    margins: np.ndarray = ranked[:, -1] - ranked[:, -2]
    return margins


def compare_labels(
    actual: np.ndarray, expected: np.ndarray, spec: ModelSpec, ground_truth: np.ndarray | None
) -> LabelComparison:
    """Compare the top labels of a classifier's `actual` and `expected` outputs."""
    expected_scores = expected[:, : len(spec.labels)]
    expected_labels = expected_scores.argmax(1)
    actual_labels = actual[:, : len(spec.labels)].argmax(1)
    is_same = actual_labels == expected_labels
    is_confident = compute_margins(expected_scores, spec.scores == "logits") >= MIN_CONFIDENT_MARGIN
    accuracy_change = None
    if ground_truth is not None and (is_labelled := ground_truth >= 0).any():
        source_accuracy = (expected_labels == ground_truth)[is_labelled].mean()
        artifact_accuracy = (actual_labels == ground_truth)[is_labelled].mean()
        accuracy_change = round(float(artifact_accuracy - source_accuracy), 4)
    return LabelComparison(
        agreement=round(float(is_same.mean()), 4),
        changed_fraction=float((~is_same & is_confident).mean()),
        accuracy_change=accuracy_change,
    )


def list_label_violations(comparison: LabelComparison) -> list[str]:
    """Return a message for each limit that `comparison` exceeds."""
    violations = []
    if comparison.changed_fraction > MAX_CHANGED_LABEL_FRACTION:
        violations.append(
            f"it changes a confident label on {comparison.changed_fraction:.1%} of faces "
            f"(limit: {MAX_CHANGED_LABEL_FRACTION:.0%})"
        )
    if comparison.accuracy_change is not None and -comparison.accuracy_change > MAX_ACCURACY_LOSS:
        violations.append(f"it loses {-comparison.accuracy_change:.2%} of accuracy (limit: {MAX_ACCURACY_LOSS:.1%})")
    return violations


def compare_outputs(network: Network, expected: np.ndarray, samples: Samples) -> Verification:
    """Run `network` on `samples.checks`, and return how its outputs differ from `expected`.

    Raise `ExportError` if a difference exceeds its limit for the network's precision. NaN exceeds every limit.
    """
    spec = network.spec
    precision = network.manifest.precision
    artifact = split_outputs(compute_artifact_outputs(network, samples), spec)
    source = split_outputs(expected, spec)
    violations = []

    relative_error = compute_relative_error(artifact.primary, source.primary, spec.task)
    if not relative_error <= MAX_RELATIVE_ERROR[precision]:
        violations.append(f"its outputs are off by {relative_error:.2%} (limit: {MAX_RELATIVE_ERROR[precision]:.1%})")

    named_output_error = None
    if spec.named_outputs:
        named_errors = np.sqrt(np.mean((artifact.named - source.named) ** 2, 0))
        named_output_error = round(float(named_errors.max()), 6)
        limit = MAX_NAMED_OUTPUT_ERROR[precision]
        if not named_output_error <= limit:
            name = spec.named_outputs[named_errors.argmax()]
            violations.append(f"its output {name} is off by {named_output_error:.3f} (limit: {limit})")

    labels = None
    if spec.task == "classify":
        labels = compare_labels(artifact.primary, source.primary, spec, samples.ground_truth)
        violations += list_label_violations(labels)

    if violations:
        remedy = FP32_REMEDY if precision == "fp32" else REDUCED_PRECISION_REMEDY
        raise ExportError(
            f"At {precision}, {spec.name} differs from its source: {'; '.join(violations)}. "
            f"Nothing was written. {remedy}"
        )
    return Verification(
        status="verified",
        detail=f"ran on {network.engine.backend}, with {samples.origin}",
        samples=len(samples.checks),
        relative_error=round(relative_error, 6),
        agreement=labels.agreement if labels else None,
        accuracy_change=labels.accuracy_change if labels else None,
        named_output_error=named_output_error,
    )
