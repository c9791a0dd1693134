"""Model files. Their format is described in docs/files.md."""

from typing import Any

import torch

from ._archive import read_archive, write_archive
from ._checks import check_choice
from ._files import PathLike
from .nn import DBN, RBM

__all__ = ["load", "save"]

_FORMAT = "torchstoch"
_VERSION = 1


def save(model: RBM | DBN, path: PathLike) -> None:
    """Write `model` to `path`, atomically. The file holds only tensors and plain values.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(RBM(6, 3), f"{folder}/rbm.pt")
        ...     load(f"{folder}/rbm.pt")
        RBM(n_visible=6, n_hidden=3)
    """
    write_file(path, model)


def load(path: PathLike, *, device: torch.device | str = "cpu") -> RBM | DBN:
    """Read the model in a file from `save`, or in a checkpoint from `fit`. No code in the file is run."""
    return read_file(path)[0].to(device)


def describe(model: RBM | DBN) -> tuple[str, list[int]]:
    """The kind of a model and the sizes of its layers."""
    if isinstance(model, RBM):
        return "RBM", [model.n_visible, model.n_hidden]
    if isinstance(model, DBN):
        return "DBN", list(model.sizes)
    raise ValueError(f"model must be an RBM or a DBN, got {type(model).__name__}")


def _empty_model(kind: str, sizes: list[int]) -> RBM | DBN:
    # On the meta device, false sizes allocate nothing and the global random stream stays as it is.
    check_choice("kind", kind, ("RBM", "DBN"))
    return RBM(*sizes, device="meta") if kind == "RBM" else DBN(sizes, device="meta")


def write_file(path: PathLike, model: RBM | DBN, training: dict[str, Any] | None = None) -> None:
    kind, sizes = describe(model)
    # A view would drag its whole storage into the file.
    parameters = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
    if extra := parameters.keys() ^ _empty_model(kind, sizes).state_dict().keys():
        raise ValueError(
            f"this {type(model).__name__} differs from a plain {kind} in {', '.join(sorted(extra))}, so the file "
            "could not be loaded; use torch.save(model.state_dict(), path)"
        )
    write_archive(
        path, _FORMAT, _VERSION, {"kind": kind, "sizes": sizes, "parameters": parameters, "training": training}
    )


def read_file(path: PathLike) -> tuple[RBM | DBN, dict[str, Any] | None]:
    """The model, on the CPU, and the state of training if the file is a checkpoint."""
    contents = read_archive(path, _FORMAT, _VERSION, "torchstoch.save")
    try:
        model = _empty_model(contents["kind"], contents["sizes"])
        model.load_state_dict(contents["parameters"], assign=True)
        return model, contents["training"]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its parameters do not fit its model; restore a copy") from error
