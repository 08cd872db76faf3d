"""Choose formats by building each layer on its own and timing it."""
