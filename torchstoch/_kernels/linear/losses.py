"""The losses of linear models in plain PyTorch, and the numbers by which the compiled loops know them."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

SQUARED, HINGE, LOGISTIC = range(3)


def differentiate(loss: int, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each example's loss, of shape (examples,), and its derivatives in the scores, in their shape.

    For a classifier, `targets` has one column, which holds the number of the class.
    """
    if loss == SQUARED:
        return (scores - targets).square().sum(1) / 2, scores - targets
    is_binary = scores.shape[1] == 1
    members = targets if is_binary else one_hot(targets[:, 0].long(), scores.shape[1]).to(scores.dtype)
    signs = 2 * members - 1
    if loss == HINGE:
        shortfalls = 1 - signs * scores
        return shortfalls.relu().sum(1), -signs * (shortfalls > 0)
    if is_binary:
        return -logsigmoid(signs * scores)[:, 0], scores.sigmoid() - members
    return -(torch.log_softmax(scores, 1) * members).sum(1), scores.softmax(1) - members
