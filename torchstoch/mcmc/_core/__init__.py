"""What all of `mcmc` shares: positions, the guarded target, free coordinates, and what a kernel is."""
