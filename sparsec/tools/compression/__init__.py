"""The parts of `sparsec.compress`."""
