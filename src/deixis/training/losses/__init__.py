"""Matching and loss terms."""
