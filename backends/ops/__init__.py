"""Kiln's own torch ops, and the choice of kernels for them."""
