"""How near the defaults come to the optimum on awkward tables and streams. `linear.py` runs these parts."""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.svm import LinearSVC

from torchstoch import linear
from torchstoch.linear._streams import sample as _stream_sample

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import linear_problems as problems

_SEEDS = 4
_STREAMS = 200
_PERFECT = 1e-7  # Where the optimum is 0, the excess is measured against this.


def _excess(reached: float, best: float) -> float:
    return max(0.0, reached - best) / max(best, _PERFECT)


def _percent(fraction: float) -> str:
    return "0" if fraction < 1e-9 else f"{100 * fraction:.2g}%" if fraction < 1 else f"{1 + fraction:.3g}x"


def _peer_objective(fit: Any, table: Any, targets: Any, weights: Any) -> float:
    """Return the best that scikit-learn's solvers for this objective reach."""
    l2 = problems.DEFAULT_L2[fit]
    strength = 1 / (l2 * (len(table) if weights is None else weights.sum())) if l2 else np.inf
    peers = {
        linear.svm: [LinearSVC(loss="hinge", C=strength, intercept_scaling=scaling) for scaling in (1, 100)],
        linear.logistic: [LogisticRegression(C=strength, solver=name) for name in ("newton-cholesky", "lbfgs")],
        linear.least_squares: [LinearRegression(), Ridge(0, solver="cholesky"), Ridge(0, solver="svd")],
    }[fit]
    fitted = [peer.fit(table, targets, sample_weight=weights) for peer in peers]
    return min(
        problems.objective(fit, table, targets, weights, l2, np.atleast_2d(peer.coef_), peer.intercept_)
        for peer in fitted
    )


def table_rows() -> Iterator[list[Any]]:
    kinds = {name: [problems.bundled_table(name)] for name in problems.BUNDLED}
    kinds |= {name: [problems.generated_table(name, seed) for seed in range(_SEEDS)] for name in problems.GENERATED}
    for name, tables in kinds.items():
        cells = []
        warned = 0
        for fit in problems.DEFAULT_L2:
            excesses = []
            for table, values, labels, weights in tables:
                targets = values if fit is linear.least_squares else labels
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    solution = fit(table, targets, sample_weight=weights, seed=0, progress=False)
                warned += len(caught)
                best = problems.optimum(fit, table, targets, weights)
                ours = problems.objective_of(solution, fit, table, targets, weights)
                excesses.append([_excess(ours, best), _excess(_peer_objective(fit, table, targets, weights), best)])
            cells += map(_percent, np.max(excesses, 0))
        yield [name, *cells, warned]


def _peer_on_stream(fit: Any, table: Any, targets: Any) -> float:
    l2 = problems.DEFAULT_L2[fit]
    if fit is linear.least_squares:
        peer = SGDRegressor(alpha=l2, average=True, shuffle=False).partial_fit(table, targets)
    else:
        peer = SGDClassifier("hinge" if fit is linear.svm else "log_loss", alpha=l2, average=True, shuffle=False)
        peer.partial_fit(table, targets, classes=[0, 1])
    return problems.objective(fit, table, targets, None, l2, np.atleast_2d(peer.coef_), peer.intercept_)


def stream_rows() -> Iterator[list[Any]]:
    """The three models take turns. Each stream is fitted again with too little memory to hold it."""
    for turn, fit in enumerate(problems.DEFAULT_L2):
        streams = []
        for seed in range(turn, _STREAMS, 3):
            table, values, batch_size = problems.rare_value_stream(seed)
            targets = values if fit is linear.least_squares else (values > 0) * 1
            proven = fit(table, targets, tol=1e-6, seed=0, progress=False)
            streams.append((table, targets, batch_size, proven.objective - proven.gap))
        peer = np.median([_excess(_peer_on_stream(fit, table, targets), best) for table, targets, _, best in streams])
        for held, entries in {"all": _stream_sample._MOST_ENTRIES, "a fifth": 2**17}.items():
            with mock.patch.object(_stream_sample, "_MOST_ENTRIES", entries):
                yield [fit.__name__, held, *_stream_results(fit, streams), _percent(peer)]


def _stream_results(fit: Any, streams: list[Any]) -> list[Any]:
    refused = 0
    excesses = []
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for table, targets, batch_size, best in streams:
            try:
                solution = fit(problems.batches_of(table, targets, batch_size), seed=0, progress=False)
            except (ValueError, FloatingPointError):
                refused += 1
                continue
            reached = problems.objective_of(solution, fit, table, targets)
            excesses.append(_excess(reached, best))
            errors.append(abs(solution.objective / reached - 1))
    return [refused, len(caught), _percent(np.median(excesses)), _percent(max(excesses)), _percent(max(errors))]
