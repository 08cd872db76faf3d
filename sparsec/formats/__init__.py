"""Ways to store a weight, one file for each. The methods list those that compete."""

from sparsec.formats.format import Format

__all__ = ["Format"]
