"""The constants of the kernels and of their warm-up. Fractions are of the warm-up."""

from typing import NamedTuple


class Windows(NamedTuple):
    """The schedule by which `Metropolis`, `HMC` and `NUTS` tune themselves."""

    transient: float = 0.5  # Until here, chains may be far out, and step sizes change at their full rate.
    last: float = 0.8  # From here the shape of the moves is fixed, and the step size settles.
    growth: int = 5  # A window spans at least one in this many of the steps before it.
    settling_steps: int = 5  # After the last window, the gain falls as this number over the steps since.
    fewest_to_rank: int = 16  # With this many chains, the denser half stands for all during the transient.
    widest_gap: float = 12.0  # With fewer, it is those within so many nats of the highest, plus one a coordinate.
    most_dense: int = 256  # Coordinates for which a full matrix is tuned.


class PilotSteps(NamedTuple):
    """The start of the warm-up of `HMC` and `NUTS`, in which each chain tunes itself alone."""

    fraction: float = 0.2
    most_steps: int = 40
    leapfrogs: int = 4
    first_step_size: float = 0.3
    smallest_step_size: float = 0.02
    target_acceptance: float = 0.7
    largest_change: float = 1.5  # Of the log of a scale, in one step.
    first_rate: float = 0.8
    last_rate: float = 0.25
    forgiven_fraction: float = 0.3  # Of a steep climb, as an error in the energy.


class Metrics(NamedTuple):
    """How a metric is fitted to draws and their gradients."""

    rows_per_coordinate: int = 3  # That a dense metric needs.
    most_entries: int = 2**19  # Of the draws that a window holds.
    fewest_rows: int = 32  # That a window may hold, however many coordinates there are.
    pooled_from: float = 0.6  # From here, each window keeps the draws of those before it.
    flat_floor: float = 0.01
    dense_ridge: float = 1e-7
    low_rank_ridge: float = 1e-5
    rank: int = 32
    least_stretch: float = 2.0  # A variance within this factor of the diagonal's is left to the diagonal.


class Trajectories(NamedTuple):
    """What `HMC` and `NUTS` share."""

    divergence: float = 1000.0  # An error in the energy, as in Stan.
    early: float = 0.3  # Until here the metric is rough, and long trajectories of tiny steps would be wasted.
    early_leapfrogs: int = 8
    first_step_size: float = 0.2
    chain_gain: float = 0.4  # Of a step size that is tuned on one chain, after the transient.


class Lengths(NamedTuple):
    """The trajectories of `HMC`."""

    first: float = 1.2
    jitter: float = 0.5  # Lengths lie within this fraction of their mean.
    learning_rate: float = 0.05
    square_decay: float = 0.9
    careful_fraction: float = 0.1  # Of the chains take a smaller step, so that none stays where the usual one fails.
    most_credit: float = 1.0  # Each rejection costs a chain a half.
    least_credit: float = -10.0


class Turns(NamedTuple):
    """When `NUTS` ends a trajectory before its U-turn. The momenta at its ends must be opposed beyond chance."""

    opposed_cosine: float = 0.5  # A third of an orbit.
    standard_errors: float = 2.0


class Walks(NamedTuple):
    """The steps of `Metropolis`."""

    target_acceptance: float = 0.234
    one_dimensional_excess: float = 0.206
    fewest_window_steps: int = 10


class Restarts(NamedTuple):
    """When warm-up moves a chain to where another is. Gaps are in nats."""

    times: tuple[float, ...] = (0.3, 0.45, 0.6)  # Late enough for chains to have found their own modes.
    shortest_warmup: int = 20
    leading_fraction: float = 1 / 16  # The chains that the rest are compared with.
    least_gap: float = 12.0
    least_gap_in_sds: float = 5.0  # Of the log-density of a Gaussian.
    least_mass_gap_in_sds: float = 1.0
    blind_gap: float = 20.0  # Where widths cannot be measured, the gap is this, plus so much for each coordinate.
    blind_gap_per_coordinate: float = 3.0
    mass_steps: int = 30
    explorers: int = 64  # That look for a higher mode, when fewer than half as many chains disagree.
    exploring_steps: int = 60


class Ladders(NamedTuple):
    """How `ParallelTempering` spaces its levels."""

    times: tuple[float, ...] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
    fewest_steps: int = 10  # From which to estimate the swap rates.
    fewest_levels: int = 8
    most_levels: int = 48
    target_rate: float = 0.5
    least_rate: float = 0.01  # Rates nearer than this to 0 or 1 say no more about the distance between levels.
    slowest_rate: float = 0.02  # Of the running mean of the swap rates.


WINDOWS = Windows()
PILOT = PilotSteps()
METRICS = Metrics()
TRAJECTORIES = Trajectories()
LENGTHS = Lengths()
TURNS = Turns()
WALKS = Walks()
RESTARTS = Restarts()
LADDERS = Ladders()
