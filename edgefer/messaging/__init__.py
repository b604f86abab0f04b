"""Messages between robots and hubs, and their delivery."""
