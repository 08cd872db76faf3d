"""The parts of `sparsec.prune`."""
