"""An optimizer that holds an average, and the ways to get at it: swapped into the model, or copied out."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from ..._warn import warn
from .._base import StateDict
from .._isolation import read_modes, restored_buffers, restored_modes, set_modes
from .._pytorch import BatchNorm
from .batch_norm import (
    Forward,
    Statistics,
    batch_norms,
    belong_to_batch_norm,
    read_statistics,
    refresh_statistics,
    write_statistics,
)
from .copies import copy_into, frozen_copy
from .layers import is_layer, reshard
from .swapping import Swapper


class Averager(Swapper):
    """What users call. Scoring or saving the average changes neither training nor a frozen weight."""

    _iterate_statistics: Statistics | None  # BatchNorm's, while the model holds those of the average.
    _has_checked_batch_norm: bool

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        return super()._initial_attributes() | {"_iterate_statistics": None, "_has_checked_batch_norm": False}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of `state_dict`. Unlike PyTorch's own, this keeps the dtype of every tensor."""
        super().load_state_dict(state_dict)
        self._iterate_statistics = None

    def eval(
        self, model: nn.Module | None = None, batches: Iterable[Any] | None = None, *, forward: Forward | None = None
    ) -> None:
        """Put the average into the parameters, until `train`. A second call swaps nothing.

        Args:
            model: Needed with `batches`. Without it, the first call searches for any layers that must know of a swap.
            batches: Training batches on which BatchNorm's statistics are measured for the average; `train` brings the
                old ones back. Each is moved to the model's device. It may be an input, a dict of keyword arguments,
                or a tuple that starts with the arguments that the model requires, singly or as a tuple or dict.
            forward: For any other form of batch, a function of the model and a batch that runs the model.
        """
        if batches is not None and model is None:
            raise ValueError("batches needs the model whose statistics they refresh; pass the model first")
        if isinstance(model, nn.Module):
            self._check_model(model)
        if not self._is_swapped():
            if batches is None:
                self._warn_of_batch_norm(model)
            self._swap_in(model)
        if model is not None and batches is not None:
            self._refresh(model, batches, forward)

    def train(self, model: nn.Module | None = None) -> None:
        """Put the iterate back into the parameters. A second call does nothing.

        Weights that were loaded or edited since `eval` are kept, with a warning, and their average starts again.

        Args:
            model: As in `eval`.
        """
        self._swap_back(model)

    @contextmanager
    def averaged(
        self, model: nn.Module | None = None, batches: Iterable[Any] | None = None, *, forward: Forward | None = None
    ) -> Iterator[None]:
        """Within this block the parameters hold their average.

        Args:
            model: If given, its buffers, such as BatchNorm's statistics, come back afterwards as they were.
            batches: Training batches on which BatchNorm's statistics are first measured for the average, as in `eval`.
            forward: As in `eval`.
        """
        with ExitStack() as stack:
            was_swapped = self._is_swapped()
            stack.callback(setattr, self, "_iterate_statistics", self._iterate_statistics)
            if model is not None:
                # A buffer in which a layer merges or caches follows that layer's mode.
                layers = [each for each in model.modules() if is_layer(each) and not isinstance(each, BatchNorm)]
                stack.enter_context(restored_buffers(model, set(layers)))
            if not was_swapped:
                stack.callback(self._swap_back, model)
            self.eval(model, batches, forward=forward)
            if not was_swapped:
                self._keeps_new_weights = False
            yield

    def averaged_state_dict(
        self, model: nn.Module, batches: Iterable[Any] | None = None, *, forward: Forward | None = None
    ) -> dict[str, Any]:
        """Return a copy of the model's `state_dict` with the averaged weights, which later steps leave alone.

        Args:
            model: The model that is being trained. It is left as it was.
            batches: Training batches on which BatchNorm's statistics are measured for the average, as in `eval`.
            forward: As in `eval`.
        """
        self._check_can_copy(model)
        with self.averaged(model, batches, forward=forward):
            reshard(model.modules())
            return deepcopy(model.state_dict())

    @torch.no_grad()
    def averaged_module(
        self,
        model: nn.Module,
        batches: Iterable[Any] | None = None,
        *,
        forward: Forward | None = None,
        out: nn.Module | None = None,
    ) -> nn.Module:
        """Return a copy of the model with the averaged weights, frozen and in eval mode, as a teacher or for export.

        The model is not written to, so this may be called between its forward and backward passes.

        Args:
            model: The model that is being trained.
            batches: Training batches on which BatchNorm's statistics are measured for the copy, as in `eval`.
                Without them it has the model's.
            forward: As in `eval`.
            out: An earlier result, on any device, to update in place of making a new copy.
        """
        self._check_can_copy(model)
        is_swapped = self._is_swapped()
        if batches is None and not is_swapped:
            self._warn_of_batch_norm(model)
        out = frozen_copy(model) if out is None else out
        if is_swapped or self._masters() is None:
            copy_into(out, model, () if is_swapped else self._averages())
        else:  # Only DeepSpeed can put its masters together.
            with self.averaged(model):
                copy_into(out, model, ())
        if batches is not None:
            with restored_modes(out):
                set_modes(dict(zip(out.modules(), read_modes(model).values(), strict=True)))
                refresh_statistics(out, batches, forward)
        return out

    def _check_can_copy(self, model: nn.Module) -> None:
        self._check_model(model)
        masters = self._masters()
        if masters is not None and masters.stage == 3:
            raise ValueError(
                "under ZeRO stage 3 no process holds the model, so it cannot be copied; "
                "call the engine's save_16bit_model or save_checkpoint inside `with optimizer.averaged(engine):`"
            )

    def _warn_of_batch_norm(self, model: nn.Module | None) -> None:
        if self._has_checked_batch_norm or not self._entries():
            return
        self._has_checked_batch_norm = True
        if batch_norms(model) if isinstance(model, nn.Module) else belong_to_batch_norm(self._model_parameters()):
            warn(
                "BatchNorm's statistics are those of the iterate, which can cost much of the average's gain; "
                "pass the model and some training batches, as in optimizer.eval(model, batches)"
            )

    def _refresh(self, model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> None:
        before = read_statistics(batch_norms(model))
        refresh_statistics(model, batches, forward)
        self._iterate_statistics = before | (self._iterate_statistics or {})

    def _swap_back(self, model: nn.Module | None) -> None:
        if self._iterate_statistics:
            write_statistics(self._iterate_statistics)
            self._iterate_statistics = None
        super()._swap_back(model)
