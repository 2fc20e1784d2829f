"""The network under training."""
