"""The methods of a GPU."""
