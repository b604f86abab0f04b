"""Readers of labelled and unlabelled face data."""
