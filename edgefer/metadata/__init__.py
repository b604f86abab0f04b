"""Descriptions of models and their files, without any inference library."""
