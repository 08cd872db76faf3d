"""Passes that turn a planned model into calls of kernels."""
