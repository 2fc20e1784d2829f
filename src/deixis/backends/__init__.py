"""Tensor operations and the kernels that implement them."""
