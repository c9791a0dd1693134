"""How much of a running average the newest iterate takes."""


def polyak_share(count: float, eta: float) -> float:
    """ρ = η / (k − 1 + η) for the k-th iterate, counting from 1."""
    return eta / (count - 1 + eta)
