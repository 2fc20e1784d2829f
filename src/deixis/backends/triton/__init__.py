"""Triton kernels for 16-bit inference. Operands are 16-bit, and every sum is float32.

No size of an image or a prompt is compiled in. Every tile fits the 99 KB of shared memory
that the smallest supported GPUs have.
"""
