"""Model files. Their format is described in docs/files.md."""

from typing import Any

import torch

from ._data.columns.schema import Schema
from ._modes.mixture import Mixture
from ._storage.archives import Format
from ._storage.files import PathLike
from ._storage.migrations.model_format_1 import migrate_from_format_1
from ._storage.migrations.model_format_2 import migrate_from_format_2
from ._transfers import fetch
from .nn._belief_net import BeliefNet, check_model

__all__ = ["load", "save"]

_FORMAT = Format("torchstoch", "torchstoch.save", (migrate_from_format_1, migrate_from_format_2))


def save(model: BeliefNet, path: PathLike) -> None:
    """Write `model` to `path`, atomically. The file holds only tensors and plain values.

    A model that could not be loaded as it is, such as one with tensors of its own, is refused.

    Example:
        >>> import tempfile
        >>> from torchstoch.nn import RBM
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(RBM(6, 3), f"{folder}/rbm.pt")
        ...     load(f"{folder}/rbm.pt")
        RBM(n_visible=6, n_hidden=3)
    """
    write_file(path, model)


def load(path: PathLike, *, device: torch.device | str = "cpu") -> Any:
    """Read the model at `path`, from `save` or a checkpoint of `fit`, onto `device`. No code in the file is run."""
    return read_file(path)[0].to(device)


def _nets_in(model: BeliefNet) -> dict[str, BeliefNet]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BeliefNet)}


def _build(contents: dict[str, Any]) -> BeliefNet:
    model = BeliefNet._kinds[contents["kind"]]._empty(contents["sizes"], contents["options"])
    model.load_state_dict(contents["parameters"], assign=True)
    if contents.get("schema") is not None:
        model.schema = Schema._from_plain(contents["schema"])
    model._kept_log_partition = contents["log_partition"]
    nets = _nets_in(model)
    for name, stages in contents["trained"].items():
        nets[name]._record = frozenset(stages)
    for name, summary in contents["summaries"].items():
        nets[name]._summary = Mixture.read(summary)
    return model


def write_file(path: PathLike, model: BeliefNet, training: dict[str, Any] | None = None) -> None:
    """Write a model, with the state of its `training` if the file is a checkpoint."""
    check_model(model)
    state = model._plain_state()
    if extra := sorted(model.state_dict().keys() - state.keys()):
        raise ValueError(
            f"this {type(model).__name__} differs from a plain {model._kind} in {', '.join(extra)}, "
            "so the file could not be loaded; use torch.save(model.state_dict(), path)"
        )
    contents = model._description() | {
        "parameters": dict(state),
        "trained": {name: sorted(net._record) for name, net in _nets_in(model).items() if net._record is not None},
        "schema": None if model.schema is None else model.schema._as_plain(),
        "summaries": {name: net._summary._asdict() for name, net in _nets_in(model).items() if net._summary},
        "log_partition": model._kept_log_partition,
        "training": training,
    }
    contents = fetch(contents)  # On the CPU, so that even a bare `torch.load` opens the file anywhere.
    try:
        _build(contents)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise ValueError(f"model's tensors do not fit each other, so the file could not be loaded: {cause}") from None
    _FORMAT.write(path, contents)


def read_file(path: PathLike) -> tuple[BeliefNet, dict[str, Any] | None]:
    """Return the model, on the CPU, and the state of training if the file is a checkpoint."""
    contents = _FORMAT.read(path)
    try:
        return _build(contents), contents["training"]
    except ValueError as error:
        raise ValueError(f"{path} describes a model that cannot be built here: {error}") from error
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its parameters do not fit its model; restore a copy") from error
