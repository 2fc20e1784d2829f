"""Checkpoint layouts: native, upstream and exported."""
