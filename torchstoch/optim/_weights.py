"""How much of a running average the newest iterate takes."""

from ._scalars import Scalar


def polyak_share(count: Scalar, eta: float) -> Scalar:
    """Return ρ = η / (k − 1 + η) for the k-th iterate, counting from 1."""
    return eta / (count - 1 + eta)
