"""Contrastive divergence as a loss."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._checks import check_count, check_finite, has_values
from .._kernels.belief_nets import select_backend
from .._kernels.belief_nets.interface import Backend, MachineLearner
from .._units import Weights
from ._inputs import as_units
from ._rbm import RBM


class _CompiledLoss(torch.autograd.Function):
    """Gives autograd a value and a gradient that the kernels have found already."""

    @staticmethod
    def forward(
        context: Any, value: Tensor, gradient: Weights, read_data: Callable[[], Tensor], ends: Tensor, *weights: Tensor
    ) -> Tensor:
        context.gradient = gradient
        context.read_data = read_data
        context.save_for_backward(ends, *weights)
        return value.clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        ends, *weights = context.saved_tensors
        gradient = context.gradient
        if gradient is None or torch.is_grad_enabled():  # Second derivatives need a gradient with a graph of its own.
            statistics = [_mean_statistics(visible, *weights) for visible in (ends, context.read_data())]
            gradient = [model - observed for model, observed in zip(*statistics, strict=True)]
        elif _is_one(slope):
            context.gradient = None  # Autograd would copy a tensor that is still held here.
            return None, None, None, None, *gradient
        return None, None, None, None, *(slope * each for each in gradient)


def _is_one(slope: Tensor) -> bool:
    """A look at the value would stall a device, and fail under vmap."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(slope) or torch._C._are_functorch_transforms_active()
    return slope.is_cpu and not is_batched and float(slope) == 1


def _mean_statistics(visible: Tensor, weight: Tensor, hidden_bias: Tensor, _: Tensor) -> list[Tensor]:
    """Return the gradient of −mean F(visible) for the weight, the hidden bias and the visible bias."""
    hidden = linear(visible, weight, hidden_bias).sigmoid()
    return [hidden.T @ visible / len(visible), hidden.mean(0), visible.mean(0)]


class ContrastiveDivergence(nn.Module):
    """The loss mean F(data) − mean F(chains), whose gradient estimates that of the negative log-likelihood.

    The chains make `steps` Gibbs sweeps from the data (CD-k, Hinton 2002) or from where they last stopped
    (PCD-k, Tieleman 2008). The value says little about the fit; use `log_likelihood` for that. Grey values are
    probabilities, drawn afresh at each call. `state_dict` holds the RBM and the persistent chains, and in
    `eval()` mode the chains stay where they are.

    The gradient comes from the compiled kernels where there are any. It reaches whatever the RBM's weights were
    computed from, as under `prune` or a parametrization, and it can be differentiated again.

    Args:
        rbm: The model. It becomes a submodule, so `parameters()` are its parameters.
        steps: Sweeps for each call.
        persistent: Keep the chains between calls. They start at the first batch.
        chains: Their number; by default that of the rows they start from.
        generator: A private RNG; by default PyTorch's global one.
        backend: As for `RBM.gibbs`.

    Example:
        >>> rbm = RBM(6, 3)
        >>> loss = ContrastiveDivergence(rbm, steps=10, persistent=True)
        >>> optimizer = torch.optim.Adam(rbm.parameters(), lr=1e-2)
        >>> loss(torch.rand(32, 6)).backward()
        >>> optimizer.step()
    """

    _kernels: tuple[Any, Backend, MachineLearner] | None = None  # With the key of what they were made for.

    def __init__(
        self,
        rbm: RBM,
        steps: int = 1,
        *,
        persistent: bool = False,
        chains: int | None = None,
        generator: torch.Generator | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(rbm, RBM):
            raise ValueError(f"rbm must be an RBM, got {type(rbm).__name__}; train a DBN with fit()")
        self.rbm = rbm
        self.steps = check_count("steps", steps)
        self.persistent = persistent
        self.chains = None if chains is None else check_count("chains", chains)
        self.generator = generator
        self.backend = backend
        # Not a buffer: DistributedDataParallel would overwrite every rank's chains with those of rank 0.
        self.chain_states: Tensor | None = None
        self._is_first_batch = True

    def extra_repr(self) -> str:
        return f"steps={self.steps}, persistent={self.persistent}, chains={self.chains}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kernels": None}

    def forward(self, batch: Tensor) -> Tensor:
        """Advance the chains, and return the loss of `batch`, of shape (..., n_visible), as a scalar."""
        rbm = self.rbm
        rbm._recompute_weights()
        weights = rbm._stack().top_weights
        if self._suits_kernels(weights):
            backend = rbm._backend(self.backend, self.generator)
            if backend.is_fused and next(rbm._units.parameters(), None) is None:
                return self._compiled_loss(backend, weights, batch)
        return self._plain_loss(self._checked(batch))

    def _checked(self, batch: Tensor) -> Tensor:
        rbm = self.rbm
        batch = rbm._as_visible(batch, "batch", may_stall=self._is_first_batch).reshape(-1, rbm.n_visible)
        self._is_first_batch = False
        if len(batch) == 0:
            raise ValueError("batch has no rows")
        return batch

    def _suits_kernels(self, weights: Weights) -> bool:
        """Autograd must see the whole loss if it is traced, or if a subclass has its own law or its own chains."""
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return False
        is_own_sampler = getattr(self.rbm.gibbs, "__func__", None) is RBM.gibbs
        is_ordinary = all(
            each is not None
            and each.dtype == torch.float32
            and has_values(each)
            and torch.autograd.forward_ad.unpack_dual(each).tangent is None
            for each in weights
        )
        return is_ordinary and is_own_sampler and not self.rbm._overridden()

    def _first_rows(self, rows: int) -> Tensor:
        return torch.arange(self.chains or rows, device="cpu") % rows

    def _keep(self, ends: Tensor) -> None:
        if self.persistent and self.training:
            self.chain_states = ends

    def _plain_loss(self, batch: Tensor) -> Tensor:
        rbm = self.rbm
        units = rbm._units
        backend = select_backend("torch", batch, self.generator, units)
        data = units.decode(backend.states_of(units.encode(batch), units))
        starts = data[self._first_rows(len(data)).to(data.device)] if self.chain_states is None else self.chain_states
        ends = rbm.gibbs(starts, self.steps, generator=self.generator, backend=self.backend)
        self._keep(ends)
        return rbm.free_energy(data).mean() - rbm.free_energy(ends).mean()

    def _compiled_loss(self, new_backend: Backend, weights: Weights, batch: Tensor) -> Tensor:
        rbm = self.rbm
        units = rbm._units
        backend, learner = self._learner(new_backend, weights)
        backend.reseed_from(self.generator)
        data = backend.read_if_sound(batch, rbm.n_visible, units)
        if data is None:
            batch = self._checked(batch)
            data = backend.states_of(units.encode(batch), units)
        if self.chain_states is None:
            starts = backend.take(data, self._first_rows(len(data)))
        else:
            starts = backend.states_of(units.encode(as_units(self.chain_states, rbm.n_visible, batch, "chains")), units)
        value, end_states, contrast = learner.divergence(data, starts, self.steps)
        value = value.to(batch.dtype)
        if value.is_cpu and not math.isfinite(value):  # Elsewhere the check would stall the device.
            check_finite(rbm)
        width = weights.weight.shape[1]
        ends = backend.to_tensor(end_states, width)
        self._keep(units.decode(ends))
        if not (torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in weights)):
            return value
        gradient = learner.gradient(contrast).weights
        return _CompiledLoss.apply(value, gradient, partial(backend.to_tensor, data, width), ends, *weights)

    def _learner(self, new_backend: Backend, weights: Weights) -> tuple[Backend, MachineLearner]:
        """Return a learner at these weights. It keeps its buffers from call to call."""
        key = (type(new_backend), weights.weight.shape, weights.weight.device)
        if self._kernels is None or self._kernels[0] != key:
            self._kernels = key, new_backend, new_backend.machine_learner(weights, self.rbm._units, rounds=False)
        else:
            self._kernels[2].refresh(weights)
        return self._kernels[1:]

    def get_extra_state(self) -> dict[str, Any]:
        return {"chain_states": self.chain_states}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.chain_states = state["chain_states"] if self.persistent else None
