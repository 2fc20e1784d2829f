"""The training loop, validation and run state."""
