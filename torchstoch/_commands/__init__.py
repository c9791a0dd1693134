"""The commands of the product. Each module has a `main`, and the first line of its docstring is its summary."""
