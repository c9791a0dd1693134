"""The training loop: steps in blocks, and between blocks the average, the history and the checkpoint.

Each block's random stream is derived from the seed and the block's position, so the checkpoint needs no
generator state and a resumed run repeats an unbroken one exactly.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tqdm.auto import tqdm

from .._backends.interface import Backend
from .._rows import Rows
from .._seeds import derive_seed
from ..nn import DBN, RBM
from ..serialization import describe
from ._batches import BatchOrder
from ._checkpoint import Checkpoint
from ._monitor import pseudo_likelihood
from ._plan import Schedule, Settings
from ._stages import JointStage, LayerStage, Stage

Record = dict[str, Any]
Callback = Callable[[Record], Mapping[str, float] | None]
Plan = list[tuple[str, int | None, Schedule]]  # The name, layer (None for all) and schedule of each stage.

_DIVERGED = -4 * math.log(2)  # Nats a unit: four times the loss of a fair coin.


@dataclass
class Run:
    model: RBM | DBN
    rows: Rows
    validation: Rows | None
    settings: Settings
    backend: Backend
    checkpoint: Checkpoint | None
    callback: Callback | None
    progress: bool
    history: list[Record] = field(default_factory=list)

    def train(self) -> list[Record]:
        """Run every stage, or what the checkpoint has left of them."""
        self.started, plan = time.perf_counter(), self._plan()
        if self.checkpoint is None:
            return self._train_stages(plan, None)
        self.checkpoint.begin(self.model, asdict(self.settings))
        if (saved := self.checkpoint.saved) is not None:
            self.history = saved["history"]
            self.started -= saved["seconds"]
            plan = plan[[name for name, _, _ in plan].index(saved["stage"]) :]
        try:
            return self._train_stages(plan, saved)
        except BaseException:
            self.checkpoint.rewind(self.model)
            raise

    def _train_stages(self, plan: Plan, saved: dict[str, Any] | None) -> list[Record]:
        for name, layer, schedule in plan:
            if layer is None:
                assert isinstance(self.model, DBN)
                stage: Stage = JointStage(self.backend, self.settings, self.model)
            else:
                stage = LayerStage(self.backend, self.settings, self.model, layer)
            self._train_stage(name, stage, schedule, saved)
            saved = None
        return self.history

    def _plan(self) -> Plan:
        settings = self.settings

        def schedule(epochs: int, lr: float) -> Schedule:
            return Schedule(settings, epochs, lr)

        layers = range(len(describe(self.model)[1]) - 1 if settings.epochs else 0)
        joint = [("joint", None, schedule(settings.joint_epochs, settings.joint_lr))] if settings.joint_epochs else []
        return [
            *((f"layer {layer + 1}", layer, schedule(settings.epochs, settings.lr)) for layer in layers),
            *joint,
        ]

    def _train_stage(self, name: str, stage: Stage, schedule: Schedule, saved: dict[str, Any] | None) -> None:
        team, learn = self.backend.team, self.backend.replayed(stage.learn)
        seed = derive_seed(self.settings.seed, name, team.rank)
        order = BatchOrder(len(self.rows), team.portion(self.settings.batch_size), seed, self.rows.table.device)
        done = 0 if saved is None else saved["steps"]
        with tqdm(desc=name, total=schedule.steps, initial=done, unit="step", disable=not self.progress) as bar:
            if saved is None:
                self.backend.reseed(derive_seed(seed, "start"))
                stage.start(self.rows)
                self._save(name, stage, done)  # A path that cannot be written fails now, not after the work.
            else:
                stage.load_state_dict(saved["state"])
            while done < schedule.steps:
                block, (epoch, record_step) = schedule.block(done), schedule.next_record(done)
                self.backend.reseed(derive_seed(seed, "block", done))
                for index, batch in zip(block, order.batches(block), strict=True):
                    learn(self.rows.draw(self.backend, batch), schedule.sweeps(index), schedule.step(index))
                stage.average()
                done = block.stop
                bar.update(len(block))
                if done == record_step:
                    score = self._record(name, stage, epoch, done)
                    bar.set_postfix_str(f"epoch {epoch}/{schedule.epochs}, pseudo-likelihood {score:.1f}", False)
                if self.checkpoint is not None and (done == schedule.steps or self.checkpoint.is_due()):
                    self._score(name, stage, done)
                    self._save(name, stage, done)

    def _pseudo_likelihood(self, stage: Stage, rows: Rows) -> float:
        return self.backend.team.mean(pseudo_likelihood(stage, rows, derive_seed(self.settings.seed, "monitor")))

    def _score(self, name: str, stage: Stage, done: int) -> float:
        """The pseudo-likelihood. Weights that fail it reach neither the model nor the checkpoint."""
        score = self._pseudo_likelihood(stage, self.rows)
        if not (stage.is_finite() and score > _DIVERGED * len(stage.trained[0]["input_bias"])):
            setting = "joint_lr" if isinstance(stage, JointStage) else "lr"
            raise FloatingPointError(
                f"training diverged in stage '{name}' by step {done}, at a pseudo-likelihood of {score:.3g}; "
                f"the likely cause is {setting}={getattr(self.settings, setting):g}, so lower it"
                + ("" if self.checkpoint is None else f" ({self.checkpoint.path} holds the last sound weights)")
            )
        return score

    def _record(self, name: str, stage: Stage, epoch: int, done: int) -> float:
        score = self._score(name, stage, done)
        stage.publish()
        record: Record = {"stage": name, "epoch": epoch, "pseudo_likelihood": score}
        if self.validation is not None:
            record["validation_pseudo_likelihood"] = self._pseudo_likelihood(stage, self.validation)
        self.history.append(self.backend.team.from_leader(lambda: self._complete(record)))
        return score

    def _complete(self, record: Record) -> Record:
        record["seconds"] = time.perf_counter() - self.started
        extra = None if self.callback is None else self.callback(dict(record))
        return (
            record | {str(key): float(value) for key, value in extra.items()} if isinstance(extra, Mapping) else record
        )

    def _save(self, name: str, stage: Stage, done: int) -> None:
        if self.checkpoint is not None:
            stage.publish()
            position = {"stage": name, "steps": done, "seconds": time.perf_counter() - self.started}
            training = {"history": self.history, "state": stage.state_dict()}
            self.checkpoint.write(self.model, training | position)
