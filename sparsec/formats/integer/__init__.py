"""Integer weights that are not a plain matrix."""
