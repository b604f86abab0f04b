"""The CUDA runtime calls that TensorRT needs, each with its status checked.

The runtime API binds every thread to the device's primary context automatically, so any thread may run inference.
"""

from __future__ import annotations

import ctypes
from contextlib import ExitStack
from importlib import import_module
from typing import Any, Callable, NamedTuple

import numpy as np

from edgefer.errors import EngineError, NoAcceleratorError


class BufferPair(NamedTuple):
    """A pinned host array, and device memory of the same size."""

    host_array: np.ndarray
    device_address: int


def import_cuda_runtime() -> Any:
    """Return cuda-python's runtime module. Raise `NoAcceleratorError` if it is not installed."""
    for name in ("cuda.bindings.runtime", "cuda.cudart"):  # cuda-python moved it in 12.6.
        try:
            return import_module(name)
        except ModuleNotFoundError:
            continue
    raise NoAcceleratorError("TensorRT plans need cuda-python. On a Jetson, run deploy/install-jetson.sh.")


class Cuda:
    """One CUDA stream. It and all its allocations are released when `resources` closes.

    The constructor raises `NoAcceleratorError` without a usable GPU. The methods raise `EngineError` if CUDA fails.
    """

    def __init__(self, resources: ExitStack) -> None:
        self.api = import_cuda_runtime()
        self._resources = resources
        try:
            if not self._call_api("cudaGetDeviceCount"):
                raise EngineError("the device count is 0")
        except (EngineError, RuntimeError) as error:  # RuntimeError: the driver's library is missing.
            raise NoAcceleratorError(
                f"No CUDA GPU can be used ({error}). Join the video and render groups, or use a .tflite engine."
            ) from None
        self.stream = self._call_api("cudaStreamCreateWithFlags", self.api.cudaStreamNonBlocking)
        resources.callback(self.api.cudaStreamDestroy, self.stream)

    def _call_api(self, function_name: str, *arguments: object) -> Any:
        status, *results = getattr(self.api, function_name)(*arguments)
        if status != self.api.cudaError_t.cudaSuccess:
            raise EngineError(f"CUDA's {function_name} failed with {status.name}. Run `edgefer doctor`.")
        return results[0] if results else None

    def describe_device(self) -> str:
        """Return the GPU's name, compute capability and multiprocessor count, which a plan is specific to."""
        properties = self._call_api("cudaGetDeviceProperties", 0)
        name = properties.name.partition(b"\0")[0].decode()
        return f"{name}, sm_{properties.major}{properties.minor}, {properties.multiProcessorCount} SMs"

    def allocate_buffers(self, shape: tuple[int, ...], dtype: np.dtype) -> BufferPair:
        """Allocate a zeroed host array of `shape` and `dtype`, and its device memory."""
        byte_count = int(np.prod(shape)) * dtype.itemsize
        host_address = self._call_api("cudaHostAlloc", byte_count, self.api.cudaHostAllocDefault)
        self._resources.callback(self.api.cudaFreeHost, host_address)
        device_address = self._call_api("cudaMalloc", byte_count)
        self._resources.callback(self.api.cudaFree, device_address)
        host_memory = memoryview((ctypes.c_byte * byte_count).from_address(int(host_address)))
        host_array = np.frombuffer(host_memory, dtype).reshape(shape)
        host_array[...] = 0
        return BufferPair(host_array=host_array, device_address=int(device_address))

    def copy_to_device(self, host_array: np.ndarray, device_address: int) -> None:
        """Enqueue a copy of `host_array` to `device_address`."""
        kind = self.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call_api("cudaMemcpyAsync", device_address, host_array.ctypes.data, host_array.nbytes, kind, self.stream)

    def copy_to_host(self, device_address: int, host_array: np.ndarray) -> None:
        """Enqueue a copy from `device_address` that fills `host_array`."""
        kind = self.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call_api("cudaMemcpyAsync", host_array.ctypes.data, device_address, host_array.nbytes, kind, self.stream)

    def synchronize_stream(self) -> None:
        """Block until all enqueued work has finished."""
        self._call_api("cudaStreamSynchronize", self.stream)

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture the work of `enqueue` as a CUDA graph, and return a function that launches it.

        If the capture fails, the stream remains usable.
        """
        mode = self.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._call_api("cudaStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        finally:
            graph = self._call_api("cudaStreamEndCapture", self.stream)
            self._resources.callback(self.api.cudaGraphDestroy, graph)
        executable = self._call_api("cudaGraphInstantiateWithFlags", graph, 0)
        self._resources.callback(self.api.cudaGraphExecDestroy, executable)
        return lambda: self._call_api("cudaGraphLaunch", executable, self.stream)
