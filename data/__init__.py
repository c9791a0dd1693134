"""The data sets that ship with torchstoch; README.md has their credits."""
