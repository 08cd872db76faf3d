"""The parts of `analyze`."""
