"""The hot loops, grouped by subject and then by hardware. Importing this package loads no compiler."""
