"""The deep belief net."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._checks import check_count, check_finite
from .._data.rows import as_labels, as_tensor
from .._kernels.belief_nets.interface import Backend, States
from .._modes.mixture import Mixture
from .._modes.pool import SWEEPS_BETWEEN_CHOICES, Pool
from .._modes.sampling import SampleRequest, sample_fields
from .._units import BINARY, Units, build_units
from ._belief_net import JOINT, BeliefNet, check_sizes, layer_stage
from ._classifier import build_classifier
from ._inputs import sparse_in_pieces
from ._labels import COPIES, Labels
from ._latents import Latents
from ._rbm import INITIAL_WEIGHT_SD, RBM
from ._stack import DirectedPair, Stack


class DBN(BeliefNet):
    """A deep belief net (Hinton, Osindero and Teh 2006): an RBM on top of directed sigmoid layers.

    Args:
        sizes: The units in each layer, from the visible one up. Two sizes make a lone RBM.
        visible: The kind of the visible units, as for `RBM`.
        categories: As for `RBM`.
        classes: Give the top RBM units for this many labels, after those of the layer below it. `fit` then needs
            `labels`, `sample` takes a `label`, and `label_probabilities` classifies.
        device: Where the parameters are kept.
        dtype: Their floating-point type.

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

    _kind = "DBN"
    _plan = "contrastive divergence"
    _estimator = "partition function"

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        visible: str | Sequence[str] = "binary",
        categories: int | Sequence[int | None] | None = None,
        classes: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = check_sizes(sizes)
        self.classes = check_count("classes", classes, 2 if classes else 0)
        is_deep = len(sizes) > 2
        if classes and not is_deep:
            raise ValueError(f"classes={classes} needs at least two hidden layers, got sizes {sizes}")
        like = torch.empty(0, device=device, dtype=dtype)
        units = build_units(visible, categories, sizes[0], like) if is_deep else BINARY
        pairs = list(pairwise([units.width(sizes[0]), *sizes[1:-1]]))
        self.recognition = nn.ModuleList(nn.Linear(low, high, device=device, dtype=dtype) for low, high in pairs)
        self.generative = nn.ModuleList(nn.Linear(high, low, device=device, dtype=dtype) for low, high in pairs)
        below = sizes[-2] + COPIES * self.classes
        top_units: dict[str, Any] = {} if is_deep else {"visible": visible, "categories": categories}
        self.top = RBM(below, sizes[-1], **top_units, device=device, dtype=dtype)
        self._hold_units(units)
        self.reset_parameters()

    @property
    def _units(self) -> Units:
        return super()._units if self.generative else self.top._units

    def __getattr__(self, name: str) -> Any:
        """A lone RBM holds its own units."""
        modules = vars(self).get("_modules", {})
        if name not in modules and "top" in modules and isinstance(modules["top"]._modules.get(name), Units):
            return modules["top"]._modules[name]
        return super().__getattr__(name)

    @property
    def _options(self) -> dict[str, Any]:
        return super()._options | ({"classes": self.classes} if self.classes else {})

    def _pairs(self) -> list[DirectedPair]:
        halves: Any = enumerate(zip(self.recognition, self.generative, strict=True))
        return [DirectedPair(up, down, BINARY if index else self._units) for index, (up, down) in halves]

    def _stack(self) -> Stack[RBM]:
        labels = Labels(self.classes, self._widths()[-2], self.top._stack().top_weights) if self.classes else None
        return Stack(self._pairs(), self.top, labels)

    def _widths(self) -> list[int]:
        pairs = self._pairs()
        if not pairs:
            return self.top._widths()
        return [pairs[0].generative.bias.numel(), *(pair.recognition.bias.numel() for pair in pairs), self.top.n_hidden]

    def _shapes(self) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
        widths = self._widths()
        below = widths[-2] + COPIES * self.classes
        shapes: dict[str, tuple[Tensor, tuple[int, ...]]] = {"top.weight": (self.top.weight, (widths[-1], below))}
        for index, (pair, (low, high)) in enumerate(zip(self._pairs(), pairwise(widths), strict=False)):
            shapes[f"recognition.{index}.weight"] = (pair.recognition.weight, (high, low))
            shapes[f"generative.{index}.weight"] = (pair.generative.weight, (low, high))
            shapes[f"generative.{index}.bias"] = (pair.generative.bias, (low,))
        return shapes

    def _check(self) -> None:
        self.top._check()
        super()._check()
        if self.generative and self.top._units.options:
            raise ValueError(f"model's top has {self.top._units.kind} units, but the layer below it is binary")

    def _guess_record(self) -> frozenset[str]:
        pairs = self._pairs()
        stages = [layer_stage(index) for index, pair in enumerate(pairs) if pair.recognition.bias.any()]
        is_untied = not all(torch.equal(pair.recognition.weight, pair.generative.weight.T) for pair in pairs)
        return frozenset([*stages, JOINT] if stages and is_untied else stages)

    def _has_trained(self, stage: str) -> bool:
        """The top RBM keeps its own record, as it can be trained or replaced alone."""
        is_top = stage == layer_stage(len(self.generative))
        return self.top._has_trained(layer_stage(0)) if is_top else super()._has_trained(stage)

    def _mark_trained(self, stage: str) -> None:
        if stage in (layer_stage(len(self.generative)), JOINT):
            self.top._mark_trained(layer_stage(0))
        super()._mark_trained(stage)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start every pair of layers as a new RBM, with its two directions tied."""
        self._record = frozenset()
        for up, down, units in [] if self.top.weight.is_meta else self._pairs():
            down.weight.copy_(nn.init.normal_(up.weight, std=INITIAL_WEIGHT_SD).T)
            nn.init.zeros_(up.bias)
            nn.init.zeros_(down.bias)
            units.reset_parameters()
        self.top.reset_parameters()

    def forward(self, visible: Tensor) -> Tensor:
        """Return the features of `visible` in the top layer, of shape (..., sizes[-1])."""
        return self.features(visible)

    @sparse_in_pieces
    def features(self, visible: Tensor, layer: int = -1) -> Tensor:
        """Pass probabilities up to a layer, differentiably.

        Args:
            visible: Rows of data, of shape (..., sizes[0]).
            layer: An index into `sizes`, so 1 is the first hidden layer.
        """
        depth = len(self.generative) + 2
        if check_count("layer", layer, -depth) >= depth:
            raise ValueError(f"layer must be at most {depth - 1} in a net of sizes {self.sizes}, got {layer}")
        values = self._as_visible(visible)
        for up, _, units in self._pairs()[: layer % depth]:
            values = up(units.statistic(units.encode(values))).sigmoid()
        if layer % depth < depth - 1:
            return values
        with_unknown_labels = pad(values, (0, COPIES * self.classes), value=1 / max(self.classes, 1))
        return self.top.hidden_probabilities(with_unknown_labels)

    def classifier(self, classes: int, *, input_dropout: float = 0.2, dropout: float = 0.2) -> nn.Sequential:
        """Return an ordinary net that computes the top features from copies of these weights, and then logits.

        Train it with `training.fine_tune`, or in any loop.

        Args:
            classes: The number of logits.
            input_dropout: The probability of dropping a unit of the data.
            dropout: That of dropping a hidden unit.

        Example:
            >>> DBN([12, 8, 6]).classifier(3)(torch.ones(5, 12)).shape
            torch.Size([5, 3])
        """
        weight, label_weight = self.top.weight.tensor_split([self._widths()[-2]], 1)
        top = weight, self.top.hidden_bias + label_weight.sum(1) / max(self.classes, 1)
        layers = [*((up.weight, up.bias) for up, _, _ in self._pairs()), top]
        return build_classifier(layers, self._units, classes, input_dropout, dropout)

    def label_probabilities(self, visible: Tensor) -> Tensor:
        """Return P(label | features of `visible`) under the top RBM, of shape (..., classes)."""
        return self._labels_for("label_probabilities").logits(self.features(visible, -2)).softmax(-1)

    def _labels_for(self, use: str) -> Labels:
        labels = self._stack().labels
        if labels is None:
            raise ValueError(f"{use} needs a net with labels in its top RBM; build it with DBN(sizes, classes=...)")
        return labels

    def _visible_fields(self, hidden: Tensor) -> Tensor:
        return self.generative[0](hidden.to(self._like.dtype)) if self.generative else self.top._visible_fields(hidden)

    def _first_hidden_draws(self, backend: Backend, count: int, steps: int, progress: bool) -> tuple[States, bool]:
        return self._stack().first_hidden_draws(backend, count, steps, progress)

    def _clamped_sweeps(
        self, backend: Backend, visible: States, known: States, warmup: int, pool: Pool | None
    ) -> Iterator[States]:
        if not self.generative:
            yield from self.top._clamped_sweeps(backend, visible, known, warmup, pool)
        # The recognition weights find the right neighbourhood far sooner than single flips would.
        stack = self._stack()
        first, *later = stack.samplers(backend)
        for sweeps_left in reversed(range(warmup // 2)):
            guess = first.up.sample(visible)
            yield guess
            if pool is not None and sweeps_left % SWEEPS_BETWEEN_CHOICES == 0:
                guess = pool.redraw(guess, visible, known)
            visible = backend.where(known, visible, first.down.sample(guess))
        hidden = [first.up.sample(visible)]
        for samplers in later:
            hidden.append(samplers.up.sample(hidden[-1]))
        latents = Latents(backend, [(down.weight, down.bias) for _, down, _ in stack.directed], self._units)
        top = stack.top_machine(backend)
        below = stack.with_labels(backend, hidden[-1])
        features = self._widths()[-2]
        while True:
            logits = self.top._visible_fields(backend.to_tensor(top.up.sample(below), self.top.n_hidden))
            latents.sweep(hidden, logits[:, :features], visible, known)
            label_probabilities = logits[:, features:].sigmoid()
            below = backend.draw(torch.cat([backend.to_tensor(hidden[-1], features), label_probabilities], 1))
            yield hidden[0]

    @torch.no_grad()
    def sample(
        self,
        count: int,
        steps: int | None = None,
        *,
        label: Any = None,
        temperature: float = 1.0,
        data: Any = None,
        probabilities: bool = False,
        generator: torch.Generator | None = None,
        progress: bool = True,
        backend: str = "auto",
    ) -> Tensor:
        """Draw examples: sample the top RBM as `RBM.sample` does, then pass down once.

        Args:
            count: The number of examples.
            steps: As for `RBM.sample`.
            label: In a net with `classes`, the class of all the examples, or a list with that of each.
            temperature: As for `RBM.sample`. Each layer below is drawn at it too.
            data: As for `RBM.sample`.
            probabilities: As for `RBM.sample`.
            generator: As for `RBM.gibbs`.
            progress: As for `RBM.sample`.
            backend: As for `RBM.gibbs`.
        """
        request = SampleRequest.checked(count, steps, temperature, progress)
        self._check_room_for_samples(request.size)
        check_finite(self)
        engine = self._backend(backend, generator)
        stack = self._stack()
        summary = stack.summary(engine, None if data is None else self._rows(data))
        if label is None:
            units, fields = sample_fields(engine, stack.top_weights, stack.top_units, summary, request)
        else:
            units = BINARY
            fields = self._labelled_fields(engine, label, summary, request)
        for _, down, lower_units in reversed(self._pairs()):
            upper = engine.to_tensor(engine.draw_at(fields, units), fields.shape[1])[:, : down.weight.shape[1]]
            units, factor = lower_units.frozen(engine.cast).tempered(request.temperature)
            fields = engine.cast(down(upper.to(self._like.dtype))) * factor
        if probabilities:
            return units.as_means(units.moments(fields)[0]).to(self._like.dtype)
        return units.values(engine.to_tensor(engine.draw_at(fields, units), fields.shape[1]), self._like.dtype)

    def _labelled_fields(self, backend: Backend, label: Any, summary: Mixture | None, request: SampleRequest) -> Tensor:
        """Return the fields of the layer below the top, for draws with the label units held."""
        labels = self._labels_for("label")
        wanted = as_tensor(label, "label").cpu()
        wanted = as_labels(wanted if wanted.ndim else wanted.expand(request.size), request.size, self.classes)
        fields = torch.empty(request.size, labels.features, device=backend.device, dtype=backend.dtype)
        for each in wanted.unique().tolist():
            is_wanted = wanted == each
            own_summary = None if summary is None else labels.clamped_summary(summary, each)
            own_request = request._replace(size=int(is_wanted.sum()))
            fields[is_wanted] = sample_fields(backend, labels.clamped(each), BINARY, own_summary, own_request)[1]
        return fields
