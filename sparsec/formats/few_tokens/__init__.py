"""Formats for a few tokens. Activations stay row-major, and the vector lanes come from the weights."""
