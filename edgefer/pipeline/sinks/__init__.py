"""Consumers of per-frame results."""
