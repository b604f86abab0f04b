"""The ward hub: it stores every robot's alerts and history, and serves them as web pages."""
