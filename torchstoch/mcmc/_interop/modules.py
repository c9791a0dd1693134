"""The weights of an `nn.Module` as a target."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from ..._checks import check_count, check_number
from ..._seeds import derive_generator, resolve_seed


class WeightPosterior:
    """The log-posterior of a module's trainable weights under a normal prior, for `sample`. The module is not changed.

    Args:
        module: Put it in `eval()` mode if it has dropout or BatchNorm.
        log_likelihood: Takes the module with one chain's weights, as a function, and returns the sum over the data.
        prior_sd: Of every weight.

    Example:
        >>> from torchstoch import mcmc
        >>> inputs, targets = torch.randn(50, 3), torch.randn(50, 1)
        >>> posterior = WeightPosterior(nn.Linear(3, 1), lambda net: -(net(inputs) - targets).square().sum() / 2)
        >>> trace = mcmc.sample(posterior, posterior.initial(32), kernel=mcmc.HMC(), draws=100, warmup=50)
        >>> posterior.predict(trace.draws, inputs[:5]).shape
        torch.Size([32, 100, 5, 1])
    """

    def __init__(self, module: nn.Module, log_likelihood: Callable[..., Tensor], *, prior_sd: float = 1.0) -> None:
        self.module = module
        self.log_likelihood = log_likelihood
        self.prior_sd = check_number("prior_sd", prior_sd, above=0)

    def initial(self, chains: int, *, jitter: float = 0.1, seed: int | None = None) -> dict[str, Tensor]:
        """The module's weights for each chain, plus normal noise of size `jitter`."""
        chains = check_count("chains", chains)
        generator = derive_generator(resolve_seed(seed), "initial")
        return {
            name: value.detach()
            + jitter * torch.randn(chains, *value.shape, generator=generator, device="cpu").to(value)
            for name, value in self.module.named_parameters()
            if value.requires_grad
        }

    def __call__(self, weights: Mapping[str, Tensor]) -> Tensor:
        def one_chain(own: dict[str, Tensor]) -> Tensor:
            squares = sum(value.square().sum() for value in own.values())
            return self.log_likelihood(partial(self._call, own)) - squares / (2 * self.prior_sd**2)

        return vmap(one_chain)(dict(weights))

    @torch.no_grad()
    def predict(self, draws: Mapping[str, Tensor], *inputs: Any) -> Tensor:
        """The module's output under each draw, of shape (chains, draws, ...)."""
        return vmap(vmap(lambda own: self._call(own, *inputs)), chunk_size=1)(dict(draws))

    def _call(self, weights: dict[str, Tensor], *inputs: Any, **options: Any) -> Any:
        return functional_call(self.module, weights, inputs, options)
