"""Heat maps that explain a classifier's output."""
