"""Inference back ends. They transfer tensors and run models; all decoding is in `edgefer.vision`."""
