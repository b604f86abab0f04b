"""Converting a model for each runtime."""
