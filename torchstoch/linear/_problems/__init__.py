"""The objective of a linear model: its table, labels, moments and units."""
