"""Pyro models and `nn.Module`s as targets, and draws for ArviZ."""
