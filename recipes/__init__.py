"""One experiment a file. `torchstoch NAME` runs NAME.py; copy one out to change it."""
