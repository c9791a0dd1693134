"""The loop of RBMs and DBNs: steps in blocks, and between blocks the average, the history and the checkpoint."""

import math

from tqdm.auto import tqdm

from .._data.rows import Rows
from .._seeds import derive_seed
from ..nn import DBN, RBM
from ._batches import BatchOrder
from ._monitor import pseudo_likelihood
from ._plan import Schedule, Settings, layer_share
from ._run import Record, Run, Saved
from ._stages import JointStage, LayerStage, Stage

_DIVERGED = -4 * math.log(2)  # Nats a binary unit: four times the loss of a fair coin.
_GAUSSIAN_DIVERGED = -10.0  # The same in units of the sd, where a good fit has -1.4.


class Descent(Run):
    model: RBM | DBN
    settings: Settings

    def _train_stage(self, name: str, layer: int | None, saved: Saved) -> None:
        settings = self.settings
        if layer is None:
            assert isinstance(self.model, DBN)
            stage: Stage = JointStage(self.backend, settings, self.model)
            schedule = Schedule(settings, settings.joint_epochs, settings.joint_lr)
        else:
            stage = LayerStage(self.backend, settings, self.model, layer)
            schedule = Schedule(settings, settings.epochs, settings.lr * layer_share(self.model, layer))
        processes = self.backend.processes
        learn = self.backend.replayed(stage.learn)
        rows = self.rows
        seed = derive_seed(settings.seed, name, processes.rank)
        order = BatchOrder(len(rows), processes.portion(settings.batch_size), seed, rows.table.device)
        done = 0 if saved is None else saved["steps"]
        with tqdm(desc=name, total=schedule.steps, initial=done, unit="step", disable=not self.progress) as bar:
            if saved is None:
                self.backend.reseed(derive_seed(seed, "start"))
                stage.start(rows)
                if self.checkpoint is not None:  # A path that cannot be written fails now, not after the work.
                    self._save(name, done, stage.state_dict())
            else:
                stage.load_state_dict(saved["state"])
            while done < schedule.steps:
                block = schedule.block(done)
                (epoch, record_step) = schedule.next_record(done)
                self.backend.reseed(derive_seed(seed, "block", done))
                for index, picks in zip(block, order.batches(block), strict=True):
                    learn(
                        stage.read(rows, picks),
                        schedule.sweeps(index),
                        schedule.step(index),
                        *stage.labels(rows, picks),
                    )
                stage.average()
                done = block.stop
                bar.update(len(block))
                if done == record_step:
                    score = self._record(name, stage, epoch, done)
                    bar.set_postfix_str(f"epoch {epoch}/{schedule.epochs}, pseudo-likelihood {score:.1f}", False)
                if self._is_save_due(done == schedule.steps):
                    self._publish(name, stage, done)
                    self._save(name, done, stage.state_dict())

    def _pseudo_likelihood(self, stage: Stage, rows: Rows) -> float:
        return self.backend.processes.mean(pseudo_likelihood(stage, rows, derive_seed(self.settings.seed, "monitor")))

    def _publish(self, name: str, stage: Stage, done: int) -> float:
        """Returns the pseudo-likelihood. Weights that fail it reach neither the model nor the checkpoint."""
        score = self._pseudo_likelihood(stage, self.rows)
        averages = stage.averages[0]
        least = _DIVERGED * len(averages["input_bias"])
        if "log_sd" in averages:
            least = float((_GAUSSIAN_DIVERGED - averages["log_sd"]).sum())
        if not (stage.is_finite() and score > least):
            setting = "joint_lr" if isinstance(stage, JointStage) else "lr"
            raise FloatingPointError(
                f"training diverged in stage '{name}' by step {done}, at a pseudo-likelihood of {score:.3g}; "
                f"the likely cause is {setting}={getattr(self.settings, setting):g}, so lower it"
                + ("" if self.checkpoint is None else f" ({self.checkpoint.path} holds the last sound weights)")
            )
        stage.publish()
        return score

    def _record(self, name: str, stage: Stage, epoch: int, done: int) -> float:
        score = self._publish(name, stage, done)
        record: Record = {"stage": name, "epoch": epoch, "pseudo_likelihood": score}
        if self.validation is not None:
            record["validation_pseudo_likelihood"] = self._pseudo_likelihood(stage, self.validation)
        self._add_to_history(record)
        return score
