"""Quantised values while a model is imported. Each is deferred, so that a product can take it as it is."""
