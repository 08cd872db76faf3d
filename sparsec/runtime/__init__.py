"""The stored module: save, load and run. Loading and running need numpy alone."""
