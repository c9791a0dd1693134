"""The deep belief net."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, one_hot, pad

from .._checks import check_count
from .._data.rows import as_labels, as_tensor
from .._kernels.belief_nets.interface import Backend, Layer, States
from .._units import BINARY, Units, softplus
from ._belief_net import BeliefNet, check_sizes
from ._causes import Causes
from ._classifier import build_classifier
from ._rbm import INITIAL_WEIGHT_SD, RBM

_LABEL_COPIES = 2  # A lone unit among hundreds of features would need huge weights to be heard.


class DBN(BeliefNet):
    """A deep belief net (Hinton, Osindero and Teh 2006): an RBM on top of directed sigmoid layers.

    Args:
        sizes: The units in each layer, from the visible one up. Two sizes make a lone RBM.
        visible: The kind of the visible units, as for `RBM`.
        classes: Give the top RBM units for this many labels, after those of the layer below it. `fit` then needs
            `labels`, `sample` takes a `label`, and `label_probabilities` classifies.

    Attributes:
        top: The RBM over the last two layers.
        generative: `generative[i]` gives the logits of layer i from layer i + 1. With `top`, it is the model.
        recognition: `recognition[i]` gives the logits of layer i + 1 from layer i, as a guess at the posterior.
        gaussian: For Gaussian units, as for `RBM`.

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
        visible: str = "binary",
        classes: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.sizes = check_sizes(sizes)
        self.classes = check_count("classes", classes, 2 if classes else 0)
        pairs = list(pairwise(self.sizes[:-1]))
        if classes and not pairs:
            raise ValueError(f"classes={classes} needs at least two hidden layers, got sizes {self.sizes}")
        self.recognition = nn.ModuleList(nn.Linear(low, high, device=device, dtype=dtype) for low, high in pairs)
        self.generative = nn.ModuleList(nn.Linear(high, low, device=device, dtype=dtype) for low, high in pairs)
        below = self.sizes[-2] + _LABEL_COPIES * self.classes
        self.top = RBM(below, self.sizes[-1], visible="binary" if pairs else visible, device=device, dtype=dtype)
        self._set_units(visible if pairs else "binary", self.top.weight)
        self.reset_parameters()

    @property
    def _units(self) -> Units:
        return super()._units if self.generative else self.top._units

    def __getattr__(self, name: str) -> Any:
        """A lone RBM holds its own units."""
        return self.top.gaussian if name == "gaussian" and not self.generative else super().__getattr__(name)

    @property
    def _options(self) -> dict[str, Any]:
        return super()._options | ({"classes": self.classes} if self.classes else {})

    def _directed_layers(self) -> list[tuple[nn.Linear, nn.Linear, Units]]:
        """For each layer below the top, from the first: its recognition and generative halves, and its units."""
        halves: Any = enumerate(zip(self.recognition, self.generative, strict=True))
        return [(up, down, BINARY if index else self._units) for index, (up, down) in halves]

    def _is_jointly_trained(self) -> bool:
        return not all(torch.equal(up.weight, down.weight.T) for up, down, _ in self._directed_layers())

    def _samplers(self, backend: Backend) -> list[tuple[Layer, Layer]]:
        return [
            (backend.layer(up.weight, up.bias, inputs=units), backend.layer(down.weight, down.bias, outputs=units))
            for up, down, units in self._directed_layers()
        ]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start every pair of layers as a new RBM, with its two directions tied."""
        for up, down, units in [] if self.top.weight.is_meta else self._directed_layers():
            down.weight.copy_(nn.init.normal_(up.weight, std=INITIAL_WEIGHT_SD).T)
            for value in (up.bias, down.bias, *units.state_dict().values()):
                nn.init.zeros_(value)
        self.top.reset_parameters()

    def forward(self, visible: Tensor) -> Tensor:
        """The features of the top layer."""
        return self.features(visible)

    def features(self, visible: Tensor, layer: int = -1) -> Tensor:
        """Pass probabilities up to a layer, differentiably. `layer` indexes `sizes`: 1 is the first hidden one."""
        depth = len(self.sizes)
        if check_count("layer", layer, -depth) >= depth:
            raise ValueError(f"layer must be at most {depth - 1} in a net of sizes {self.sizes}, got {layer}")
        activity = self._as_visible(visible)
        for up, _, units in self._directed_layers()[: layer % depth]:
            activity = up(units.statistic(activity)).sigmoid()
        if layer % depth < depth - 1:
            return activity
        unknown_labels = pad(activity, (0, _LABEL_COPIES * self.classes), value=1 / max(self.classes, 1))
        return self.top.hidden_probabilities(unknown_labels)

    def classifier(self, classes: int, *, input_dropout: float = 0.2, dropout: float = 0.2) -> nn.Sequential:
        """An ordinary net that computes the top features from copies of these weights, and then `classes` logits.

        Train it with `training.fine_tune`, or in any loop. `input_dropout` is for the data, and `dropout` for the rest.

        Example:
            >>> DBN([12, 8, 6]).classifier(3)(torch.ones(5, 12)).shape
            torch.Size([5, 3])
        """
        weight, label_weight = self.top.weight.tensor_split([self.sizes[-2]], 1)
        top = weight, self.top.hidden_bias + label_weight.sum(1) / max(self.classes, 1)
        layers = [*((up.weight, up.bias) for up, _, _ in self._directed_layers()), top]
        return build_classifier(layers, self._units, classes, input_dropout, dropout)

    def _top_given(self, label: int) -> RBM:
        """The top RBM with its label units clamped."""
        features = self.sizes[-2]
        top = self.top
        rbm = RBM(features, top.n_hidden, device="meta")
        own = slice(features + label, None, self.classes)
        parameters = {"weight": top.weight[:, :features], "visible_bias": top.visible_bias[:features]}
        parameters["hidden_bias"] = top.hidden_bias + top.weight[:, own].sum(1)
        rbm.load_state_dict({name: value.detach().contiguous() for name, value in parameters.items()}, assign=True)
        return rbm

    def _label_units(self, labels: Tensor) -> Tensor:
        return one_hot(labels, self.classes).repeat(1, _LABEL_COPIES)

    def _label_logits(self, features: Tensor) -> Tensor:
        """−F of the top RBM, with each label in turn beside these activities of the layer below it."""
        dtype = torch.promote_types(features.dtype, torch.float32)
        top = self.top
        codes = self._label_units(torch.arange(self.classes, device=features.device)).to(dtype)
        features = features.to(dtype)
        (weight, label_weight), (bias, label_bias) = (
            each.to(dtype).tensor_split([self.sizes[-2]], -1) for each in (top.weight, top.visible_bias)
        )
        with torch.autocast(features.device.type, enabled=False):  # Half precision would round them by whole nats.
            fields = linear(features, weight, top.hidden_bias.to(dtype))
            hidden_terms = torch.stack([softplus(fields + shift).sum(-1) for shift in codes @ label_weight.T], -1)
            return hidden_terms + (features @ bias)[..., None] + codes @ label_bias

    def label_probabilities(self, visible: Tensor) -> Tensor:
        """P(label | features) under the top RBM, for a net with `classes`."""
        self._check_labelled("label_probabilities")
        return self._label_logits(self.features(visible, -2)).softmax(-1)

    def _check_labelled(self, use: str) -> None:
        if not self.classes:
            raise ValueError(f"{use} needs a net with labels in its top RBM; build it with DBN(sizes, classes=...)")

    @torch.no_grad()
    def _top_states(self, backend: Backend, features: States, labels: Tensor | None = None) -> States:
        """The top RBM's visible units, from the layer below it and the labels, by default the likeliest."""
        if not self.classes:
            return features
        activity = backend.to_tensor(features, self.sizes[-2])
        labels = self._label_logits(activity).argmax(1) if labels is None else labels.to(activity.device)
        return backend.draw(torch.cat([activity, self._label_units(labels)], 1))

    def _without_labels(self, backend: Backend, states: States) -> States:
        return (
            backend.draw(backend.to_tensor(states, self.top.n_visible)[:, : self.sizes[-2]]) if self.classes else states
        )

    def _visible_fields(self, hidden: Tensor) -> Tensor:
        return self.generative[0](hidden.to(self._like.dtype)) if self.generative else self.top._visible_fields(hidden)

    def _clamped_sweeps(self, backend: Backend, visible: States, known: States, warmup: int) -> Iterator[States]:
        if not self.generative:
            yield from self.top._clamped_sweeps(backend, visible, known, warmup)
        # The recognition weights find the right neighbourhood far sooner than single flips would.
        samplers = self._samplers(backend)
        for _ in range(warmup // 2):
            yield (first := samplers[0][0].sample(visible))
            visible = backend.where(known, visible, samplers[0][1].sample(first))
        hidden = [samplers[0][0].sample(visible)]
        for up, _ in samplers[1:]:
            hidden.append(up.sample(hidden[-1]))
        causes = Causes(backend, [(down.weight, down.bias) for _, down, _ in self._directed_layers()], self._units)
        top = self.top._machine(backend)
        below = self._top_states(backend, hidden[-1])
        features = self.sizes[-2]
        while True:
            logits = self.top._visible_fields(backend.to_tensor(top.up.sample(below), self.top.n_hidden))
            causes.sweep(hidden, logits[:, :features], visible, known)
            below = backend.draw(
                torch.cat([backend.to_tensor(hidden[-1], features), logits[:, features:].sigmoid()], 1)
            )
            yield hidden[0]

    @torch.no_grad()
    def sample(
        self,
        count: int,
        steps: int = 10_000,
        *,
        label: Any = None,
        probabilities: bool = False,
        generator: torch.Generator | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Draw `count` examples: run Gibbs in the top RBM from noise, then pass down once. See `RBM.sample`.

        In a net with `classes`, `label` is the class of all the examples, or a list with that of each.
        """
        options: dict[str, Any] = {"generator": generator, "backend": backend}
        if label is None:
            activity = self.top.sample(count, steps, probabilities=probabilities and not self.generative, **options)
        else:
            self._check_labelled("label")
            wanted = as_tensor(label, "label").cpu()
            count = check_count("count", count)
            wanted = as_labels(wanted if wanted.ndim else wanted.expand(count), count, self.classes)
            activity = self.top.weight.new_empty(count, self.sizes[-2])
            for each in wanted.unique().tolist():
                activity[wanted == each] = self._top_given(each).sample(int((wanted == each).sum()), steps, **options)
        engine = self._backend("torch", generator)
        for _, down, units in reversed(self._directed_layers()):
            fields = down(activity[:, : down.in_features])
            is_mean = probabilities and down is self.generative[0]
            activity = units.moments(fields)[0] if is_mean else engine.draw_at(fields, units).to(self._like.dtype)
        return activity
