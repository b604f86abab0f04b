"""Transformer layers. Tokens have the shape (batch, token_count, width)."""

from __future__ import annotations

from typing import Callable

from torch import Tensor, nn

LayerFactory = Callable[..., nn.Module]


def flatten_to_tokens(features: Tensor) -> Tensor:
    """Return one token per position of the (batch, channels, height, width) map `features`."""
    return features.flatten(2).transpose(1, 2)


def split_heads(tokens: Tensor, head_count: int) -> Tensor:
    """Return `tokens` with the shape (batch, head_count, token_count, width / head_count)."""
    return tokens.reshape(-1, tokens.shape[1], head_count, tokens.shape[2] // head_count).transpose(1, 2)


class Attention(nn.Module):
    """Scaled dot-product attention. `weights` is a module so that `edgefer explain` can hook it."""

    def __init__(self, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.weights = nn.Softmax(-1)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (split_heads(tensor, self.head_count) for tensor in (queries, keys, values))
        attended: Tensor = self.weights(queries * queries.shape[3] ** -0.5 @ keys.transpose(2, 3)) @ values
        return attended.transpose(1, 2).flatten(2)


class TokenBatchNorm(nn.BatchNorm1d):
    """Batch norm over tokens. At inference it is affine, whereas LayerNorm's variance is inaccurate in int8."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.flatten(0, 1)).reshape_as(tokens)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block. A caller may modify the results of `project_qkv` before `update_tokens`."""

    def __init__(
        self,
        width: int,
        head_count: int,
        mlp_ratio: int,
        norm: LayerFactory = nn.LayerNorm,
        activation: LayerFactory = nn.GELU,
        drop_path: nn.Module | None = None,
    ) -> None:
        super().__init__()
        hidden_width = mlp_ratio * width
        self.drop = drop_path or nn.Identity()
        self.norm = norm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attend = Attention(head_count)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            norm(width), nn.Linear(width, hidden_width), activation(), nn.Linear(hidden_width, width)
        )

    def project_qkv(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Return the queries, keys and values of `tokens`."""
        projections: tuple[Tensor, ...] = self.qkv(self.norm(tokens)).chunk(3, 2)
        return projections

    def update_tokens(self, tokens: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return `tokens` plus the attention and MLP residuals."""
        tokens = tokens + self.drop(self.merge(self.attend(queries, keys, values)))
        updated: Tensor = tokens + self.drop(self.mlp(tokens))
        return updated

    def forward(self, tokens: Tensor) -> Tensor:
        return self.update_tokens(tokens, *self.project_qkv(tokens))
