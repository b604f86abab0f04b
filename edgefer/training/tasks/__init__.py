"""The batches, loss and validation of each kind of network."""
