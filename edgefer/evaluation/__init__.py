"""Evaluation and explanation of classifiers. Only a checkpoint needs PyTorch, so engine files work on a board."""
