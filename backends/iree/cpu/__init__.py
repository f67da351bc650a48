"""Kernels for the CPU in MLIR's vector dialect. IREE compiles them with the rest of the graph.

IREE's own attention and convolution are several times slower than eager on a CPU, and its matrix product repacks
a weight on every call when that weight is an input. Here the vector lanes run over tokens or pixels and weights are
broadcast one value at a time, so that they are read where they lie.
"""
