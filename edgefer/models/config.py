"""The argument of every architecture's constructor."""

from __future__ import annotations

from dataclasses import dataclass

from edgefer.metadata.manifest import ModelSpec


@dataclass(frozen=True)
class ModelConfig:
    """A model's input and outputs (`spec`), and its construction options."""

    spec: ModelSpec
    without: tuple[str, ...] = ()  # The mechanisms that an ablation disables.
    pretrained: bool = False  # Whether timm backbones download their pretrained weights.

    @property
    def output_count(self) -> int:
        """The number of logits that a classifier's head computes."""
        return self.spec.outputs

    def is_enabled(self, mechanism: str) -> bool:
        """Return whether `mechanism` is missing from `without`."""
        return mechanism not in self.without
