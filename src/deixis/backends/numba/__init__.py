"""Portable CPU kernels."""
