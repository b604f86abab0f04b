"""Training devices: the CPU, one GPU, or one process per GPU under torchrun."""

from __future__ import annotations

import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Iterator, TypeVar

import torch
from torch import Tensor, distributed, nn

from edgefer.errors import InputError
from edgefer.utils.system_info import get_cpu_features

ValueT = TypeVar("ValueT")


@dataclass(frozen=True)
class Worker:
    """This process's device, and its `rank` among `count` training processes."""

    device: torch.device
    rank: int = 0
    count: int = 1

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Return `model`, with its gradients averaged over all workers."""
        return nn.parallel.DistributedDataParallel(model) if self.count > 1 else model

    def broadcast(self, value: ValueT) -> ValueT:
        """Return rank 0's `value`. Workers that branched on different values would deadlock."""
        shared = [value]
        if self.count > 1:
            distributed.broadcast_object_list(shared)
        return shared[0]


@contextmanager
def join_workers(device: str) -> Iterator[Worker]:
    """Select the device, and join torchrun's process group if there is one. Raise `InputError` if a GPU is missing."""
    worker = Worker(
        device=torch.device(device),
        rank=int(os.environ.get("RANK", 0)),
        count=int(os.environ.get("WORLD_SIZE", 1)),
    )
    if device == "cuda":
        gpu_index = int(os.environ.get("LOCAL_RANK", 0))
        gpu_count = torch.cuda.device_count()
        if gpu_index >= gpu_count:
            raise InputError(f"PyTorch detects {gpu_count} GPUs. Use fewer processes, or --device cpu.")
        torch.cuda.set_device(gpu_index)
        torch.backends.cudnn.benchmark = True
    if worker.count <= 1:
        yield Worker(torch.device(device))
        return
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield worker
    finally:
        distributed.destroy_process_group()


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` is slower: it records a stack trace per uninitialized back end."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """Return `model` on `device`, in the channels-last layout."""
    return model.to(device).to(memory_format=torch.channels_last)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulating them is many times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return "avx512_bf16" in get_cpu_features()


def keep_depthwise_in_float32(model: nn.Module) -> None:
    """Exempt the grouped convolutions of `model` from CPU autocast, where their gradients are several times slower."""

    def forward(layer: nn.Conv2d, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return type(layer).forward(layer, features.float()).to(features.dtype)

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]
