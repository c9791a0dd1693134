"""An estimate of log Z that a model keeps for as long as its weights stay the same."""

import zlib

import torch

from ..nn._belief_net import BeliefNet
from ._estimate import Estimate
from ._request import Request


def _checksum(model: BeliefNet) -> int:
    checksum = 0
    for tensor in model.state_dict().values():
        checksum = zlib.crc32(tensor.to("cpu", torch.float64).contiguous().numpy().data, checksum)
    return checksum


def keep_log_partition(model: BeliefNet, estimate: Estimate) -> None:
    figures = {"value": float(estimate.value), "stderr": float(estimate.stderr), "method": estimate.method}
    model._kept_log_partition = figures | {"checksum": _checksum(model)}


def kept_log_partition(model: BeliefNet, request: Request) -> Estimate | None:
    kept = model._kept_log_partition
    is_left_open = request.method == "auto" and request.chains is None and request.steps is None
    if kept is None or not is_left_open or kept["checksum"] != _checksum(model):
        return None
    return Estimate(kept["value"], kept["stderr"], kept["method"])
