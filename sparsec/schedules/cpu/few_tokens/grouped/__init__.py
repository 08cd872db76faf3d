"""Routines for weights that have a scale for each group of inputs. See `formats.few_tokens.grouped`."""
