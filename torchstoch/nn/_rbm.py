"""The restricted Boltzmann machine."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._checks import check_count, check_finite, memory_advice
from .._data.rows import as_mask, as_tensor
from .._kernels.belief_nets.interface import Backend, Machine, States
from .._units import BINARY, Units, softplus
from ._belief_net import BeliefNet
from ._inputs import as_probabilities, as_units

INITIAL_WEIGHT_SD = 0.01


class RBM(BeliefNet):
    """A restricted Boltzmann machine: P(v, h) ∝ exp(aᵀv + bᵀh + hᵀWv).

    Methods take tensors or arrays of shape (..., units), flatten images such as (N, 1, 28, 28), and return
    tensors on the module's device and in its dtype.

    Args:
        visible: "binary", or "gaussian" for real values. These enter as x = (v − center) / sd, with a factor
            N(x; 0, I) more, so that v given h is normal with mean center + sd (a + Wᵀh). `fit` sets the center from
            the data and learns the sd.

    Attributes:
        weight: W, of shape (n_hidden, n_visible).
        visible_bias: a.
        hidden_bias: b.
        gaussian: For Gaussian units, their `center`, their `sd` and the parameter `log_sd`.

    Example:
        >>> rbm = RBM(6, 3)
        >>> rbm(torch.ones(4, 6)).shape
        torch.Size([4, 3])
        >>> rbm.gibbs(torch.zeros(100, 6), steps=10).shape
        torch.Size([100, 6])
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        visible: str = "binary",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.sizes = check_count("n_visible", n_visible), check_count("n_hidden", n_hidden)
        self.weight = nn.Parameter(torch.empty(self.n_hidden, self.n_visible, device=device, dtype=dtype))
        self.visible_bias = nn.Parameter(self.weight.new_empty(self.n_visible))
        self.hidden_bias = nn.Parameter(self.weight.new_empty(self.n_hidden))
        self._set_units(visible, self.weight)
        self.reset_parameters()

    @property
    def n_hidden(self) -> int:
        return self.sizes[1]

    def reset_parameters(self) -> None:
        """Small random weights, and zero biases, which `fit` replaces with ones that suit the data."""
        if self.weight.is_meta:  # Drawing on the meta device would import half a second of PyTorch.
            return
        nn.init.normal_(self.weight, std=INITIAL_WEIGHT_SD)
        for value in (self.visible_bias, self.hidden_bias, *self._units.state_dict().values()):
            nn.init.zeros_(value)

    def extra_repr(self) -> str:
        return f"n_visible={self.n_visible}, n_hidden={self.n_hidden}"

    def forward(self, visible: Tensor) -> Tensor:
        """The features of data: the hidden probabilities, differentiable."""
        return self.hidden_probabilities(self._as_visible(visible))

    def _visible_terms(self, visible: Tensor) -> tuple[Tensor, Tensor]:
        """The terms of −E without h, and the hidden units' fields."""
        visible = as_units(visible, self.n_visible, self.weight, "visible")
        statistic = self._units.statistic(visible)
        own = (statistic * self.visible_bias + self._units.log_base(visible)).sum(-1)
        return own, linear(statistic, self.weight, self.hidden_bias)

    def _visible_fields(self, hidden: Tensor) -> Tensor:
        return linear(as_units(hidden, self.n_hidden, self.weight, "hidden"), self.weight.T, self.visible_bias)

    def energy(self, visible: Tensor, hidden: Tensor) -> Tensor:
        """E(v, h) = −aᵀv − bᵀh − hᵀWv. The batch dimensions broadcast."""
        own, fields = self._visible_terms(visible)
        return -own - (as_units(hidden, self.n_hidden, self.weight, "hidden") * fields).sum(-1)

    def free_energy(self, visible: Tensor) -> Tensor:
        """F(v) = −aᵀv − Σ softplus(b + Wv), so that P(v) = exp(−F(v)) / Z."""
        own, fields = self._visible_terms(visible)
        return -own - softplus(fields).sum(-1)

    def hidden_probabilities(self, visible: Tensor) -> Tensor:
        """P(h = 1 | v) = σ(b + Wv)."""
        statistic = self._units.statistic(as_units(visible, self.n_visible, self.weight, "visible"))
        return linear(statistic, self.weight, self.hidden_bias).sigmoid()

    def visible_probabilities(self, hidden: Tensor) -> Tensor:
        """P(v = 1 | h) = σ(a + Wᵀh), for binary units."""
        if self._units.kind != "binary":
            raise ValueError("Gaussian units have no probabilities; use visible_mean or sample_visible")
        return self.visible_mean(hidden)

    def visible_mean(self, hidden: Tensor) -> Tensor:
        """E[v | h], for either kind of unit."""
        return self._units.moments(self._visible_fields(hidden))[0]

    @torch.no_grad()
    def sample_hidden(self, visible: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """A draw from P(h | v)."""
        return self._draw(self._visible_terms(self._as_visible(visible))[1], BINARY, generator)

    @torch.no_grad()
    def sample_visible(self, hidden: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """A draw from P(v | h)."""
        hidden = as_probabilities(hidden, self.n_hidden, self.weight, "hidden")
        return self._draw(self._visible_fields(hidden), self._units, generator)

    def _draw(self, fields: Tensor, units: Units, generator: torch.Generator | None) -> Tensor:
        return self._backend("torch", generator).draw_at(fields, units).to(self.weight.dtype)

    def _machine(self, backend: Backend) -> Machine:
        return backend.machine(self.weight, self.hidden_bias, self.visible_bias, self._units)

    def _clamped_sweeps(self, backend: Backend, visible: States, known: States, warmup: int) -> Iterator[States]:
        machine = self._machine(backend)
        while True:
            yield (hidden := machine.up.sample(visible))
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
            generator: A private random stream; by default PyTorch's global one.
            backend: "auto" is "numba" for a binary float32 model on a CPU, and otherwise "torch". "triton" is the
                tuned path for CUDA, which has yet to run on a GPU.
        """
        steps = check_count("steps", steps, 0)
        visible = self._as_visible(visible)
        engine = self._backend(backend, generator)
        if self.weight.is_cpu:  # Elsewhere the check would stall the device.
            check_finite(self)
        machine = self._machine(engine)
        rows = visible.reshape(-1, self.n_visible)
        states = engine.states_of(rows, self._units)
        if mask is None:
            states = machine.gibbs(states, steps)
        else:
            mask = as_tensor(mask, "mask")
            known = engine.draw(as_mask(mask.reshape(rows.shape) if mask.shape == visible.shape else mask, rows.shape))
            for _ in range(steps):
                states = engine.where(known, states, machine.gibbs(states, 1))
        return engine.to_tensor(states, self.n_visible).to(self.weight.dtype).reshape(visible.shape)

    @torch.no_grad()
    @memory_advice("count")
    def sample(
        self,
        count: int,
        steps: int = 10_000,
        *,
        probabilities: bool = False,
        generator: torch.Generator | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Draw `count` examples from independent chains that start at noise, not at data.

        The first half of the sweeps cools the chains from fair coins to the model, because a chain that is
        dropped straight in can stay in whichever mode is nearest.

        Args:
            count: The number of chains.
            steps: The sweeps of each chain.
            probabilities: Return the last E[v | h] in place of a draw, as pictures usually show.
            generator: As for `gibbs`.
            backend: As for `gibbs`.
        """
        count = check_count("count", count)
        steps = check_count("steps", steps)
        check_finite(self)
        engine = self._backend(backend, generator)
        machine = self._machine(engine)
        coins = engine.draw_at(self.weight.new_zeros(count, self.n_visible), self._units)
        cooled, _ = machine.anneal(coins, torch.linspace(0, 1, steps // 2 + 1), torch.zeros_like(self.visible_bias))
        hidden = machine.up.sample(machine.gibbs(cooled, steps - steps // 2 - 1))
        if probabilities:
            return self.visible_mean(engine.to_tensor(hidden, self.n_hidden))
        return engine.to_tensor(machine.down.sample(hidden), self.n_visible).to(self.weight.dtype)
