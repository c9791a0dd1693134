"""How `fit` trains an RBM or a DBN: it chooses the decay, trains each stage, finishes, selects and records."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._modes.clusters import Clustering
from .._progress import Bar, say
from .._seeds import derive_seed, private_rng
from .._storage.identities import check_same_run
from .._transfers import fetch
from ..nn import DBN, RBM
from ..nn._belief_net import JOINT
from ._correction import Finding, chains_share_error, warn_of_modes
from ._divergence import Safeguard
from ._finish import Finished, finish, lead_of
from ._loop import Loop, Pause
from ._monitor import VALIDATION_ROWS, Probe
from ._optimizers import as_optimizer, check_storable, describe
from ._run import Record, Run, Saved
from ._schedule import Blocks, Schedule
from ._search import DecaySearch
from ._settings import Settings, default_weight_decay
from ._source import Source
from ._stages import Stage, build_stage, working_copy
from ._start import EXAMPLES, start_stage
from ._trainer import Trainer

_VISITS_FOR_AN_EXAMPLE = 120  # A short run clusters fewer rows, so that this stays a small part of its time.
_LEAST_EXAMPLES = 500


class Descent(Run):
    """Each stage trains a copy of the model, which itself gets only averages that have been found sound.

    Attributes:
        best: The `weights` with the best `score` on the validation rows so far, and their `epoch`.
    """

    settings_type = Settings
    model: RBM | DBN
    settings: Settings
    loop: Loop
    best: dict[str, Any] | None = None

    def choose_settings(self) -> Settings:
        """Choose the weight decay on held-out rows, if the run is long enough to memorise the others."""
        if self.make_optimizer is not None or "weight_decay" not in self.left_out:
            return self.settings
        search = DecaySearch.plan(self.model, self.rows, self.validation, self.settings, self.backend)
        if search is None:
            return self.settings
        if self.checkpoint is not None:
            self.checkpoint.check_writable()
        weight_decay = search.run("lr" in self.left_out, self.progress)
        self._say(f"chose weight_decay={weight_decay:.2g} on held-out rows")
        return replace(self.settings, weight_decay=weight_decay)

    def _train_stage(self, name: str, saved: Saved) -> None:
        self._begin(name, saved)
        trainer = self.loop.trainer
        blocks = self.loop.blocks
        with Bar(desc=name, total=blocks.steps, initial=trainer.steps, unit="step", disable=not self.progress) as bar:
            for pause in self.loop:
                bar.update(trainer.steps - bar.n)
                is_end = trainer.steps == blocks.steps
                if pause.has_retreated:
                    self._say(f"the steps went wrong, so it goes back to step {trainer.steps} with half the rate")
                if pause.score is not None:
                    self._publish(pause, is_last=is_end and name == self.stages[-1])
                if pause.epoch is not None:
                    bar.set_postfix_str(
                        f"epoch {pause.epoch}/{blocks.epochs}, pseudo-likelihood {pause.score:.1f}", False
                    )
                if self._is_save_due(is_end):
                    self._save(name, trainer.steps, self._state())
                if self.is_stopped:
                    return

    def _publish(self, pause: Pause, is_last: bool) -> None:
        """Give the model the average. At the end of an epoch record it, and if training ends, finish it first."""
        trainer = self.loop.trainer
        with trainer.averaged():
            self.model.load_state_dict(trainer.stage.model.state_dict(), strict=False)
        if pause.epoch is None:
            return
        record = {"stage": trainer.stage.name, "epoch": pause.epoch, "pseudo_likelihood": pause.score}
        record |= self._finish(pause.epoch) if is_last else self._measure(pause.epoch)
        self._add_to_history(record)
        if self.is_stopped and trainer.stage.is_top and not is_last:
            self.history[-1] |= self._finish(pause.epoch)

    def _measure(self, epoch: int) -> Record:
        """Score the average further, and keep it if it is the best so far on the validation rows."""
        loop = self.loop
        trainer = loop.trainer
        record: Record = {}
        if (probe := self._validation_probe()) is not None:
            with trainer.averaged():
                record["validation_pseudo_likelihood"] = score = probe.scores(trainer.stage).whole
            if trainer.stage.name == self.stages[-1] and (self.best is None or score >= self.best["score"]):
                self.best = {"epoch": epoch, "score": score, "weights": fetch(dict(self.model._plain_state()))}
        if trainer.clustering is not None:
            annealed = None if loop.finding is None else loop.finding.share_error
            record["share_error"] = self._share_error(trainer.stage, trainer.clustering, annealed)
        return record

    def _share_error(self, stage: Stage, clustering: Clustering, annealed: float | None) -> float:
        """Chains that cannot cross between modes would hide a wrong share. Others measure it better than AIS does."""
        if clustering.is_multimodal and annealed is not None:
            return annealed
        self.backend.reseed(derive_seed(self.loop.own_seed, "shares"))
        return chains_share_error(stage, clustering, self.loop.source, self.loop.trainer.chains)

    def _validation_probe(self) -> Probe | None:
        if self.validation is None:
            return None
        # Runs with other seeds are scored on the same units, so that they can be compared.
        return Probe.draw(self.loop.trainer, Source(self.validation), 0, VALIDATION_ROWS)

    def _finish(self, epoch: int) -> Record:
        """Correct the model, or an earlier one that is better on the validation rows, and describe the one kept."""
        loop = self.loop
        probe = self._validation_probe()
        stage = self._copy_of_stage()
        is_worse = probe is not None and self.best is not None and probe.scores(stage).whole < self.best["score"]
        kept = self._finished(stage)
        if is_worse and self.best is not None and self.validation is not None:
            earlier = self._finished(self._copy_of_stage(self.best["weights"]))
            if lead := lead_of(earlier, kept, self.validation):
                kept = earlier
                epoch = self.best["epoch"]
                self._say(f"kept the model of epoch {epoch}, which is {lead:.2f} nats better on validation rows")
        self.model.load_state_dict(kept.stage.model.state_dict(), strict=False)

        record = {
            "pseudo_likelihood": loop.probe().scores(kept.stage).whole,
            "weight_decay": self.settings.weight_decay,
        }
        if probe is not None:
            record |= {"validation_pseudo_likelihood": probe.scores(kept.stage).whole, "kept_epoch": epoch}
        if kept.clustering is not None and kept.weighing is not None:
            error = kept.weighing.share_error
            if kept.weighing.effective_size <= self.settings.chains:  # Otherwise AIS is the better measure in any case.
                error = self._share_error(kept.stage, kept.clustering, error)
            record["share_error"] = max(error, kept.weighing.least_share_error)
            warn_of_modes(kept.weighing)
        return record

    @torch.inference_mode(False)
    def _copy_of_stage(self, weights: dict[str, Any] | None = None) -> Stage:
        model = working_copy(self.model, self.backend)
        if weights is not None:
            model.load_state_dict(weights)
        return build_stage(self.loop.trainer.stage.name, model, self.backend)

    @torch.inference_mode(False)
    def _finished(self, stage: Stage) -> Finished:
        loop = self.loop
        self.backend.reseed(derive_seed(loop.own_seed, "finish"))
        # The clusters of the start are out of date if the RBM's data has changed since.
        is_current = stage.name != JOINT and self.rows.known is None
        return finish(stage, loop.trainer, loop.source, loop.trainer.clustering if is_current else None, self.progress)

    def _say(self, message: str) -> None:
        if self.progress:
            say(f"fit: {message}")

    def _optimizer_rng(self, *labels: str | int) -> AbstractContextManager[object]:
        """A user's optimizer may draw from the global generators, and must do so alike in each process and try."""
        if self.make_optimizer is None:
            return nullcontext()
        return private_rng(derive_seed(self.settings.seed, "optimizer", *labels), self.backend.device)

    # The start of a stage, and its state in a checkpoint.

    @torch.inference_mode(False)
    def _begin(self, name: str, saved: Saved) -> None:
        """Make the stage's loop, at its start or as `_state` left it."""
        settings = self.settings
        blocks = Blocks(settings.rows, settings.batch_size, settings.epochs_of(name))
        seed = derive_seed(settings.seed, name)
        self.backend.reseed(derive_seed(seed, "start", self.backend.processes.rank))
        stage = build_stage(name, working_copy(self.model, self.backend), self.backend)
        if saved is None:
            examples = blocks.steps * blocks.batch_size // _VISITS_FOR_AN_EXAMPLE
            start = start_stage(stage, self.rows, min(max(examples, _LEAST_EXAMPLES), EXAMPLES))
            trainer = self._new_trainer(stage, blocks.steps)
            trainer.start(start, Source(self.rows), self.backend.processes.portion(settings.chains))
            source = Source.for_training(stage, self.rows)
        else:
            trainer, source = self._restored(stage, blocks.steps, saved["state"])
        rate = "joint_lr" if name == JOINT else "lr"
        if self.make_optimizer is None:
            safeguard = Safeguard(trainer, rate in self.left_out, f"{rate}={settings.lr_of(name):g}")
        else:
            safeguard = Safeguard(trainer, False, "the optimizer's learning rate")
        self.loop = Loop(trainer, safeguard, source, blocks, seed, partial(self._optimizer_rng, name))
        if saved is not None:
            safeguard.load_state_dict(saved["state"]["safeguard"])
            trainer.schedule = replace(trainer.schedule, lr=trainer.schedule.lr / 2**safeguard.retreats)
            self.loop.finding = saved["state"]["finding"] and Finding(*saved["state"]["finding"])
            self.best = saved["state"]["best"]
        elif self.checkpoint is not None:  # A path that cannot be written fails now, not after the work.
            self._save(name, 0, self._state())

    def _new_trainer(self, stage: Stage, steps: int) -> Trainer:
        settings = self.settings
        with self._optimizer_rng(stage.name):
            optimizer = None if self.make_optimizer is None else as_optimizer(self.make_optimizer(stage.parameters()))
        schedule = Schedule(steps, settings.lr_of(stage.name), settings.gibbs_steps, settings.posterior_draws)
        trainer = Trainer(stage, schedule, self._weight_decay_of(stage), settings.eta, optimizer)
        self.optimizer_description = None if optimizer is None else describe(optimizer)
        return trainer

    def _weight_decay_of(self, stage: Stage) -> float:
        """What the search found guards against the noise in the data. The codes of a layer below have far less."""
        decay = self.settings.weight_decay
        is_on_codes = stage.depth > 0 and stage.name != JOINT and "weight_decay" in self.left_out
        return min(decay, default_weight_decay(self.model, self.settings.rows)) if is_on_codes else decay

    def _state(self) -> dict[str, Any]:
        loop = self.loop
        stage = loop.trainer.stage
        processes = self.backend.processes
        trained = set(stage.parameters())
        tensors = stage.model.state_dict(keep_vars=True)
        # Vectors are all kept: the start may set some that are not trained, and the model may have a coarser dtype.
        iterate = {name: value for name, value in tensors.items() if value.ndim == 1 or value in trained}
        trainer = loop.trainer.state_dict()
        check_storable(trainer["optimizer"])
        trainer["chains"]["hidden"] = torch.cat(processes.gather(trainer["chains"]["hidden"]))
        jumps = trainer["chains"]["jumps"]
        jumps["acceptance"] = jumps["acceptance"].clone()
        processes.average(jumps["acceptance"])  # Only the mean over the processes decides anything.
        clamped = []
        if loop.source.clamped is not None:
            hidden = self.backend.to_tensor(loop.source.clamped, self.model._widths()[1])
            clamped = processes.gather(hidden.bool().cpu())
        return {
            "iterate": iterate,
            "trainer": trainer,
            "optimizer": self.optimizer_description,
            "clamped_chains": clamped,
            "safeguard": loop.safeguard.state_dict(),
            "finding": loop.finding and list(loop.finding),
            "best": self.best,
        }

    def _restored(self, stage: Stage, steps: int, state: dict[str, Any]) -> tuple[Trainer, Source]:
        assert self.checkpoint is not None
        processes = self.backend.processes
        tensors = stage.model.state_dict()
        for key, value in state["iterate"].items():
            tensors[key].copy_(value)
        trainer = self._new_trainer(stage, steps)
        check_same_run(
            self.checkpoint.path, {"optimizer": state["optimizer"]}, {"optimizer": self.optimizer_description}
        )
        chains = state["trainer"]["chains"]
        chains = chains | {"hidden": chains["hidden"].chunk(processes.size)[processes.rank]}
        trainer.load_state_dict(state["trainer"] | {"chains": chains})
        if not state["clamped_chains"]:
            return trainer, Source.for_training(stage, self.rows)
        return trainer, Source(self.rows, self.backend.draw(state["clamped_chains"][processes.rank]))
