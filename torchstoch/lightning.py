"""Averaging under Lightning's `Trainer`. It needs the extra: `pip install torchstoch[lightning]`."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader

from ._warn import warn
from .optim._averaging.batch_norm import call_on_batch
from .optim._isolation import restored_attributes
from .optim._trainers.forward_check import ForwardCheck
from .optim._trainers.showing import Showing, Validation, check_batches, find_averagers

__all__ = ["AveragingCallback"]


class AveragingCallback(Callback):
    """Makes validation, every checkpoint and the final model use the optimizer's average.

    `configure_optimizers` must return an averaging wrapper or `AutoSGD`. Training goes on from the iterate, which
    checkpoints hold in the optimizer's state, so resuming is exact.

    Args:
        batches: If the model has BatchNorm, its statistics are measured for the average on this many batches of the
            training loader. With an iterable dataset or several loaders, give the batches themselves.
        forward: A function of the module and a batch that runs the module for that purpose. By default the module is
            called on the inputs of the batch, as in `PolyakAveraging.eval`, with a warning if `training_step` differs.
            A module with no `forward` runs its `training_step`, which then logs nothing.
        choose_length: A function of the module and a validation batch that returns the loss. With it, a
            `PostHocAveraging` picks its best length before each validation and checkpoint, and logs it as
            "average_length".
        validation_batches: How many batches of the first validation loader each length is scored on, or the batches.
    """

    def __init__(
        self,
        *,
        batches: int | Iterable[Any] = 32,
        forward: Callable[[Any, Any], Any] | None = None,
        choose_length: Callable[[Any, Any], Tensor] | None = None,
        validation_batches: int | Iterable[Any] = 32,
    ) -> None:
        if choose_length is not None and not callable(choose_length):
            raise ValueError(f"choose_length must be a function of the module and a batch, got {choose_length!r}")
        self._batches = check_batches("batches", batches)
        self._validation_batches = check_batches("validation_batches", validation_batches)
        self._forward = forward
        self._loss = choose_length
        self._showing: Showing | None = None  # It exists while `fit` is training.
        self._needs_check = False
        self._check: ForwardCheck | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validation = None
        if self._loss is not None:
            if isinstance(self._validation_batches, int) and _validation_loader(trainer) is None:
                raise ValueError("choose_length needs validation data; give fit a loader, or pass validation_batches=")
            loss = partial(_run_on_batch, trainer, self._loss)
            validation = Validation(loss, self._validation_batches, partial(_validation_loader, trainer))
        has_forward = is_overridden("forward", pl_module)
        forward = partial(_run_on_batch, trainer, self._forward or (call_on_batch if has_forward else _training_step))
        optimizers = find_averagers(trainer.optimizers)
        showing = Showing(pl_module, optimizers, self._batches, lambda: trainer.train_dataloader, forward, validation)
        showing.note_frozen_layers()
        showing.check_loader()
        needs_default = showing.needs_refresh and self._forward is None
        if needs_default and not has_forward and not pl_module.automatic_optimization:
            raise ValueError(
                "the module has BatchNorm but no forward, and its training_step would step the optimizer, so its "
                "statistics cannot be measured; pass forward=lambda module, batch: ... to AveragingCallback"
            )
        self._showing = showing
        self._needs_check = needs_default and has_forward and isinstance(self._batches, int)
        # Lightning has no hook before it reads the weights for a checkpoint, and none at all if it saves only them.
        vars(trainer)["save_checkpoint"] = partial(self._save_average, trainer, showing, trainer.save_checkpoint)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that resumes may first repeat a validation, so the weights of its checkpoint stay in until a batch.
        if self._showing is not None and self._showing.is_shown:
            self._showing.hide()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._showing is not None:
            self._showing.hide()
        if self._needs_check and batch is not None:
            self._needs_check = False
            with trainer.precision_plugin.forward_context():
                self._check = ForwardCheck(pl_module, partial(call_on_batch, pl_module, batch))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._showing is not None:
            self._showing.note_frozen_layers()
        if self._check is not None and (layers := self._check.differing_layers()):
            warn(
                f"training_step feeds the BatchNorm layer '{layers[0]}' otherwise than the module's forward does, "
                "so the average will get wrong statistics; pass AveragingCallback a forward=lambda module, batch: ... "
                "that runs the module as training_step does"
            )
        self._check = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # It stays in past the end of validation, where other callbacks save what was scored.
        if self._showing is not None:
            self._showing.show(trainer.global_step)
            for logger in trainer.loggers if self._loss is not None else []:
                logger.log_metrics({"average_length": self._showing.length}, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._showing is not None:
            self._showing.show(trainer.global_step)
        self._finish(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # After any other error the model may be unfit to run, and other processes may never join in.
        if self._showing is not None and isinstance(exception, KeyboardInterrupt) and trainer.world_size == 1:
            self._showing.show(trainer.global_step)
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        self._showing = None
        self._check = None
        vars(trainer).pop("save_checkpoint", None)

    @staticmethod
    def _save_average(trainer: Trainer, showing: Showing, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        was_shown = showing.is_shown
        showing.show(trainer.global_step)
        showing.prepare_to_save()
        try:
            save(*args, **kwargs)
        finally:
            if not was_shown:
                showing.hide()


def _validation_loader(trainer: Trainer) -> Any:
    if trainer.val_dataloaders is None:  # Lightning builds the loaders only once an epoch with validation comes.
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
    loaders = trainer.val_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
    return loaders[0] if isinstance(loaders, list | tuple) and isinstance(loaders[0], DataLoader) else loaders


def _training_step(module: LightningModule, batch: Any) -> None:
    """Run it for BatchNorm's sake alone, so that it leaves no trace in the logs, the metrics or the module."""
    with restored_attributes(module):
        vars(module).update(dict.fromkeys(("log", "log_dict"), lambda *_, **__: None))
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        module.training_step(batch, *[0] * takes_index)


def _run_on_batch(trainer: Trainer, function: Callable[[Any, Any], Any], module: Any, batch: Any) -> Any:
    """Call `function` on a batch that has gone the way of the trainer's own, and in the trainer's precision."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch))
    with trainer.precision_plugin.forward_context():
        return function(module, batch)
