"""`edgefer bench`: measurement of throughput, latency and power on this machine."""
