"""Fake CUDA and TensorRT modules. A fake plan contains an ONNX model, which ONNX Runtime executes.

Work is queued and runs only at a synchronization, so omitting one gives a wrong result. The fakes have only the names
that edgefer uses. test_vendor_apis.py checks each public name against the vendors' bindings, so every name that exists
only for tests starts with an underscore.
"""

import ctypes
import enum
import json
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from edgefer.engines.base import EngineOptions
from edgefer.engines.onnxruntime import open_session
from support.helpers import CHECKOUT, write_tree

VERSIONS = ("8.5.2.2", "8.6.1", "10.3.0", "11.4.0.106")


class Stream:
    def __init__(self):
        self.queue = []
        self.capture = None
        self.capture_invalidated = False

    def __int__(self):
        return 7

    def add(self, work):
        (self.queue if self.capture is None else self.capture).append(work)


class CudaRuntime:
    cudaError_t = enum.IntEnum(
        "cudaError_t",
        {
            "cudaSuccess": 0,
            "cudaErrorLaunchFailure": 719,
            "cudaErrorStreamCaptureUnsupported": 900,
            "cudaErrorStreamCaptureInvalidated": 901,
        },
    )
    cudaMemcpyKind = enum.Enum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")
    cudaStreamCaptureMode = enum.Enum("cudaStreamCaptureMode", "cudaStreamCaptureModeThreadLocal")
    cudaStreamNonBlocking = 1
    cudaHostAllocDefault = 0

    def __init__(self):
        self._success = self.cudaError_t.cudaSuccess
        self._host = {}
        self._device = {}
        self._handles = []
        self._stream = None
        self._launch_count = 0
        self._device_name = b"Xavier"

    def _count_resources(self):
        return len(self._host) + len(self._device) + len(self._handles)

    def _allocate(self, pool, size):
        memory = ctypes.create_string_buffer(b"\xff" * size, size)
        pool[ctypes.addressof(memory)] = memory
        return self._success, ctypes.addressof(memory)

    def _register_handle(self, handle):
        self._handles.append(handle)
        return self._success, handle

    def _release_handle(self, handle):
        self._handles = [other for other in self._handles if other is not handle]
        return (self._success,)

    def cudaGetDeviceCount(self):
        return self._success, 1

    def cudaGetDeviceProperties(self, device):
        return self._success, SimpleNamespace(name=self._device_name, major=7, minor=2, multiProcessorCount=8)

    def cudaStreamCreateWithFlags(self, flags):
        self._stream = Stream()
        return self._register_handle(self._stream)

    def cudaStreamDestroy(self, stream):
        return self._release_handle(stream)

    def cudaHostAlloc(self, size, flags):
        return self._allocate(self._host, size)

    def cudaMalloc(self, size):
        return self._allocate(self._device, size)

    def cudaFreeHost(self, ptr):
        del self._host[ptr]
        return (self._success,)

    def cudaFree(self, devPtr):
        del self._device[devPtr]
        return (self._success,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        is_to_device = kind == self.cudaMemcpyKind.cudaMemcpyHostToDevice
        assert count <= len((self._device if is_to_device else self._host)[dst])
        assert count <= len((self._host if is_to_device else self._device)[src])
        stream.add(lambda: ctypes.memmove(dst, src, count))
        return (self._success,)

    def cudaStreamSynchronize(self, stream):
        if stream.capture is not None:
            stream.capture_invalidated = True
            return (self.cudaError_t.cudaErrorStreamCaptureUnsupported,)
        while stream.queue:
            stream.queue.pop(0)()
        return (self._success,)

    def cudaStreamBeginCapture(self, stream, mode):
        stream.capture = []
        return (self._success,)

    def cudaStreamEndCapture(self, stream):
        graph = stream.capture
        stream.capture = None
        if stream.capture_invalidated:
            stream.capture_invalidated = False
            return self.cudaError_t.cudaErrorStreamCaptureInvalidated, None
        return self._register_handle(graph)

    def cudaGraphInstantiateWithFlags(self, graph, flags):
        return self._register_handle(list(graph))

    def cudaGraphLaunch(self, graphExec, stream):
        self._launch_count += 1
        stream.queue += graphExec
        return (self._success,)

    def cudaGraphDestroy(self, graph):
        return self._release_handle(graph)

    def cudaGraphExecDestroy(self, graphExec):
        return self._release_handle(graphExec)


def create_tensorrt_module(version, cuda):
    """Return a fake `tensorrt` module with the API of `version`, which runs on the fake `cuda`."""
    major = int(version.split(".")[0])
    typing_flags = {8: {"EXPLICIT_BATCH": 0}, 10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}, 11: {"STRONGLY_TYPED": 0}}
    precision_flags = " FP16 INT8 OBEY_PRECISION_CONSTRAINTS" if major < 11 else ""
    NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", typing_flags[major])
    BuilderFlag = enum.Enum("BuilderFlag", "TF32 GPU_FALLBACK" + precision_flags)
    DataType = enum.Enum("DataType", "FLOAT HALF")
    DeviceType = enum.Enum("DeviceType", "DLA")
    LayerType = enum.Enum("LayerType", "CONVOLUTION REDUCE ELEMENTWISE UNARY SCALE")
    MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
    TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
    external_sources = "CUBLAS CUBLAS_LT CUDNN " if major < 11 else ""
    TacticSource = enum.IntEnum("TacticSource", external_sources + "EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS", start=0)
    builds = []

    class ILogger:
        Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING")

    class ITensor:
        __slots__ = ("dtype", "name", "shape")

        def __init__(self, value):
            tensor = value.type.tensor_type
            self.name = value.name
            self.shape = [dim.dim_value or -1 for dim in tensor.shape.dim]
            self.dtype = DataType.FLOAT if tensor.elem_type == onnx.TensorProto.FLOAT else DataType.HALF

    class ILayer:
        __slots__ = ("_output", "type", *(["precision"] if major < 11 else []))

        def __init__(self, node, output):
            layer_types = {"ReduceMean": "REDUCE", "Sqrt": "UNARY", "Pow": "ELEMENTWISE", "Div": "ELEMENTWISE"}
            self.type = LayerType[layer_types.get(node.op_type, "CONVOLUTION")]
            self._output = output

        def get_output(self, index):
            return self._output

        if major < 11:

            def set_output_type(self, index, dtype):
                assert dtype == self.precision

    class INetworkDefinition:
        __slots__ = ("_flags", "_input", "_layers", "_onnx", "num_layers")

        def get_input(self, index):
            return self._input

        def get_layer(self, index):
            return self._layers[index]

    class OnnxParser:
        num_errors = 1

        def __init__(self, network, logger):
            self._network = network

        def parse(self, model):
            network = self._network
            graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).graph
            values = {value.name: ITensor(value) for value in (*graph.value_info, *graph.output)}
            network._onnx = model
            network._input = ITensor(graph.input[0])
            network._layers = [ILayer(node, values[node.output[0]]) for node in graph.node if node.output[0] in values]
            network.num_layers = len(network._layers)
            return not (version.startswith("8.5") and any(node.op_type == "LayerNormalization" for node in graph.node))

        def get_error(self, index):
            return "No importer registered for op: LayerNormalization"

    class IOptimizationProfile:
        def set_shape(self, input, min, opt, max):
            self._shapes = [min, opt, max]

    class ITimingCache:
        def __init__(self, content):
            self._content = content

        def serialize(self):
            return memoryview(b"timed" + self._content)

    class IBuilderConfig:
        __slots__ = ("DLA_core", "_cache", "_flags", "_profiles", "_tactic_sources", "default_device_type")

        def __init__(self):
            self._flags = {BuilderFlag.TF32}
            self._profiles = []
            self.DLA_core = -1
            self._tactic_sources = sum(1 << source for source in TacticSource)

        def get_tactic_sources(self):
            return self._tactic_sources

        def set_tactic_sources(self, tactic_sources):
            self._tactic_sources = tactic_sources
            return True

        def set_flag(self, flag):
            self._flags.add(flag)

        def clear_flag(self, flag):
            self._flags.discard(flag)

        def set_memory_pool_limit(self, pool, pool_size):
            assert pool_size > 0

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shapes)
            return len(self._profiles) - 1

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(serialized_timing_cache)

        def set_timing_cache(self, cache, ignore_mismatch):
            self._cache = cache
            return ignore_mismatch or not cache._content or cache._content.startswith(b"timed")

    class Builder:
        num_DLA_cores = 2

        def __init__(self, logger):
            assert isinstance(logger, ILogger)

        def create_network(self, flags):
            assert flags == 1 or major > 8
            network = INetworkDefinition()
            network._flags = flags
            return network

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            builds.append((network, config))
            header = {"version": version, "profiles": config._profiles, "dla": config.DLA_core}
            return memoryview(json.dumps(header).encode() + b"\n" + network._onnx)

    class IExecutionContext:
        def __init__(self, engine, profile):
            self._engine = engine
            self._profile = profile
            self._addresses = {}
            self._shape = None
            self._has_run = False

        def set_optimization_profile_async(self, profile_index, stream_handle):
            self._profile = profile_index
            return True

        def set_input_shape(self, name, shape):
            assert not self._has_run, "the input shape cannot change after a graph capture"
            self._shape = shape
            profiles = self._engine._header["profiles"]
            return self._profile is not None and (not profiles or list(shape) == profiles[self._profile][2])

        def get_tensor_shape(self, name):
            return self._engine._compute(np.zeros(self._shape, np.float32)).shape

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return memory in cuda._device

        def execute_async_v3(self, stream_handle):
            assert stream_handle == int(cuda._stream)
            if cuda._stream.capture_invalidated:
                return False
            if cuda._stream.capture is not None:
                assert self._has_run, "a first run cannot be captured"
                assert self._engine._header["dla"] < 0, "DLA work cannot be captured"
            source, result = (cuda._device[self._addresses[name]] for name in self._engine._names)

            def compute():
                images = np.frombuffer(source, np.float32, int(np.prod(self._shape))).reshape(self._shape)
                outputs = self._engine._compute(images).ravel()
                np.frombuffer(result, np.float32)[: len(outputs)] = outputs

            cuda._stream.add(compute)
            self._has_run = True
            return True

    class ICudaEngine:
        __slots__ = ("_context_count", "_header", "_names", "_session", "num_io_tensors", "num_optimization_profiles")

        def __init__(self, header, model):
            self._header = header
            self._session = open_session(model, "plan", EngineOptions())
            self._context_count = 0
            self._names = [self._session.get_inputs()[0].name, self._session.get_outputs()[0].name]
            self.num_io_tensors = 2
            self.num_optimization_profiles = len(header["profiles"]) or 1

        def _compute(self, images):
            return self._session.run(None, {self._names[0]: images})[0]

        def get_tensor_name(self, index):
            return self._names[::-1][index]

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if name == self._names[0] else TensorIOMode.OUTPUT

        def get_tensor_dtype(self, name):
            return DataType.FLOAT

        def get_tensor_shape(self, name):
            return [size if isinstance(size, int) else -1 for size in self._session.get_inputs()[0].shape]

        def get_tensor_profile_shape(self, name, profile_index):
            return self._header["profiles"][profile_index]

        def create_execution_context(self):
            self._context_count += 1
            return IExecutionContext(self, 0 if self._context_count == 1 else None)

    class Runtime:
        __slots__ = ("DLA_core", "_logger")

        def __init__(self, logger):
            self._logger = logger
            self.DLA_core = -1

        def deserialize_cuda_engine(self, serialized_engine):
            header, _, model = serialized_engine.partition(b"\n")
            header = json.loads(header)
            if header["version"] != version:
                return self._logger.log(ILogger.Severity.ERROR, "Version tag does not match")
            assert header["dla"] == self.DLA_core
            return ICudaEngine(header, model)

    types = {name: value for name, value in locals().items() if isinstance(value, type)}
    module = ModuleType("tensorrt")
    vars(module).update(types, __version__=version, _builds=builds)
    return module


def install(monkeypatch, version="10.3.0"):
    """Install the fakes in this process. Return the `tensorrt` module and the CUDA runtime."""
    cuda = CudaRuntime()
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", cuda)
    monkeypatch.setitem(sys.modules, "tensorrt", create_tensorrt_module(version, cuda))
    return sys.modules["tensorrt"], cuda


def install_for_subprocesses(monkeypatch, directory, version="10.3.0", device_name=b"Xavier", extra_source=""):
    """Like `install`, and subprocesses import the fakes too. They run `extra_source` after they import `tensorrt`."""
    trt, cuda = install(monkeypatch, version)
    cuda._device_name = device_name
    source = f"""
import sys
sys.path.append({str(CHECKOUT / "tests")!r})
from support.fakes import gpu
cuda = sys.modules["cuda.bindings.runtime"] = gpu.CudaRuntime()
cuda._device_name = {device_name!r}
tensorrt = sys.modules["tensorrt"] = gpu.create_tensorrt_module({version!r}, cuda)
{extra_source}
"""
    write_tree(directory, {"tensorrt.py": source})
    monkeypatch.syspath_prepend(directory)
    return trt, cuda
