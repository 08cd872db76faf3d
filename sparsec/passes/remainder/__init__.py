"""The parts of `lower_remainder`."""
