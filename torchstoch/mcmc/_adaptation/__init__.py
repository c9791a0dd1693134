"""Warm-up: pilot steps, the windows that fit a metric and a step size, and restarts."""
