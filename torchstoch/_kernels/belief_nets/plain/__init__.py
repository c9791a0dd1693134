"""The reference back end, in plain PyTorch, for any device, dtype and kind of unit."""
