"""An average whose length is chosen after training."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._checks import check_count, check_number
from ..._progress import Bar
from ..._storage.files import PathLike
from ..._warn import warn
from .._base import Entry
from .._fused import Blends
from .._isolation import restored_random_state
from .._pytorch import eager, local_shard
from .._scalars import Scalar, vector
from .._tensors import wide_dtype
from .batch_norm import Forward
from .profiles import Profile, mixture, newest_fraction
from .running import Averaging, Device, Optimizers
from .snapshots import is_on_disk, name_snapshot, read_snapshot, step_of, write_snapshot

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

    The state is one copy of the parameters for each of `lengths`. Lengths between the kept ones are rebuilt from these
    alone. Longer ones, up to 1, need snapshots. See https://arxiv.org/abs/2312.02696.

    Args:
        optimizer: The optimizer to watch, or a list of several that step as one. Use the wrapper from then on.
        lengths: The lengths of the averages that are kept, by default 1/81, 1/27, 1/9 and 1/3. `length` starts as
            the middle one, 1/9.
        folder: Where to write snapshots of the averages. A `state_dict` lists them, but does not contain them.
            Each process writes its own shards, and all must see the one folder.
        snapshot_every: With `folder`, the number of steps between snapshots. About ten in a run are enough.
        every: Let only every such iterate enter the averages, which saves most of their cost.
        device: Where to keep the averages, such as "cpu" to spare a GPU's memory; by default beside the parameters.
        dtype: `torch.bfloat16` halves the memory, and rounds at random so that small changes still add up.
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
    _powers: dict[Any, Tensor]  # The reciprocals of `lengths`, on the device.

    @classmethod
    def _initial_attributes(cls) -> dict[str, Any]:
        return super()._initial_attributes() | {"_powers": {}}

    def __init__(
        self,
        optimizer: Optimizers,
        *,
        lengths: Sequence[float] = _LENGTHS,
        folder: PathLike | None = None,
        snapshot_every: int | None = None,
        every: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(optimizer, every, device, dtype, capturable, prefix="posthoc")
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
        self._snapshots = ""  # Their names. Distributed checkpointing would cut a longer list to a new optimizer's.

    @property
    def length(self) -> float:
        """The length of the average that `eval` swaps in, from 0 to 1. Set it in `train` mode."""
        return self._length

    @length.setter
    def length(self, length: float) -> None:
        if self._is_swapped():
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
        if model is not None:
            self._check_model(model)
        was_swapped = self._is_swapped()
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

    @eager
    def _finish(self, entries: dict[Tensor, Entry], step: Scalar, blends: Blends, masses: dict[float, float]) -> None:
        super()._finish(entries, step, blends, masses)
        if self.folder is None or step < self.every or step % self.snapshot_every:
            return
        masters = self._masters()
        if masters is None or masters.tensors[-1] in entries:  # DeepSpeed's step ends with its last master.
            self._take_snapshot(self.folder, step)

    def _positions(self) -> dict[int, Tensor]:
        """Return the parameters that have averages, by the number that a snapshot knows each by."""
        masters = self._masters()
        entries = self._entries()
        parameters = self._parameters() if masters is None else masters.tensors
        return {position: parameter for position, parameter in enumerate(parameters) if parameter in entries}

    def _take_snapshot(self, folder: Path, step: int) -> None:
        self._offload.wait()
        keys = self._average_keys()
        averages = {at: [self._own[parameter][key] for key in keys] for at, parameter in self._positions().items()}
        name = name_snapshot(step, averages)
        self._snapshots = f"{self._snapshots} {name}".lstrip()  # On every process, even if its file fails.
        try:
            write_snapshot(folder / name, averages)
        except (OSError, RuntimeError) as error:  # PyTorch reports a full disk as a RuntimeError.
            warn(f"the snapshot of step {step} could not be written to {folder}, and training goes on: {error}")

    def _steps_taken(self) -> int:
        return int(next((entry["step"] for entry in self._own.values()), 0))

    def _average_keys(self) -> list[str]:
        return [f"average{position}" for position in range(len(self.lengths))]

    def _advance(self, step: Scalar, mass: Scalar) -> tuple[Scalar, Sequence[Scalar] | Tensor]:
        count = mass + 1
        if not isinstance(mass, Tensor):
            return count, [newest_fraction(count, 1 / length) for length in self.lengths]
        key = (self.lengths, mass.device)
        if key not in self._powers:  # It must outlive any graph that reads it.
            self._powers[key] = vector([1 / length for length in self.lengths], mass.device)[:, None]
        return count, newest_fraction(count, self._powers[key])

    def _new_entry(self, parameter: Tensor, step: Scalar) -> Entry:
        # Version 0.1 kept the swapped-out iterate as `aside`, and a distributed checkpoint loads only the keys here.
        return super()._new_entry(parameter, step) | {"aside": 0}

    def _room_to_load(self, parameter: Tensor, entry: Entry) -> Entry:
        room = super()._room_to_load(parameter, entry)
        return room | {"aside": room["swapped"]}  # No checkpoint has a tensor for both.

    def _note_state(self) -> None:
        super()._note_state()
        vars(self)["lengths"] = tuple(self.lengths)
        if not isinstance(self._snapshots, str):  # Version 0.1 had the step and the name of each.
            vars(self)["_snapshots"] = " ".join(name for _, name in self._snapshots)
        for entry in self._own.values():
            if isinstance(entry["swapped"], Tensor) or not entry["swapped"]:
                entry["aside"] = 0

    def _iterate_of_old_swap(self, parameter: Tensor, entry: Entry) -> Tensor:
        iterate, entry["aside"] = entry["aside"], 0
        return iterate

    def _snapshots_on_disk(self) -> dict[Path, int]:
        """Return the files of this run's snapshots, each with the number of iterates that have entered since."""
        sampled = self._steps_taken() // self.every
        found = {}
        for name in self._snapshots.split():
            step = step_of(name)
            if self.folder is None or not is_on_disk(self.folder / name):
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
        coefficients, error = mixture(kept, Profile(count, length), torch.finfo(self._dtype or torch.float32).eps)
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

    def _rebuilt_averages(self) -> Iterator[tuple[Tensor, Tensor | None]]:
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
        # All files are read before anything is returned, so that a damaged one cannot leave a swap half done.
        from_disk: dict[Tensor, Tensor] = {}
        for path in ages:
            wanted = {at: each for at, each in self._positions().items() if path in recipes.get(counts[each], ())}
            for position, stored in read_snapshot(path, wanted).items() if wanted else ():
                parameter = wanted[position]
                from_disk[parameter] = from_disk.get(parameter, 0) + _mix(stored, recipes[counts[parameter]][path])

        def rebuild(parameter: Tensor) -> Tensor:
            kept = [local_shard(self._own[parameter][key]) for key in self._average_keys()]
            average = _mix(kept, recipes[counts[parameter]][None])
            return average.add_(from_disk.pop(parameter).to(average.device)) if parameter in from_disk else average

        return ((parameter, rebuild(parameter) if count else None) for parameter, count in counts.items())


def _improves_at_the_end(scores: dict[float, float], best: float) -> bool:
    """Return whether the best length is the longest, short of 1, and a notable part of its gain came last."""
    shorter = [length for length in scores if 0 < length < 0.75 * best]
    if not shorter or not max(scores) == best < 1:
        return False
    return abs(scores[best] - scores[max(shorter)]) > _NOTABLE_GAIN * abs(scores[best] - scores[0])


def _mix(averages: Sequence[Tensor], coefficients: Sequence[float]) -> Tensor:
    mixed = averages[0].to(wide_dtype(averages[0])) * coefficients[0]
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
