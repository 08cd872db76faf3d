"""Bring a model into plain Relax, from wherever it was written."""
