"""The fused CPU steps of the optimizers."""
