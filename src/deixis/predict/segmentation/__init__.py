"""Masks from boxes and points, with SAM 2.1."""
