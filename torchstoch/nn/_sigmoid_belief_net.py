"""The Bayesian sigmoid belief net."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise, repeat
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count, check_finite, memory_advice
from .._kernels.belief_nets.interface import Backend, States
from .._modes.pool import Pool
from .._seeds import derive_seed, resolve_seed
from ._belief_net import JOINT, BeliefNet, check_sizes, layer_stage
from ._latents import Latents, annealing_path

_INITIAL_WEIGHT_SD = 0.1
_CLEAR_SDS = 4
_LEAST_EFFECT = 0.01  # The variance that a unit in use adds to the logits below it, in all.


class _SampledLinear(nn.Linear):
    weight_sd: Tensor
    bias_sd: Tensor
    input_rate: Tensor

    def __init__(self, inputs: int, outputs: int, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__(inputs, outputs, device=device, dtype=dtype)
        self.register_buffer("weight_sd", torch.zeros_like(self.weight))
        self.register_buffer("bias_sd", torch.zeros_like(self.bias))
        self.register_buffer("input_rate", self.weight.new_zeros(inputs))


class SigmoidBeliefNet(BeliefNet):
    """A directed net of binary units, whose weights `fit` samples (Gan, Henao, Carlson and Carin 2015).

    The top layer is Bernoulli(σ(top_bias)), and each layer below it Bernoulli(σ(Wh + c)). The prior is a horseshoe
    on the weights, with one scale for all those that leave a unit, so units that the data does not need are shrunk
    away. Each bias c is N(0, 3²), and each rate at the top is uniform.

    Args:
        sizes: The units in each layer, from the visible one up.
        device: Where the parameters are kept.
        dtype: Their floating-point type.

    Attributes:
        generative: `generative[i]` gives the logits of layer i from layer i + 1. After `fit`, its `weight` and `bias`
            are posterior means, its `weight_sd` and `bias_sd` their error bars, and its `input_rate` says how often
            each unit of layer i + 1 was on.
        top_bias: With its `top_bias_sd`.

    Example:
        >>> net = SigmoidBeliefNet([12, 8, 4])
        >>> net.sample(3).shape, net.generative[0].weight_sd.shape
        (torch.Size([3, 12]), torch.Size([12, 8]))
    """

    _kind = "SigmoidBeliefNet"
    _plan = "Gibbs sampling"
    _estimator = "directed"
    _infers = True
    top_bias_sd: Tensor

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = check_sizes(sizes)
        self.generative = nn.ModuleList(_SampledLinear(high, low, device, dtype) for low, high in pairwise(sizes))
        self.top_bias = nn.Parameter(torch.empty(sizes[-1], device=device, dtype=dtype))
        self.register_buffer("top_bias_sd", torch.empty_like(self.top_bias))
        self.reset_parameters()

    def _layers(self) -> list[_SampledLinear]:
        return list(self.generative)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        """Start again with small random weights, and zeros for the rest."""
        self._record = frozenset()
        for name, value in {} if self.top_bias.is_meta else self.state_dict().items():
            if name.endswith("weight"):
                nn.init.normal_(value, std=_INITIAL_WEIGHT_SD)
            else:
                nn.init.zeros_(value)

    @torch.no_grad()
    def units_in_use(self) -> list[int]:
        """Count, in each hidden layer, the units that vary from row to row and have weights that are clearly not 0."""
        counts = []
        for layer in self._layers():
            clear = layer.weight * (layer.weight.abs() > _CLEAR_SDS * layer.weight_sd)
            counts.append(
                int((layer.input_rate * (1 - layer.input_rate) * clear.square().sum(0) > _LEAST_EFFECT).sum())
            )
        return counts

    def _widths(self) -> list[int]:
        return [*(layer.bias.numel() for layer in self._layers()), self.top_bias.numel()]

    def _shapes(self) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
        layers = enumerate(zip(self._layers(), pairwise(self._widths()), strict=True))
        return {f"generative.{index}.weight": (layer.weight, shape) for index, (layer, shape) in layers}

    def _guess_record(self) -> frozenset[str]:
        stages = [layer_stage(index) for index, layer in enumerate(self._layers()) if layer.bias.any()]
        return frozenset([*stages, JOINT] if self.top_bias.any() else stages)

    def _latents(self, backend: Backend) -> Latents:
        return Latents(backend, [(layer.weight, layer.bias) for layer in self._layers()])

    def _from_prior(self, backend: Backend, latents: Latents, count: int) -> list[States]:
        return latents.descend(backend.draw(self.top_bias.sigmoid().expand(count, -1)))

    def _visible_fields(self, hidden: Tensor) -> Tensor:
        return self.generative[0](hidden.to(self.top_bias.dtype))

    def _posterior_sweeps(
        self, backend: Backend, visible: States, known: States, warmup: int
    ) -> Iterator[list[States]]:
        latents = self._latents(backend)
        hidden = self._from_prior(backend, latents, len(visible))
        for beta in chain(annealing_path(warmup)[1:], repeat(1.0)):
            latents.sweep(hidden, self.top_bias[None], visible, known, beta)
            yield hidden

    def _clamped_sweeps(
        self, backend: Backend, visible: States, known: States, warmup: int, pool: Pool | None
    ) -> Iterator[States]:
        return (hidden[0] for hidden in self._posterior_sweeps(backend, visible, known, warmup))

    @torch.no_grad()
    def features(
        self, visible: Tensor, layer: int = -1, *, steps: int = 100, seed: int | None = None, backend: str = "auto"
    ) -> Tensor:
        """Return how often each unit of a hidden layer is on, in the second half of one Gibbs chain for each row.

        Args:
            visible: Rows of data, of shape (..., sizes[0]).
            layer: An index into `sizes`, so 1 is the first hidden layer.
            steps: The sweeps of each chain.
            seed: As for `impute`.
            backend: As for `RBM.gibbs`.
        """
        depth = len(self.sizes)
        steps = check_count("steps", steps, 2)
        if check_count("layer", layer, 1 - depth) >= depth or layer == 0:
            raise ValueError(f"layer must be a hidden one of a net of sizes {self.sizes}, got {layer}")
        check_finite(self)
        visible = self._as_visible(visible)
        engine = self._backend(backend)
        engine.reseed(derive_seed(resolve_seed(seed), "features"))
        sweeps = self._posterior_sweeps(engine, engine.draw(visible.reshape(-1, self.n_visible)), None, steps // 2)
        total = visible.new_zeros(*visible.shape[:-1], self.sizes[layer], dtype=engine.dtype)
        for hidden in islice(sweeps, steps // 2, steps):
            total += engine.to_tensor(hidden[layer % depth - 1], self.sizes[layer]).view(total.shape)
        return (total / (steps - steps // 2)).to(visible.dtype)

    @torch.no_grad()
    @memory_advice("count")
    def sample(self, count: int, *, probabilities: bool = False, generator: torch.Generator | None = None) -> Tensor:
        """Draw `count` examples, exactly, in one pass down. `probabilities` and `generator` are as for an RBM."""
        count = check_count("count", count)
        self._check_room_for_samples(count)
        check_finite(self)
        engine = self._backend("torch", generator)
        hidden = self._from_prior(engine, self._latents(engine), count)
        means = self._visible_fields(hidden[0]).sigmoid()
        return means if probabilities else engine.draw(means).to(means.dtype)
