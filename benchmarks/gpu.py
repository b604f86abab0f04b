"""trivit-paper at batch 1 on one CUDA GPU: edgefer's engines beside eager PyTorch, from host memory to host memory.

The weights are random, which does not change the time. Without arguments, every step runs in this interpreter. The
steps exchange files in --directory, so that `export` and `time-eager`, which need PyTorch, can run in another.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Callable

import numpy as np
from common import enter_temporary_directory, print_table

from edgefer.engines.base import Engine, EngineOptions
from edgefer.engines.registry import open_engine
from edgefer.errors import EdgeferError
from edgefer.export.parity import compute_relative_error
from edgefer.metadata.manifest import Precision

MODEL_NAME = "trivit-paper"
BASELINE_NAME = "Eager PyTorch, its defaults"
ROUND_COUNT = 5
ROUND_DURATION_S = 0.3
IMAGE_COUNT = 8
CHECKPOINT_PATH = Path("model.pt")
ONNX_PATH = Path("model.onnx")
SAMPLES_PATH = Path("samples.npz")


def run_eagerly(model: Any, image: np.ndarray) -> np.ndarray:
    import torch

    with torch.inference_mode():
        return model(torch.from_numpy(image).to(next(model.parameters()))).float().cpu().numpy()


def run_engine(engine: Engine, image: np.ndarray) -> np.ndarray:
    engine.get_input_buffer()[:1] = image
    return engine.infer(1)


def export_model() -> None:
    """Write the checkpoint, its ONNX graph, and random images with PyTorch's outputs on the CPU."""
    import torch

    from edgefer.datasets.fer2013 import LABELS
    from edgefer.export.loaders.torch import TorchSource
    from edgefer.export.targets.onnx_shapes import fold_shapes
    from edgefer.metadata.architectures import CLASSIFIERS
    from edgefer.metadata.manifest import ModelSpec
    from edgefer.models.checkpoint import load_checkpoint, save_checkpoint
    from edgefer.models.config import ModelConfig
    from edgefer.models.factory import create_model

    torch.manual_seed(0)
    spec = ModelSpec(
        name=MODEL_NAME,
        task="classify",
        input=CLASSIFIERS[MODEL_NAME].input,
        labels=LABELS,
        scores="logits",
        eyes_closed=False,
    )
    model_config = ModelConfig(spec)
    save_checkpoint(CHECKPOINT_PATH, MODEL_NAME, model_config, create_model(MODEL_NAME, model_config))
    model = load_checkpoint(CHECKPOINT_PATH)[0]
    images = np.random.default_rng(0).standard_normal((IMAGE_COUNT, *spec.input.get_shape("NCHW")), np.float32)
    np.savez(SAMPLES_PATH, images=images, expected=run_eagerly(model, images[:, 0]), score_count=spec.outputs)
    ONNX_PATH.write_bytes(fold_shapes(TorchSource(model, spec).to_onnx(), (1,)).SerializeToString())


def build_engines(precision: Precision) -> None:
    """Write PRECISION.onnx, and the batch-1 plan PRECISION.plan."""
    import onnx

    from edgefer.engines.tensorrt.builder import build_plan
    from edgefer.export.targets.onnx import lower_precision

    model = lower_precision(onnx.load(ONNX_PATH), precision, {}).SerializeToString()
    Path(f"{precision}.onnx").write_bytes(model)
    Path(f"{precision}.plan").write_bytes(build_plan(model, precision, (1,), None))


def time_inference(name: str, infer: Callable[[np.ndarray], np.ndarray]) -> None:
    """Write the mean latency of each round, and the errors against the CPU, to the file `name`.json."""
    samples = dict(np.load(SAMPLES_PATH))
    images = samples["images"]
    outputs = np.concatenate([infer(image) for image in images])  # This is also the warm-up.
    scores = slice(int(samples["score_count"]))
    rounds_ms = []
    for _ in range(ROUND_COUNT):
        started_at = time.perf_counter()
        count = 0
        while time.perf_counter() - started_at < ROUND_DURATION_S:
            infer(images[count % len(images)])
            count += 1
        rounds_ms.append(1000 * (time.perf_counter() - started_at) / count)
    error = compute_relative_error(outputs[:, scores], samples["expected"][:, scores], "classify")
    Path(f"{name}.json").write_text(json.dumps({"rounds_ms": rounds_ms, "error": error}))


def time_eager() -> None:
    import torch

    from edgefer.models.checkpoint import load_checkpoint

    if not torch.cuda.is_available():
        raise EdgeferError("PyTorch found no GPU.")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    model = load_checkpoint(CHECKPOINT_PATH)[0].cuda()
    time_inference(BASELINE_NAME, partial(run_eagerly, model))
    time_inference("Eager PyTorch, fp16", partial(run_eagerly, model.half()))


def time_engines(suffix: str) -> None:
    if not any(Path().glob(f"fp??{suffix}")):
        raise EdgeferError(f"No {suffix} file was built.")
    for path in sorted(Path().glob(f"fp??{suffix}")):
        with closing(open_engine(path, EngineOptions(provider="cuda"))) as engine:
            name = ", ".join([engine.backend, path.stem, *getattr(engine, "details", {}).values()])
            time_inference(name, partial(run_engine, engine))


def print_report() -> None:
    results = {path.stem: json.loads(path.read_text()) for path in sorted(Path().glob("*.json"))}
    baseline_ms = np.median(results[BASELINE_NAME]["rounds_ms"]) if BASELINE_NAME in results else np.nan
    rows = []
    for name, result in results.items():
        rounds_ms = result["rounds_ms"]
        median_ms = np.median(rounds_ms)
        latency = f"{median_ms:.2f} ({min(rounds_ms):.2f} to {max(rounds_ms):.2f})"
        speedup = f"{baseline_ms / median_ms:.1f}x"
        rows.append([name, latency, f"{1000 / median_ms:.0f}", speedup, f"{result['error']:.0e}"])
    print_table([MODEL_NAME, "ms", "FPS", "Against eager", "Error against the CPU"], rows)


STEPS: dict[str, Callable[[], None]] = {
    "export": export_model,
    "build-fp32": partial(build_engines, "fp32"),
    "build-fp16": partial(build_engines, "fp16"),
    "time-eager": time_eager,
    "time-onnx": partial(time_engines, ".onnx"),
    "time-plans": partial(time_engines, ".plan"),
    "report": print_report,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", choices=STEPS, help="default: all, skipping those that this machine cannot run")
    parser.add_argument("--directory", type=Path, help="default: a temporary one")
    args = parser.parse_args()
    directory = args.directory and args.directory.absolute()
    with enter_temporary_directory():
        os.chdir(directory or ".")
        for name in [args.step] if args.step else STEPS:
            try:
                STEPS[name]()
            except EdgeferError as error:
                if args.step:
                    raise SystemExit(str(error)) from None
                print(f"Skipped {name}: {error}")


if __name__ == "__main__":
    main()
