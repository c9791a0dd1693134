"""How `AutoSGD` finds its step size, from a few sums over the parameters. Nothing here branches on a tensor."""

from typing import NamedTuple

from .._scalars import Scalar, maximum, minimum, ratio, where

SQUARE_DECAY = 0.999

_CLIP = 3.0  # No gradient's norm counts for more than this multiple of the recent peak,
_PEAK_DECAY = 0.999  # which fades slowly, so that large gradients that recur are let through.
_FIRST_GRADIENTS = 3

_FIRST_STEP = 1e-4  # Relative to the weights.
_FIRST_STEP_FROM_ZERO = 1e-6
_BLIND_STEP = 0.03  # Relative to the weights: how far the search goes if the gradients say neither yes nor no.
_NORM_AT_ZERO = 3.0  # For that purpose, this is added to the norm of the weights.
_GROWTH = 3.0
_CLEAR_SLOPE = 0.02
_CHANCE_SLOPE = 3.0  # Over √length: the cosine that two unrelated vectors may have.
_CERTAIN_SLOPE = 0.5
_PATIENCE = 3
_LONGEST_SEARCH = 40
_HEAD_START = 3  # The search counts as this many steps of DoWG.

# A smaller `lr` shortens the distance, which would shrink the step a second time, until learning stalls. Dividing the
# distance by `lr` would cancel `lr` altogether. With this power of it, the step stays roughly in proportion.
_LR_POWER = 0.75


class Finder(NamedTuple):
    """The numbers that a group carries from step to step. Distances are root mean squares over the coordinates."""

    count: Scalar = 0.0
    step_size: Scalar = 0.0  # Of the last step, with `lr`.
    peak_lr: Scalar = 0.0
    weight_size: Scalar = 0.0  # The root mean square of the initial weights.
    mean_square: Scalar = 0.0  # A running mean of ‖g‖², with the weights of the coordinates' own.
    peak_square: Scalar = 0.0
    trial_step: Scalar = 0.0  # The search's step size, without `lr`.
    misses: Scalar = 0.0  # Steps in a row on which the search did not grow. It has ended at `_PATIENCE`.
    distance: Scalar = 0.0  # Of the average from the start.
    radius: Scalar = 0.0  # The largest distance so far.
    search_radius: Scalar = 0.0  # The radius when the search ended.
    gradient_sum: Scalar = 0.0  # Σ r² ‖g‖²
    mass: Scalar = 0.0  # Σ k r²

    @property
    def is_searching(self) -> Scalar:
        return self.misses < _PATIENCE

    def without_search(self) -> "Finder":
        return self._replace(misses=float(_PATIENCE), search_radius=self.radius)


class Move(NamedTuple):
    """What one step does to each coordinate, whose gradient g is first multiplied by `clip`.

    Its mean square becomes `keep` · itself + `add` · g². The iterate then moves by `step_size`, and takes the part
    `fraction` of the average. The defaults change nothing.
    """

    clip: Scalar = 1.0
    keep: Scalar = 1.0
    add: Scalar = 0.0
    step_size: Scalar = 0.0
    fraction: Scalar = 0.0


def advance(old: Finder, lr: Scalar, square: Scalar, slope: Scalar, length: int) -> tuple[Finder, Move]:
    """Return the numbers after one more step, except for the new `distance`, and that step.

    Args:
        old: The numbers before it.
        lr: The group's factor, which is positive.
        square: The squared norm of the gradient, which is positive.
        slope: The cosine between the gradient and the way that the weights have come. Only the search uses it.
        length: The number of coordinates.
    """
    count = old.count + 1
    peak_lr = maximum(old.peak_lr, lr)
    clipped = where(old.peak_square > 0, minimum(square, _CLIP**2 * old.peak_square), square)
    # The first gradients have no peak to be clipped to, so an outlier among them is shrunk once it shows as one.
    was_outlier = (count <= _FIRST_GRADIENTS) & (old.mean_square > _CLIP**2 * square)
    shrink = where(was_outlier, ratio(_CLIP**2 * square, old.mean_square), 1)
    add = (1 - SQUARE_DECAY) / (1 - SQUARE_DECAY**count)
    keep = (1 - add) * shrink
    mean_square = keep * old.mean_square + add * clipped

    # Small gradients count for less. Most examples may want a longer step while a few, with large losses, do not.
    trial_step, misses = _search(old, peak_lr, slope * ratio(clipped, mean_square) ** 0.5, length)
    is_searching = misses < _PATIENCE
    radius = where(is_searching, lr * trial_step, maximum(old.distance, where(old.is_searching, 0, old.radius)))
    radius = where(radius > 0, radius, old.radius)
    search_radius = where(old.is_searching, radius, old.search_radius)
    earlier_sum = where(old.is_searching, _HEAD_START * radius**2 * mean_square, old.gradient_sum)
    gradient_sum = earlier_sum + radius**2 * clipped
    reach = search_radius + ratio(radius - search_radius, peak_lr**_LR_POWER)
    step_size = lr * where(is_searching, trial_step, reach * radius * ratio(mean_square, gradient_sum) ** 0.5)
    mass = old.mass + count * radius**2

    new = old._replace(
        count=count,
        step_size=step_size,
        peak_lr=peak_lr,
        mean_square=mean_square,
        peak_square=maximum(_PEAK_DECAY**2 * old.peak_square, clipped),
        trial_step=trial_step,
        misses=misses,
        radius=radius,
        search_radius=search_radius,
        gradient_sum=gradient_sum,
        mass=mass,
    )
    return new, Move(ratio(clipped, square) ** 0.5, keep, add, step_size, ratio(count * radius**2, mass))


def _search(old: Finder, lr: Scalar, slope: Scalar, length: int) -> tuple[Scalar, Scalar]:
    """Return the new `trial_step` and `misses`. The step grows for as long as the loss falls along the way taken."""
    is_uphill = slope >= _CLEAR_SLOPE
    is_small = _GROWTH * lr * old.trial_step < _BLIND_STEP * (old.weight_size + _NORM_AT_ZERO / length**0.5)
    could_be_chance = slope < min(_CLEAR_SLOPE + _CHANCE_SLOPE / length**0.5, _CERTAIN_SLOPE)
    grows = (slope < -_CLEAR_SLOPE) | (could_be_chance & is_small)
    held_step = where(is_uphill & (old.misses == 0), old.trial_step / _GROWTH, old.trial_step)
    trial_step = where(grows, _GROWTH * old.trial_step, held_step)
    misses = where(old.count < _LONGEST_SEARCH, where(grows, 0, old.misses + 1), _PATIENCE)

    is_first = old.count == 0
    first_step = where(old.weight_size > 0, _FIRST_STEP * old.weight_size, _FIRST_STEP_FROM_ZERO)
    has_vote = old.is_searching & (old.count > 0)
    trial_step = where(is_first, first_step, where(has_vote, trial_step, old.trial_step))
    return trial_step, where(has_vote, misses, old.misses)
