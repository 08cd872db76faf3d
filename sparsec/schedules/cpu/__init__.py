"""CPU kernels, one family to a file."""
