"""The loop of RBMs and DBNs: steps in blocks, and between blocks the average, the history and the checkpoint."""

from collections.abc import Collection
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch

from .._data.rows import Rows
from .._progress import Bar, say
from .._seeds import derive_seed, private_rng
from .._storage.identities import check_same_run
from .._warn import warn
from ..nn import DBN, RBM
from ..nn._belief_net import JOINT
from ._balance import LONG_RUN, calibrate, effort_for, needs_renewal, renew, share_error
from ._batches import BatchOrder
from ._gaps import GapChains
from ._held_out import better_of, validation_lead
from ._monitor import VALIDATION_ROWS, Probe, is_sound
from ._optimizers import check_storable, describe
from ._run import Record, Run, Saved
from ._schedule import Blocks, Schedule
from ._settings import Constants, Settings
from ._settling import examine, settle
from ._shares import EVIDENT_ERROR
from ._stages import EXAMPLES, Stage, build_stage, working_copy
from ._trainer import Trainer
from ._trials import MEMORISING_EPOCHS, Trials, worth_trying

_VISITS_FOR_AN_EXAMPLE = 120  # A short run clusters fewer rows, so that this stays a small part of its time.
_LEAST_EXAMPLES = 500
_WRONG_SHARE = 0.1
_COLLAPSE = 1.0  # In nats a column. Setting the shares of clusters right costs the pseudo-likelihood far less.


class Descent(Run):
    """Each stage trains a copy of the model, which itself gets only averages that have not diverged."""

    settings_type = Settings
    constants_type = Constants
    model: RBM | DBN
    settings: Settings
    trainer: Trainer
    best: dict[str, Any] | None = None  # From `better_of`.
    is_trial = False

    def _train_stage(self, name: str, saved: Saved) -> None:
        settings = self.settings
        processes = self.backend.processes
        blocks = Blocks(settings, settings.epochs_of(name))
        seed = derive_seed(settings.seed, name, processes.rank)
        rows = self.rows
        order = BatchOrder(rows.count, processes.portion(settings.batch_size), seed, rows.table.device, rows.repeats)
        done = 0 if saved is None else saved["steps"]
        with Bar(desc=name, total=blocks.steps, initial=done, unit="step", disable=not self.progress) as bar:
            self.backend.reseed(derive_seed(seed, "start"))
            self._begin(name, blocks.steps, saved)
            while done < blocks.steps and not self.is_stopped:
                block = blocks.after(done)
                epoch, record_step = blocks.next_record(done)
                self.backend.reseed(derive_seed(seed, "block", done))
                with self._optimizer_rng(name, done):
                    self.trainer.run_block(self.rows, order.batches(block))
                done = block.stop
                bar.update(len(block))
                if self._is_renewal_due(block, blocks.steps):
                    renew(self.trainer.stage, self.rows)
                    self.trainer.catch_up()
                if done == record_step:
                    score = self._record(epoch, blocks.steps)["pseudo_likelihood"]
                    bar.set_postfix_str(f"epoch {epoch}/{blocks.epochs}, pseudo-likelihood {score:.1f}", refresh=False)
                if self._is_save_due(done == blocks.steps):
                    if done != record_step:
                        self._publish()
                    self._save(name, done, self._state())

    def _is_renewal_due(self, block: range, steps: int) -> bool:
        period = self.settings.renewal_steps
        return block.start // period < block.stop // period and block.stop < steps and needs_renewal(self.trainer.stage)

    def _record(self, epoch: int, steps: int) -> Record:
        """Publish the average, finish the model if training ends here, and add to the history."""
        stage = self.trainer.stage
        is_last_stage = stage.name == self.stages[-1]
        is_last = is_last_stage and self.trainer.steps == steps
        record = {"stage": stage.name, "epoch": epoch} | self._publish(with_validation=True)
        if is_last_stage and self.validation is not None:
            self.best = better_of(self.best, record, self.model)
        if stage.clustering is not None:
            self.backend.reseed(derive_seed(self.settings.seed, "shares", self.backend.processes.rank))
            record["share_error"] = share_error(self._stage_at(self.model), stage, self.rows, steps)
        if is_last:
            record |= self._finish(epoch)
        self._add_to_history(record)
        if self.is_stopped and stage.is_top and not is_last:
            self.history[-1] |= self._finish(epoch)
        if self.trainer.steps == steps and stage.name != JOINT and not self.is_trial:
            self._warn_of_collapse()
        return record

    def _warn_of_collapse(self) -> None:
        """Steps that are too long can wreck a model and still leave its weights finite, and its last score fair."""
        stage = self.trainer.stage
        scores = [each["pseudo_likelihood"] for each in self.history if each["stage"] == stage.name]
        fall = max(best - score for best, score in zip(accumulate(scores, max), scores, strict=True))
        if fall > _COLLAPSE * self.model.sizes[stage.depth]:
            warn(
                f"training was unstable in stage '{stage.name}', whose pseudo-likelihood once fell by {fall:.3g}, "
                f"so the model may be spoilt; {self._likely_cause()}"
            )

    def _stage_at(self, model: RBM | DBN) -> Stage:
        """Return the present stage, with no chains, of a copy of `model`."""
        stage = build_stage(self.trainer.stage.name, working_copy(model, self.backend), self.backend, self.settings)
        stage.clustering = self.trainer.stage.clustering
        if self.rows.known is not None:
            stage.build_learners()
            stage.gap_chains = self.trainer.stage.gap_chains
        return stage

    @torch.inference_mode(False)
    def _finish(self, epoch: int) -> Record:
        """Calibrate the model, or an earlier one if that is better on the validation rows, and say what was done."""
        if self.trainer.stage.clustering is None:
            return {}
        steps = self.trainer.steps
        self.backend.reseed(derive_seed(self.settings.seed, "finish", self.backend.processes.rank))
        stage = self._stage_at(self.model)
        if self._may_settle(epoch):
            error, is_astray = self._settle_and_calibrate(stage)
        else:
            error = calibrate(stage, self.rows, steps, self.progress)
            is_astray = False
        kept_epoch = epoch
        if self.validation is not None and self.best is not None and self.best["epoch"] < epoch:
            earlier = self._stage_at(self.model)
            earlier.model.load_state_dict(self.best["weights"])
            earlier_error = calibrate(earlier, self.rows, steps, self.progress)
            if (lead := validation_lead(earlier, stage, self.validation, effort_for(steps))) > 0:
                stage = earlier
                error = earlier_error
                kept_epoch = self.best["epoch"]
                self._say(f"kept the model of epoch {kept_epoch}, which is {lead:.2f} nats better on validation rows")
        stage.complete()
        self.model.load_state_dict(stage.model.state_dict(), strict=False)
        if is_astray and kept_epoch == epoch:
            warn(
                "the model puts most of its mass in a mode far from its data; "
                "train with more weight_decay or gibbs_steps"
            )
        assert stage.clustering is not None
        limit = _WRONG_SHARE if stage.clustering.has_gaps else EVIDENT_ERROR
        if error is not None and error > limit and steps >= LONG_RUN and not self.is_trial:
            warn(
                f"the model's share of one cluster of the data is off by {100 * error:.0f} points, and no change of "
                "its biases mends that; give it more hidden units, epochs or gibbs_steps"
            )
        return ({} if error is None else {"share_error": error}) | (
            {} if self.validation is None else {"kept_epoch": kept_epoch}
        )

    def _settle_and_calibrate(self, stage: Stage) -> tuple[float | None, bool]:
        """Return the error that calibration leaves in a share, and whether the mass ends far from the data."""
        assert stage.clustering is not None
        steps = self.trainer.steps
        stage.lower_limits = self.trainer.stage.lower_limits
        if stage.clustering.has_gaps:  # Wrong shares make the weights uneven too, and calibration is the cheaper cure.
            error = calibrate(stage, self.rows, steps, self.progress)
            if (error is None or error <= _WRONG_SHARE) and not examine(stage, steps).is_astray:
                return error, False
        elif not any(examine(stage, steps)):
            return calibrate(stage, self.rows, steps, self.progress), False
        is_astray = settle(stage, self.rows, self.settings, steps, self.progress)
        return calibrate(stage, self.rows, steps, self.progress), is_astray

    def _may_settle(self, epoch: int) -> bool:
        """A run that the user has stopped, or has given an optimizer, takes no steps of another kind."""
        is_ours = self.make_optimizer is None and not self.is_stopped and not self.is_trial
        return is_ours and self.rows.known is None and epoch >= MEMORISING_EPOCHS and self.trainer.steps >= LONG_RUN

    def _say(self, message: str) -> None:
        if self.progress:
            say(f"fit: {message}")

    def tune(self, left_out: Collection[str]) -> Settings:
        """Choose the learning rate and the weight decay on held-out rows, where the usual ones may not suit."""
        if self.make_optimizer is not None:
            return self.settings
        if not (names := worth_trying(self.model, self.rows, self.settings, self.backend, left_out)):
            return self.settings
        if self.checkpoint is not None:
            self.checkpoint.check_writable()

        def train(rbm: RBM, rows: Rows, settings: Settings) -> None:
            trial = Descent(rbm, rows, None, settings, self.backend, None, None, None, progress=False)
            trial.is_trial = True
            trial.train()

        trials = Trials(names, self.model, self.rows, self.validation, self.settings, self.backend, train)
        settings = trials.choose(self.progress)
        choices = " and ".join(f"{name}={getattr(settings, name):.2g}" for name in names)
        self._say(f"chose {choices} on held-out rows; pass the same to skip the trials")
        return settings

    def _optimizer_rng(self, *labels: str | int) -> Any:
        """A user's optimizer may draw from the global generators, and must do so alike in each process and try."""
        if self.make_optimizer is None:
            return nullcontext()
        return private_rng(derive_seed(self.settings.seed, "optimizer", *labels), self.backend.device)

    @torch.inference_mode(False)
    def _begin(self, name: str, steps: int, saved: Saved) -> None:
        """Make the stage's trainer, at its start or as `_state` left it."""
        settings = self.settings
        stage = build_stage(name, working_copy(self.model, self.backend), self.backend, settings)
        schedule = Schedule(steps, settings.lr_of(name) * stage.lr_factor(), settings.gibbs_steps, settings)
        self.trainer = Trainer(stage, schedule, settings.weight_decay)
        if saved is None:
            stage.start(
                self.rows, min(max(steps * settings.batch_size // _VISITS_FOR_AN_EXAMPLE, _LEAST_EXAMPLES), EXAMPLES)
            )
        else:
            tensors = stage.model.state_dict()
            for key, value in saved["state"]["iterate"].items():
                tensors[key].copy_(value)
        if self.make_optimizer is None:
            self.trainer.use_default_optimizer(settings.eta)
            self.optimizer_description = None
        else:
            with self._optimizer_rng(name):
                self.trainer.use_optimizer(self.make_optimizer(stage.parameters()))
            self.optimizer_description = describe(self.trainer.optimizer)
        if saved is not None:
            self._restore(saved["state"])
            return
        self.trainer.start(self.rows, self.backend.processes.portion(settings.chains))
        stage.start_gap_chains(self.rows)
        if self.checkpoint is not None:  # A path that cannot be written fails now, not after the work.
            self._save(name, 0, self._state())

    def _state(self) -> dict[str, Any]:
        stage = self.trainer.stage
        trained = set(stage.parameters())
        tensors = stage.model.state_dict(keep_vars=True)
        # Vectors are all kept: the start may set some that are not trained, and the model may have a coarser dtype.
        iterate = {name: value for name, value in tensors.items() if value.ndim == 1 or value in trained}
        trainer = self.trainer.state_dict()
        check_storable(trainer["optimizer"])
        return {
            "iterate": {name: value.detach().to("cpu", copy=True) for name, value in iterate.items()},
            "trainer": trainer | {"chains": torch.cat(self.backend.processes.gather(trainer["chains"]))},
            "optimizer": self.optimizer_description,
            "gap_chains": self._gap_chains(),
            "best": self.best,
        }

    def _gap_chains(self) -> list[torch.Tensor]:
        """Return those of each process, if the rows have gaps."""
        chains = self.trainer.stage.gap_chains
        if chains is None:
            return []
        return self.backend.processes.gather(
            self.backend.to_tensor(chains.hidden, self.model._widths()[1]).bool().cpu()
        )

    def _restore(self, state: dict[str, Any]) -> None:
        assert self.checkpoint is not None
        processes = self.backend.processes
        check_same_run(
            self.checkpoint.path, {"optimizer": state["optimizer"]}, {"optimizer": self.optimizer_description}
        )
        self.best = state["best"]
        chains = state["trainer"]["chains"].chunk(processes.size)[processes.rank]
        self.trainer.load_state_dict(state["trainer"] | {"chains": chains})
        if state.get("gap_chains"):
            self.trainer.stage.gap_chains = GapChains(self.rows, self.backend.draw(state["gap_chains"][processes.rank]))
        else:
            self.trainer.stage.start_gap_chains(self.rows)

    def _publish(self, with_validation: bool = False) -> Record:
        """Give the model the average, and return its scores. Weights that have diverged reach no model or file."""
        stage = self.trainer.stage
        seed = derive_seed(self.settings.seed, "monitor")
        probes = {"pseudo_likelihood": Probe.draw(stage, self.rows, seed)}
        if with_validation and self.validation is not None:
            # Runs with other seeds are scored on the same units, so that they can be compared.
            probes["validation_pseudo_likelihood"] = Probe.draw(stage, self.validation, 0, VALIDATION_ROWS)
        with self.trainer.averaged():
            scores = {name: probe.scores(stage) for name, probe in probes.items()}
            if not is_sound(stage, scores["pseudo_likelihood"].rbm):
                raise FloatingPointError(self._divergence(scores["pseudo_likelihood"].rbm))
            self.model.load_state_dict(stage.model.state_dict(), strict=False)
        return {name: score.whole for name, score in scores.items()}

    def _likely_cause(self) -> str:
        name = self.trainer.stage.name
        setting = f"{'joint_lr' if name == JOINT else 'lr'}={self.settings.lr_of(name):g}"
        cause = setting if self.make_optimizer is None else "the optimizer's learning rate"
        return f"the likely cause is {cause}, so lower it"

    def _divergence(self, score: float) -> str:
        return (
            f"training diverged in stage '{self.trainer.stage.name}' by step {self.trainer.steps}, "
            f"at a pseudo-likelihood of {score:.3g}; {self._likely_cause()}"
            + ("" if self.checkpoint is None else f" ({self.checkpoint.path} holds the last sound weights)")
        )
