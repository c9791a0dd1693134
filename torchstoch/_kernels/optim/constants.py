"""The constants of `AutoSGD` and of stochastic rounding, which the kernels share with their plain twins."""

PULL = 0.9  # How far from the iterate toward the average the gradient is taken.
SQUARE_DECAY = 0.999

FLOOR = 0.1  # Of a parameter's mean gradient size. It keeps rarely used coordinates from leaping.
GROUP_FLOOR = 1e-4  # Of the group's. It holds still a parameter whose gradient is only rounding error.
TINIEST_FLOOR = 1e-30
FULL_VOTE = 256  # The slope of a smaller parameter is noisy, and counts for less.
LEAST_PROGRESS = 0.1  # Of the last step. A parameter that is nearer to its start is being held back by the loop,
LEAST_GRADIENT = 100 * GROUP_FLOOR  # unless its gradient is so small that the floor holds it.

CLIP = 3.0  # No gradient's norm counts for more than this multiple of the recent peak,
PEAK_DECAY = 0.999  # which fades slowly, so that large gradients that recur are let through.
FIRST_GRADIENTS = 3

FIRST_STEP = 1e-4  # Relative to the weights.
FIRST_STEP_FROM_ZERO = 1e-6
BLIND_STEP = 0.03  # Relative to the weights: how far the search goes if the gradients say neither yes nor no.
NORM_AT_ZERO = 3.0  # For that purpose, this is added to the norm of the weights.
GROWTH = 3.0
CLEAR_SLOPE = 0.02
CHANCE_SLOPE = 3.0  # Over √length: the cosine that two unrelated vectors may have.
CERTAIN_SLOPE = 0.5
PATIENCE = 3
LONGEST_SEARCH = 40
HEAD_START = 3  # The search counts as this many steps of DoWG.

# A smaller `lr` shortens the distance, which would shrink the step a second time, until learning stalls. Dividing the
# distance by `lr` would cancel `lr` altogether. With this power of it, the step stays roughly in proportion.
LR_POWER = 0.75

CHECKSUM_MODULUS = 16_777_213  # The largest prime that float32 holds with all the whole numbers below it.

# Odd multipliers, as int32, that hash a step and a position into the noise of stochastic rounding.
STEP_MIX = 0x61C88647
FIRST_MIX = 0x7FEB352D
SECOND_MIX = 0x2C1B3C6D
LARGEST_NAN = 0x7FFF0000  # Noise that is added to larger bits would carry into the sign.
