"""Kernels for a few tokens in row-major layout. They are limited by memory, so they read the fewest bytes."""
