"""Contrastive divergence as a loss."""

from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count
from ._rbm import RBM


class ContrastiveDivergence(nn.Module):
    """The loss mean F(data) − mean F(chains), whose gradient estimates that of the negative log-likelihood.

    The chains make `steps` Gibbs sweeps from the data (CD-k, Hinton 2002) or from where they last stopped
    (PCD-k, Tieleman 2008). The value says little about the fit; use `log_likelihood` for that. Grey values are
    probabilities, drawn afresh at each call. `state_dict` holds the RBM and the persistent chains, and in
    `eval()` mode the chains stay where they are.

    Args:
        rbm: The model. It becomes a submodule, so `parameters()` are its parameters.
        steps: Sweeps for each call.
        persistent: Keep the chains between calls. They start at the first batch.
        chains: Their number; by default that of the rows they start from.
        generator: A private random stream; by default PyTorch's global one.
        backend: As for `RBM.gibbs`.

    Example:
        >>> rbm = RBM(6, 3)
        >>> loss = ContrastiveDivergence(rbm, steps=10, persistent=True)
        >>> optimizer = torch.optim.Adam(rbm.parameters(), lr=1e-2)
        >>> loss(torch.rand(32, 6)).backward()
        >>> optimizer.step()
    """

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

    def forward(self, batch: Tensor) -> Tensor:
        rbm = self.rbm
        batch = rbm._as_visible(batch, "batch", may_stall=self._is_first_batch)
        batch = batch.reshape(-1, rbm.n_visible)
        self._is_first_batch = False
        if len(batch) == 0:
            raise ValueError("batch has no rows")
        data = rbm._backend("torch", self.generator).states_of(batch, rbm._units)
        starts = self.chain_states
        if starts is None:
            starts = data[torch.arange(self.chains or len(data), device=data.device) % len(data)]
        ends = rbm.gibbs(starts, self.steps, generator=self.generator, backend=self.backend)
        if self.persistent and self.training:
            self.chain_states = ends
        return rbm.free_energy(data).mean() - rbm.free_energy(ends).mean()

    def get_extra_state(self) -> dict[str, Any]:
        return {"chain_states": self.chain_states}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.chain_states = state["chain_states"] if self.persistent else None
