"""Scoring a model or a predictions file. Only loading a model imports torch."""
