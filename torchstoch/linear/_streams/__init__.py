"""Fitting a linear model to a stream."""
