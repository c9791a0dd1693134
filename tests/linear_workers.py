"""What each of two processes does in the test of the all-reduce hybrid."""

import numpy as np

from torchstoch import linear


def sorted_problem():
    random = np.random.default_rng(0)
    table = random.normal(size=(600, 8))
    labels = (table[:, :3] + random.normal(size=(600, 3))).argmax(1)
    return table[labels.argsort()], np.sort(labels), random.random(600)


def fit_uneven_shards(rank, _):
    table, labels, weights = (part[slice(70, None) if rank else slice(70)] for part in sorted_problem())
    return [
        fit(table, labels, l2=0.01, method="allreduce", tol=1e-13, sample_weight=weights, seed=0)
        for fit in (linear.logistic, linear.least_squares)
    ]


def stop_on_one_rank(rank, _):
    table, labels, _ = (part[rank::2] for part in sorted_problem())
    callback = (lambda solution: len(solution.history) == 2) if rank else None
    return len(linear.logistic(table, labels, method="allreduce", callback=callback, seed=0).history)
