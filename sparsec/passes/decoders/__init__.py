"""What a model with a key/value cache needs to generate text fast."""
