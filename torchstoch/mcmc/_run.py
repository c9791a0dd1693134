"""The sampling loop, with its private random stream and its checkpoint."""

import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from .._checks import device_memory
from .._seeds import private_rng, resolve_seed, rng_state
from .._storage.archives import Format
from .._storage.files import PathLike, remove_partial_writes
from .._storage.identities import check_same_run
from .._storage.pace import Pace
from .._warn import warn
from ._kernel import Kernel, State
from ._positions import Position, apply, checked_copy, first, flatten
from ._record import Record
from ._target import Faults, LogProb
from ._trace import Trace
from ._warnings import warn_of_faults, warn_of_resolution, warn_of_restarts

_FORMAT = Format("torchstoch.mcmc", "mcmc.sample")
_RESTARTS = (0.3, 0.45, 0.6)  # Late enough for chains to have found their own modes.
_CARRIED = ("position", "log_prob", "step", "tuning", "cache")


@dataclass(frozen=True)
class Settings:
    warmup: int
    thin: int
    keep_draws: bool
    restart: bool


@dataclass
class Run:
    kernel: Kernel
    settings: Settings
    state: State
    record: Record
    stream: list[Tensor]
    identity: dict[str, Any]
    path: Path | None
    progress: bool

    @classmethod
    def start(
        cls,
        log_prob: LogProb,
        initial: Position,
        kernel: Kernel,
        constraints: Any,
        settings: Settings,
        seed: int | None,
        checkpoint: PathLike | None,
        progress: bool,
    ) -> "Run":
        path = None if checkpoint is None else Path(checkpoint)
        device = first(checked_copy(initial)).device
        saved = _FORMAT.read(path) if path is not None and path.is_file() else None
        seed = saved["identity"]["seed"] if saved is not None and seed is None else resolve_seed(seed)
        with private_rng(seed, device):
            state = kernel.init(log_prob, initial, warmup=settings.warmup, constraints=constraints)
            stream = rng_state(device)
        form = apply(lambda value: f"{tuple(value.shape)} {value.dtype} on {device.type}", state.position)
        identity = {"state": form, "kernel": repr(kernel), "constraints": repr(constraints), "seed": seed}
        record = Record.start(state, settings.keep_draws)
        run = cls(kernel, settings, state, record, stream, identity | asdict(settings), path, progress)
        if saved is not None:
            run._restore(saved, device)
        return run

    def _restore(self, saved: dict[str, Any], device: torch.device) -> None:
        assert self.path is not None
        remove_partial_writes(self.path)
        check_same_run(self.path, saved["identity"], self.identity)
        carried, record, faults = tree_map_only(Tensor, lambda value: value.to(device), saved["run"])
        with private_rng(0, device):
            log_prob = self.state.target(carried["position"], carried["position"])
        if not torch.allclose(log_prob, carried["log_prob"], rtol=1e-4, atol=1e-3):
            raise ValueError(f"checkpoint {self.path} is from another log_prob, or other data; name another file")
        self.state = replace(self.state, **carried)
        self.record = Record(**record)
        self.stream = saved["stream"]
        vars(self.state.target.faults).update(faults)

    def _save(self) -> None:
        assert self.path is not None
        run = [{name: getattr(self.state, name) for name in _CARRIED}, vars(self.record.with_room(self.record.count))]
        run.append(vars(self.state.target.faults))
        contents = {"identity": self.identity, "stream": rng_state(self.state.log_prob.device), "run": run}
        _FORMAT.write(self.path, contents)

    def reach(self, draws: int) -> Trace:
        """Go on until each chain has `draws` draws. This run stays as it is."""
        device = self.state.log_prob.device
        if draws < self.record.count:
            raise ValueError(
                f"checkpoint {self.path} holds {self.record.count} draws already; ask for at least as many"
            )
        if (needed := self.record.bytes_for(draws)) > device_memory(device) / 2:
            raise ValueError(
                f"draws={draws} would take {needed / 1e9:,.1f} GB, over half the memory of {device}; "
                "keep fewer with thin=, or pass keep_draws=False"
            )
        target = copy.copy(self.state.target)
        target.faults = copy.copy(target.faults)
        run = replace(self, state=replace(self.state, target=target), record=self.record.with_room(draws))
        with torch.no_grad(), private_rng(self.stream, device):
            run._advance(self.settings.warmup + draws * self.settings.thin)
            run.stream = rng_state(device)
        trace = Trace(run.record, int(target.faults.count), run.state.tuning, lambda more: run.reach(draws + more))
        warn_of_faults(target.faults)
        warn_of_resolution(run.state.log_prob, target.dtype)
        warn_of_restarts(run.record.doubtful_restarts, len(run.state.log_prob))
        for problem in trace._problems():
            warn(problem)
        return trace

    def _advance(self, steps: int) -> None:
        warmup = self.settings.warmup
        pace = Pace()
        restarts = {int(share * warmup) for share in _RESTARTS if self.settings.restart and warmup >= 20}
        with tqdm(
            desc="sampling", total=steps, initial=self.state.step, delay=1, leave=False, disable=not self.progress
        ) as bar:
            for step in range(self.state.step + 1, steps + 1):
                state, info = self.kernel.step(self.state)
                self.state = state if state.step == step else replace(state, step=step)
                if step in restarts:
                    self._restart_stragglers()
                if step == warmup:  # Steps that are still being tuned may overflow any density.
                    self.state.target.faults = Faults()
                elif step > warmup:
                    self.record.add_step(info)
                    if (step - warmup) % self.settings.thin == 0:
                        self.record.add_draw(self.state, info)
                if self.path is not None and (step == steps or pace.is_due()):
                    pace.run(self._save)
                bar.update()

    def _restart_stragglers(self) -> None:
        """One chain in a thousand that is caught in a negligible mode would spoil every standard deviation."""
        state = self.state
        chains = len(self.state.log_prob)
        size = flatten(state.position).shape[1]
        floor = state.log_prob.topk(-(-chains // 4)).values[-1] - (20 + 3 * size)
        lags = state.log_prob < floor
        if count := int(lags.sum()):
            sources = torch.arange(chains, device=lags.device)
            sources[lags] = sources[~lags][torch.randint(chains - count, (count,), device=lags.device)]
            position = apply(lambda value: value[sources], state.position)
            self.state = replace(state, position=position, log_prob=state.log_prob[sources], cache={})
            self.record.restarts += count
            # Further down, a mode would need to be a million times wider in every coordinate to matter.
            self.record.doubtful_restarts += int((lags & (state.log_prob > floor - 10 * size)).sum())
