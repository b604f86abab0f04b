"""The robot's live page and metrics."""
