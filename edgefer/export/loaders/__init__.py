"""Loading a source model."""
