"""Checks on a CPU that a training step could be captured in a CUDA graph."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from edgefer.training.trainer import create_predictor

FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros"}
HOST_FUNCTIONS = {"tensor", "as_tensor", "new_tensor", "tolist", "numpy", "cpu", "affine_grid"}
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "multinomial", "bincount"}


class HostTensorGuard(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        assert name not in HOST_FUNCTIONS, f"{name} copies to or from the host"
        assert name not in FACTORIES or "device" in kwargs, f"{name} needs a device"
        return func(*args, **kwargs)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in SYNCHRONIZING_OPERATORS, f"{name} synchronizes with the host"
        if name.startswith("index") and isinstance(args[1], (list, tuple)):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask gives a dynamic shape"
        self.calls.append(repr((name, tree_map_only(torch.Tensor, lambda tensor: tensor.shape, args))))
        return func(*args, **(kwargs or {}))


def assert_capturable(task, model, steps=(0, 1)):
    """Assert that each of `steps` runs the same operators, shapes and scalars, and never synchronizes."""
    predict = create_predictor(model)
    task.begin_step(predict, steps[0])
    task.sample_batch()  # A warm-up, as before a capture.
    traces = []
    for step in steps:
        task.begin_step(predict, step)
        with HostTensorGuard(), OperatorRecorder() as recorder:
            inputs, targets = task.sample_batch()
            task.compute_loss(model.train()(inputs), *targets)
        traces.append(recorder.calls)
    assert all(trace == traces[0] for trace in traces[1:]), "the operators depend on the step or on the data"
