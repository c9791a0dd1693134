"""An optimizer that holds an average, and the ways to get at it: swapped into the model, or copied out."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..._warn import warn
from .._base import BaseOptimizer, Entry, StateDict
from .._isolation import restored_buffers, restored_modes
from .._tensors import checksum
from .batch_norm import (
    Forward,
    Statistics,
    batch_norms,
    belong_to_batch_norm,
    read_statistics,
    refresh_statistics,
    write_statistics,
)

_swapped_in: "WeakSet[Averager]" = WeakSet()


class Averager(BaseOptimizer):
    """Subclasses say how one parameter is swapped, and this class when.

    Each entry holds `swapped`, which is 0 while the parameter holds the iterate. Otherwise it is 1, or more if other
    optimizers had swapped their averages in before, and the entry has a `checksum` of what the parameter was given.
    """

    _iterate_statistics: Statistics | None = None  # BatchNorm's, while the model holds those of the average.
    _keeps_new_weights = False  # Whether weights that replace the swapped-in average become the iterate.
    _has_checked_batch_norm = False

    def _entries(self) -> Mapping[Tensor, Entry]:
        """Return the entry of each parameter that has an average."""
        raise NotImplementedError

    def _averages(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Return each of those parameters with its average, while they hold the iterate. Do not write to them."""
        raise NotImplementedError

    def _set_iterate_aside(self, parameter: Tensor, entry: Entry) -> None:
        """Keep the parameter's value, which is about to be replaced by the average."""
        raise NotImplementedError

    def _take_iterate_back(self, parameter: Tensor, entry: Entry) -> Tensor:
        """Undo `_set_iterate_aside`, and return the iterate."""
        raise NotImplementedError

    def _restart_average(self, parameter: Tensor, entry: Entry) -> None:
        raise NotImplementedError

    def _swap_level(self) -> int:
        return next((entry["swapped"] for entry in self._entries().values()), 0)

    def _check_not_swapped(self) -> None:
        if self._swap_level():
            raise RuntimeError("the parameters hold their average, so no step can be taken; call optimizer.train()")

    def _rivals(self) -> list["Averager"]:
        """Return the other optimizers whose averages are swapped into some of the same parameters."""
        others = [other for other in _swapped_in if other is not self and other._swap_level()]
        return [other for other in others if not other._entries().keys().isdisjoint(self._entries())]

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of `state_dict`. Unlike PyTorch's own, this keeps the dtype of every tensor."""
        super().load_state_dict(state_dict)
        self._iterate_statistics = None
        self._keeps_new_weights = False
        _swapped_in.add(self)

    def eval(
        self, model: nn.Module | None = None, batches: Iterable[Any] | None = None, *, forward: Forward | None = None
    ) -> None:
        """Put the average into the parameters, until `train`. A second call swaps nothing.

        Args:
            model: Needed with `batches`. Under FSDP2 give it here and to `train`, so that it drops gathered weights.
            batches: Training batches on which BatchNorm's statistics are measured for the average; `train` brings the
                old ones back. Each is moved to the model's device. It may be an input, a dict of keyword arguments,
                or a tuple that starts with the arguments that the model requires, singly or as a tuple or dict.
            forward: For any other form of batch, a function of the model and a batch that runs the model.
        """
        if batches is not None and model is None:
            raise ValueError("batches needs the model whose statistics they refresh; pass the model first")
        if not self._swap_level():
            if batches is None:
                self._warn_of_batch_norm(model)
            self._swap_in(model)
        if model is not None and batches is not None:
            self._refresh(model, batches, forward)

    def train(self, model: nn.Module | None = None) -> None:
        """Put the iterate back into the parameters. A second call does nothing.

        Weights that were loaded or edited since `eval` are kept, with a warning, and their average starts again.

        Args:
            model: Under FSDP2, the model, so that it drops its gathered weights.
        """
        self._swap_back(model)

    @contextmanager
    def averaged(
        self, model: nn.Module | None = None, batches: Iterable[Any] | None = None, *, forward: Forward | None = None
    ) -> Iterator[None]:
        """Within this block the parameters hold their average.

        Args:
            model: If given, its buffers, such as BatchNorm's statistics, come back afterwards as they were.
                Give a model under FSDP2 too, whose gathered copy of the weights must be dropped.
            batches: Training batches on which BatchNorm's statistics are first measured for the average, as in `eval`.
            forward: As in `eval`.
        """
        with ExitStack() as stack:
            was_swapped = self._swap_level()
            stack.callback(setattr, self, "_iterate_statistics", self._iterate_statistics)
            if model is not None:
                stack.enter_context(restored_buffers(model))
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
        self._check_model(model)
        with self.averaged(model, batches, forward=forward):
            _reshard(model)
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
        self._check_model(model)
        if batches is None and not self._swap_level():
            self._warn_of_batch_norm(model)
        if out is None:
            out = deepcopy(model).requires_grad_(False).eval()
        sources = dict(model.named_parameters()) | dict(model.named_buffers())
        targets = dict(out.named_parameters()) | dict(out.named_buffers())
        if {name: each.shape for name, each in sources.items()} != {name: each.shape for name, each in targets.items()}:
            raise ValueError("out has other parameters or buffers than model; pass an earlier result for this model")
        pending = {source: targets[name] for name, source in sources.items()}
        for parameter, average in () if self._swap_level() else self._averages():
            if parameter in pending:
                pending.pop(parameter).copy_(average)
        for source, target in pending.items():
            target.copy_(source)
        if batches is not None:
            with restored_modes(out):
                for module, original in zip(out.modules(), model.modules(), strict=True):
                    module.training = original.training
                refresh_statistics(out, batches, forward)
        return out

    def _check_model(self, model: nn.Module) -> None:
        _reshard(model)
        if set(model.parameters()).isdisjoint(self._parameters()):
            raise ValueError("model has none of this optimizer's parameters; pass the model that is being trained")

    def _warn_of_batch_norm(self, model: nn.Module | None) -> None:
        if self._has_checked_batch_norm or not self._entries():
            return
        self._has_checked_batch_norm = True
        if batch_norms(model) if isinstance(model, nn.Module) else belong_to_batch_norm(list(self._parameters())):
            warn(
                "BatchNorm's statistics are those of the iterate, which can cost much of the average's gain; "
                "pass the model and some training batches, as in optimizer.eval(model, batches)"
            )

    def _refresh(self, model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> None:
        before = read_statistics(batch_norms(model))
        refresh_statistics(model, batches, forward)
        self._iterate_statistics = before | (self._iterate_statistics or {})

    @torch.no_grad()
    def _swap_in(self, model: nn.Module | None) -> None:
        _reshard(model)
        level = 1 + max((other._swap_level() for other in self._rivals()), default=0)
        entries = self._entries()
        for parameter, average in self._averages():
            entry = entries[parameter]
            self._set_iterate_aside(parameter, entry)
            parameter.copy_(average)
            entry["swapped"] = level
            entry["checksum"] = checksum(parameter)
        self._keeps_new_weights = True
        _swapped_in.add(self)
        torch.clear_autocast_cache()

    @torch.no_grad()
    def _swap_back(self, model: nn.Module | None) -> None:
        _reshard(model)
        if self._iterate_statistics:
            write_statistics(self._iterate_statistics)
            self._iterate_statistics = None
        level = self._swap_level()
        if not level:
            return
        for other in self._rivals():
            if other._swap_level() > level:  # It has set this average aside, and would later put it back.
                other._swap_back(None)
        changed = 0
        for parameter, entry in self._entries().items():
            is_changed = "checksum" in entry and entry.pop("checksum") != checksum(parameter)
            changed += is_changed
            iterate = self._take_iterate_back(parameter, entry)
            entry["swapped"] = 0
            if is_changed and self._keeps_new_weights:
                self._restart_average(parameter, entry)
            else:
                parameter.copy_(iterate)
        torch.clear_autocast_cache()
        if changed:
            outcome = "training goes on from them" if self._keeps_new_weights else "the iterate has replaced them"
            warn(
                f"{changed} parameters were changed while their average was swapped in, and {outcome}; "
                "load or edit weights after optimizer.train(), outside averaged()"
            )


def _reshard(model: nn.Module | None) -> None:
    for module in model.modules() if isinstance(model, nn.Module) else []:
        if callable(reshard := getattr(module, "reshard", None)):
            reshard()
