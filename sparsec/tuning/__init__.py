"""Predict or measure what each format costs."""
