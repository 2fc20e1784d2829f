"""Spatial shapes of feature maps."""

Shape = tuple[int, int]  # height, width
