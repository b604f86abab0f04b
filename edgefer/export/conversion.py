"""Conversion of a source model to an ONNX or TFLite file at the requested precision."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from edgefer.engines.base import GPU_BATCHES
from edgefer.export.calibration import Samples, iter_batches
from edgefer.export.config import ExportJob
from edgefer.export.loaders.base import ModelSource
from edgefer.metadata.manifest import Layout, ModelSpec, Ranges
from edgefer.utils.extras import require_extra
from edgefer.utils.stdio import suppress_output


class Conversion(NamedTuple):
    """A converted file, and the manifest fields that the conversion determines."""

    path: Path
    layout: Layout
    ranges: Ranges
    tool_versions: dict[str, str]


def get_plan_batch_sizes(job: ExportJob, spec: ModelSpec) -> tuple[int, ...]:
    """Return the batch size of each TensorRT optimization profile."""
    return (1,) if spec.task == "find" or job.dla_core is not None else GPU_BATCHES


def convert_to_onnx(job: ExportJob, source: ModelSource, samples: Samples, directory: Path) -> Conversion:
    """Write `source` into `directory` as ONNX, with activation ranges measured on `samples.calibration`."""
    model = source.to_onnx()  # First, since it reports a missing `onnx` package with its remedy.
    from edgefer.export.loaders.onnx import get_opset
    from edgefer.export.targets.onnx import lower_precision, measure_ranges
    from edgefer.export.targets.onnx_shapes import fold_shapes

    ranges = source.ranges or {}
    if samples.calibration:
        batches = iter_batches(samples.calibration, source.spec, source.layout)
        ranges = measure_ranges(model, batches, use_onnxruntime=job.target != "plan")
    if job.target == "plan":
        model = fold_shapes(model, get_plan_batch_sizes(job, source.spec))
    model = lower_precision(model, job.precision, ranges)
    path = directory / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return Conversion(
        path=path,
        layout=source.layout,
        ranges=ranges if job.precision == "fp32" else {},
        tool_versions={"onnx": version("onnx"), "opset": str(get_opset(model))},
    )


def convert_to_tflite(job: ExportJob, source: ModelSource, samples: Samples, directory: Path) -> Conversion:
    """Write `source` into `directory` as TFLite. int8 is calibrated on `samples.calibration`."""
    path = directory / "model.tflite"
    source.write_tflite(path, for_edge_tpu=job.target == "edgetpu")
    with require_extra("export", "Export to TFLite"), suppress_output(1, 2):
        from edgefer.export.targets import tflite

        if job.precision == "int8":
            content = tflite.quantize_to_int8(path, iter_batches(samples.calibration, source.spec, "NHWC"))
        elif job.precision == "fp16":
            content = tflite.convert_to_fp16(path)
        else:
            content = path.read_bytes()
        path.write_bytes(tflite.finalize_model(content))
    return Conversion(path=path, layout="NHWC", ranges={}, tool_versions={"litert-torch": version("litert-torch")})
