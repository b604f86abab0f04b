"""One export: convert the model, compare the result with its source, and only then write the output files."""

from __future__ import annotations

import logging
import shlex
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgefer import __version__
from edgefer.engines.base import EngineOptions
from edgefer.engines.registry import find_backend, get_backend
from edgefer.engines.tensorrt.builder import build_plan
from edgefer.engines.tensorrt.library import import_tensorrt
from edgefer.errors import ExportError, InputError, NoAcceleratorError
from edgefer.export.calibration import Samples, add_streaming_states, load_built_in_samples, load_samples
from edgefer.export.config import ONNX_BASED_TARGETS, ExportConfig, resolve_export_job
from edgefer.export.conversion import convert_to_onnx, convert_to_tflite, get_plan_batch_sizes
from edgefer.export.loaders.base import check_no_description
from edgefer.export.loaders.factory import open_source
from edgefer.export.parity import compare_outputs, compute_reference_outputs
from edgefer.export.targets import edgetpu
from edgefer.metadata.manifest import (
    FORMAT_VERSION,
    Manifest,
    Verification,
    get_manifest_path,
    hash_file,
    load_manifest,
    save_manifest,
)
from edgefer.utils.files import check_replaceable, write_atomically
from edgefer.vision.network import Network
from edgefer.vision.self_test import compute_probe_outputs

logger = logging.getLogger(__name__)

EDGE_TPU_SUFFIX = get_backend("edgetpu").suffixes[0]


@dataclass(frozen=True)
class Reference:
    """The source model's `outputs` for `samples.checks`."""

    samples: Samples
    outputs: np.ndarray


@dataclass(frozen=True)
class StagedArtifact:
    """A model file in the temporary directory. `reference` is None for a file that was copied, not converted."""

    path: Path
    manifest: Manifest
    reference: Reference | None = None


def verify_artifact(path: Path, manifest: Manifest, reference: Reference) -> StagedArtifact:
    """Compare the file at `path` with `reference`, and record the result and the probe outputs in its manifest."""
    with closing(Network.open(path, manifest, EngineOptions())) as network:
        verification = compare_outputs(network, reference.outputs, reference.samples)
        manifest = replace(manifest, verification=verification, probe=compute_probe_outputs(network))
    return StagedArtifact(path, manifest, reference)


def compute_artifact_reference(artifact: StagedArtifact) -> Reference:
    """Return the outputs of `artifact` itself for the built-in samples."""
    samples = load_built_in_samples(artifact.manifest.model)
    with closing(Network.open(artifact.path, artifact.manifest, EngineOptions())) as network:
        return Reference(samples, network.dequantize(np.stack(network.run(samples.checks))))


def verify_on_accelerator(portable: StagedArtifact, path: Path, manifest: Manifest) -> StagedArtifact:
    """Verify the file at `path`, which was compiled from `portable`. Without its accelerator, mark it unverified."""
    try:
        Network.open(path, manifest, EngineOptions()).close()
    except NoAcceleratorError as error:
        detail = f"{error} The file that it was built from {portable.manifest.verification.detail}."
        return StagedArtifact(path, replace(manifest, verification=Verification(status="unverified", detail=detail)))
    return verify_artifact(path, manifest, portable.reference or compute_artifact_reference(portable))


class Exporter:
    """Runs the export that `config` describes. The constructor raises `InputError` for invalid settings.

    Attributes:
        job: The resolved settings.
        reports: The Edge TPU compatibility report and the compiler's summary, one line each, as far as the export
            got. They remain available after `run` raises.
    """

    def __init__(self, config: ExportConfig) -> None:
        self.job = resolve_export_job(config)
        self.reports: list[str] = []

    def run(self) -> Manifest:
        """Write the output and its manifest, and return the manifest. See `export_model` for the errors."""
        job = self.job
        input_paths = [Path(job.model), *([job.weights] if job.weights else [])]
        check_replaceable([job.output, get_manifest_path(job.output)], input_paths, job.overwrite)
        if job.target == "plan":
            import_tensorrt()  # Report a missing TensorRT before the slow conversion.
        job.output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as directory:
            if job.model.lower().endswith(".tflite"):
                artifact = self._copy_int8_file(Path(directory))
            else:
                artifact = self._convert_source(Path(directory))
            if job.target == "plan":
                artifact = self._compile_plan(artifact)
            elif job.target == "edgetpu":
                artifact = self._compile_for_edge_tpu(artifact)
            return self._write_artifact(artifact, job.output)

    def _copy_int8_file(self, directory: Path) -> StagedArtifact:
        """Stage an int8 TFLite file from an earlier export. It is unchanged, so its verification remains valid."""
        job = self.job
        source_path = Path(job.model)
        manifest = load_manifest(source_path)
        check_no_description(job.model, job.description)
        is_compiled = find_backend(source_path) is get_backend("edgetpu")
        is_int8 = job.precision == manifest.precision == "int8"
        if is_compiled or not is_int8 or job.calibration or job.target in ONNX_BASED_TARGETS:
            raise InputError(
                "A TFLite source must be an uncompiled int8 file, and can only be copied or compiled for the Edge TPU. "
                f"Export the model that {source_path} was converted from."
            )
        path = directory / "model.tflite"
        path.write_bytes(source_path.read_bytes())
        self._report_edge_tpu_compatibility(path)
        return StagedArtifact(path, manifest)

    def _convert_source(self, directory: Path) -> StagedArtifact:
        """Stage the ONNX or TFLite file, and verify it on the CPU unless it is only a plan's input."""
        job = self.job
        is_onnx_based = job.target in ONNX_BASED_TARGETS
        source = open_source(job.model, job.weights, job.description, use_onnxruntime=job.target != "plan")
        if job.precision == "int8" and not job.calibration and not (is_onnx_based and source.ranges):
            alternative = "" if job.target == "edgetpu" else ", or choose another --precision"
            raise InputError(
                f"int8 export of {source.spec.name} requires calibration data. "
                f"Pass --calibration with a directory of face images{alternative}."
            )
        samples = add_streaming_states(load_samples(job.calibration, source.spec), source)
        reference = Reference(samples, compute_reference_outputs(source, samples))
        convert = convert_to_onnx if is_onnx_based else convert_to_tflite
        conversion = convert(job, source, samples, directory)
        self._report_edge_tpu_compatibility(conversion.path)  # Before the verification, which may reject the file.
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            sha256="",
            model=source.spec,
            layout=conversion.layout,
            precision=job.precision,
            verification=Verification(status="unverified", detail="was not run"),
            built_with=conversion.tool_versions,
            rebuild=job.rebuild_command,
            probe=(),
            ranges=conversion.ranges,
        )
        if job.target == "plan":  # ONNX Runtime may not load on a board, so only the plan is verified.
            return StagedArtifact(conversion.path, manifest, reference)
        return verify_artifact(conversion.path, manifest, reference)

    def _report_edge_tpu_compatibility(self, int8_path: Path) -> None:
        if self.job.target == "edgetpu":
            from edgefer.export.targets.edgetpu_compatibility import check_operations

            self.reports.append(check_operations(int8_path.read_bytes()).format_summary())

    def _compile_plan(self, portable: StagedArtifact) -> StagedArtifact:
        job = self.job
        logger.info("Building the plan. On a Jetson, this can take minutes.")
        batch_sizes = get_plan_batch_sizes(job, portable.manifest.model)
        path = portable.path.with_suffix(".plan")
        path.write_bytes(build_plan(portable.path.read_bytes(), job.precision, batch_sizes, job.dla_core))
        tool_versions = {**portable.manifest.built_with, "tensorrt": import_tensorrt().__version__}
        manifest = replace(portable.manifest, built_with=tool_versions, dla_core=job.dla_core, ranges={})
        return verify_on_accelerator(portable, path, manifest)

    def _compile_for_edge_tpu(self, portable: StagedArtifact) -> StagedArtifact:
        if not edgetpu.is_compiler_installed():
            int8_path = self._write_uncompiled_file(portable)
            raise ExportError(
                f"{edgetpu.COMPILER} is not installed, so only {int8_path} was written. The compiler runs on "
                "x86-64 Linux: download it from compiler/x86_64 in github.com/google-coral/edgetpu, add it to PATH, "
                f"and run: edgefer export {shlex.join([str(int8_path), '--output', str(self.job.output)])}"
            )
        compiled = edgetpu.compile_model(portable.path, self.job.min_tpu_fraction)
        self.reports.append(f"Edge TPU compiler {compiled.summary}.")
        tool_versions = {**portable.manifest.built_with, "edgetpu_compiler": compiled.summary}
        return verify_on_accelerator(portable, compiled.path, replace(portable.manifest, built_with=tool_versions))

    def _write_uncompiled_file(self, portable: StagedArtifact) -> Path:
        """Write the int8 file beside the requested output, unless it is already there. Return its path."""
        output = self.job.output
        path = output.with_name(output.name[: -len(EDGE_TPU_SUFFIX)] + ".tflite")
        if not (path.exists() and hash_file(path) == hash_file(portable.path)):
            check_replaceable([path, get_manifest_path(path)], [], self.job.overwrite)
            self._write_artifact(portable, path)
        return path

    def _write_artifact(self, artifact: StagedArtifact, output: Path) -> Manifest:
        manifest = replace(
            artifact.manifest,
            sha256=hash_file(artifact.path),
            built_with={**artifact.manifest.built_with, "edgefer": __version__},
            rebuild=self.job.rebuild_command,
        )
        with write_atomically(output) as temporary_path:
            temporary_path.write_bytes(artifact.path.read_bytes())
            save_manifest(output, manifest)
        return manifest


def export_model(config: ExportConfig) -> Manifest:
    """Convert and verify `config.model`, write `config.output` and its manifest, and return the manifest.

    While a PyTorch or TFLite converter runs, the whole process's stdout and stderr are discarded.

    Raises:
        InputError: The settings, the source model or the calibration data are invalid.
        OutputError: The output is also an input, or exists while `config.overwrite` is false.
        ExportError: The conversion fails, or its result differs from the source by more than the tolerance.
        EngineError: A runtime is missing, or cannot load the result.
    """
    return Exporter(config).run()
