"""Constructs and measures registered architectures."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from edgefer.datasets.fer2013 import LABELS
from edgefer.metadata.architectures import CLASSIFIERS, Cost, build_face_network_spec
from edgefer.metadata.manifest import ModelSpec
from edgefer.models.config import ModelConfig
from edgefer.models.factory import create_model


def build_model_config(name, *without, size=None):
    """Return a config for the architecture `name`. A classifier has the eight FER+ labels and no other output."""
    if name not in CLASSIFIERS:
        return ModelConfig(build_face_network_spec(name))
    model_input = CLASSIFIERS[name].get_input(size)
    spec = ModelSpec(name=name, task="classify", input=model_input, labels=LABELS, scores="logits", eyes_closed=False)
    return ModelConfig(spec, without)


def create_meta_model(name, config):
    """Return the model on the meta device, which allocates and computes nothing."""
    with torch.device("meta"):
        return create_model(name, config).eval()


def measure_cost(name, *without):
    config = build_model_config(name, *without)
    model = create_meta_model(name, config)  # On the meta device, the counter includes fused attention.
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(config.spec.input.get_shape("NCHW"), device="meta"))
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return Cost(parameters=parameter_count, macs=counter.get_total_flops() // 2)
