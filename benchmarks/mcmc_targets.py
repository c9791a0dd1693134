"""Log-densities of unbounded vectors, written once for NumPy, JAX and PyTorch. The last dimension is the vector."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer

STEPS_A_YEAR = 2  # Of Runge-Kutta, in the Lotka-Volterra model. A cycle takes about ten years.


class Target(NamedTuple):
    """A posterior.

    Attributes:
        name: Its name in tables.
        size: The number of its free coordinates.
        density: `density(xp, data, x)` takes exp, logaddexp, log_sigmoid, take, swap and scan from the namespace `xp`.
        data: Its arrays.
        report: Maps draws, as a NumPy array, to the quantities that `reference` describes.
        reference: The published mean and sd of each of those, if there are any.
    """

    name: str
    size: int
    density: Callable[..., Any]
    data: dict[str, Any]
    report: Callable[[np.ndarray], np.ndarray] | None = None
    reference: dict[str, dict[str, float]] | None = None

    def bind(self, convert: Callable[[Any], Any], **functions: Any) -> Callable[[Any], Any]:
        """The density as a function of x alone, for the library that `convert` and `functions` are from."""
        arrays = {key: np.asarray(value) for key, value in self.data.items()}
        arrays = {key: value if key == "group" else value.astype(np.float32) for key, value in arrays.items()}
        data = SimpleNamespace(**{key: convert(value) for key, value in arrays.items()})
        xp = SimpleNamespace(**functions)
        return lambda x: self.density(xp, data, x)

    def in_torch(self) -> Callable[[Any], Any]:
        return self.bind(
            torch.from_numpy,
            exp=torch.exp,
            logaddexp=torch.logaddexp,
            log_sigmoid=torch.nn.functional.logsigmoid,
            take=lambda values, indices: values.gather(-1, indices.expand(*values.shape[:-1], -1)),
            swap=lambda pair: pair.flip(-1),
            scan=_scan_in_torch,
        )

    def starts(self, chains: int, seed: int = 0) -> np.ndarray:
        """Uniform in (-2, 2). As in Stan, a start whose density or gradient is not finite is drawn again."""
        draws = torch.from_numpy(np.random.default_rng(seed).uniform(-2, 2, (20 * chains, self.size))).float()
        values = self.in_torch()(draws.requires_grad_())
        is_sound = values.isfinite() & torch.autograd.grad(values.sum(), draws)[0].isfinite().all(1)
        return draws.detach()[is_sound][:chains].numpy()

    def error(self, draws: np.ndarray) -> float:
        """The largest error of a mean, in posterior sds, or NaN if there is no reference."""
        if self.report is None or self.reference is None:
            return np.nan
        means, sds = (np.array([each[key] for each in self.reference.values()]) for key in ("mean", "sd"))
        return np.abs((self.report(draws.reshape(-1, self.size).astype(np.float64)).mean(0) - means) / sds).max()


def _scan_in_torch(advance: Callable[[Any], Any], state: Any, count: int) -> Any:
    """The state after each of `count` steps, along a new second-last dimension."""
    states = []
    for _ in range(count):
        state = advance(state)
        states.append(state)
    return torch.stack(states, -2)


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
    residuals = data.kid_score - x[..., :1] - x[..., 1:2] * data.mom_iq
    return half_cauchy(xp, x[..., 2], 2.5) + normal(xp, residuals, x[..., 2])


def sblrc(xp: Any, data: Any, x: Any) -> Any:
    prior = x[..., 5] - squares(x[..., :5] / 10) - squares(xp.exp(x[..., 5:]) / 10)
    return prior + normal(xp, data.y - x[..., :5] @ data.X.T, x[..., 5])


def gauss_mix(xp: Any, data: Any, x: Any) -> Any:
    means = (x[..., :1], x[..., :1] + xp.exp(x[..., 1:2]))
    log_sds = (x[..., 2:3], x[..., 3:4])
    log_weights = (xp.log_sigmoid(x[..., 4:]), xp.log_sigmoid(-x[..., 4:]))
    prior = x[..., 1:4].sum(-1) - squares(xp.exp(x[..., 2:4]) / 2)
    terms = []
    for mean, log_sd, log_weight in zip(means, log_sds, log_weights, strict=True):
        prior = prior + 5 * log_weight[..., 0] - squares(mean / 2)
        gaps = data.y - mean
        terms.append(log_weight - log_sd - gaps * gaps * (xp.exp(-2 * log_sd) / 2))
    return prior + xp.logaddexp(*terms).sum(-1)


def earn_height(xp: Any, data: Any, x: Any) -> Any:
    return x[..., 2] + normal(xp, data.earn - x[..., :1] - x[..., 1:2] * data.height, x[..., 2])


def lotka_volterra(xp: Any, data: Any, x: Any) -> Any:
    """The logs of the four rates, the two first populations and the two sds. The ODE is solved in logs too."""
    rates = xp.exp(x[..., :4])
    growth = rates[..., 0::2] * data.signs / STEPS_A_YEAR
    meeting = rates[..., 1::2] * data.signs / -STEPS_A_YEAR

    def change(logs: Any) -> Any:
        return growth + meeting * xp.swap(xp.exp(logs))

    def year(logs: Any) -> Any:
        for _ in range(STEPS_A_YEAR):
            first = change(logs)
            second = change(logs + first / 2)
            third = change(logs + second / 2)
            logs = logs + (first + change(logs + third)) / 6 + (second + third) / 3
        return logs

    start = x[..., 4:6]
    log_sds = x[..., 6:]
    years = data.log_y.shape[0]
    errors = ((xp.scan(year, start, years) - data.log_y) ** 2).sum(-2) + (start - data.log_y_init) ** 2
    prior = x[..., :4].sum(-1) - squares((rates - data.rate_means) / data.rate_sds)
    prior = prior - squares(start - float(np.log(10))) - squares(log_sds + 1)
    return prior - (errors * xp.exp(-2 * log_sds) / 2 + (years + 1) * log_sds).sum(-1)


def hierarchical(xp: Any, data: Any, x: Any) -> Any:
    """A regression with an intercept for each of 296 groups, in the non-centered form."""
    offsets = x[..., 4:]
    effects = x[..., :1] + xp.exp(x[..., 2:3]) * offsets
    prior = half_cauchy(xp, x[..., 2], 1) + half_cauchy(xp, x[..., 3], 1) - squares(offsets) - squares(x[..., :2] / 5)
    return prior + normal(xp, data.y - xp.take(effects, data.group) - x[..., 1:2] * data.covariate, x[..., 3])


def _exp_from(column: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.column_stack([x[:, :column], np.exp(x[:, column:])])


def _report_schools(x: np.ndarray) -> np.ndarray:
    return np.column_stack([x[:, 8:9] + np.exp(x[:, 9:]) * x[:, :8], x[:, 8], np.exp(x[:, 9])])


def _report_mixture(x: np.ndarray) -> np.ndarray:
    return np.column_stack([x[:, 0], x[:, 0] + np.exp(x[:, 1]), np.exp(x[:, 2:4]), 1 / (1 + np.exp(-x[:, 4]))])


def targets() -> Iterator[Target]:
    """The six from posteriordb need the folder that TORCHSTOCH_REFERENCE names."""
    rows, labels = load_breast_cancer(return_X_y=True)
    rows = np.column_stack([(rows - rows.mean(0)) / rows.std(0), np.ones(len(rows))])
    yield Target("logistic", 31, logistic, {"signed": np.ascontiguousarray(rows.T * (2 * labels - 1))})

    rng = np.random.default_rng(0)
    group = rng.integers(296, size=1500)
    covariate = rng.normal(size=1500)
    y = 1 + 0.5 * rng.normal(size=296)[group] - 0.7 * covariate + rng.normal(size=1500)
    yield Target("hierarchical", 300, hierarchical, {"group": group, "covariate": covariate, "y": y})

    if not (folder := os.environ.get("TORCHSTOCH_REFERENCE")):
        return
    for subfolder, density, size, report in [
        ("posteriors", eight_schools, 10, _report_schools),
        ("posteriors", kidiq, 3, _exp_from(2)),
        ("posteriors", sblrc, 6, _exp_from(5)),
        ("posteriors", gauss_mix, 5, _report_mixture),
        ("hard-posteriors", earn_height, 3, _exp_from(2)),
        ("hard-posteriors", lotka_volterra, 8, np.exp),
    ]:
        published = json.loads(Path(folder, subfolder, f"{density.__name__}.json").read_text())
        data = published["data"]
        if density is lotka_volterra:
            data = {"log_y": np.log(data["y"]), "log_y_init": np.log(data["y_init"]), "signs": [1, -1]}
            data |= {"rate_means": [1, 0.05, 1, 0.05], "rate_sds": [0.5, 0.05, 0.5, 0.05]}
        yield Target(density.__name__, size, density, data, report, published["reference"])
