"""Showing the average to a trainer, and hiding it again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._checks import check_count
from .._averaging.averager import Averager
from .._averaging.batch_norm import Forward, batch_norms
from .._averaging.post_hoc import PostHocAveraging
from .._isolation import fixed_random_state, restored_modes
from .._pytorch import BatchNorm
from .loaders import is_indexed, take_batches

Batches = int | Iterable[Any]


def check_batches(name: str, batches: Batches) -> int | list[Any]:
    """Return a number of batches, or the batches themselves in a form that can be read many times."""
    if not isinstance(batches, Iterable):
        return check_count(name, batches)
    if not (listed := list(batches)):
        raise ValueError(f"{name} is empty; pass some batches, or how many to take from the trainer's loader")
    return listed


def find_averagers(optimizers: Iterable[Any]) -> list[Averager]:
    """Return the outermost optimizer with an average inside each of a trainer's own wrappers."""
    found = []
    for optimizer in optimizers:
        while optimizer is not None and not isinstance(optimizer, Averager):
            optimizer = getattr(optimizer, "optimizer", None)
        if optimizer is not None:
            found.append(optimizer)
    if not found:
        raise ValueError(
            "AveragingCallback found no optimizer that holds an average; give the trainer one, "
            "such as PostHocAveraging(torch.optim.AdamW(model.parameters())) or AutoSGD(model.parameters())"
        )
    return found


@dataclass
class Validation:
    """How to score an average: the mean of `loss(model, batch)` over `batches`, or that many from `loader()`."""

    loss: Callable[[Any, Any], Tensor]
    batches: int | list[Any]
    loader: Callable[[], Any]


@dataclass
class Showing:
    """One training run's averages. What `show` puts into the model depends only on the state that a checkpoint holds.

    Attributes:
        model: The model, without any wrapper for data parallelism.
        optimizers: From `find_averagers`.
        batches: The batches for BatchNorm's statistics, or how many to take from `loader()`.
        loader: Returns the training loader.
        forward: Runs the model on one batch as the loader gives it.
        validation: If given, each `PostHocAveraging` chooses its length by it.
    """

    model: nn.Module
    optimizers: list[Averager]
    batches: int | list[Any]
    loader: Callable[[], Any]
    forward: Forward
    validation: Validation | None

    def __post_init__(self) -> None:
        for optimizer in self.optimizers:
            optimizer._check_model(self.model)
        self._post_hoc = [each for each in self.optimizers if isinstance(each, PostHocAveraging)]
        if self.validation and not self._post_hoc:
            raise ValueError("only PostHocAveraging can choose a length; wrap the optimizer in it, or drop the choice")
        self._layers = [module for module in self.model.modules() if isinstance(module, BatchNorm)]
        self._frozen: list[BatchNorm] = []
        self._chosen_at: int | None = None
        self._was_shown = False
        self._holds_checkpoint = self.is_swapped  # Such an average comes with its length and statistics.

    def check_loader(self) -> None:
        """Refuse at the start what would otherwise fail at the first evaluation."""
        if self.needs_refresh and isinstance(self.batches, int) and not is_indexed(self.loader()):
            raise ValueError(
                "the model has BatchNorm, whose statistics are measured on training batches, but taking some from "
                "this kind of loader could change what is trained on; pass a list of batches as batches="
            )

    @property
    def needs_refresh(self) -> bool:
        return any(layer.track_running_stats and layer not in self._frozen for layer in self._layers)

    @property
    def is_swapped(self) -> bool:
        """Whether the model holds the averages. A trainer or a user's hook may also have called `eval` or `train`."""
        return all(optimizer._is_swapped() or not optimizer._entries() for optimizer in self.optimizers)

    @property
    def is_shown(self) -> bool:
        return self._was_shown and self.is_swapped

    @property
    def length(self) -> float:
        return self._post_hoc[0].length

    def note_frozen_layers(self) -> None:
        """Call this after a training step. Trainers hide the modes by setting all to eval before they evaluate."""
        self._frozen = [layer for layer in self._layers if not layer.training]

    def show(self, step: int) -> None:
        """Put the averages after `step` steps into the model. Every process must call this."""
        if self.is_shown:
            return
        if step and not (self._holds_checkpoint and self.is_swapped):
            self.hide()  # Another's swap has no fresh length or statistics, and may be on this process alone.
            with fixed_random_state(self.model), self._training_modes():
                self._swap_in(step)
        self._was_shown = True

    def prepare_to_save(self) -> None:
        """Call this after an evaluation, in which layers may have merged their adapters into frozen weights."""
        for optimizer in reversed(self.optimizers):
            optimizer._unmerge_layers()

    def hide(self) -> None:
        for optimizer in reversed(self.optimizers):
            if optimizer._is_swapped():
                optimizer.train(self.model)
        self._was_shown = False
        self._holds_checkpoint = False

    def _swap_in(self, step: int) -> None:
        batches = _taken(self.batches, self.loader) if self.needs_refresh else None
        if self.validation and step != self._chosen_at:
            self._choose_lengths(self.validation, batches)
            self._chosen_at = step
        for optimizer in self.optimizers:
            optimizer._swap_in(self.model)
        if batches is not None:
            self.optimizers[-1].eval(self.model, batches, forward=self.forward)
            for layer in batch_norms(self.model):  # Each process has seen its own batches.
                for name in ("running_mean", "running_var"):
                    _average_over_processes(layer.get_buffer(name))

    def _choose_lengths(self, validation: Validation, training_batches: list[Any] | None) -> None:
        batches = _taken(validation.batches, validation.loader)
        if not batches:
            raise ValueError("there are no validation batches to choose a length on; pass some as validation_batches=")

        def score() -> Tensor:
            with restored_modes(self.model):
                self.model.eval()
                losses = [validation.loss(self.model, batch).float().mean() for batch in batches]
            return _average_over_processes(torch.stack(losses).mean())

        for optimizer in self._post_hoc:
            optimizer.choose_length(score, self.model, training_batches, forward=self.forward, progress=False)

    @contextmanager
    def _training_modes(self) -> Iterator[None]:
        with restored_modes(self.model):
            self.model.train()
            for layer in self._frozen:
                layer.eval()
            yield


def _taken(batches: int | list[Any], loader: Callable[[], Any]) -> list[Any]:
    return take_batches(loader(), batches) if isinstance(batches, int) else batches


def _average_over_processes(tensor: Tensor) -> Tensor:
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor
