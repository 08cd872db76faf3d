"""The ways to run a layer. Each bids for it with some formats, and lowers it if one of them wins."""
