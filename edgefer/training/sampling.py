"""Draws batches of faces into fixed buffers on the training device."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from edgefer.training.inputs import resize_images
from edgefer.training.targets import Examples

MAX_DEVICE_MEMORY_FRACTION = 0.5  # Of the free GPU memory. A larger set stays on the host.


def compute_balanced_weights(soft_labels: Tensor, balance: float) -> Tensor:
    """Return each face's sampling weight. A `balance` of 0 keeps the class frequencies, and 1 equalizes them."""
    classes = soft_labels.argmax(1)
    return classes.bincount()[classes].float().pow(-balance)


class FaceSampler:
    """Samples `examples` into the buffer `batch`: with replacement if there are `weights`, else in shuffled epochs."""

    def __init__(
        self, examples: Examples, weights: Tensor | None, batch_size: int, seed: int, device: torch.device
    ) -> None:
        if device.type == "cuda" and examples.images.nbytes < MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]:
            examples = examples.to(device)
        self.examples = examples
        if weights is None and len(examples) < batch_size:
            weights = torch.ones(len(examples))
        self.weights = weights
        self.seed = seed
        self.batches_per_epoch = max(len(examples) // batch_size, 1)
        self.batch = examples[torch.zeros(batch_size, dtype=torch.long)].to(device)
        self.epoch = -1
        self.order = torch.empty(0)

    def load_batch(self, batch_index: int) -> None:
        """Overwrite `batch` in place. Its content depends only on `seed` and `batch_index`."""
        epoch, position = divmod(batch_index, self.batches_per_epoch)
        if epoch != self.epoch:
            self.epoch = epoch
            self.order = self.draw_order(epoch).view(self.batches_per_epoch, -1).to(self.examples.images.device)
        self.batch.images.copy_(self.examples.images[self.order[position]])
        self.batch.targets.copy_(self.examples.targets[self.order[position]])

    def draw_order(self, epoch: int) -> Tensor:
        rng = np.random.default_rng([self.seed, epoch, 1])
        count = self.batches_per_epoch * len(self.batch)
        if self.weights is None:
            return torch.from_numpy(rng.permutation(len(self.examples))[:count])
        weights = self.weights.double().numpy()
        return torch.from_numpy(rng.choice(len(weights), count, p=weights / weights.sum()))


def concatenate_batches(samplers: Sequence[FaceSampler]) -> tuple[Tensor, Tensor]:
    """Concatenate the samplers' batches. Return the images from 0 to 1 in their largest shape, and the targets."""
    batches = [sampler.batch for sampler in samplers]
    channel_count, height, width = map(max, zip(*(batch.images.shape[1:] for batch in batches)))
    images = [resize_images(batch.images / 255, (height, width)).expand(-1, channel_count, -1, -1) for batch in batches]
    return torch.cat(images), torch.cat([batch.targets for batch in batches])
