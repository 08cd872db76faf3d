"""Passes that make a model smaller or plainer before anything is chosen for it."""
