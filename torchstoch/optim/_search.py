"""The search for a step size on a small part of the data."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset, default_collate

from .._checks import check_count, check_number
from .._progress import Bar
from .._seeds import derive_generator, derive_seed, private_rng, resolve_seed
from ._averaging.averager import Averager
from ._isolation import restored_model, restored_random_state

_FEWEST_BATCHES = 10  # Fewer steps cannot show that a step size is unstable.
_DECADES = 12
_BISECTIONS = 3


def search_step_size(
    model: nn.Module,
    make_optimizer: Callable[[float], Optimizer],
    loss: Callable[[Any], Tensor],
    data: Any,
    *,
    fraction: float = 0.05,
    batch_size: int = 32,
    seed: int | None = None,
    progress: bool = True,
) -> float:
    """The step size that most lowers the loss in one pass over a random part of the data, to within a third.

    Trials bracket the best value by factors of 10 and then bisect on a log scale. All start from the same weights
    and see the same batches and random numbers; one that ends in NaN is the worst. A longer run often does best
    with a smaller constant step, or with this one and a decay.

    Args:
        model: It and the global random state are left as they were, gradients and buffers included.
        make_optimizer: Builds a new optimizer on the model's parameters from a step size. An averaging wrapper is
            judged by its average.
        loss: The mean loss of one batch, which comes as a `DataLoader` would give it.
        data: A tensor, a tuple of tensors with one row an example, or a `Dataset` with a length.
        fraction: The part to use, but at least ten batches if there are as many.
        batch_size: That of the run to come.
        seed: For the choice of the part; by default it follows PyTorch's global generator.
        progress: Show a bar if it takes over a second.

    Example:
        >>> inputs, model = torch.randn(4000, 3), nn.Linear(3, 1)
        >>> lr = search_step_size(
        ...     model,
        ...     lambda lr: torch.optim.SGD(model.parameters(), lr),
        ...     lambda batch: (model(batch[0]) - batch[1]).square().mean() / 2,
        ...     (inputs, inputs.sum(1, keepdim=True)),
        ... )
        >>> 0.3 < lr < 2
        True
    """
    if check_number("fraction", fraction, above=0) > 1:
        raise ValueError(f"fraction must be at most 1, got {fraction}")
    bar = Bar(desc="step sizes", delay=1, leave=False, disable=not progress)
    with restored_random_state(model.parameters()), bar:
        seed = resolve_seed(seed)
        device = next(model.parameters()).device
        batches = _choose_batches(data, fraction, check_count("batch_size", batch_size), seed)

        optimized = (each for group in make_optimizer(1.0).param_groups for each in group["params"])
        if not set(optimized) <= set(model.parameters()):
            raise ValueError("make_optimizer holds parameters outside model, which trials would change; add them to it")

        @cache
        def score(exponent: float) -> float:
            bar.update()
            with restored_model(model), private_rng(seed, device):
                return _trial(make_optimizer(10**exponent), model, loss, batches, seed)

        with restored_model(model):
            untrained = _mean_loss(loss, batches, seed, device)
        return 10 ** _minimise(score, untrained)


def _choose_batches(data: Any, fraction: float, batch_size: int, seed: int) -> list[Any]:
    if isinstance(data, tuple):
        if len(lengths := {len(column) for column in data}) != 1:
            raise ValueError(f"the tensors in data must have one length, got {sorted(lengths)}")
        data = TensorDataset(*data)
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__") and len(data)):
        raise ValueError(f"data must be a tensor, a tuple of them or a Dataset, and not empty; got {type(data)}")
    count = max(math.ceil(fraction * len(data) / batch_size), _FEWEST_BATCHES) * batch_size
    picks = torch.randperm(len(data), generator=derive_generator(seed, "part"))[:count]
    return [default_collate([data[index] for index in batch.tolist()]) for batch in picks.split(batch_size)]


def _trial(optimizer: Any, model: nn.Module, loss: Callable[[Any], Tensor], batches: list[Any], seed: int) -> float:
    device = next(model.parameters()).device

    def closure(batch: Any) -> Tensor:
        optimizer.zero_grad()
        value = loss(batch)
        value.backward()
        return value

    if hasattr(optimizer, "train"):
        optimizer.train()
    if hasattr(optimizer, "snapshot"):
        optimizer.snapshot(lambda: [(loss(batch) / len(batches)).backward() for batch in batches])
    try:
        for index, batch in enumerate(batches):
            if hasattr(optimizer, "select"):
                optimizer.select(index % optimizer.defaults["size"])
            with torch.enable_grad():
                if not math.isfinite(optimizer.step(partial(closure, batch)).item()):
                    return math.inf
        if isinstance(optimizer, Averager):
            optimizer._swap_in(model)  # The loss is taken in training mode, so BatchNorm's statistics play no part.
        elif hasattr(optimizer, "eval"):
            optimizer.eval()
        return _mean_loss(loss, batches, seed, device)
    except (ValueError, torch.linalg.LinAlgError):  # The loss ran before, so this is how it reports NaN.
        return math.inf


@torch.no_grad()
def _mean_loss(loss: Callable[[Any], Tensor], batches: list[Any], seed: int, device: torch.device) -> float:
    with private_rng(derive_seed(seed, "score"), device):
        value = sum(loss(batch).item() for batch in batches) / len(batches)
    return value if math.isfinite(value) else math.inf


def _minimise(score: Callable[[float], float], untrained: float) -> float:
    """The exponent of 10 with the lowest score."""
    # A step that is too small changes nothing and one too large may end on a plateau, so neither has a slope.
    outward = sorted(range(-_DECADES, _DECADES + 1), key=lambda exponent: abs(exponent + 1.9))
    best: float | None = next((exponent for exponent in outward if score(exponent) < untrained), None)
    if best is None:
        raise ValueError(
            f"no step size from 1e-{_DECADES} to 1e{_DECADES} lowers the loss from {untrained:g}; "
            "check that make_optimizer holds the parameters that loss uses, and that the data is finite"
        )
    for width in (0.5**halvings for halvings in range(_BISECTIONS + 1)):
        while abs(best) < _DECADES and (lower := min(best, best - width, best + width, key=score)) != best:
            best = lower
    return best
