"""The methods of a CPU."""
