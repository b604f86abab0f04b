"""Fakes, servers and generated inputs for the tests. benchmarks/support links here."""
