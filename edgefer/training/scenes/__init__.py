"""Synthetic and augmented training scenes for the face networks."""
