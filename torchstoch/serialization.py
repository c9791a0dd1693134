"""Model files. Their format is described in docs/files.md."""

from typing import Any

import torch

from ._storage.archives import Format
from ._storage.files import PathLike
from .nn import DBN, RBM, SigmoidBeliefNet
from .nn._belief_net import BeliefNet

__all__ = ["load", "save"]

_FORMAT = Format("torchstoch", "torchstoch.save")
_KINDS: dict[str, Any] = {"RBM": RBM, "DBN": DBN, "SigmoidBeliefNet": SigmoidBeliefNet}


def save(model: BeliefNet, path: PathLike) -> None:
    """Write `model` to `path`, atomically. The file holds only tensors and plain values.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(RBM(6, 3), f"{folder}/rbm.pt")
        ...     load(f"{folder}/rbm.pt")
        RBM(n_visible=6, n_hidden=3)
    """
    write_file(path, model)


def load(path: PathLike, *, device: torch.device | str = "cpu") -> Any:
    """Read the model in a file from `save`, or in a checkpoint from `fit`. No code in the file is run."""
    return read_file(path)[0].to(device)


def describe(model: BeliefNet) -> dict[str, Any]:
    """The kind of a model, the sizes of its layers, and the other arguments that build it."""
    for kind, build in _KINDS.items():
        if isinstance(model, build):
            return {"kind": kind, "sizes": list(model.sizes), "options": model._options}
    raise ValueError(f"model must be an RBM, a DBN or a SigmoidBeliefNet, got {type(model).__name__}")


def _empty_model(description: dict[str, Any]) -> BeliefNet:
    # On the meta device, false sizes allocate nothing and the global random stream stays as it is.
    kind = description["kind"]
    sizes = description["sizes"]
    return _KINDS[kind](*(sizes if kind == "RBM" else [sizes]), **description["options"], device="meta")


def write_file(path: PathLike, model: BeliefNet, training: dict[str, Any] | None = None) -> None:
    description = describe(model)
    # A view would drag its whole storage into the file.
    parameters = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
    if extra := parameters.keys() ^ _empty_model(description).state_dict().keys():
        raise ValueError(
            f"this {type(model).__name__} differs from a plain {description['kind']} in {', '.join(sorted(extra))}, "
            "so the file could not be loaded; use torch.save(model.state_dict(), path)"
        )
    _FORMAT.write(path, description | {"parameters": parameters, "training": training})


def read_file(path: PathLike) -> tuple[BeliefNet, dict[str, Any] | None]:
    """The model, on the CPU, and the state of training if the file is a checkpoint."""
    contents = _FORMAT.read(path)
    try:
        model = _empty_model(contents)
        model.load_state_dict(contents["parameters"], assign=True)
        return model, contents["training"]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its parameters do not fit its model; restore a copy") from error
