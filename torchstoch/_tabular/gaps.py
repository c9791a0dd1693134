"""New cells for the gaps of a frame."""

import copy
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._data.columns.column import Column
from .._data.columns.filling import spelled_like
from .._data.columns.schema import Schema
from .._data.columns.spans import keep_spans, places_of
from .._progress import Bar
from .._seeds import derive_seed
from ..nn import DBN, RBM

Numbers = NDArray[np.float64]

_PIECE_UNITS = 10**7
_STEPS = 60
_CHAINS_FOR_A_CURVED_MEAN = 32  # The noise of so many draws adds 3% to the squared error of a filled value.
_MOST_LIKELIEST_OF = 10  # Numbers with so few values may be codes, whose mean would be none of them.
_NEVER = 30.0  # Nats.


class GapFiller:
    """Finds new cells for the gaps of a frame: each a random draw, or the likeliest label or the expected value."""

    def __init__(
        self, model: RBM | DBN, schema: Schema, draws: bool, seed: int, steps: int | None, progress: bool
    ) -> None:
        self.model = model
        self.schema = schema
        self.draws = draws
        self.seed = seed
        self.steps = _STEPS if steps is None else steps
        self.progress = progress
        self.rng = np.random.default_rng(seed)

    def new_cells(self, frame: Any, name: str) -> dict[int, Any]:
        """Return, by the position of each column that has gaps, its new cells in a series indexed by their rows."""
        import pandas

        pairs = list(self.schema._cells(frame, name))
        numbers = np.stack([column._encode(cells) for column, cells in pairs], 1).astype(np.float64)
        gaps = np.stack([column._gaps(cells) for column, cells in pairs], 1)
        values = np.full(numbers.shape, np.nan)
        self._fill(self.model, numbers, values, "gaps")

        # An empty cell that the model has a code for tells of its row's other cells, so it is filled after them.
        codes = np.nan_to_num(numbers).clip(-1, 2**30).astype(np.int32)
        for place, column in enumerate(self.schema.columns):
            if column._empty_code is not None:
                for rule in [rule for rule in self.schema.rules if place in rule.columns]:
                    gaps[:, place] &= ~rule.forces(codes, place, column._empty_code)
                numbers[gaps[:, place], place] = np.nan
        if np.isnan(numbers).any():
            self._fill(self._without_empties(), numbers, values, "empties")

        times = {place: values[:, place] for place in places_of(self.schema.spans)}
        for place, own in times.items():
            column, cells = pairs[place]
            np.copyto(own, column._values(cells), where=~gaps[:, place])
        is_fixed = {place: ~gaps[:, place] for place in times}
        keep_spans(self.schema.spans, self.schema.columns, times, is_fixed, self.rng if self.draws else None)

        changes = {}
        for place, position in enumerate(self.schema.positions_in(frame, name)):
            column, cells = pairs[place]
            if len(rows := np.flatnonzero(gaps[:, place] & ~np.isnan(values[:, place]))):
                changes[position] = pandas.Series(spelled_like(cells, column, values[rows, place]), rows, object)
        return changes

    def _unit_slices(self) -> list[slice]:
        widths = [size or 1 for size in self.model._units.categories(self.model.n_visible)]
        return [slice(*each) for each in pairwise([0, *accumulate(widths)])]

    @torch.no_grad()
    def _without_empties(self) -> RBM | DBN:
        twin = copy.deepcopy(self.model)
        stack = twin._stack()
        bias = stack.directed[0].generative.bias if stack.directed else stack.top.visible_bias
        for column, units in zip(self.schema.columns, self._unit_slices(), strict=True):
            bias[units.stop - 1] -= _NEVER * column.can_be_empty
        return twin

    def _fill(self, model: RBM | DBN, numbers: Numbers, values: Numbers, label: str) -> None:
        """Replace each NaN in the model's `numbers`, and put in `values` what it stands for, or a label's code."""
        incomplete = np.flatnonzero(np.isnan(numbers).any(1))
        size = max(1, _PIECE_UNITS // model._widths()[0])
        is_curved = any(column.scale for column in self.schema.columns)
        chains = 2 if self.draws else _CHAINS_FOR_A_CURVED_MEAN if is_curved else 8
        is_quiet = not self.progress or len(incomplete) <= size
        with Bar(desc=f"filling {label}", total=len(incomplete), unit="row", leave=False, disable=is_quiet) as bar:
            for start in range(0, len(incomplete), size):
                rows = incomplete[start : start + size]
                known = ~np.isnan(numbers[rows])
                seed = derive_seed(self.seed, label, start)
                given = np.nan_to_num(numbers[rows])
                result = model.impute(given, known, chains=chains, steps=self.steps, seed=seed, progress=self.progress)
                numbers[rows], found = (self._drawn if self.draws else self._best)(result, given, known)
                values[rows] = np.where(known, values[rows], found)
                bar.update(len(rows))

    def _drawn(self, result: Any, given: Numbers, known: NDArray[np.bool_]) -> tuple[Numbers, Numbers]:
        numbers = np.where(known, given, result.draws[0].cpu().double().numpy())
        numbers = self.schema._repaired(numbers, known, self.rng)
        values = numbers.copy()
        for place, column in enumerate(self.schema.columns):
            if column.bins is not None:
                codes = numbers[:, place].astype(np.int64).clip(max=len(column.bins) - 1)
                values[:, place] = column.bins.draw(codes, self.rng)
            elif not column.labels:
                values[:, place] = column._unscaled(numbers[:, place])
        return numbers, self._without_empty_codes(numbers, values)

    def _best(self, result: Any, given: Numbers, known: NDArray[np.bool_]) -> tuple[Numbers, Numbers]:
        columns = self.schema.columns
        means = (result.mean if result.probabilities is None else result.probabilities).cpu().double().numpy()
        numbers = given.copy()
        values = given.copy()
        probabilities = {}
        for place, (column, units) in enumerate(zip(columns, self._unit_slices(), strict=True)):
            if not column._size:
                numbers[:, place] = result.mean[:, place].cpu().double().numpy()
                # On a curved scale, the mean of the model's numbers is not that of the values.
                draws = result.draws[..., place].cpu().double().numpy() if column.scale else numbers[None, :, place]
                values[:, place] = column._unscaled(draws).mean(0)
                if column.kind != "gaussian":
                    values[:, place] = numbers[:, place] = numbers[:, place].round()
                continue
            chances = means[:, units]
            chances = np.hstack([1 - chances, chances]) if chances.shape[1] < column._size else chances
            if column._pooled_code is not None:  # It stands for many labels, each of which is rare.
                chances[:, column._pooled_code] *= 1e-6
            probabilities[place] = chances
            numbers[:, place], values[:, place] = self._best_of(column, place, chances)
        numbers = np.where(known, given, numbers)
        repaired = self.schema._repaired(numbers, known, self.rng, probabilities)
        for place, column in enumerate(columns):
            codes = repaired[:, place]
            if column.bins is not None:
                typical = column.bins.typical_values()[codes.astype(np.int64).clip(max=len(column.bins) - 1)]
                values[:, place] = np.where(codes == numbers[:, place], values[:, place], typical)
            elif column.labels:
                values[:, place] = codes
        return repaired, self._without_empty_codes(repaired, values)

    def _best_of(self, column: Column, place: int, chances: Numbers) -> tuple[Any, Any]:
        """Return the best guess at each row's code and at its value."""
        bins = column.bins
        if bins is None:
            return (chances.argmax(1),) * 2
        chances = chances[:, : len(bins)] + 1e-300
        chances /= chances.sum(1, keepdims=True)
        is_in_rule = any(place in rule.columns for rule in self.schema.rules)
        if bins.is_discrete and (len(bins) <= _MOST_LIKELIEST_OF or is_in_rule):
            codes = chances.argmax(1)
        elif column.times is not None:  # The median, which a date that stands for "never" does not drag away.
            codes = (chances.cumsum(1) < 0.5).sum(1)
        else:
            expected = chances @ bins.means()
            if not bins.is_discrete:
                return bins.codes(bins.rounded(expected)), bins.rounded(expected)
            codes = abs(expected[:, None] - bins.typical_values()).argmin(1)
        return codes, bins.typical_values()[codes]

    def _without_empty_codes(self, numbers: Numbers, values: Numbers) -> Numbers:
        empty_codes = np.array([column._empty_code for column in self.schema.columns], float)
        return np.where(numbers == empty_codes, np.nan, values)
