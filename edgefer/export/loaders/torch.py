"""PyTorch modules as sources, and their conversion to fp32 ONNX or TFLite."""

from __future__ import annotations

import io
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

import numpy as np
import torch
from torch import nn

from edgefer.errors import EdgeferError, ExportError
from edgefer.export.loaders.base import XAVIER_OPSET, ModelSource
from edgefer.export.targets.edgetpu_rewrite import rewrite_for_edge_tpu
from edgefer.metadata.manifest import ModelSpec
from edgefer.utils.extras import require_extra
from edgefer.utils.stdio import suppress_output

if TYPE_CHECKING:
    import onnx


@contextmanager
def guard_conversion(name: str, target: str) -> Iterator[None]:
    """Suppress a converter's output and warnings, and translate any exception from it into `ExportError`."""
    was_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # Fused attention has no counterpart in either format.
    try:
        with warnings.catch_warnings(), suppress_output(1, 2):
            warnings.simplefilter("ignore")
            yield
    except EdgeferError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:400]
        raise ExportError(f"Cannot convert {name} to {target}: {cause} Replace that operation in the model.") from None
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast_path_enabled)


class TorchSource(ModelSource):
    """A `module` in evaluation mode. The constructor raises `ExportError` if it rejects the input of `spec`."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        self.module = module
        self.spec = spec
        self.example_input = torch.zeros(spec.input.get_shape("NCHW"))
        self.supports_batches = self._probe_batching()
        try:
            self.run(self.example_input.numpy())
        except Exception as error:  # The user's module may raise anything.
            raise ExportError(
                f"{spec.name} does not return one tensor for an input of shape {tuple(self.example_input.shape)} "
                f"({str(error)[:300]}). Check --size and --colour."
            ) from None

    @torch.no_grad()
    def run(self, batch: np.ndarray) -> np.ndarray:
        chunks = torch.from_numpy(batch).split(len(batch) if self.supports_batches else 1)
        return np.concatenate([self.module(chunk).numpy() for chunk in chunks])

    @torch.no_grad()
    def _probe_batching(self) -> bool:
        """Return whether the module accepts a batch of two."""
        try:
            return len(self.module(self.example_input.repeat(2, 1, 1, 1))) == 2
        except Exception:  # A torch.export program with a fixed batch fails its own guards.
            return False

    def to_onnx(self) -> onnx.ModelProto:
        with require_extra("export", "Export to ONNX"):
            import onnx

            from edgefer.export.loaders.onnx import get_opset

        file = io.BytesIO()
        with guard_conversion(self.spec.name, "ONNX"):
            # The dynamo exporter writes opset 18, regardless of `opset_version`.
            torch.onnx.export(
                self.module,
                (self.example_input,),
                file,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=XAVIER_OPSET,
                input_names=["images"],
                output_names=["scores"],
                dynamic_axes={"images": {0: "batch"}, "scores": {0: "batch"}} if self.supports_batches else None,
            )
        model = onnx.load_from_string(file.getvalue())
        if get_opset(model) != XAVIER_OPSET:
            raise ExportError(
                f"PyTorch {torch.__version__} wrote opset {get_opset(model)}, which a Xavier cannot parse. "
                "Install the version that the export extra specifies."
            )
        return model

    def write_tflite(self, path: Path, for_edge_tpu: bool) -> None:
        with guard_conversion(self.spec.name, "TFLite"):
            with require_extra("export", "Export to TFLite"):
                import litert_torch

            module = rewrite_for_edge_tpu(self.module) if for_edge_tpu else self.module
            channels_last = litert_torch.to_channel_last_io(module, args=[0]).eval()
            example_input = torch.zeros(self.spec.input.get_shape("NHWC"))
            litert_torch.convert(channels_last, (example_input,)).export(str(path))
