"""Ways to store a weight: one file for each."""

from sparsec.formats.format import Format

__all__ = ["Format"]
