"""The loop of RBMs and DBNs: steps in blocks, and between blocks the average, the history and the checkpoint."""

from contextlib import nullcontext
from typing import Any

import torch
from tqdm.auto import tqdm

from .._seeds import derive_seed, private_rng
from .._storage.identities import check_same_run
from ..nn import DBN, RBM
from ..nn._belief_net import JOINT
from ._batches import BatchOrder
from ._gaps import GapChains
from ._monitor import Probe, is_sound
from ._optimizers import check_storable, describe
from ._run import Record, Run, Saved
from ._schedule import Blocks, Schedule
from ._settings import Constants, Settings
from ._stages import build_stage
from ._trainer import Trainer


class Descent(Run):
    """Each stage trains a copy of the model, which itself gets only averages that have not diverged."""

    settings_type = Settings
    constants_type = Constants
    model: RBM | DBN
    settings: Settings
    trainer: Trainer

    def _train_stage(self, name: str, saved: Saved) -> None:
        settings = self.settings
        processes = self.backend.processes
        blocks = Blocks(settings, settings.epochs_of(name))
        seed = derive_seed(settings.seed, name, processes.rank)
        rows = self.rows
        order = BatchOrder(rows.count, processes.portion(settings.batch_size), seed, rows.table.device, rows.repeats)
        done = 0 if saved is None else saved["steps"]
        with tqdm(desc=name, total=blocks.steps, initial=done, unit="step", disable=not self.progress) as bar:
            self.backend.reseed(derive_seed(seed, "start"))
            self._begin(name, blocks.steps, saved)
            while done < blocks.steps:
                block = blocks.after(done)
                epoch, record_step = blocks.next_record(done)
                self.backend.reseed(derive_seed(seed, "block", done))
                with self._optimizer_rng(name, done):
                    self._run_block(order.batches(block))
                done = block.stop
                bar.update(len(block))
                if done == record_step:
                    scores = self._publish(with_validation=True)
                    self._add_to_history({"stage": name, "epoch": epoch} | scores)
                    status = f"epoch {epoch}/{blocks.epochs}, pseudo-likelihood {scores['pseudo_likelihood']:.1f}"
                    bar.set_postfix_str(status, refresh=False)
                if self._is_save_due(done == blocks.steps):
                    self._publish()
                    self._save(name, done, self._state())

    def _run_block(self, batches: tuple[torch.Tensor, ...]) -> None:
        stage = self.trainer.stage
        for picks in batches:
            self.trainer.step(stage.read(self.rows, picks, advances=True), stage.labels(self.rows, picks))
        self.trainer.end_block()

    def _optimizer_rng(self, *labels: str | int) -> Any:
        """A user's optimizer may draw from the global generators, and must do so alike in each process and try."""
        if self.make_optimizer is None:
            return nullcontext()
        return private_rng(derive_seed(self.settings.seed, "optimizer", *labels), self.backend.device)

    def _working_copy(self) -> RBM | DBN:
        state = self.model._plain_state()
        for name, value in state.items():
            state[name] = self.backend.cast(value).clone(memory_format=torch.contiguous_format)
        twin = self.model._plain_twin()
        twin.load_state_dict(state, assign=True)
        return twin

    @torch.inference_mode(False)
    def _begin(self, name: str, steps: int, saved: Saved) -> None:
        """Make the stage's trainer, at its start or as `_state` left it."""
        settings = self.settings
        stage = build_stage(name, self._working_copy(), self.backend, settings)
        schedule = Schedule(steps, settings.lr_of(name) * stage.lr_factor(), settings.gibbs_steps, settings)
        self.trainer = Trainer(stage, schedule, settings.weight_decay)
        if saved is None:
            stage.start(self.rows)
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
            probes["validation_pseudo_likelihood"] = Probe.draw(stage, self.validation, seed)
        with self.trainer.averaged():
            scores = {name: probe.pseudo_likelihood(stage) for name, probe in probes.items()}
            if not is_sound(stage, scores["pseudo_likelihood"]):
                raise FloatingPointError(self._divergence(scores["pseudo_likelihood"]))
            self.model.load_state_dict(stage.model.state_dict(), strict=False)
        return scores

    def _divergence(self, score: float) -> str:
        name = self.trainer.stage.name
        setting = f"{'joint_lr' if name == JOINT else 'lr'}={self.settings.lr_of(name):g}"
        cause = setting if self.make_optimizer is None else "the optimizer's learning rate"
        return (
            f"training diverged in stage '{name}' by step {self.trainer.steps}, at a pseudo-likelihood of {score:.3g}; "
            f"the likely cause is {cause}, so lower it"
            + ("" if self.checkpoint is None else f" ({self.checkpoint.path} holds the last sound weights)")
        )
