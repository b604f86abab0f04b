"""Frame sources: cameras, streams, videos and images."""
