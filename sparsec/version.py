"""The release, for the parts that record it."""

__version__ = "0.1.0"
