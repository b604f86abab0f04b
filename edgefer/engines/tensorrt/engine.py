"""TensorRT plans, on TensorRT 8.5 to 11."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

import numpy as np

from edgefer.engines.base import Device, EngineOptions, TensorSpec
from edgefer.engines.tensorrt.cuda import Cuda
from edgefer.engines.tensorrt.library import get_trt_logger, import_tensorrt
from edgefer.errors import EngineError, IncompatiblePlanError

FLOAT32 = np.dtype(np.float32)

logger = logging.getLogger(__name__)


class TensorRtEngine:
    """An `Engine` for the plan at `path`. Each profile has one batch size, and its own context and CUDA graph.

    Raises `NoAcceleratorError` without TensorRT or a GPU, `IncompatiblePlanError` for a plan from another GPU or
    version, and `EngineError` for any other failure.
    """

    backend = "tensorrt"
    device: Device = "gpu"

    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.path = path
        self.details = {"launch": "cuda-graph"}
        self._trt = import_tensorrt()
        self._trt_logger = get_trt_logger(self._trt)
        self._trt_objects: list[Any] = []  # Runtime, engine, contexts: each must outlive those after it.
        self._launchers: dict[int, Callable[[], None]] = {}  # By sample count.
        with ExitStack() as resources:
            self._cuda = Cuda(resources)
            resources.callback(self._release_trt_objects)
            plan = self._deserialize_plan(options.dla_core)
            self._input_name, self._output_name = self._get_tensor_names(plan)
            batch_sizes = self._get_batch_sizes(plan)
            self.max_batch = max(batch_sizes)
            self.input = TensorSpec(shape=tuple(plan.get_tensor_shape(self._input_name))[1:], dtype=FLOAT32)
            contexts = [self._create_context(plan, index, size) for index, size in enumerate(batch_sizes)]
            self.output = TensorSpec(shape=tuple(contexts[0].get_tensor_shape(self._output_name))[1:], dtype=FLOAT32)
            self._inputs, self._input_address = self._allocate_batch(self.input)
            self._outputs, self._output_address = self._allocate_batch(self.output)
            for context, size in zip(contexts, batch_sizes):
                self._launchers[size] = self._create_launcher(context, size, options)
            for count in range(1, self.max_batch):  # Other counts use the smallest profile that is large enough.
                self._launchers[count] = self._launchers[min(size for size in batch_sizes if size >= count)]
            self._resources = resources.pop_all()

    def get_input_buffer(self) -> np.ndarray:
        return self._inputs

    def infer(self, count: int) -> np.ndarray:
        self._launchers[count]()
        self._cuda.synchronize_stream()
        return self._outputs[:count].copy()

    def close(self) -> None:
        self._inputs = self._outputs = np.empty(0)  # Their pinned memory is freed next.
        self._resources.close()

    def _check_result(self, result: Any, action: str) -> Any:
        """Return `result`, unless it is False or None. That is TensorRT's only sign that outputs were not written."""
        if result is None or result is False:
            raise EngineError(f"TensorRT could not {action} for {self.path}: {self._trt_logger.pop_errors()}.")
        return result

    def _deserialize_plan(self, dla_core: int | None) -> Any:
        runtime = self._trt.Runtime(self._trt_logger)
        self._trt_objects.append(runtime)
        if dla_core is not None:
            runtime.DLA_core = dla_core
        plan = runtime.deserialize_cuda_engine(self.path.read_bytes())
        if plan is None:
            raise IncompatiblePlanError(
                f"TensorRT {self._trt.__version__} cannot load {self.path} ({self._trt_logger.pop_errors()}). "
                "A plan runs only on the GPU and TensorRT version that built it."
            )
        self._trt_objects.append(plan)
        return plan

    def _get_tensor_names(self, plan: Any) -> tuple[str, str]:
        """Return the name of the input, and that of the output."""
        names = [plan.get_tensor_name(index) for index in range(plan.num_io_tensors)]
        input_names = [name for name in names if plan.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT]
        output_names = [name for name in names if name not in input_names]
        are_all_float = all(plan.get_tensor_dtype(name) == self._trt.DataType.FLOAT for name in names)
        if not (len(input_names) == len(output_names) == 1 and are_all_float):
            raise EngineError(f"{self.path} must have one float input and one float output. Export it again.")
        return input_names[0], output_names[0]

    def _get_batch_sizes(self, plan: Any) -> list[int]:
        """Return the maximum batch size of each profile."""
        batch_dimension = plan.get_tensor_shape(self._input_name)[0]
        batch_sizes = []
        for profile_index in range(plan.num_optimization_profiles):
            if batch_dimension >= 0:
                batch_sizes.append(batch_dimension)
            else:
                _, _, max_shape = plan.get_tensor_profile_shape(self._input_name, profile_index)
                batch_sizes.append(max_shape[0])
        return batch_sizes

    def _allocate_batch(self, spec: TensorSpec) -> tuple[np.ndarray, int]:
        return self._cuda.allocate_buffers((self.max_batch, *spec.shape), spec.dtype)

    def _create_context(self, plan: Any, profile_index: int, batch_size: int) -> Any:
        context = self._check_result(plan.create_execution_context(), "create a context")
        self._trt_objects.append(context)
        if profile_index:
            is_selected = context.set_optimization_profile_async(profile_index, int(self._cuda.stream))
            self._check_result(is_selected, f"select profile {profile_index}")
        shape = (batch_size, *self.input.shape)
        self._check_result(context.set_input_shape(self._input_name, shape), f"set the input shape {shape}")
        return context

    def _create_launcher(self, context: Any, batch_size: int, options: EngineOptions) -> Callable[[], None]:
        """Return a function that enqueues the copies and the inference, as a CUDA graph if possible."""
        self._check_result(context.set_tensor_address(self._input_name, self._input_address), "bind the input")
        self._check_result(context.set_tensor_address(self._output_name, self._output_address), "bind the output")

        def enqueue() -> None:
            self._cuda.copy_to_device(self._inputs[:batch_size], self._input_address)
            self._check_result(context.execute_async_v3(int(self._cuda.stream)), "run inference")
            self._cuda.copy_to_host(self._output_address, self._outputs[:batch_size])

        enqueue()  # The first run does lazy initialization, which a graph cannot capture.
        self._cuda.synchronize_stream()
        if options.dla_core is not None:
            self.details["launch"] = "enqueue (a CUDA graph cannot hold DLA work)"
            return enqueue
        try:
            return self._cuda.capture_graph(enqueue)
        except EngineError as error:
            logger.warning("CUDA graph capture failed at batch size %d, so launches are slower: %s", batch_size, error)
        self.details["launch"] = "enqueue (CUDA graph capture failed)"
        # TensorRT's own CUDA runtime still stores the capture's error, which can fail one more enqueue.
        context.execute_async_v3(int(self._cuda.stream))
        enqueue()
        self._cuda.synchronize_stream()
        return enqueue

    def _release_trt_objects(self) -> None:
        self._launchers = {}
        while self._trt_objects:
            self._trt_objects.pop()
