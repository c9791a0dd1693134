"""Training a sigmoid belief net by Gibbs sampling of its weights and hidden units (Gan et al. 2015)."""
