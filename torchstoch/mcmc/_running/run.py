"""The sampling loop, with its private random stream and its checkpoint."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._checks import device_memory
from ..._precision import precise_device
from ..._progress import Bar
from ..._seeds import private_rng, resolve_seed, rng_state
from ..._storage.archives import Contents
from ..._storage.files import PathLike, remove_partial_writes
from ..._storage.pace import Pace
from ..._warn import warn
from .._adaptation.restarts import restart_steps, restart_stragglers
from .._core.angles import turn_centers
from .._core.batching import refuse_coupling
from .._core.kernel import Info, Kernel, State
from .._core.positions import Position, apply, checked_copy, first
from .._core.tails import Tails, bounded_parts
from .._core.target import Faults, LogProb
from . import graphs
from .checkpoint import FORMAT, Settings, check_identity, identity_of
from .record import Record
from .trace import Trace
from .warnings import WarmupMonitor, bound_problems, warn_of_faults, warn_of_restarts

_CARRIED = ("position", "log_prob", "step", "tuning", "cache")
_MOST_EXAMINED = 8192  # Draws, for signs of rounding.
_TAIL_PERIOD = 4  # Steps of warm-up between looks for chains at the edge of a bound.
_COUPLING_CHECKS = (2, 16)  # Chains that start at one point must part before a coupling can be seen.


@dataclass
class Run:
    """A run of `sample`, between two steps. `stream` is the state of its random generators."""

    kernel: Kernel
    settings: Settings
    state: State
    record: Record
    stream: list[Tensor]
    identity: dict[str, Any]
    path: Path | None
    graph: bool
    progress: bool
    candidate_tails: Tails | None = None  # Those of all parts with bounds.

    @classmethod
    def start(
        cls,
        log_prob: LogProb,
        initial: Position,
        kernel: Kernel,
        settings: Settings,
        *,
        constraints: Any,
        batched: bool,
        seed: int | None,
        checkpoint: PathLike | None,
        graph: bool,
        progress: bool,
    ) -> "Run":
        """A new run, or the one in `checkpoint` if that exists."""
        path = None if checkpoint is None else Path(checkpoint)
        device = first(checked_copy(initial)).device
        saved = FORMAT.read(path) if path is not None and path.is_file() else None
        seed = saved["identity"]["seed"] if saved is not None and seed is None else resolve_seed(seed)
        with private_rng(seed, device):
            state = kernel._start(log_prob, initial, settings.warmup, constraints, batched)
            stream = rng_state(device)
        record = Record.start(state, settings.keep_draws)
        if graph and kernel._launch_key(state) is None:
            raise ValueError(
                f"graph=True needs a step whose work is known beforehand, and that of {kernel!r} is not; use HMC, "
                "Metropolis, MetropolisHastings or SingleFlip, alone, tempered or as blocks of Gibbs in fixed order"
            )
        identity = identity_of(state, kernel, settings, seed)
        run = cls(kernel, settings, state, record, stream, identity, path, graph, progress)
        if path is not None and saved is not None:
            remove_partial_writes(path)
            check_identity(path, saved, run.identity, kernel, constraints)
            run._restore(saved, device)
        return run

    def _restore(self, saved: Contents, device: torch.device) -> None:
        def placed(value: Tensor) -> Tensor:
            return value.to(precise_device(device) if value.dtype == torch.float64 else device)

        chains, record, faults = (tree_map_only(Tensor, placed, saved[name]) for name in ("chains", "record", "faults"))
        with private_rng(0, device):
            log_prob = self.state.target(chains["position"], chains["position"])
        if not torch.allclose(log_prob, chains["log_prob"], rtol=1e-4, atol=1e-3):
            raise ValueError(f"checkpoint {self.path} is from another log_prob, or other data; name another file")
        self.state = replace(self.state, **chains)
        self.record = Record(**record)
        self.stream = saved["stream"]
        self.state.target.centers = turn_centers(self.record.resultants)
        if saved["tails"]:
            self._follow_tails(saved["tails"])
        vars(self.state.target.faults).update(faults)
        warn_of_restarts(self.record.doubtful_restarts, len(log_prob))

    def _save(self) -> None:
        assert self.path is not None
        contents = {
            "identity": self.identity,
            "from_format_1": False,
            "stream": rng_state(self.state.log_prob.device),
            "chains": {name: getattr(self.state, name) for name in _CARRIED},
            "record": vars(self.record.with_room(self.record.count)),
            "faults": vars(self.state.target.faults),
            "tails": [] if self.state.target.tails is None else self.state.target.tails.names,
        }
        FORMAT.write(self.path, contents)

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
        monitor = WarmupMonitor(run.state)
        with torch.no_grad(), private_rng(self.stream, device):
            run._advance(self.settings.warmup + draws * self.settings.thin, monitor)
            run.stream = rng_state(device)
        problems = self.kernel._problems(run.state) + bound_problems(run.state, self.kernel, run._some_draws())
        trace = Trace(run.record, run.state, problems, lambda more: run.reach(draws + more))
        warn_of_faults(target.faults)
        monitor.check_resolution(run.state)
        for problem in trace._problems():
            warn(problem)
        return trace

    def _some_draws(self) -> Position | None:
        """Draws from all over the run, of shape (chains, count, *event), if any are kept."""
        if self.record.kept is None:
            return None
        stride = 1 + self.record.count * len(self.state.log_prob) // _MOST_EXAMINED
        return apply(lambda value: value[:, ::stride], self.record.kept["position"])

    def _advance(self, steps: int, monitor: WarmupMonitor) -> None:
        pace = Pace()
        replays = self.graph and graphs.has_graphs(self.state.log_prob.device)
        tuned = graphs.Replayer(self.kernel) if replays else self.kernel
        with Bar(
            desc="sampling", total=steps, initial=self.state.step, delay=1, leave=False, disable=not self.progress
        ) as bar:
            while (step := self.state.step + 1) <= steps:
                state, info = (tuned if step > self.settings.warmup else self.kernel).step(self.state)
                self.state = state if state.step == step else replace(state, step=step)
                if step in _COUPLING_CHECKS or step == self.settings.warmup:
                    refuse_coupling(self.state.target, self.state.position)
                if step <= self.settings.warmup:
                    self._after_warmup_step(info, monitor)
                else:
                    self.record.add_step(info)
                    if (step - self.settings.warmup) % self.settings.thin == 0:
                        self.record.add_draw(self.state, info)
                if self.path is not None and (step == steps or pace.is_due()):
                    pace.run(self._save)
                bar.update(self.state.step - bar.n)

    def _after_warmup_step(self, info: Info, monitor: WarmupMonitor) -> None:
        self.record.add_warmup_step(self.state, info)
        if self.record.resultants:  # Emptying the cache brings the free coordinates of angles back into one turn.
            self.state.target.centers = turn_centers(self.record.resultants)
            self.state = replace(self.state, cache={})
        if self.state.step % _TAIL_PERIOD == 0 and (heavy := self._heavy_parts()):
            self._restart_warmup(heavy)
            return
        monitor.observe(self.state, info)
        if self.settings.restart and self.state.step in restart_steps(self.settings.warmup):
            faults = copy.copy(self.state.target.faults)  # Those of the search for modes are not the kernel's.
            restarted = restart_stragglers(self.state, self.kernel)
            self.state.target.faults = faults
            self.state = restarted.state
            self.record.restarts += restarted.moved
            self.record.doubtful_restarts += restarted.doubtful
            warn_of_restarts(restarted.doubtful, len(self.state.log_prob))
        if self.state.step == self.settings.warmup:  # Steps that are still being tuned may overflow any density.
            self.state.target.faults = Faults()

    def _heavy_parts(self) -> set[str]:
        """The parts that have tails, if the chains have just found a new one."""
        target = self.state.target
        if self.candidate_tails is None:
            # The blocks of `Gibbs` have densities of their own, which would not know each other's depths.
            names = bounded_parts(target, self.state.position) if target.space_parts is not None else []
            self.candidate_tails = Tails(target, self.state.position, names)
        followed = set(() if target.tails is None else target.tails.names)
        if len(followed) == len(self.candidate_tails.names):
            return set()
        heavy = set(self.candidate_tails.heavy_parts(self.state.position))
        return heavy | followed if heavy - followed else set()

    def _follow_tails(self, names: Iterable[str]) -> None:
        self.state.target.tails = Tails(self.state.target, self.state.position, names)
        self.state.target.compiled = None  # A trace cannot hold their branches and second derivatives.

    def _restart_warmup(self, heavy: set[str]) -> None:
        """The tails widen the target in free coordinates, so all that was tuned without them is void."""
        self._follow_tails(heavy)
        target = self.state.target
        position = target.tails.clamp(self.state.position)
        state = State(target, position, target(position, position), self.settings.warmup)
        self.state = replace(state, tuning=self.kernel.start_tuning(state))
