"""The restricted Boltzmann machine."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._backends import select_backend
from .._backends.plain import softplus
from .._checks import check_count, check_finite, memory_advice
from ._inputs import as_probabilities, as_units

INITIAL_WEIGHT_SD = 0.01


class RBM(nn.Module):
    """A restricted Boltzmann machine with binary units: P(v, h) ∝ exp(aᵀv + bᵀh + hᵀWv).

    Methods take tensors or arrays of shape (..., units), flatten images such as (N, 1, 28, 28), and return
    tensors on the module's device and in its dtype.

    Attributes:
        weight: W, of shape (n_hidden, n_visible).
        visible_bias: a.
        hidden_bias: b.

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_visible, self.n_hidden = check_count("n_visible", n_visible), check_count("n_hidden", n_hidden)
        self.weight = nn.Parameter(torch.empty(self.n_hidden, self.n_visible, device=device, dtype=dtype))
        self.visible_bias = nn.Parameter(self.weight.new_empty(self.n_visible))
        self.hidden_bias = nn.Parameter(self.weight.new_empty(self.n_hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Small random weights, and zero biases, which `fit` replaces with ones that suit the data."""
        if self.weight.is_meta:  # Drawing on the meta device would import half a second of PyTorch.
            return
        nn.init.normal_(self.weight, std=INITIAL_WEIGHT_SD)
        nn.init.zeros_(self.visible_bias)
        nn.init.zeros_(self.hidden_bias)

    def extra_repr(self) -> str:
        return f"n_visible={self.n_visible}, n_hidden={self.n_hidden}"

    def forward(self, visible: Tensor) -> Tensor:
        """The features of data in [0, 1]: the hidden probabilities, differentiable."""
        return self.hidden_probabilities(as_probabilities(visible, self.n_visible, self.weight, "visible"))

    def energy(self, visible: Tensor, hidden: Tensor) -> Tensor:
        """E(v, h) = −aᵀv − bᵀh − hᵀWv. The batch dimensions broadcast."""
        visible = as_units(visible, self.n_visible, self.weight, "visible")
        hidden = as_units(hidden, self.n_hidden, self.weight, "hidden")
        return -(visible @ self.visible_bias) - (hidden * linear(visible, self.weight, self.hidden_bias)).sum(-1)

    def free_energy(self, visible: Tensor) -> Tensor:
        """F(v) = −aᵀv − Σ softplus(b + Wv), so that P(v) = exp(−F(v)) / Z."""
        visible = as_units(visible, self.n_visible, self.weight, "visible")
        return -(visible @ self.visible_bias) - softplus(linear(visible, self.weight, self.hidden_bias)).sum(-1)

    def hidden_probabilities(self, visible: Tensor) -> Tensor:
        """P(h = 1 | v) = σ(b + Wv)."""
        visible = as_units(visible, self.n_visible, self.weight, "visible")
        return linear(visible, self.weight, self.hidden_bias).sigmoid()

    def visible_probabilities(self, hidden: Tensor) -> Tensor:
        """P(v = 1 | h) = σ(a + Wᵀh)."""
        hidden = as_units(hidden, self.n_hidden, self.weight, "hidden")
        return linear(hidden, self.weight.T, self.visible_bias).sigmoid()

    @torch.no_grad()
    def sample_hidden(self, visible: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """A draw from P(h | v)."""
        return self._draw(self(visible), generator)

    @torch.no_grad()
    def sample_visible(self, hidden: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """A draw from P(v | h)."""
        hidden = as_probabilities(hidden, self.n_hidden, self.weight, "hidden")
        return self._draw(self.visible_probabilities(hidden), generator)

    def _draw(self, probabilities: Tensor, generator: torch.Generator | None) -> Tensor:
        return select_backend("torch", self.weight, generator).draw(probabilities).to(self.weight.dtype)

    def gibbs(
        self,
        visible: Tensor,
        steps: int = 1,
        *,
        generator: torch.Generator | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Run one block-Gibbs chain from each row, and return the visible units after `steps` sweeps.

        Args:
            visible: The starts, which are not changed. Grey values are drawn as probabilities.
            steps: Each sweep draws the hidden units and then the visible ones.
            generator: A private random stream; by default PyTorch's global one.
            backend: "auto" is "numba" for a float32 model on a CPU, and otherwise "torch". "triton" is the tuned
                path for CUDA, which has yet to run on a GPU.
        """
        steps = check_count("steps", steps, 0)
        visible = as_probabilities(visible, self.n_visible, self.weight, "visible")
        engine = select_backend(backend, self.weight, generator)
        if self.weight.is_cpu:  # Elsewhere the check would stall the device.
            check_finite(self)
        machine = engine.machine(self.weight, self.hidden_bias, self.visible_bias)
        states = machine.gibbs(engine.draw(visible.reshape(-1, self.n_visible)), steps)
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
            probabilities: Return the last P(v = 1 | h) in place of a draw from it, as pictures usually show.
            generator: As for `gibbs`.
            backend: As for `gibbs`.
        """
        count, steps = check_count("count", count), check_count("steps", steps)
        check_finite(self)
        engine = select_backend(backend, self.weight, generator)
        machine = engine.machine(self.weight, self.hidden_bias, self.visible_bias)
        coins = engine.draw(self.weight.new_full((count, self.n_visible), 0.5))
        cooled, _ = machine.anneal(coins, torch.linspace(0, 1, steps // 2 + 1), torch.zeros_like(self.visible_bias))
        hidden = machine.up.sample(machine.gibbs(cooled, steps - steps // 2 - 1))
        if probabilities:
            return self.visible_probabilities(engine.to_tensor(hidden, self.n_hidden))
        return engine.to_tensor(machine.down.sample(hidden), self.n_visible).to(self.weight.dtype)
