"""Predictions files: reading them, matching them to a dataset, and writing them."""
