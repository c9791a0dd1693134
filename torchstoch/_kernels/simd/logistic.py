"""The logistic function and its relatives, on vectors."""

import math

from .compiler import inline
from .lanes import Lanes, absolute, exponent, product, to_exponent, total, where_less

# Past this field a unit is taken as certain. That is off by 1e-13, and keeps slow subnormal floats away.
_SATURATION = 30.0
# Adding this rounds a float32 to a whole number n, and leaves the exponent field of 2^n in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG_2 = math.log(2)


@inline
def _power_of_two(power: Lanes) -> Lanes:
    """The series is that of exp(x log 2), around the nearest whole number."""
    rounded = power + _ROUNDER
    x = power - (rounded - _ROUNDER)
    tail = _LOG_2**3 / 6 + x * (_LOG_2**4 / 24 + x * (_LOG_2**5 / 120 + x * (_LOG_2**6 / 720)))
    return (1 + x * (_LOG_2 + x * (_LOG_2**2 / 2 + x * tail))) * to_exponent(rounded)


@inline
def decay(field: Lanes) -> Lanes:
    """exp(-|field|), to a relative error of 2e-6 or less."""
    size = absolute(field)
    result = _power_of_two(where_less(_SATURATION, size, _SATURATION, size) * (-1 / _LOG_2))
    return where_less(_SATURATION, size, 0, result)


@inline
def one_over_sigmoid(field: Lanes) -> Lanes:
    """1 / σ(field). A unit is on if this times a uniform number is below 1, which takes no division."""
    field = where_less(_SATURATION, field, _SATURATION, field)
    field = where_less(field, -_SATURATION, -_SATURATION, field)
    return 1 + _power_of_two(field * (-1 / _LOG_2))


@inline
def log(x: Lanes) -> Lanes:
    """The natural logarithm of positive numbers, to within float32's rounding, by the series of atanh."""
    power = exponent(x * math.sqrt(2))
    near_one = x * to_exponent(_ROUNDER - power)
    ratio = (near_one - 1) / (near_one + 1)
    square = ratio * ratio
    return power * _LOG_2 + ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))


@inline
def sigmoid(field: Lanes) -> Lanes:
    return 1 / one_over_sigmoid(field)


@inline
def softplus_total(field: Lanes) -> float:
    """Σ log(1 + exp(field)) over the lanes, with one logarithm for all of them."""
    return total(where_less(field, 0, 0, field)) + math.log(product(1 + decay(field)))


@inline
def softplus_change(old: Lanes, new: Lanes) -> float:
    """`softplus_total(new) - softplus_total(old)`, with less cancellation."""
    linear = where_less(new, 0, 0, new) - where_less(old, 0, 0, old)
    return total(linear) + math.log(product((1 + decay(new)) / (1 + decay(old))))
