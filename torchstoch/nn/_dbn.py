"""The deep belief net."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._backends import select_backend
from .._checks import check_count
from ._inputs import as_probabilities
from ._rbm import INITIAL_WEIGHT_SD, RBM


class DBN(nn.Module):
    """A deep belief net (Hinton, Osindero and Teh 2006): an RBM on top of directed sigmoid layers.

    Args:
        sizes: The units in each layer, from the visible one up. Two sizes make a lone RBM.

    Attributes:
        top: The RBM over the last two layers.
        generative: `generative[i]` gives the logits of layer i from layer i + 1. With `top`, it is the model.
        recognition: `recognition[i]` gives the logits of layer i + 1 from layer i, as a guess at the posterior.

    Example:
        >>> dbn = DBN([12, 8, 6, 4])
        >>> dbn(torch.ones(5, 12)).shape, dbn.features(torch.ones(5, 12), layer=1).shape
        (torch.Size([5, 4]), torch.Size([5, 8]))
        >>> dbn.sample(3, steps=10).shape
        torch.Size([3, 12])
    """

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        listed = list(sizes) if isinstance(sizes, Iterable) else []
        if len(listed) < 2:
            raise ValueError(f"sizes must list the visible and at least one hidden layer, got {sizes!r}")
        self.sizes = tuple(check_count(f"sizes[{index}]", size) for index, size in enumerate(listed))
        pairs = list(pairwise(self.sizes[:-1]))
        self.recognition = nn.ModuleList(nn.Linear(low, high, device=device, dtype=dtype) for low, high in pairs)
        self.generative = nn.ModuleList(nn.Linear(high, low, device=device, dtype=dtype) for low, high in pairs)
        self.top = RBM(self.sizes[-2], self.sizes[-1], device=device, dtype=dtype)
        self.reset_parameters()

    @property
    def n_visible(self) -> int:
        return self.sizes[0]

    def _directed_layers(self) -> list[tuple[nn.Linear, nn.Linear]]:
        """The recognition and generative halves of each layer below the top, from the visible one up."""
        return list(zip(self.recognition, self.generative, strict=True))  # type: ignore[arg-type]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start every pair of layers as a new RBM, with its two directions tied."""
        for up, down in [] if self.top.weight.is_meta else self._directed_layers():
            down.weight.copy_(nn.init.normal_(up.weight, std=INITIAL_WEIGHT_SD).T)
            nn.init.zeros_(up.bias)
            nn.init.zeros_(down.bias)
        self.top.reset_parameters()

    def forward(self, visible: Tensor) -> Tensor:
        """The features of the top layer."""
        return self.features(visible)

    def features(self, visible: Tensor, layer: int = -1) -> Tensor:
        """Pass probabilities up to a layer, differentiably. `layer` indexes `sizes`: 1 is the first hidden one."""
        depth = len(self.sizes)
        if check_count("layer", layer, -depth) >= depth:
            raise ValueError(f"layer must be at most {depth - 1} in a net of sizes {self.sizes}, got {layer}")
        activity = as_probabilities(visible, self.n_visible, self.top.weight, "visible")
        for up, _ in self._directed_layers()[: layer % depth]:
            activity = up(activity).sigmoid()
        return self.top.hidden_probabilities(activity) if layer % depth == depth - 1 else activity

    @torch.no_grad()
    def sample(
        self,
        count: int,
        steps: int = 10_000,
        *,
        probabilities: bool = False,
        generator: torch.Generator | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Draw `count` examples: run Gibbs in the top RBM from noise, then pass down once. See `RBM.sample`."""
        is_lone_rbm = len(self.generative) == 0
        activity = self.top.sample(
            count, steps, probabilities=probabilities and is_lone_rbm, generator=generator, backend=backend
        )
        engine = select_backend("torch", self.top.weight, generator)
        for down in reversed(self.generative):
            activity = down(activity).sigmoid()
            if not (probabilities and down is self.generative[0]):
                activity = engine.draw(activity).to(self.top.weight.dtype)
        return activity
