"""Averaging under the `Trainer` of Transformers. It needs the extra: `pip install torchstoch[transformers]`."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from .optim._averaging.batch_norm import call_on_batch
from .optim._isolation import live_objects, subclasses
from .optim._trainers.showing import Showing, Validation, check_batches, find_averagers

__all__ = ["AveragingCallback"]


class AveragingCallback(TrainerCallback):
    """Makes evaluation, every checkpoint, the best model and the final model use the optimizer's average.

    The trainer must be given an averaging wrapper or `AutoSGD`, as `optimizers=(optimizer, None)`, or under FSDP2 and
    DeepSpeed by a `create_optimizer` of your own. Training goes on from the iterate, which checkpoints
    hold in the optimizer's state, so resuming is exact.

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

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        optimizers = find_averagers([run["optimizer"]])
        loader = run["train_dataloader"]
        self._showing = Showing(
            run["model"], optimizers, self._batches, lambda: loader, self._forward, self._validation
        )
        self._showing.check_loader()
        # A callback is not told of the others. The list is replaced, since the trainer is going through it.
        for handler in live_objects(subclasses(CallbackHandler)):
            if self in getattr(handler, "callbacks", ()):
                others = [each for each in handler.callbacks if not isinstance(each, _LastWord)]
                handler.callbacks = [*others, _LastWord(self)]
        if args.eval_on_start:
            self._showing.show(state.global_step)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self._showing.hide()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self._showing.note_frozen_layers()
        self._show_if_asked(state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        # The best model is loaded before `on_train_end`. The average must be in by then, or a later evaluation would
        # swap it in over the best model.
        if args.load_best_model_at_end:
            self._showing.show(state.global_step)
        self._show_if_asked(state, control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self._showing.show(state.global_step)

    def _show_if_asked(self, state: TrainerState, control: TrainerControl) -> None:
        if control.should_evaluate or control.should_save:
            self._showing.show(state.global_step)


class _LastWord(TrainerCallback):
    """Runs after all other callbacks, any of which may have asked for an evaluation or a checkpoint."""

    def __init__(self, callback: AveragingCallback) -> None:
        self.callback = callback
        self.is_training = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        if self.is_training:
            self.callback._show_if_asked(state, control)

    on_epoch_end = on_log = on_step_end

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        if self.is_training:
            self.callback._showing.prepare_to_save()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        self.is_training = False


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
