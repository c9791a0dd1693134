"""Supervised training of a classifier by backpropagation."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from .._checks import check_count, check_number, memory_advice
from .._data.rows import Rows, as_labels, as_table, check_row_order
from .._kernels.belief_nets.interface import widest_float
from .._progress import Bar
from .._seeds import derive_seed, private_rng, resolve_seed
from ._batches import BatchOrder
from ._run import Record

_LEAST_STEPS = 1000
_EPOCHS = 30
_WARM_UP = 0.03
_RECORDS = 100


@memory_advice("batch_size")
def fine_tune(
    classifier: nn.Module,
    data: Any,
    labels: Any,
    *,
    epochs: int | None = None,
    batch_size: int = 250,
    lr: float = 3e-3,
    weight_decay: float = 0.01,
    label_smoothing: float = 0.1,
    adversarial: float = 0.0,
    validation: tuple[Any, Any] | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> list[Record]:
    """Train `classifier` in place on the cross-entropy, by AdamW with a step that falls linearly to 0.

    It is left in `eval()` mode. For checkpoints or many processes, use it in your own loop.

    Args:
        classifier: From `DBN.classifier`, or any module that maps flat rows to logits.
        data: In any form that `fit` takes, and on the scale of the data of pre-training, from which it may differ.
        labels: A whole number from 0 for each row.
        epochs: By default 30, or enough for 1,000 steps.
        adversarial: Move each row the way that most raises its loss, by a random Euclidean length of up to this
            (Goodfellow, Shlens and Szegedy 2015). It is a strong regulariser, and a step takes half as long again.
        validation: Held-out data and labels, to be scored in the history.
        seed: For the order of the rows and for dropout; by default one drawn from PyTorch's global generator.

    Returns:
        The history, as from `fit`, with the mean `loss` and any `validation_error`.

    Example:
        >>> from torchstoch.nn import DBN
        >>> classifier = DBN([4, 16]).classifier(4, input_dropout=0)
        >>> _ = fine_tune(classifier, torch.eye(4), [0, 1, 2, 3], epochs=300, lr=0.03, seed=0, progress=False)
        >>> classifier(torch.eye(4)).argmax(1)
        tensor([0, 1, 2, 3])
    """
    if not isinstance(classifier, nn.Module) or not (parameters := list(classifier.parameters())):
        raise ValueError(f"classifier must be a module with parameters, got {type(classifier).__name__}")
    if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise ValueError("validation must be a pair of data and labels")
    like = parameters[0]
    started = time.perf_counter()
    rows = _labelled_rows(classifier.eval(), data, labels, "data")
    held_out = None if validation is None else _labelled_rows(classifier, *validation, "validation")
    batch_size = min(check_count("batch_size", batch_size), len(rows))
    epoch_steps = math.ceil(len(rows) / batch_size)
    epochs = max(_EPOCHS, _LEAST_STEPS // epoch_steps) if epochs is None else check_count("epochs", epochs)
    lr = check_number("lr", lr, above=0)
    smoothing = check_number("label_smoothing", label_smoothing, at_least=0, below=1)
    adversarial = check_number("adversarial", adversarial, at_least=0)
    optimizer = torch.optim.AdamW(
        parameters, weight_decay=check_number("weight_decay", weight_decay, at_least=0), fused=True
    )
    seed = resolve_seed(seed)
    steps = epochs * epoch_steps
    history = []
    order = BatchOrder(len(rows), batch_size, derive_seed(seed, "order"), rows.table.device)
    assert rows.labels is not None
    with private_rng(seed, like.device), torch.enable_grad():
        for epoch in (bar := Bar(range(1, epochs + 1), "fine-tuning", unit="epoch", disable=not progress)):
            block = range((epoch - 1) * epoch_steps, epoch * epoch_steps)
            total = like.new_zeros((), dtype=widest_float(like.device))
            classifier.train()
            for step, picks in zip(block, order.batches(block), strict=True):
                optimizer.param_groups[0]["lr"] = lr * min(1.0, (step + 1) / (_WARM_UP * steps)) * (1 - step / steps)
                inputs = rows.take(picks).to(like)
                targets = rows.labels[picks].to(like.device)
                if adversarial:
                    inputs = _made_harder(classifier, inputs, targets, adversarial)
                loss = cross_entropy(classifier(inputs), targets, label_smoothing=smoothing)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach()
            classifier.eval()
            if not total.isfinite():
                raise FloatingPointError(f"fine-tuning diverged in epoch {epoch}; lower lr={lr:g}, or scale the data")
            if epoch == epochs or epoch % math.ceil(epochs / _RECORDS) == 0:
                scores = {"loss": float(total) / epoch_steps}
                scores |= {} if held_out is None else {"validation_error": _error(classifier, held_out)}
                bar.set_postfix(scores, False)
                history.append(
                    {"stage": "fine-tuning", "epoch": epoch, "seconds": time.perf_counter() - started} | scores
                )
    return history


def _made_harder(classifier: nn.Module, inputs: Tensor, targets: Tensor, length: float) -> Tensor:
    """The direction is found without dropout, which would blur it."""
    probe = inputs.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(cross_entropy(classifier.eval()(probe), targets, reduction="sum"), probe)
    classifier.train()
    return inputs + length * torch.rand_like(inputs[:, :1]) * normalize(slopes.float()).to(inputs)


@torch.no_grad()
def _labelled_rows(classifier: nn.Module, data: Any, labels: Any, name: str) -> Rows:
    check_row_order(data, "labels")
    table = as_table(data, name)
    like = next(classifier.parameters())
    rows = Rows(table, math.prod(table.shape[1:]), name, units=None)
    try:
        classes = classifier(rows.take(rows.spread(1)).to(like)).shape[1]
    except RuntimeError as error:
        raise ValueError(
            f"{name} has rows of {rows.columns} values, which do not fit the classifier: {error}"
        ) from None
    rows.labels = as_labels(labels, len(rows), classes)
    rows.move_to(like.device)
    return rows


@torch.no_grad()
def _error(classifier: nn.Module, rows: Rows) -> float:
    assert rows.labels is not None
    like = next(classifier.parameters())
    guesses = torch.cat([classifier(rows.take(picks).to(like)).argmax(1) for picks in rows.chunks(len(rows))])
    return int(guesses.to(rows.table.device).ne(rows.labels).sum()) / len(rows)
