"""Export of trained models to ONNX, TensorRT and TFLite. PyTorch is imported only for a PyTorch source."""
