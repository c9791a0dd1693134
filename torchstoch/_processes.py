"""The processes that share one job under `torchrun`. For a lone process, communication does nothing."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

IMPORTER_PID = os.getpid()
"""The process that imported the library. Any other that sees this value is a fork of it."""


def is_shared() -> bool:
    """Say whether there is a default process group, or `torchrun` has asked for one."""
    return dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1)


@dataclass(frozen=True)
class ProcessGroup:
    """`weight` is this process's weight in an average, and `device` the one that it communicates from."""

    rank: int = 0
    size: int = 1
    weight: float = 1.0
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        """The default process group, which is started here if `torchrun` has asked for one."""
        if not is_shared():
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)  # NCCL sends Python objects from the current device.
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            if device.type != "cuda":  # After an error, NCCL's would wait for peers that are waiting for this process.
                atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        return cls(dist.get_rank(), dist.get_world_size(), 1 / dist.get_world_size(), device)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def weighted_by(self, rows: float) -> "ProcessGroup":
        return replace(self, weight=rows / sum(self.gather(rows)))

    def portion(self, count: int) -> int:
        """This process's part of `count`, rounded up so that all parts are equal."""
        return -(-count // self.size)

    def add(self, *tensors: Tensor, weight: float = 1.0) -> None:
        """Replace each tensor with its weighted sum over the processes, in one message."""
        if self.size > 1:
            joined = torch.cat([tensor.reshape(-1).to(self.device) for tensor in tensors]).mul_(weight)
            dist.all_reduce(joined)
            for tensor, piece in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(piece.view(tensor.shape))

    def average(self, *tensors: Tensor) -> None:
        self.add(*tensors, weight=self.weight)

    def mean(self, value: float) -> float:
        self.average(tensor := torch.tensor([value], dtype=torch.float64, device="cpu"))
        return tensor.item()

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """What `work` returns on rank 0, which alone runs it. If it fails, all fail with its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = work()
            except Exception as error:  # Not every exception can be pickled.
                kind = next((each for each in (ValueError, OSError) if isinstance(error, each)), RuntimeError)
                dist.broadcast_object_list([None, kind(str(error))], 0)
                raise
        dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
