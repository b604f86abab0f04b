"""The explanation methods. This module imports nothing, so that the command line can list them cheaply."""

METHOD_TITLES = {"gradcam": "Grad-CAM", "attention": "Attention", "lime": "LIME"}
