"""Fakes of hardware that the test machine lacks."""
