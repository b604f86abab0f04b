"""Measurement of latency, power and temperature."""
