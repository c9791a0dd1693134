"""Hamiltonian dynamics: metrics, and the leapfrog integrator, plain or compiled."""
