"""What every kind of training does around its stages: the history, the callback and the checkpoint.

Random streams are derived from the seed and the position in the run, so the checkpoint needs no generator state
and a resumed run repeats an unbroken one exactly.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from ..nn._belief_net import BeliefNet
from ._checkpoint import Checkpoint

Record = dict[str, Any]
Callback = Callable[[Record], Mapping[str, float] | None]
Saved = dict[str, Any] | None


@dataclass
class Run(ABC):
    """`settings` is a dataclass with at least `epochs` for each layer and `joint_epochs`."""

    model: BeliefNet
    rows: Rows
    validation: Rows | None
    settings: Any
    backend: Backend
    checkpoint: Checkpoint | None
    callback: Callback | None
    progress: bool
    history: list[Record] = field(default_factory=list)

    @abstractmethod
    def _train_stage(self, name: str, layer: int | None, saved: Saved) -> None:
        """Train one layer or with None all, from the start or from what `_save` wrote."""

    def train(self) -> list[Record]:
        """Run every stage, or what the checkpoint has left of them."""
        layers = range(len(self.model.sizes) - 1 if self.settings.epochs else 0)
        plan: dict[str, int | None] = {f"layer {layer + 1}": layer for layer in layers}
        plan |= {"joint": None} if self.settings.joint_epochs else {}
        self.started = time.perf_counter()
        names = list(plan)
        saved = None
        if self.checkpoint is not None:
            self.checkpoint.begin(self.model, asdict(self.settings))
            if (saved := self.checkpoint.saved) is not None:
                self.history = saved["history"]
                names = names[names.index(saved["stage"]) :]
                self.started -= saved["seconds"]
        try:
            for name in names:
                self._train_stage(name, plan[name], saved if name == names[0] else None)
        except BaseException:
            if self.checkpoint is not None:
                self.checkpoint.rewind(self.model)
            raise
        return self.history

    def _add_to_history(self, record: Record) -> None:
        def complete() -> Record:
            timed = record | {"seconds": time.perf_counter() - self.started}
            extra = None if self.callback is None else self.callback(dict(timed))
            return timed | (
                {str(key): float(value) for key, value in extra.items()} if isinstance(extra, Mapping) else {}
            )

        self.history.append(self.backend.processes.from_leader(complete))

    def _is_save_due(self, is_last: bool) -> bool:
        return self.checkpoint is not None and (is_last or self.checkpoint.is_due())

    def _save(self, name: str, done: int, state: dict[str, Any]) -> None:
        assert self.checkpoint is not None
        position = {"stage": name, "steps": done, "seconds": time.perf_counter() - self.started}
        self.checkpoint.write(self.model, position | {"history": self.history, "state": state})
