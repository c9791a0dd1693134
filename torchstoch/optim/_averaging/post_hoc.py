"""An average whose length is chosen after training."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._checks import check_count, check_number
from ..._progress import Bar
from ..._storage.files import PathLike
from ..._warn import warn
from .._base import Closure, Entry
from .._isolation import restored_random_state
from .._pytorch import eager
from .._scalars import Scalar
from .._tensors import sharded_like
from .batch_norm import Forward
from .profiles import Profile, mixture, newest_fraction
from .running import Averaging, Device
from .snapshots import read_snapshot, write_snapshot

_LENGTHS = (1 / 81, 1 / 27, 1 / 9, 1 / 3)
_CANDIDATES = [2 ** (-half / 2) for half in range(21)]
_LARGEST_ERROR = 0.2  # Of a rebuilt profile, relative to the exact one.
_NEGLIGIBLE_WEIGHT = 1e-3
_NOTABLE_GAIN = 0.1  # Of the whole gain over the iterate.


class PostHocAveraging(Averaging):
    """Keeps a few power-law averages, from which one of any length is rebuilt afterwards (Karras et al. 2024).

    In the average of length ℓ, the first k of n iterates together have the weight (k / n) ** (1 / ℓ). So it remembers
    about the last fraction ℓ of the run, at whatever point the run is stopped. Length 1 is the uniform mean, and 0 is
    the iterate. `eval`, `averaged` and the copies use `length`, which you set or leave to `choose_length`.

    The state is one copy of the parameters for each of `lengths`, and one to swap with. Lengths between the kept ones
    are rebuilt from these alone. Longer ones, up to 1, need snapshots. See https://arxiv.org/abs/2312.02696.

    Args:
        optimizer: The optimizer to watch. Use the wrapper in its place from then on.
        lengths: The lengths of the averages that are kept, by default 1/81, 1/27, 1/9 and 1/3. `length` starts as
            the middle one, 1/9.
        folder: Where to write snapshots of the averages. A `state_dict` lists them, but does not contain them.
        snapshot_every: With `folder`, the number of steps between snapshots. About ten in a run are enough.
        every: Let only every such iterate enter the averages, which saves most of their cost.
        device: Where to keep the averages, such as "cpu" to spare a GPU's memory; by default beside the parameters.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step. The inner optimizer
            must be capturable too, and there can be no snapshots.

    Attributes:
        length_scores: The score of each length that the last `choose_length` tried.

    Example:
        >>> weight = torch.zeros(1000, requires_grad=True)
        >>> optimizer = PostHocAveraging(torch.optim.SGD([weight], lr=0.1))
        >>> for _ in range(200):
        ...     weight.grad = weight.detach() - 5 + torch.randn(1000)
        ...     optimizer.step()
        >>> optimizer.choose_length(lambda: (weight - 5).square().mean()) > 0.1
        True
    """

    _settings: ClassVar = ("lengths", "every", "_length", "_snapshots")

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        lengths: Sequence[float] = _LENGTHS,
        folder: PathLike | None = None,
        snapshot_every: int | None = None,
        every: int = 1,
        device: Device = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(optimizer, every, device, capturable, prefix="posthoc")
        self.lengths = _check_lengths(lengths)
        if self.lengths[0] == 0:
            raise ValueError("lengths must be above 0; the iterate, which has length 0, is always there")
        if (folder is None) != (snapshot_every is None):
            raise ValueError("folder and snapshot_every go together; give both or neither")
        if folder is not None and capturable:
            raise ValueError("a CUDA graph cannot write snapshots; drop folder or capturable")
        self.snapshot_every = None if snapshot_every is None else check_count("snapshot_every", snapshot_every)
        self.folder = None if folder is None else Path(folder).absolute()
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
        self.length_scores: dict[float, float] = {}
        self._length = self.lengths[len(self.lengths) // 2]
        self._snapshots: tuple[tuple[int, str], ...] = ()  # The step and the file name of each.

    @property
    def length(self) -> float:
        """The length of the average that `eval` swaps in, from 0 to 1. Set it in `train` mode."""
        return self._length

    @length.setter
    def length(self, length: float) -> None:
        if self._swap_level():
            raise RuntimeError("the parameters hold an average of the old length; call optimizer.train() first")
        self._length = _check_length("length", length)

    def choose_length(
        self,
        score: Callable[[], float | Tensor],
        model: nn.Module | None = None,
        batches: Iterable[Any] | None = None,
        *,
        forward: Forward | None = None,
        lengths: Sequence[float] | None = None,
        maximize: bool = False,
        progress: bool = True,
    ) -> float:
        """Score averages of many lengths, set `length` to the best, and return it. Training can go on afterwards.

        Args:
            score: Returns the validation loss of the model, which holds each average in turn. It runs without gradients
                and with the same random numbers each time. With several processes it must return the same on all.
            model: As in `averaged`.
            batches: Training batches on which BatchNorm's statistics are measured for each average, as in `eval`.
            forward: As in `eval`.
            lengths: The lengths to try. By default these are 0 and all that can be rebuilt, in steps of √2.
            maximize: Whether a higher score is better.
            progress: Show a bar if it takes over a second.
        """
        candidates = self._rebuildable_lengths() if lengths is None else _check_lengths(lengths)
        was_swapped = self._swap_level()
        self._swap_back(model)
        batches = None if batches is None else list(batches)
        scores = {}
        chosen = self._length
        try:
            for length in Bar(candidates, desc="lengths", delay=1, leave=False, disable=not progress):
                self._length = length
                with (
                    self.averaged(model, batches, forward=forward),
                    restored_random_state(self._parameters()),
                    torch.no_grad(),
                ):
                    scores[length] = float(score())
            finite = [length for length in scores if math.isfinite(scores[length])]
            if not finite:
                raise ValueError("score was NaN or infinite at every length; check the model and the validation data")
            if len(scores) > 1 and len(set(scores.values())) == 1:
                warn(
                    f"score was the same at every length, so length stays {chosen:g}; "
                    "give a loss of the model that is being trained, and not of a copy"
                )
            else:
                chosen = (max if maximize else min)(finite, key=scores.__getitem__)
        finally:
            self._length = chosen
            if was_swapped:
                self.eval(model, batches, forward=forward)
        self.length_scores = scores
        if lengths is None and _improves_at_the_end(scores, chosen):
            warn(
                "the score was still improving at the longest average that can be rebuilt, so a longer one may be "
                "better; keep one, as in lengths=[1/27, 1/9, 1/3, 1], or take snapshots with folder="
            )
        return chosen

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Step the inner optimizer, with `closure` if there is one, and add the new iterate to the averages."""
        loss = super().step(closure, **options)
        if self.folder is not None:
            self._write_snapshot_if_due(self.folder)
        return loss

    def update_average(self) -> None:
        """Add the parameters, as they are now, to the averages as their next iterate, and take no step."""
        super().update_average()
        if self.folder is not None:
            self._write_snapshot_if_due(self.folder)

    @eager
    def _write_snapshot_if_due(self, folder: Path) -> None:
        step = self._steps_taken()
        if step < self.every or step % self.snapshot_every:
            return
        averages = {
            position: [self._own[parameter][key] for key in self._average_keys()]
            for position, parameter in enumerate(self._parameters())
            if parameter in self._own
        }
        try:
            self._snapshots += ((step, write_snapshot(folder, step, averages)),)
        except (OSError, RuntimeError) as error:  # PyTorch reports a full disk as a RuntimeError.
            warn(f"the snapshot of step {step} could not be written to {folder}, and training goes on: {error}")

    def _average_keys(self) -> list[str]:
        return [f"average{position}" for position in range(len(self.lengths))]

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
        return mass + 1, [newest_fraction(mass + 1, length) for length in self.lengths]

    def _new_entry(self, parameter: Tensor, step: Scalar) -> Entry:
        # `aside` holds the iterate while swapped. Distributed checkpointing would not load it if it came and went.
        aside = parameter.detach().to(self._device or parameter.device, copy=True)
        return super()._new_entry(parameter, step) | {"aside": aside}

    def _set_iterate_aside(self, parameter: Tensor, entry: Entry) -> None:
        entry["aside"] = parameter.to(self._device or parameter.device, copy=True)

    def _take_iterate_back(self, parameter: Tensor, entry: Entry) -> Tensor:
        return entry["aside"]

    def _snapshots_on_disk(self) -> dict[Path, int]:
        """Return the files of this run's snapshots, each with the number of iterates that have entered since."""
        sampled = int(self._steps_taken()) // self.every
        found = {}
        for step, name in self._snapshots:
            if self.folder is None or not (self.folder / name).exists():
                warn(
                    f"some of the run's snapshots are not in folder={self.folder}, so long averages are less exact; "
                    "give the folder that the run wrote to"
                )
            elif step // self.every < sampled:
                found[self.folder / name] = sampled - step // self.every
        return found

    def _recipe(self, count: float, length: float, ages: dict[Path, int]) -> tuple[dict[Any, list[float]], float]:
        """Return the coefficients of the averages in each snapshot, and in memory under None, and the error."""
        counts: dict[Any, float] = {None: count}
        for path, age in ages.items() if length not in self.lengths else ():
            # A snapshot from before a parameter's average began, or before the wanted one has weight, is of no use.
            if age < count and (1 - age / count) ** (1 / length) > _NEGLIGIBLE_WEIGHT:
                counts[path] = count - age
        kept = [Profile(each, kept_length) for each in counts.values() for kept_length in self.lengths]
        coefficients, error = mixture(kept, Profile(count, length))
        size = len(self.lengths)
        return {source: coefficients[at * size : (at + 1) * size] for at, source in enumerate(counts)}, error

    def _rebuildable_lengths(self) -> list[float]:
        count = max((float(entry["mass"]) for entry in self._own.values()), default=0)
        if count < 2:
            return [self._length]
        ages = self._snapshots_on_disk()
        distinct = [length for length in _CANDIDATES if length * count > 0.5]  # Shorter ones are just the iterate.
        close = [length for length in distinct if self._recipe(count, length, ages)[1] < _LARGEST_ERROR]
        return sorted({0.0, *self.lengths, *close})

    def _averages(self) -> Iterator[tuple[Tensor, Tensor]]:
        counts = {parameter: float(entry["mass"]) if self._length else 0 for parameter, entry in self._own.items()}
        ages = self._snapshots_on_disk() if self._length not in (0, *self.lengths) else {}
        recipes = {}
        for count in set(counts.values()) - {0}:
            recipes[count], error = self._recipe(count, self._length, ages)
            if error > _LARGEST_ERROR and count == max(counts.values()) > 1:
                warn(
                    f"an average of length {self._length:g} can be rebuilt only roughly from those kept, with its "
                    f"weights off by {error:.0%}; keep one nearer to it in lengths=, or take more snapshots"
                )
        # All files are read before anything is yielded, so that a damaged one cannot leave a swap half done.
        from_disk: dict[Tensor, Tensor] = {}
        for path in ages:
            if any(path in recipe for recipe in recipes.values()):
                stored = read_snapshot(path)
                for position, parameter in enumerate(self._parameters()):
                    if coefficients := recipes.get(counts.get(parameter, 0), {}).get(path):
                        part = _mix(stored[position], coefficients)
                        from_disk[parameter] = from_disk.get(parameter, 0) + part
        for parameter, entry in self._own.items():
            if not counts[parameter]:
                yield parameter, parameter
                continue
            average = _mix([entry[key] for key in self._average_keys()], recipes[counts[parameter]][None])
            if parameter in from_disk:
                average += sharded_like(from_disk.pop(parameter).to(average.device), average)
            yield parameter, average


def _improves_at_the_end(scores: dict[float, float], best: float) -> bool:
    """Return whether the best length is the longest, short of 1, and a notable part of its gain came last."""
    shorter = [length for length in scores if 0 < length < 0.75 * best]
    if not shorter or not max(scores) == best < 1:
        return False
    return abs(scores[best] - scores[max(shorter)]) > _NOTABLE_GAIN * abs(scores[best] - scores[0])


def _mix(averages: Sequence[Tensor], coefficients: Sequence[float]) -> Tensor:
    mixed = averages[0] * coefficients[0]
    for average, coefficient in zip(averages[1:], coefficients[1:], strict=True):
        mixed.add_(average, alpha=coefficient)
    return mixed


def _check_length(name: str, length: Any) -> float:
    if check_number(name, length, at_least=0) > 1:
        raise ValueError(f"{name} must be at most 1, as a fraction of the run and not a number of steps; got {length}")
    return float(length)


def _check_lengths(lengths: Any) -> tuple[float, ...]:
    checked = {_check_length("each of lengths", each) for each in lengths} if isinstance(lengths, Iterable) else set()
    if not checked:
        raise ValueError(f"lengths must be a sequence of fractions of the run, such as [0.05, 0.2]; got {lengths!r}")
    return tuple(sorted(checked))
