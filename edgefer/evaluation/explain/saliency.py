"""Heat maps from a checkpoint's internal tensors: Grad-CAM and attention."""

from __future__ import annotations

import math
from contextlib import ExitStack

import numpy as np
import torch
from captum.attr import LayerGradCam
from torch import Tensor, nn

from edgefer.models.torch_engine import CheckpointEngine
from edgefer.vision.network import Crop, Network


def compute_grad_cam(model: nn.Module, inputs: Tensor, output_index: int, label_count: int) -> np.ndarray | None:
    """Return the Grad-CAM map of one output, or None for a model without a spatial feature map, such as pca-cnn."""
    layer_name = getattr(model, "cam_layer", None)
    if layer_name is None:
        return None

    def compute_target(faces: Tensor) -> Tensor:
        logits: Tensor = model(faces)
        if output_index >= label_count:  # A sigmoid output depends only on its own logit.
            return logits[:, output_index]
        # Softmax is invariant to the mean logit, whose gradient would only blur the map.
        return logits[:, output_index] - logits[:, :label_count].mean(1)

    grad_cam = LayerGradCam(compute_target, model.get_submodule(layer_name))
    attributions: Tensor = grad_cam.attribute(inputs, relu_attributions=True)
    return attributions[0, 0].detach().numpy()


@torch.no_grad()
def compute_attention_map(model: nn.Module, inputs: Tensor) -> np.ndarray | None:
    """Return the attention that each position receives in the last stage, or None for a model without attention.

    It is the attention from the class token if there is one, or else the mean from all tokens.
    """
    layer_weights: list[Tensor] = []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if getattr(layer, "fused_attn", False):  # timm's fused kernel does not expose the weights.
                layer.fused_attn = False
            if isinstance(layer, nn.Softmax) or name.endswith("attn_drop"):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: layer_weights.append(output)))
        model(inputs)
    if not layer_weights:
        return None
    token_count = layer_weights[-1].shape[-1]
    last_stage = [weights.flatten(0, -3).mean(0) for weights in layer_weights if weights.shape[-1] == token_count]
    mean_weights = torch.stack(last_stage).mean(0)
    grid_size = math.isqrt(token_count)
    has_class_token = grid_size**2 != token_count
    received = mean_weights[0, 1:] if has_class_token else mean_weights.mean(0)
    return received.reshape(grid_size, grid_size).numpy()


def compute_saliency_maps(network: Network, crop: Crop, output_index: int) -> dict[str, np.ndarray]:
    """Return the "gradcam" and "attention" maps of `crop`, omitting any that the checkpoint's model lacks."""
    engine = network.engine
    assert isinstance(engine, CheckpointEngine)
    buffer = engine.get_input_buffer()
    network.fill(buffer[0], *crop)
    inputs = torch.from_numpy(buffer[:1])
    heat_maps = {
        "gradcam": compute_grad_cam(engine.model, inputs, output_index, len(network.spec.labels)),
        "attention": compute_attention_map(engine.model, inputs),
    }
    return {method: heat_map for method, heat_map in heat_maps.items() if heat_map is not None}
