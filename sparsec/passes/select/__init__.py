"""Passes that decide how each layer runs. After them, the plan is complete."""
