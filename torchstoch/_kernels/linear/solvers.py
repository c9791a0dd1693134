"""The steps of `optim`'s methods on a linear model, each of which costs only the non-zeros of its rows.

Shrinking, averaging and the mean gradient would each touch every weight, so they are kept as a few scales:

    SGD:            weights = s₀ V            average = s₁ U + s₂ V
    SAGA and SVRG:  weights = s₀ V + s₁ M     with M the mean gradient

V, U and M have one row for each output.
"""

import math

import numpy as np

from ..simd.compiler import inline, serial
from .arguments import LazyWeights, Loss, Reals, Schedule, StepSettings, Table, Visits
from .examples import add, add_to_both, differentiate, dot, dot_both, entries, entry, look_ahead, squared_length

_LEAST_SCALE = 0.05  # Below this the two terms of the average would cancel to fewer digits than they have.


@inline
def _recombine(vectors: Reals, active: range, upper: tuple[float, float], lower: tuple[float, float]) -> None:
    """Replace the two halves of `vectors` with mixtures of both, whose factors are `upper` and `lower`."""
    outputs = len(vectors) // 2
    for output in active:
        for column in range(vectors.shape[1]):
            first = vectors[output, column]
            second = vectors[outputs + output, column]
            vectors[output, column] = upper[0] * first + upper[1] * second
            vectors[outputs + output, column] = lower[0] * first + lower[1] * second


@inline
def _squared_norm(vectors: Reals) -> float:
    """Return ‖V‖²."""
    total = 0.0
    for output in range(len(vectors) // 2):
        for value in vectors[output]:
            total += np.float64(value) ** 2
    return total


@serial
def sgd(
    table: Table,
    visits: Visits,
    loss: Loss,
    settings: StepSettings,
    state: LazyWeights,
    schedule: Schedule,
    project: bool,
    moving: tuple[int, int],
) -> float:
    """Take the steps of `schedule`, and return the sum of the losses that they met.

    Only the outputs from `moving[0]` up to `moving[1]` move. A fourth scale follows ‖V‖², for projection onto the ball
    of radius 1/√l2.
    """
    vectors = state.vectors
    biases = state.biases
    outputs = len(vectors) // 2
    active = range(moving[0], moving[1])
    total = 0.0
    slopes = np.empty((settings.batch_size, outputs))
    scale, kept, mixed, norm = state.scales
    for step in range(len(schedule.rates)):
        start = step * settings.batch_size
        count = min(settings.batch_size, len(visits.rows) - start)
        for at in range(count):
            look_ahead(table, visits, loss.targets, start + at)
            for output in active:
                slopes[at, output] = scale * dot(table, visits.rows[start + at], vectors, output) + biases[output]
            total += differentiate(loss, visits.examples[start + at], slopes, at, active)

        lr = schedule.rates[step]
        scale *= 1 - lr * settings.l2
        if scale < _LEAST_SCALE or kept < 1e-9:
            _recombine(vectors, active, (scale, 0.0), (mixed, kept))
            scale = 1.0
            kept = 1.0
            mixed = 0.0
            norm = _squared_norm(vectors) if project else 0.0
        for at in range(count):
            row = visits.rows[start + at]
            for output in active:
                if slopes[at, output] != 0:
                    change = -lr * slopes[at, output] / (count * scale)
                    if project:
                        norm += change * (2 * dot(table, row, vectors, output) + change * squared_length(table, row))
                    add_to_both(table, row, change, -change * mixed / kept, vectors, output)
                    biases[output] += settings.bias_rate * change * scale
        if project and settings.l2 * scale * scale * norm > 1:
            scale = 1 / math.sqrt(settings.l2 * norm)

        blend = schedule.blends[step]
        if blend == 1:  # Nothing of the old average is left, and a scale of 0 could not be divided by.
            _recombine(vectors, active, (1.0, 0.0), (0.0, 0.0))
            kept = 1.0
            mixed = scale
        else:
            kept *= 1 - blend
            mixed += blend * (scale - mixed)
        for output in active:
            biases[outputs + output] += blend * (biases[output] - biases[outputs + output])
    state.scales[0] = scale
    state.scales[1] = kept
    state.scales[2] = mixed
    state.scales[3] = norm
    return total


@serial
def corrected_sgd(
    table: Table,
    visits: Visits,
    loss: Loss,
    settings: StepSettings,
    state: LazyWeights,
    lr: float,
    old_slopes: Reals,
    remembers: bool,
) -> float:
    """Step along each gradient, less the one in `old_slopes`, plus their mean, and return the sum of the losses met.

    SAGA `remembers` the new slope, and SVRG does not.
    """
    vectors = state.vectors
    biases = state.biases
    outputs = len(vectors) // 2
    total = 0.0
    slopes = np.empty((settings.batch_size, outputs))
    scale, drift = state.scales
    shrink = 1 - lr * settings.l2
    bias_lr = lr * settings.bias_rate
    for start in range(0, len(visits.rows), settings.batch_size):
        count = min(settings.batch_size, len(visits.rows) - start)
        for at in range(count):
            look_ahead(table, visits, old_slopes, start + at)
            for output in range(outputs):
                own, mean = dot_both(table, visits.rows[start + at], vectors, output, outputs + output)
                slopes[at, output] = scale * own + drift * mean + biases[output]
            total += differentiate(loss, visits.examples[start + at], slopes, at, range(outputs))

        scale *= shrink
        drift = drift * shrink - lr
        if scale < _LEAST_SCALE:
            _recombine(vectors, range(outputs), (scale, drift), (0.0, 1.0))
            scale = 1.0
            drift = 0.0
        for output in range(outputs):
            biases[output] -= bias_lr * biases[outputs + output]
        for at in range(count):
            row = visits.rows[start + at]
            example = visits.examples[start + at]
            for output in range(outputs):
                correction = slopes[at, output] - old_slopes[example, output]
                to_mean = correction / len(old_slopes) if remembers else 0.0
                change = -(lr * correction / count + drift * to_mean) / scale
                biases[output] -= bias_lr * correction / count
                if remembers:
                    add_to_both(table, row, change, to_mean, vectors, output)
                    biases[outputs + output] += to_mean
                    old_slopes[example, output] = slopes[at, output]
                else:
                    add(table, row, change, vectors, output)
    state.scales[0] = scale
    state.scales[1] = drift
    return total


@serial
def adagrad(table: Table, visits: Visits, loss: Loss, rates: Reals, coefficients: Reals, squares: Reals) -> None:
    """Make a pass of AdaGrad on the loss alone.

    The learning `rates`, each output's `coefficients` and the sums of their gradients' `squares` end with the bias.
    """
    outputs = len(coefficients)
    slopes = np.empty((1, outputs))
    for position in range(len(visits.rows)):
        look_ahead(table, visits, loss.targets, position)
        row = visits.rows[position]
        for output in range(outputs):
            slopes[0, output] = dot(table, row, coefficients, output) + coefficients[output, -1]
        differentiate(loss, visits.examples[position], slopes, 0, range(outputs))
        for output in range(outputs):
            slope = slopes[0, output]
            for at in entries(table, row):
                column, value = entry(table, row, at)
                gradient = slope * value
                squares[output, column] += gradient * gradient
                coefficients[output, column] -= rates[column] * gradient / math.sqrt(squares[output, column] + 1e-300)
            squares[output, -1] += slope * slope
            coefficients[output, -1] -= rates[-1] * slope / math.sqrt(squares[output, -1] + 1e-300)
