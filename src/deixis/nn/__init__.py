"""Blocks, backbones and kernels that the networks share."""
