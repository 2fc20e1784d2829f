"""Training: data and augmentation, matching and losses, and one loop for every model and task."""
