"""The public functions, and the estimator that each kind of model names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._checks import check_count, check_finite, memory_advice
from .._data.rows import Rows, check_row_order
from .._seeds import derive_seed, resolve_seed
from ..nn import DBN, RBM, SigmoidBeliefNet
from ..nn._belief_net import BeliefNet, check_model
from ._directed import directed_log_likelihood, directed_log_partition
from ._estimate import Estimate
from ._kept import keep_log_partition
from ._likelihood import stack_log_likelihood
from ._partition import stack_log_partition
from ._request import Request

_SAMPLES = 500
_ANNEALED_SAMPLES = 4


class _Estimator(NamedTuple):
    log_partition: Callable[[Any, Rows | None, Request], Estimate]
    log_likelihood: Callable[[Any, Rows, Request], Estimate]


_ESTIMATORS = {
    "partition function": _Estimator(stack_log_partition, stack_log_likelihood),
    "directed": _Estimator(directed_log_partition, directed_log_likelihood),
}


@memory_advice("chains")
def log_partition(
    model: RBM | DBN | SigmoidBeliefNet,
    data: Any = None,
    *,
    method: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    keep: bool = False,
    progress: bool = True,
    backend: str = "auto",
) -> Estimate:
    """Return log Z of an RBM, or of the top RBM of a DBN. That of a SigmoidBeliefNet is 0.

    AIS starts from a mixture that covers the modes: the summary that `fit` left in the model, with any modes that a
    search adds. It tends to come out low, which flatters a model, and reverse AIS high, but they are no guaranteed
    bracket: the reverse one bounds the likelihood of the annealing process, which only approaches the model.

    There is a warning if a few chains hold most of the weight, if a few reverse chains from `data` come out far
    higher, or if most of the mass lies far from the model's data.

    Args:
        model: An RBM, a DBN or a SigmoidBeliefNet.
        data: Rows like those the model was trained on, in any form that `fit` takes. Reverse AIS starts at
            them. They are also summarised, if the model has no summary of its own.
        method: "exact" sums over the smaller layer, of at most 30 units. "ais" and "reverse" anneal. "auto" is
            exact up to 20 units and AIS beyond.
        chains: The number of annealing runs; by default 256.
        steps: The temperatures in each run, with one Gibbs sweep at each; by default 10,000.
        seed: For a repeatable estimate; by default one is drawn from PyTorch's global generator.
        keep: Leave the estimate in the model, and so in its file. Until the weights change, `log_likelihood` then takes
            it from there, unless it is given `method`, `chains` or `steps`.
        progress: Show a bar for work that takes over a second.
        backend: As for `RBM.gibbs`.

    Example:
        >>> rbm = RBM(30, 8)
        >>> exact = log_partition(rbm)
        >>> annealed = log_partition(rbm, method="ais", steps=100, seed=0)
        >>> exact.method, abs(annealed.value - exact.value) < 5 * annealed.stderr < 0.2
        ('exact', True)
    """
    request = _request(model, backend, seed, method=method, chains=chains, steps=steps, progress=progress)
    rows = None if data is None else model._rows(data)
    with torch.no_grad(), torch.autocast(request.backend.device.type, enabled=False):
        estimate = _ESTIMATORS[model._estimator].log_partition(model, rows, request)
    if keep:
        keep_log_partition(model, estimate)
    return estimate


@memory_advice("chains, or free some of its memory")
def log_likelihood(
    model: RBM | DBN | SigmoidBeliefNet,
    data: Any,
    *,
    mask: Any = None,
    method: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    samples: int | None = None,
    latent_steps: int = 0,
    seed: int | None = None,
    progress: bool = True,
    backend: str = "auto",
) -> Estimate:
    """Return the mean of log P(row) over `data`, in nats.

    For an RBM this is −F(v) − log Z, and unless the method is "reverse", log Z does not depend on `data`.

    For a DBN, hidden layers h are drawn from the recognition weights q, with
    weights w = P(v, h) / q(h | v). `bound` is the mean of log w, and `value` is the log of the mean of w. Given
    log Z, both are lower bounds in expectation, and `value` rises to the truth with `samples`. With labels in
    the top RBM, only the states of its label units that name one class are summed, so `value` stays below the truth.

    With `latent_steps`, each w comes instead from AIS over all of a row's hidden units, labels included. That is far
    tighter and slower, and shows how much the cheap estimate understates.

    For a SigmoidBeliefNet, w comes from AIS over each row's hidden units, by default 2 `chains` of 1,000 `steps`, and
    `value` rises to the truth with both. Hidden layers of up to 12 units are summed over exactly.

    Args:
        model: An RBM, a DBN or a SigmoidBeliefNet.
        data: In any form that `fit` takes. Binary units need zeros and ones; use `datasets.binarize` on grey values.
            For Gaussian units, and for a frame's real columns, the result is a log-density in the data's own units.
        mask: True where a value is known. The likelihood is then that of the known values, by AIS over each row's gaps.
        method: How to find log Z. See `log_partition`.
        chains: As for `log_partition`.
        steps: As for `log_partition`.
        samples: For a DBN, the draws of the hidden layers for each row; by default 500, or with `latent_steps` 4.
        latent_steps: For a DBN, the temperatures through which each draw is annealed, with a Gibbs sweep at each.
            A few hundred suit a net of MNIST.
        seed: As for `log_partition`.
        progress: As for `log_partition`.
        backend: As for `RBM.gibbs`.

    Example:
        >>> estimate = log_likelihood(RBM(10, 4), torch.eye(10))
        >>> round(estimate.value), estimate.stderr, estimate.per_example.shape
        (-7, 0.0, torch.Size([10]))
    """
    latent_steps = check_count("latent_steps", latent_steps, 0)
    usual_samples = _ANNEALED_SAMPLES if latent_steps else _SAMPLES
    samples = usual_samples if samples is None else check_count("samples", samples, 2)
    settings = {"method": method, "chains": chains, "steps": steps, "progress": progress}
    request = _request(model, backend, seed, **settings, samples=samples, latent_steps=latent_steps)
    if mask is not None:
        check_row_order(data, "mask")
    rows = model._rows(data, mask=mask)
    rows.check(model._units.check_observed)
    with torch.no_grad(), torch.autocast(request.backend.device.type, enabled=False):
        estimate = _ESTIMATORS[model._estimator].log_likelihood(model, rows, request)
    if model.schema is None:
        return estimate
    assert estimate.per_example is not None
    slopes = model.schema._log_densities(data, rows)
    return replace(
        estimate,
        value=estimate.value + float(slopes.mean()),
        bound=None if estimate.bound is None else estimate.bound + float(slopes.mean()),
        per_example=estimate.per_example + slopes.to(estimate.per_example),
    )


def _request(model: BeliefNet, backend: str, seed: int | None, **settings: Any) -> Request:
    """Check the model, and give it a back end with a private RNG."""
    check_model(model)
    check_finite(model)
    seed = resolve_seed(seed)
    engine = model._backend(backend, infers=bool(settings.get("latent_steps")))
    engine.reseed(derive_seed(seed, "likelihood"))
    return Request(engine, seed, **settings)
