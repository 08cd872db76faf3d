"""The passes for convolutions and pools."""
