"""A classifier two-sample test (Lopez-Paz and Oquab 2017): how well can two sets of rows be told apart?"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, gelu

FOLDS = 5
_HIDDEN = 32
_STEPS = 240
_LOOK_STEPS = 10
_BATCH = 256
_LR = 0.01


def separation(views: Sequence[Tensor], is_first: Tensor) -> tuple[float, float]:
    """Return the AUC with which classifiers tell the rows that `is_first` marks from the rest, and its standard error.

    Each of the `views` describes all the rows, and gets classifiers of its own, so that a few telling features are not
    lost among many others. A row's score is the sum of the logits of those that never saw it. The standard error is
    that of two sets from one law: Mann and Whitney's, with twice the variance, as each fold trains the others.
    """
    generator = torch.Generator().manual_seed(0)
    shuffle = torch.randperm(len(is_first), generator=generator, device="cpu")
    order = shuffle[is_first[shuffle].byte().argsort(stable=True)]  # Folds are dealt in turn, so all have one balance.
    labels = is_first[order]
    scores = torch.stack([_unseen_logits(view[order].float(), labels.float(), generator) for view in views]).sum(0)
    others = scores[~labels].sort().values
    ranks = sum(torch.searchsorted(others, scores[labels], right=right).double().mean() for right in (False, True))
    first, second = int(labels.sum()), len(others)
    return float(ranks) / (2 * second), math.sqrt((first + second + 1) / (6 * first * second))


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def _unseen_logits(features: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
    """Train a small net for each fold, all at once. Each stops by the next fold, and learns from the other three."""
    features = features - features.mean(0)
    features = features / features.square().mean().sqrt().clamp(min=1e-12)
    labels = labels.clone()
    rows, width = features.shape
    folds = torch.arange(FOLDS, device="cpu")[:, None]
    roles = (torch.arange(rows, device="cpu") - folds) % FOLDS  # 0 to be scored, 1 to stop by, and others to learn.
    prior = labels.mean().logit()
    inner = torch.randn(FOLDS, width, _HIDDEN, generator=generator, device="cpu", dtype=features.dtype)
    shifts = torch.randn(FOLDS, 1, _HIDDEN, generator=generator, device="cpu", dtype=features.dtype)
    outer = features.new_zeros(FOLDS, _HIDDEN, 1)
    optimizer = torch.optim.Adam([shifts.requires_grad_(), outer.requires_grad_()], _LR)
    optimizer.add_param_group({"params": [inner.requires_grad_()], "lr": 5 * _LR})  # It is used over √width.

    def logits(inputs: Tensor) -> Tensor:
        return (gelu(inputs @ inner / math.sqrt(width) + shifts) @ outer)[..., 0]

    def losses(values: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(values + prior, targets.expand_as(values), reduction="none")

    best_logits = features.new_zeros(FOLDS, rows)
    best_losses = (losses(best_logits, labels) * (roles == 1)).sum(1, keepdim=True)
    for step in range(1, _STEPS + 1):
        picks = torch.multinomial((roles > 1).float(), _BATCH, replacement=True, generator=generator)
        optimizer.zero_grad()
        losses(logits(features[picks]), labels[picks]).mean().backward()
        optimizer.step()
        if step % _LOOK_STEPS == 0:
            with torch.no_grad():
                values = logits(features)
                found = (losses(values, labels) * (roles == 1)).sum(1, keepdim=True)
                best_logits = values.where(found < best_losses, best_logits)
                best_losses = best_losses.minimum(found)
    return (best_logits * (roles == 0)).sum(0)
