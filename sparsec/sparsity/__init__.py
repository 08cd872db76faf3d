"""One weight matrix and its statistics."""
