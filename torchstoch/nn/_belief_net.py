"""What all belief nets share, and what each declares to training, likelihoods and files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .._checks import check_count, check_finite, check_room, has_values, memory_advice
from .._data.columns.schema import Schema, schema_for_units
from .._data.frames import is_frame
from .._data.rows import Rows, as_table, check_row_order
from .._kernels.belief_nets import select_backend
from .._kernels.belief_nets.interface import Backend, States
from .._modes.mixture import Mixture
from .._modes.pool import Pool
from .._seeds import derive_seed, resolve_seed
from .._units import BINARY, Units
from ._imputation import Imputation, Imputer
from ._inputs import as_values

JOINT = "joint"
"""The name of the stage that trains all layers together."""


def layer_stage(index: int) -> str:
    """Return the name of the stage that trains the weights between layers `index` and `index + 1`."""
    return f"layer {index + 1}"


def check_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if len(listed) < 2:
        raise ValueError(f"sizes must list the visible and at least one hidden layer, got {sizes!r}")
    return tuple(check_count(f"sizes[{index}]", size) for index, size in enumerate(listed))


def check_model(model: Any) -> None:
    if not isinstance(model, BeliefNet):
        raise ValueError(f"model must be an RBM, a DBN or a SigmoidBeliefNet, got {type(model).__name__}")
    model._check()


class BeliefNet(nn.Module, ABC):
    """The base of the models. Names with an underscore are for the rest of the library.

    Attributes:
        schema: The names, kinds and labels of the columns, if the model was built for a table or fitted to a frame.
            Frames are then matched to them by name, and may hold the labels and empty cells.
        _kind: The name of the model in files.
        _plan: The name under which `fit` looks up how to train it.
        _estimator: The name under which `log_likelihood` looks up how to score it.
    """

    _kind: ClassVar[str]
    _plan: ClassVar[str]
    _estimator: ClassVar[str]
    _infers: ClassVar[bool] = False  # Whether the model needs `Backend.inference`.
    _kinds: ClassVar[dict[str, type["BeliefNet"]]] = {}
    schema: Schema | None = None
    classes = 0  # The labels that the top of the model has units for.
    _record: frozenset[str] | None = None  # The stages that have been trained, or None if the weights came without.
    _kept_log_partition: dict[str, Any] | None = None  # An estimate, and a checksum of the weights that it is for.
    _summary: Mixture | None = None  # For an RBM that has been trained, where its data lay. It stays on the CPU.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_kind" in vars(cls):
            BeliefNet._kinds[cls._kind] = cls

    # Layers and units.

    @abstractmethod
    def _widths(self) -> list[int]:
        """Return the number of units in each layer, from the visible one up, as the biases have it."""

    @abstractmethod
    def _shapes(self) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
        """Return, by name, each tensor whose shape follows from `_widths`, with that shape."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each layer, from the visible one up. It follows the parameters if they are resized."""
        visible, *hidden = self._widths()
        return self._units.columns(visible), *hidden

    @property
    def n_visible(self) -> int:
        """The number of values in a row of data."""
        return self.sizes[0]

    @property
    def _units(self) -> Units:
        return next((module for module in self._modules.values() if isinstance(module, Units)), BINARY)

    def _hold_units(self, units: Units) -> None:
        """Unless the visible units are binary, the model holds them under the name of their kind."""
        if units.options:
            self.add_module(units.kind, units)

    @property
    def _options(self) -> dict[str, Any]:
        """The constructor's arguments, other than sizes, that are not at their defaults."""
        return self._units.options

    @property
    def _like(self) -> Tensor:
        return next(self.parameters())

    def _check(self) -> None:
        """Refuse a model that has been changed into one that the kernels cannot run, or would run wrongly."""
        if self._units.width(self.n_visible) != self._widths()[0]:
            raise ValueError(
                f"model has {self._widths()[0]} visible biases, but its columns' categories take "
                f"{self._units.width(self.n_visible)} units; build a new model with the columns that you want"
            )
        for name, (tensor, shape) in self._shapes().items():
            if tensor.shape != shape or 0 in shape:
                raise ValueError(
                    f"model's {name} has shape {tuple(tensor.shape)}, but its biases are those of layers of "
                    f"{self._widths()} units, which need {shape}; give the weights and the biases matching shapes"
                )

    def _check_room_for_samples(self, count: int) -> None:
        """Each chain has the fields, the means and the states of the widest layer, and some weights and indices."""
        size = count * (3 * max(self._widths()) * self._like.element_size() + 64)
        if has_values(self._like):
            check_room(f"count={count:,}", size, self._like.device, "draw fewer at a time, in several calls")

    def _backend(self, name: str, generator: torch.Generator | None = None, infers: bool = False) -> Backend:
        self._check()
        return select_backend(name, self._like, generator, self._units, infers or self._infers)

    def _as_visible(self, values: Any, name: str = "visible", may_stall: bool = False) -> Tensor:
        if self.schema is not None and is_frame(values):
            values, known = self.schema.encode(values, name)
            if known is not None:
                raise ValueError(f"{name} has empty cells; fill them with impute first")
        return as_values(values, self._units, self.n_visible, self._like, name, may_stall)

    def _rows(self, data: Any, name: str = "data", mask: Any = None) -> Rows:
        if self.schema is not None and is_frame(data):
            data, mask = self.schema._encode_masked(data, mask, name)
        return Rows(data, self.n_visible, name, units=self._units, mask=mask)

    def _learn_schema(self, data: Any, name: str) -> None:
        """Remember the columns of the first frame that the model is trained on."""
        if self.schema is None and is_frame(data):
            columns = self.n_visible
            self.schema = schema_for_units(data, self._units.kinds_of(columns), self._units.categories(columns), name)

    # Copies.

    @classmethod
    def _empty(cls, sizes: list[int], options: dict[str, Any]) -> Self:
        """Return a model on the meta device, where false sizes allocate nothing and no random number is drawn."""
        return cls(sizes, **options, device="meta")

    def _description(self) -> dict[str, Any]:
        """Return the kind of the model, the sizes of its layers, and the other arguments that build it."""
        return {"kind": self._kind, "sizes": list(self.sizes), "options": self._options}

    def _plain_twin(self) -> Any:
        """Return an empty model like this one, of the library's own class."""
        return self._kinds[self._kind]._empty(list(self.sizes), self._options)

    # How far it has been trained.

    @abstractmethod
    def _guess_record(self) -> frozenset[str]:
        """Return the stages that weights of unknown origin seem to have had."""

    def _has_trained(self, stage: str) -> bool:
        if self._record is None:
            self._record = self._guess_record()
        return stage in self._record

    def _mark_trained(self, stage: str) -> None:
        if not self._has_trained(stage):
            self._record = frozenset([*(self._record or ()), stage])

    def _is_new(self) -> bool:
        """Say whether the model is as its constructor left it, as far as random weights allow one to tell."""
        if any(module._record for module in self.modules() if isinstance(module, BeliefNet)):
            return False
        return not any(value.any() for value in self._plain_state().values() if value.ndim == 1)

    def _plain_state(self) -> dict[str, Tensor]:
        """Return the entries of `state_dict` that the library's own class has."""
        state = self.state_dict()
        names = self._plain_twin().state_dict().keys()
        if missing := sorted(names - state.keys()):
            raise ValueError(
                f"model's {missing[0]} is computed from other tensors, as after prune, weight_norm or a "
                "parametrization; train it with ContrastiveDivergence in a loop of your own, and make it a parameter "
                "again, with prune.remove or the like, before fit or save"
            )
        for name in state.keys() - names:
            del state[name]
        return state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # These travel as metadata, as a module's version does, so that the keys stay those of the parameters.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._record is not None and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["trained"] = sorted(self._record)
        if self._summary is not None and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["summary"] = self._summary._asdict()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        if any(name.startswith(prefix) for name in state_dict):
            self._record = frozenset(local_metadata["trained"]) if "trained" in local_metadata else None
            self._summary = Mixture.read(local_metadata["summary"]) if "summary" in local_metadata else None

    # Filling in gaps.

    @abstractmethod
    def _clamped_sweeps(
        self, backend: Backend, visible: States, known: States, warmup: int, pool: Pool | None
    ) -> Iterator[States]:
        """Yield the first hidden layer after each sweep of chains whose limit is the posterior given the known units.

        The gaps of `visible` hold a rough guess. The first `warmup` sweeps need only bring the chains close.
        Chains cross between modes by way of the `pool`, which holds `_first_hidden_draws`.
        """

    def _first_hidden_draws(
        self, backend: Backend, count: int, steps: int, progress: bool
    ) -> tuple[States, bool] | None:
        """Return draws of the first hidden layer, and whether their shares are sure, if clamped chains need any."""
        return None

    @abstractmethod
    def _visible_fields(self, hidden: Tensor) -> Tensor:
        """Return the fields of the visible units, of shape (..., width), given the first hidden layer."""

    @torch.no_grad()
    @memory_advice("chains")
    def impute(
        self,
        data: Any,
        mask: Any = None,
        *,
        chains: int = 8,
        steps: int = 200,
        seed: int | None = None,
        progress: bool = True,
        backend: str = "auto",
    ) -> Imputation:
        """Fill in the gaps of each row, by Gibbs sampling with its known units clamped.

        The chains also jump to draws from the whole model, so that each mode gets its share when few values are known.

        Args:
            data: Rows in any form that `fit` takes. What the gaps hold, NaN included, is ignored.
            mask: True where a value is known, for each row or one for all. A frame with empty cells needs none.
            chains: The number of chains for each row.
            steps: The sweeps of each chain, of which the first half are a warm-up.
            seed: For a repeatable result; by default one is drawn from PyTorch's global generator.
            progress: Show a bar for work that takes over a second.
            backend: As for `RBM.gibbs`.

        Example:
            >>> from torchstoch.nn import RBM
            >>> data = torch.tensor([[1.0, 0.0, torch.nan]])
            >>> RBM(3, 2).impute(data, ~data.isnan()).mean.round(decimals=1)
            tensor([[1.0000, 0.0000, 0.5000]])
        """
        chains = check_count("chains", chains, 2)
        steps = check_count("steps", steps, 2)
        check_finite(self)
        if self.schema is not None and is_frame(data):
            data, mask = self.schema._encode_masked(data, mask, "data")
            mask = torch.ones(self.n_visible, dtype=torch.bool) if mask is None else mask
        if mask is None:
            raise ValueError("mask must be True where a value is known; for gaps of NaN, pass ~data.isnan()")
        check_row_order(data, "mask")
        table = as_table(data, "data")
        size = (4 + chains) * table.numel() * self._like.element_size()  # The results, and a copy of the data.
        work = f"imputing data of shape {tuple(table.shape)} with chains={chains}"
        check_room(work, size, self._like.device, "pass fewer rows at a time, or lower chains")
        engine = self._backend(backend)
        rows = self._rows(table, mask=mask)
        engine.reseed(derive_seed(resolve_seed(seed), "impute"))
        return Imputer(self, engine, chains, steps).impute(rows, table.shape, progress)
