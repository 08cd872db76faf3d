"""Kernels that multiply 8-bit activations by 8-bit weights."""
