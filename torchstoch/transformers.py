"""Averaging under the `Trainer` of Transformers. It needs the extra: `pip install torchstoch[transformers]`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .optim._averaging.batch_norm import call_on_batch
from .optim._trainers.showing import Showing, Validation, check_batches, find_averagers, has_other_processes

__all__ = ["AveragingCallback"]


class AveragingCallback(TrainerCallback):
    """Makes evaluation, every checkpoint, the best model and the final model use the optimizer's average.

    The trainer must be given an averaging wrapper or `AutoSGD`, as `optimizers=(optimizer, None)`. Training goes on
    from the iterate, which checkpoints hold in the optimizer's state, so resuming is exact.

    Args:
        batches: If the model has BatchNorm, its statistics are measured for the average on this many batches of the
            training set. With an iterable dataset, give the collated batches themselves.
        forward: A function of the model and a batch that runs the model for that purpose; by default `model(**batch)`.
        choose_length: The trainer itself, to which the callback is then added by `add_callback`. With it, a
            `PostHocAveraging` picks the length with the lowest evaluation loss before each evaluation and checkpoint.
        validation_batches: How many batches of the evaluation set each length is scored on, or the batches.
    """

    def __init__(
        self,
        *,
        batches: int | Iterable[Any] = 32,
        forward: Callable[[Any, Any], Any] | None = None,
        choose_length: Trainer | None = None,
        validation_batches: int | Iterable[Any] = 32,
    ) -> None:
        self._batches = check_batches("batches", batches)
        self._forward = forward or call_on_batch
        self._validation = None
        if choose_length is not None:
            self._validation = _validation_by(choose_length, check_batches("validation_batches", validation_batches))
        self._showing: Showing
        self._hook: Any = None
        self._is_between_steps = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        optimizers = find_averagers([run["optimizer"]])
        loader = run["train_dataloader"]
        self._showing = Showing(
            run["model"], optimizers, self._batches, lambda: loader, self._forward, self._validation
        )
        self._showing.check_loader()
        self._remove_hook()  # A run that raised has left its own.
        self._hook = run["model"].register_state_dict_pre_hook(_Hook(partial(self._before_saving, state)))
        if args.eval_on_start:
            self._showing.show(state.global_step)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self._is_between_steps = False
        self._showing.hide()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self._is_between_steps = True
        self._showing.note_frozen_layers()
        if control.should_evaluate or control.should_save:
            self._showing.show(state.global_step)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        # The best model is loaded before `on_train_end`. The average must be in by then, or a later evaluation would
        # swap it in over the best model.
        if control.should_evaluate or control.should_save or args.load_best_model_at_end:
            self._showing.show(state.global_step)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self._remove_hook()
        self._showing.show(state.global_step)

    def _before_saving(self, state: TrainerState) -> None:
        """Catch a checkpoint that a later callback has asked for, of which `on_step_end` could not know."""
        # After an evaluation that it asked for, the trainer has swapped the average in: save what was scored.
        if not self._is_between_steps or self._showing.is_swapped:
            return
        if has_other_processes():  # Only one of them saves, so nothing may wait for the others.
            self._showing.optimizers[0].eval(self._showing.model)
        else:
            self._showing.show(state.global_step)

    def _remove_hook(self) -> None:
        self._is_between_steps = False
        if self._hook is not None:
            self._hook.remove()


class _Hook:
    """A hook that does nothing in a copy of the model, and does not take the trainer along into it."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self.action = action

    def __call__(self, *_: Any) -> None:
        if self.action is not None:
            self.action()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _validation_by(trainer: Trainer, batches: int | list[Any]) -> Validation:
    if not isinstance(trainer, Trainer):
        raise ValueError(f"choose_length must be the Trainer, whose evaluation set is used; got {trainer!r}")
    if trainer.eval_dataset is None and isinstance(batches, int):
        raise ValueError(
            "choose_length needs validation data; give the trainer eval_dataset, or pass validation_batches"
        )

    def loader() -> Any:
        several = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
        return trainer.get_eval_dataloader(next(iter(several)))

    def loss(model: nn.Module, batch: Any) -> Tensor:
        # The trainer takes the labels out of the batch that it is given.
        value = trainer.prediction_step(model, dict(batch), prediction_loss_only=True)[0]
        if value is None:
            raise ValueError("the trainer found no labels to choose a length by; set label_names in its arguments")
        return value

    return Validation(loss, batches, loader)
