"""Predict what each format costs, and choose among them."""
