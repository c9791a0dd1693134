"""Model files. Their format is described in docs/files.md."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from ._checks import check_choice
from ._files import PathLike, atomic_write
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
    contents = {
        "format": _FORMAT,
        "version": _VERSION,
        "kind": kind,
        "sizes": sizes,
        "parameters": parameters,
    }
    with atomic_write(path) as file:
        torch.save(contents | {"training": training}, file)


def read_file(path: PathLike) -> tuple[RBM | DBN, dict[str, Any] | None]:
    """The model, on the CPU, and the state of training if the file is a checkpoint."""
    contents = _read_archive(path)
    if not isinstance(contents, dict) or contents.get("format") != _FORMAT:
        raise ValueError(f"{path} was not written by torchstoch.save; if it is a state_dict, use model.load_state_dict")
    if contents.get("version") != _VERSION:
        raise ValueError(
            f"{path} has format version {contents.get('version')!r}, and this release reads up to {_VERSION}; "
            "upgrade torchstoch"
        )
    try:
        model = _empty_model(contents["kind"], contents["sizes"])
        model.load_state_dict(contents["parameters"], assign=True)
        return model, contents["training"]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its parameters do not fit its model; restore a copy") from error


def _read_archive(path: PathLike) -> Any:
    with Path(path).open("rb") as file:
        try:
            # torch.load ignores the archive's checksums, so a flipped bit would become a wrong weight.
            with zipfile.ZipFile(file) as archive:
                damaged_entry = archive.testzip()
            if damaged_entry is None:
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # Unpickling foreign bytes can raise nearly anything.
            raise ValueError(
                f"{path} is cut off, damaged or not a torchstoch file ({type(error).__name__}); "
                "restore a copy, or write it again with torchstoch.save"
            ) from error
    raise ValueError(f"{path} is damaged: its entry {damaged_entry} fails its checksum; restore a copy")
