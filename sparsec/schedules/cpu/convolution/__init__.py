"""Convolutions and pools. Images stay [batch, channels, height, width], and vector lanes are pixels."""
