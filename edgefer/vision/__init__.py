"""Face detection, tracking and expression classification."""
