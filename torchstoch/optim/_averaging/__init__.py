"""Averages of an optimizer's iterates, and the ways to get at them."""
