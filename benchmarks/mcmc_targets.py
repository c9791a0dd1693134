"""Log-densities of unbounded vectors, written once for NumPy, JAX and PyTorch. The last dimension is the vector."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_breast_cancer


class Target(NamedTuple):
    """`density(xp, data, x)` takes its functions from `xp`, which has exp, logaddexp and log_sigmoid."""

    name: str
    size: int
    density: Callable[..., Any]
    data: dict[str, Any]

    def bind(self, convert: Callable[[Any], Any], **functions: Any) -> Callable[[Any], Any]:
        data = SimpleNamespace(**{key: convert(np.asarray(value, np.float32)) for key, value in self.data.items()})
        return lambda x: self.density(SimpleNamespace(**functions), data, x)


def squares(x: Any) -> Any:
    return (x * x).sum(-1) / 2


def normal(xp: Any, residuals: Any, log_sd: Any) -> Any:
    return -squares(residuals) * xp.exp(-2 * log_sd) - residuals.shape[-1] * log_sd


def half_cauchy(xp: Any, log_value: Any, scale: float) -> Any:
    return xp.log_sigmoid(2 * (float(np.log(scale)) - log_value)) + log_value


def logistic(xp: Any, data: Any, x: Any) -> Any:
    return xp.log_sigmoid(x @ data.signed).sum(-1) - squares(x)


def eight_schools(xp: Any, data: Any, x: Any) -> Any:
    effects = x[..., 8:9] + xp.exp(x[..., 9:]) * x[..., :8]
    prior = half_cauchy(xp, x[..., 9], 5) - squares(x[..., :8]) - squares(x[..., 8:9] / 5)
    return prior - squares((data.y - effects) / data.sigma)


def kidiq(xp: Any, data: Any, x: Any) -> Any:
    return half_cauchy(xp, x[..., 2], 2.5) + normal(
        xp, data.kid_score - x[..., :1] - x[..., 1:2] * data.mom_iq, x[..., 2]
    )


def sblrc(xp: Any, data: Any, x: Any) -> Any:
    prior = x[..., 5] - squares(x[..., :5] / 10) - squares(xp.exp(x[..., 5:]) / 10)
    return prior + normal(xp, data.y - x[..., :5] @ data.X.T, x[..., 5])


def gauss_mix(xp: Any, data: Any, x: Any) -> Any:
    means, logit = (x[..., :1], x[..., :1] + xp.exp(x[..., 1:2])), x[..., 4:]
    prior, terms = x[..., 1:4].sum(-1) - squares(xp.exp(x[..., 2:4]) / 2), []
    for mean, log_sd, log_share in zip(
        means, (x[..., 2:3], x[..., 3:4]), map(xp.log_sigmoid, (logit, -logit)), strict=True
    ):
        prior, gaps = prior + 5 * log_share[..., 0] - squares(mean / 2), data.y - mean
        terms.append(log_share - log_sd - gaps * gaps * (xp.exp(-2 * log_sd) / 2))
    return prior + xp.logaddexp(*terms).sum(-1)


def targets() -> Iterator[Target]:
    """The four from posteriordb need the folder that TORCHSTOCH_REFERENCE names."""
    rows, labels = load_breast_cancer(return_X_y=True)
    rows = np.column_stack([(rows - rows.mean(0)) / rows.std(0), np.ones(len(rows))])
    yield Target("logistic", 31, logistic, {"signed": np.ascontiguousarray(rows.T * (2 * labels - 1))})
    if folder := os.environ.get("TORCHSTOCH_REFERENCE"):
        for density, size in [(eight_schools, 10), (kidiq, 3), (sblrc, 6), (gauss_mix, 5)]:
            data = json.loads(Path(folder, "posteriors", f"{density.__name__}.json").read_text())["data"]
            yield Target(density.__name__, size, density, data)
