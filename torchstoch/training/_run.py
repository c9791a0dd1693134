"""What every kind of training does around its stages: the history, the callback and the checkpoint.

Seeds are derived from the seed and the position in the run, so the checkpoint needs no generator state
and a resumed run repeats an unbroken one exactly.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from ..nn._belief_net import JOINT, BeliefNet, layer_stage
from ._checkpoint import Checkpoint

Record = dict[str, Any]
Callback = Callable[[Record], Mapping[str, float] | None]
MakeOptimizer = Callable[[list[Tensor]], Optimizer]
Saved = dict[str, Any] | None


@dataclass
class Run(ABC):
    """One call of `fit`. A subclass is a plan of training, which models name in their `_plan`.

    Attributes:
        settings_type: A dataclass with at least `epochs` for each layer and `joint_epochs`. Its class method `choose`
            makes it from those arguments of `fit` that the plan takes.
        unsupported: The arguments of `fit` that the plan has no use for, and `reason` says why.
    """

    settings_type: ClassVar[Any]
    unsupported: ClassVar[tuple[str, ...]] = ()
    reason: ClassVar[str] = ""

    model: BeliefNet
    rows: Rows
    validation: Rows | None
    settings: Any
    backend: Backend
    make_optimizer: MakeOptimizer | None
    checkpoint: Checkpoint | None
    callback: Callback | None
    progress: bool
    left_out: Collection[str]  # The arguments of `fit` that have their defaults.
    history: list[Record] = field(default_factory=list)
    is_stopped: bool = False  # By the callback.

    def choose_settings(self) -> Any:
        """Return the settings for a new run, after trying out any that were left out and depend on the data."""
        return self.settings

    @abstractmethod
    def _train_stage(self, name: str, saved: Saved) -> None:
        """Train one stage, from its start or from what `_save` wrote."""

    @property
    def stages(self) -> list[str]:
        layers = len(self.model.sizes) - 1 if self.settings.epochs else 0
        return [layer_stage(index) for index in range(layers)] + ([JOINT] if self.settings.joint_epochs else [])

    def train(self) -> list[Record]:
        """Run every stage, or what the checkpoint has left of them."""
        names = self.stages
        self.started = time.perf_counter()
        saved = None if self.checkpoint is None else self.checkpoint.saved
        if saved is not None:
            self.history = saved["history"]
            names = names[names.index(saved["stage"]) :]
            self.started -= saved["seconds"]
        try:
            for name in names:
                self._train_stage(name, saved if name == names[0] else None)
                if self.is_stopped:
                    break
        except BaseException:
            if self.checkpoint is not None:
                self.checkpoint.rewind(self.model)
            raise
        return self.history

    def _add_to_history(self, record: Record) -> None:
        def complete() -> tuple[Record, bool]:
            timed = record | {"seconds": time.perf_counter() - self.started}
            try:
                extra = None if self.callback is None else self.callback(dict(timed))
            except StopIteration:
                return timed, True
            added = {str(key): float(value) for key, value in extra.items()} if isinstance(extra, Mapping) else {}
            return timed | added, False

        record, self.is_stopped = self.backend.processes.from_leader(complete)
        self.history.append(record)

    def _is_save_due(self, is_last: bool) -> bool:
        return self.checkpoint is not None and (is_last or self.is_stopped or self.checkpoint.is_due())

    def _save(self, name: str, done: int, state: dict[str, Any]) -> None:
        assert self.checkpoint is not None
        position = {"stage": name, "steps": done, "seconds": time.perf_counter() - self.started}
        self.checkpoint.write(self.model, position | {"history": self.history, "state": state})
