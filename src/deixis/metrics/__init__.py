"""The published accuracy metrics, and their bootstrap distributions."""
