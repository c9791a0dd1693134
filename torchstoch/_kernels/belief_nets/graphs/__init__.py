"""The plain back end, replayed as CUDA graphs. It takes every kind of unit, and needs no compiler."""
