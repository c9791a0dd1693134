"""How `AutoSGD` finds its step size, from a few sums over the parameters. Nothing here branches on a tensor."""

from typing import NamedTuple

from ..._kernels.optim.constants import (
    BLIND_STEP,
    CERTAIN_SLOPE,
    CHANCE_SLOPE,
    CLEAR_SLOPE,
    CLIP,
    FIRST_GRADIENTS,
    FIRST_STEP,
    FIRST_STEP_FROM_ZERO,
    GROWTH,
    HEAD_START,
    LONGEST_SEARCH,
    LR_POWER,
    NORM_AT_ZERO,
    PATIENCE,
    PEAK_DECAY,
    SQUARE_DECAY,
)
from .._scalars import Scalar, maximum, minimum, ratio, where


class Finder(NamedTuple):
    """The numbers that a group carries from step to step. Distances are root mean squares over the coordinates."""

    count: Scalar = 0.0
    step_size: Scalar = 0.0  # Of the last step, with `lr`.
    peak_lr: Scalar = 0.0
    weight_size: Scalar = 0.0  # The root mean square of the initial weights.
    mean_square: Scalar = 0.0  # A running mean of ‖g‖², with the weights of the coordinates' own.
    peak_square: Scalar = 0.0
    trial_step: Scalar = 0.0  # The search's step size, without `lr`.
    misses: Scalar = 0.0  # Steps in a row on which the search did not grow. It has ended at `PATIENCE`.
    distance: Scalar = 0.0  # Of the average from the start.
    radius: Scalar = 0.0  # The largest distance so far.
    search_radius: Scalar = 0.0  # The radius when the search ended.
    gradient_sum: Scalar = 0.0  # Σ r² ‖g‖²
    mass: Scalar = 0.0  # Σ k r²

    @property
    def is_searching(self) -> Scalar:
        return self.misses < PATIENCE

    def without_search(self) -> "Finder":
        return self._replace(misses=float(PATIENCE), search_radius=self.radius)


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
    clipped = where(old.peak_square > 0, minimum(square, CLIP**2 * old.peak_square), square)
    # The first gradients have no peak to be clipped to, so an outlier among them is shrunk once it shows as one.
    was_outlier = (count <= FIRST_GRADIENTS) & (old.mean_square > CLIP**2 * square)
    shrink = where(was_outlier, ratio(CLIP**2 * square, old.mean_square), 1)
    add = (1 - SQUARE_DECAY) / (1 - SQUARE_DECAY**count)
    keep = (1 - add) * shrink
    mean_square = keep * old.mean_square + add * clipped

    # Small gradients count for less. Most examples may want a longer step while a few, with large losses, do not.
    trial_step, misses = _search(old, peak_lr, slope * ratio(clipped, mean_square) ** 0.5, length)
    is_searching = misses < PATIENCE
    radius = where(is_searching, lr * trial_step, maximum(old.distance, where(old.is_searching, 0, old.radius)))
    radius = where(radius > 0, radius, old.radius)
    search_radius = where(old.is_searching, radius, old.search_radius)
    earlier_sum = where(old.is_searching, HEAD_START * radius**2 * mean_square, old.gradient_sum)
    gradient_sum = earlier_sum + radius**2 * clipped
    reach = search_radius + ratio(radius - search_radius, peak_lr**LR_POWER)
    step_size = lr * where(is_searching, trial_step, reach * radius * ratio(mean_square, gradient_sum) ** 0.5)
    mass = old.mass + count * radius**2

    new = old._replace(
        count=count,
        step_size=step_size,
        peak_lr=peak_lr,
        mean_square=mean_square,
        peak_square=maximum(PEAK_DECAY**2 * old.peak_square, clipped),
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
    is_uphill = slope >= CLEAR_SLOPE
    is_small = GROWTH * lr * old.trial_step < BLIND_STEP * (old.weight_size + NORM_AT_ZERO / length**0.5)
    could_be_chance = slope < min(CLEAR_SLOPE + CHANCE_SLOPE / length**0.5, CERTAIN_SLOPE)
    grows = (slope < -CLEAR_SLOPE) | (could_be_chance & is_small)
    held_step = where(is_uphill & (old.misses == 0), old.trial_step / GROWTH, old.trial_step)
    trial_step = where(grows, GROWTH * old.trial_step, held_step)
    misses = where(old.count < LONGEST_SEARCH, where(grows, 0, old.misses + 1), PATIENCE)

    is_first = old.count == 0
    first_step = where(old.weight_size > 0, FIRST_STEP * old.weight_size, FIRST_STEP_FROM_ZERO)
    has_vote = old.is_searching & (old.count > 0)
    trial_step = where(is_first, first_step, where(has_vote, trial_step, old.trial_step))
    return trial_step, where(has_vote, misses, old.misses)
