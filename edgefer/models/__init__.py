"""PyTorch models and their checkpoints. metadata/architectures.py registers each architecture."""
