"""Replays a training step as a CUDA graph, which removes the launch overhead of its many small kernels."""

from __future__ import annotations

from typing import Callable

import torch

WARM_UP_CALLS = 3  # cuDNN selects its algorithms, and optimizers allocate their state, before the capture.


class GraphedFunction:
    """Runs or replays `function` once per call. It must use static shapes, and never synchronize with the host."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        self.call_count = 0
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self.call_count += 1
        if self.call_count <= WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.function()
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.call_count == WARM_UP_CALLS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.function()
        self.graph.replay()
