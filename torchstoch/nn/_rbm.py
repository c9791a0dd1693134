"""The restricted Boltzmann machine."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._checks import check_count, check_finite, memory_advice
from .._data.frames import is_frame
from .._data.rows import as_mask, as_tensor
from .._kernels.belief_nets.interface import Backend, Machine, States
from .._modes.pool import SWEEPS_BETWEEN_CHOICES, Pool
from .._modes.sampling import SampleRequest, sample_fields
from .._units import BINARY, Units, Weights, build_units, softplus
from ._belief_net import BeliefNet, layer_stage
from ._inputs import as_units, as_values, sparse_in_pieces
from ._stack import Stack

INITIAL_WEIGHT_SD = 0.01
# The methods that define the law, with the layers that each takes. Kernels read the weights and call none of them.
_LAW = {
    "energy": ("visible", "hidden"),
    "free_energy": ("visible",),
    "hidden_probabilities": ("visible",),
    "visible_mean": ("hidden",),
    "visible_probabilities": ("hidden",),
}
_PROBES = 8


class RBM(BeliefNet):
    """A restricted Boltzmann machine: P(v, h) ∝ exp(aᵀv + bᵀh + hᵀWv).

    Methods take tensors or arrays of shape (..., units), flatten images such as (N, 1, 28, 28), and return
    tensors on the module's device and in its dtype.

    Args:
        n_visible: The number of values in a row of data.
        n_hidden: The number of hidden units, which are binary.
        visible: "binary", "spin", "categorical", "ordered" or "gaussian", or a list with the kind of each column.
            Spins are −1 or 1, enter as (v + 1) / 2, and cannot be listed with other kinds. A categorical column
            holds whole numbers from 0, and has a unit for each, of which one is on. An ordered one is the same,
            but `fit` and `PCD` keep its weights piecewise linear across the categories. Gaussian values enter as
            x = (v − center) / sd, with a factor N(x; 0, I) more, so that v given h is normal with mean
            center + sd (a + Wᵀh). `fit` sets the center from the data and learns the sd.
        categories: The number of categories in all the categorical columns, or a list with an entry for every column.
            That of an ordered column may list the place of each category on the line, with None for one that has none.
        device: Where the parameters are kept.
        dtype: Their floating-point type.

    Attributes:
        weight: W, of shape (n_hidden, visible units). The units are in the order of their columns and categories.
        visible_bias: a.
        hidden_bias: b.
        gaussian: For Gaussian units, their `center`, their `sd` and the parameter `log_sd`. Among columns of other
            kinds, they are `mixed.gaussian`.

    Example:
        >>> rbm = RBM(6, 3)
        >>> rbm(torch.ones(4, 6)).shape
        torch.Size([4, 3])
        >>> rbm.gibbs(torch.zeros(100, 6), steps=10).shape
        torch.Size([100, 6])
    """

    _kind = "RBM"
    _plan = "contrastive divergence"
    _estimator = "partition function"

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        visible: str | Sequence[str] = "binary",
        categories: int | Sequence[int | None] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        n_visible = check_count("n_visible", n_visible)
        n_hidden = check_count("n_hidden", n_hidden)
        like = torch.empty(0, device=device, dtype=dtype)
        units = build_units(visible, categories, n_visible, like)
        width = units.width(n_visible)
        self.weight = nn.Parameter(like.new_empty(n_hidden, width))
        self.visible_bias = nn.Parameter(like.new_empty(width))
        self.hidden_bias = nn.Parameter(like.new_empty(n_hidden))
        self._hold_units(units)
        self.reset_parameters()

    @classmethod
    def _empty(cls, sizes: list[int], options: dict[str, Any]) -> Self:
        return cls(*sizes, **options, device="meta")

    @property
    def n_hidden(self) -> int:
        """The number of hidden units."""
        return self.hidden_bias.numel()

    def _widths(self) -> list[int]:
        return [self.visible_bias.numel(), self.hidden_bias.numel()]

    def _shapes(self) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
        width, hidden = self._widths()
        return {
            "weight": (self.weight, (hidden, width)),
            "visible_bias": (self.visible_bias, (width,)),
            "hidden_bias": (self.hidden_bias, (hidden,)),
        }

    def _stack(self) -> Stack["RBM"]:
        return Stack([], self)

    def _guess_record(self) -> frozenset[str]:
        return frozenset([layer_stage(0)] if self.visible_bias.any() or self.hidden_bias.any() else [])

    def _overridden(self) -> list[str]:
        """Return the names of the methods of the law that are not the library's own."""
        return [name for name in _LAW if getattr(getattr(self, name), "__func__", None) is not getattr(RBM, name)]

    def _recompute_weights(self) -> None:
        """`prune` and the older `weight_norm` bring their tensor up to date only when the module is called."""
        if "weight" in vars(self) or "visible_bias" in vars(self) or "hidden_bias" in vars(self):
            with torch.enable_grad():  # A loss may go on to use the tensor.
                self(self._like.new_full((1, self.n_visible), self._units.any_value))

    @torch.no_grad()
    def _check(self) -> None:
        """An override may log or convert, so it is refused only if it gives other values."""
        super()._check()
        self._recompute_weights()
        for name in self._overridden():
            generator = torch.Generator(self.weight.device).manual_seed(0)
            visible = self._units.draw(self.weight.new_zeros(_PROBES, self._widths()[0]), generator)
            hidden = BINARY.draw(self.weight.new_zeros(_PROBES, self.n_hidden), generator)
            probes = {"visible": self._units.decode(visible), "hidden": hidden}
            arguments = [probes[layer] for layer in _LAW[name]]
            expected = getattr(RBM, name)(self, *arguments)
            if not torch.allclose(getattr(self, name)(*arguments).to(expected), expected, 1e-4, 1e-4, equal_nan=True):
                raise ValueError(
                    f"{type(self).__name__} overrides {name} with another law, but sampling, training, likelihoods "
                    "and files use only the weights, and would ignore it; override gibbs too and train with "
                    "ContrastiveDivergence, or express the change as a parametrization of the weights"
                )

    def reset_parameters(self) -> None:
        """Start again with small random weights, and with zero biases, which training sets from the data."""
        self._record = frozenset()
        self._summary = None
        if self.weight.is_meta:  # Drawing on the meta device would import half a second of PyTorch.
            return
        nn.init.normal_(self.weight, std=INITIAL_WEIGHT_SD)
        nn.init.zeros_(self.visible_bias)
        nn.init.zeros_(self.hidden_bias)
        self._units.reset_parameters()

    def extra_repr(self) -> str:
        return f"n_visible={self.n_visible}, n_hidden={self.n_hidden}"

    @sparse_in_pieces
    def forward(self, visible: Tensor) -> Tensor:
        """Return the features of `visible`: its hidden probabilities, of shape (..., n_hidden), differentiably."""
        return self.hidden_probabilities(self._as_visible(visible))

    def _activities(self, visible: Tensor) -> Tensor:
        if is_frame(visible) or any(self._units.categories(1)):  # A wrong code would pass for no category at all.
            visible = self._as_visible(visible)
        return self._units.encode(as_units(visible, self.n_visible, self.weight, "visible"))

    def _visible_terms(self, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms of −E without h, and the hidden units' fields."""
        activities = self._activities(visible)
        statistic = self._units.statistic(activities)
        own_terms = (statistic * self.visible_bias + self._units.log_base(activities)).sum(-1)
        return own_terms, linear(statistic, self.weight, self.hidden_bias)

    def _visible_fields(self, hidden: Tensor) -> Tensor:
        return linear(as_units(hidden, self.n_hidden, self.weight, "hidden"), self.weight.T, self.visible_bias)

    def energy(self, visible: Tensor, hidden: Tensor) -> Tensor:
        """Return E(v, h) = −aᵀv − bᵀh − hᵀWv. The batch dimensions of `visible` and `hidden` broadcast."""
        own_terms, fields = self._visible_terms(visible)
        return -own_terms - (as_units(hidden, self.n_hidden, self.weight, "hidden") * fields).sum(-1)

    @sparse_in_pieces
    def free_energy(self, visible: Tensor) -> Tensor:
        """Return F(v) = −aᵀv − Σ softplus(b + Wv) for each row of `visible`, so that P(v) = exp(−F(v)) / Z."""
        own_terms, fields = self._visible_terms(visible)
        return -own_terms - softplus(fields).sum(-1)

    @sparse_in_pieces
    def hidden_probabilities(self, visible: Tensor) -> Tensor:
        """Return P(h = 1 | `visible`) = σ(b + Wv), of shape (..., n_hidden)."""
        return linear(self._units.statistic(self._activities(visible)), self.weight, self.hidden_bias).sigmoid()

    def visible_probabilities(self, hidden: Tensor) -> Tensor:
        """Return P(v = 1 | `hidden`) for each visible unit, which for binary ones is σ(a + Wᵀh)."""
        if not self._units.holds_bits:
            raise ValueError(f"{self._units.kind} units have no probabilities; use visible_mean or sample_visible")
        return self._units.moments(self._visible_fields(hidden))[0]

    def visible_mean(self, hidden: Tensor) -> Tensor:
        """Return E[v | `hidden`] for each visible unit, of any kind."""
        return self._units.as_means(self._units.moments(self._visible_fields(hidden))[0])

    @torch.no_grad()
    @sparse_in_pieces
    def sample_hidden(self, visible: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Return a draw from P(h | `visible`), by `generator` or else by PyTorch's global one."""
        return self._draw(self._visible_terms(self._as_visible(visible))[1], BINARY, generator)

    @torch.no_grad()
    def sample_visible(self, hidden: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Return a draw from P(v | `hidden`), by `generator` or else by PyTorch's global one."""
        hidden = as_values(hidden, BINARY, self.n_hidden, self.weight, "hidden")
        return self._draw(self._visible_fields(hidden), self._units, generator)

    def _draw(self, fields: Tensor, units: Units, generator: torch.Generator | None) -> Tensor:
        return units.values(self._backend("torch", generator).draw_at(fields, units), self.weight.dtype)

    def _machine(self, backend: Backend) -> Machine:
        return backend.machine(self.weight, self.hidden_bias, self.visible_bias, self._units)

    def _values(self, backend: Backend, states: States) -> Tensor:
        """Return visible states as the rows that users see."""
        return self._units.values(backend.to_tensor(states, self._widths()[0]), self.weight.dtype)

    def _first_hidden_draws(self, backend: Backend, count: int, steps: int, progress: bool) -> tuple[States, bool]:
        return self._stack().first_hidden_draws(backend, count, steps, progress)

    def _clamped_sweeps(
        self, backend: Backend, visible: States, known: States, warmup: int, pool: Pool | None
    ) -> Iterator[States]:
        machine = self._machine(backend)
        for sweep in itertools.count(1):
            yield (hidden := machine.up.sample(visible))
            if pool is not None and sweep % SWEEPS_BETWEEN_CHOICES == 0:
                hidden = pool.redraw(hidden, visible, known)
            visible = backend.where(known, visible, machine.down.sample(hidden))

    def gibbs(
        self,
        visible: Tensor,
        steps: int = 1,
        *,
        mask: Any = None,
        generator: torch.Generator | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Run one block-Gibbs chain from each row, and return the visible units after `steps` sweeps.

        Args:
            visible: The starts, which are not changed. Grey values are drawn as probabilities.
            steps: Each sweep draws the hidden units and then the visible ones.
            mask: True for the units that stay as they start, for each row or one for all.
            generator: A private RNG; by default PyTorch's global one.
            backend: "auto" is "numba" for a float32 model on a CPU, unless its units are Gaussian and it is small, or
                they mix Gaussian with other kinds. On CUDA it is the fastest of "graphs" and "triton" that has passed
                `torchstoch check-gpu`. Otherwise it is "torch".
        """
        steps = check_count("steps", steps, 0)
        visible = self._as_visible(visible)
        engine = self._backend(backend, generator)
        if self.weight.is_cpu:  # Elsewhere the check would stall the device.
            check_finite(self)
        machine = self._machine(engine)
        rows = visible.reshape(-1, self.n_visible)
        states = engine.states_of(self._units.encode(rows), self._units)
        if mask is None:
            states = machine.gibbs(states, steps)
        else:
            mask = as_tensor(mask, "mask")
            mask = as_mask(mask.reshape(rows.shape) if mask.shape == visible.shape else mask, rows.shape)
            known = engine.draw(self._units.for_each_unit(mask))
            for _ in range(steps):
                states = engine.where(known, states, machine.gibbs(states, 1))
        return self._values(engine, states).reshape(visible.shape)

    @torch.no_grad()
    @memory_advice("count")
    def sample(
        self,
        count: int,
        steps: int | None = None,
        *,
        temperature: float = 1.0,
        data: Any = None,
        probabilities: bool = False,
        generator: torch.Generator | None = None,
        progress: bool = True,
        backend: str = "auto",
    ) -> Tensor:
        """Draw `count` examples from the model's own distribution, with each mode in its share.

        Chains are annealed from a mixture that covers the modes, resampled by their importance weights, and moved
        apart again by sweeps and jumps. The mixture is the summary that `fit` left in the model, with any modes that
        a search adds. If the weights are too uneven to vouch for the shares, there is a warning.

        Args:
            count: The number of examples.
            steps: The sweeps of each chain; by default 1,000, 3,000 or 10,000, as the weights show the need.
            temperature: Draw from P(v, h) to the power 1 / `temperature`. Below 1 the examples are more typical, and
                the deepest modes gain.
            data: Rows like those the model was trained on, to summarise in place of the model's own summary. They
                help where `fit` left none, as with weights that were set by hand. No chain starts at a row.
            probabilities: Return the last E[v | h] in place of a draw, as pictures usually show.
            generator: As for `gibbs`.
            progress: Show a bar for work that takes over a second.
            backend: As for `gibbs`.
        """
        request = SampleRequest.checked(count, steps, temperature, progress)
        self._check_room_for_samples(request.size)
        check_finite(self)
        engine = self._backend(backend, generator)
        summary = self._stack().summary(engine, None if data is None else self._rows(data))
        weights = Weights(self.weight, self.hidden_bias, self.visible_bias)
        units, fields = sample_fields(engine, weights, self._units, summary, request)
        if probabilities:
            return units.as_means(units.moments(fields)[0]).to(self.weight.dtype)
        return self._values(engine, engine.draw_at(fields, units))
