"""Trains classifiers and face networks from recipes. `runner.train_models` is the entry point."""
