"""The tuned CPU path: Kiln's own kernels, and the graph rewrites that call them."""
