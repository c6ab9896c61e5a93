"""The 1-bit optimizers."""
