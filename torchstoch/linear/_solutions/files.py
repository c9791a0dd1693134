"""The file of a `Solution`. Its format is described in docs/files.md."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ..._storage.archives import Format
from ..._storage.files import PathLike
from .ids import Ids
from .modules import LowRank

_FORMAT = Format("torchstoch.linear", "Solution.save")
_PLAIN_TYPES = (type(None), bool, int, float, str)
_OBJECTIVE_KEYS = ("loss", "l2", "bias", "shape")


@dataclass
class Origin:
    """What a solution without a solver knows of its fit.

    Attributes:
        identity: What a later call must repeat.
        seed: For the order of the examples.
        rows: How many examples the model rests on.
    """

    identity: dict[str, Any]
    seed: int
    rows: int


def _plain(value: Any, name: str) -> Any:
    """Return a label in a type that `torch.load` reads without running code."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        return tuple(_plain(each, name) for each in value)
    if type(value) not in _PLAIN_TYPES:
        raise ValueError(
            f"{value!r}, among the {name}, is a {type(value).__name__}, which a file of plain values cannot hold; "
            "fit with strings or numbers in its place, or pickle the solution"
        )
    return value


def _pack(labels: NDArray[Any], name: str) -> dict[str, Any]:
    values = labels.astype(np.int64) if labels.dtype.kind in "mM" else labels
    return {"dtype": labels.dtype.str, "values": [_plain(each, name) for each in values.tolist()]}


def _unpack(packed: dict[str, Any]) -> NDArray[Any]:
    dtype = np.dtype(packed["dtype"])
    return np.fromiter(packed["values"], dtype) if dtype.kind == "O" else np.array(packed["values"], dtype)


def _empty_model(parameters: dict[str, Any]) -> nn.Module:
    if "weight" in parameters:
        outputs, columns = parameters["weight"].shape
        return nn.Linear(columns, outputs, "bias" in parameters, device="meta")
    rows, rank = parameters["row_factors"].shape
    return LowRank(rows, len(parameters["column_factors"]), rank, device="meta")


def write_solution(path: PathLike, fields: dict[str, Any]) -> None:
    """Write the solution that has these `fields`."""
    model = fields["model"]
    if type(model) not in (nn.Linear, LowRank):
        raise ValueError(f"the model is a {type(model).__name__}, not one that a fit returns; save its state_dict")
    ids = getattr(model, "_ids", None)
    classes = fields["classes"]
    columns = fields.get("columns")
    state = fields["_state"]
    origin = None
    if state is not None:
        identity = {key: state.identity[key] for key in _OBJECTIVE_KEYS if key in state.identity}
        origin = vars(Origin(identity, state.seed, getattr(state, "rows", 0)))
    contents = {
        "parameters": {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()},
        "ids": ids and [_pack(each.values, "ids") for each in ids],
        "classes": None if classes is None else _pack(np.asarray(classes), "classes"),
        "columns": columns and [_plain(each, "columns' names") for each in columns],
        "objective": float(fields["objective"]),
        "converged": bool(fields.get("converged")),
        "gap": _plain(fields.get("gap"), "results"),
        "history": [{key: _plain(value, "history") for key, value in record.items()} for record in fields["history"]],
        "origin": origin,
    }
    _FORMAT.write(path, contents)


def read_solution(path: PathLike) -> dict[str, Any]:
    """Return the fields of the solution in a file."""
    contents = _FORMAT.read(path)
    try:
        model = _empty_model(contents["parameters"])
        model.load_state_dict(contents["parameters"], assign=True)
        if isinstance(model, LowRank) and contents["ids"] is not None:
            row_ids, column_ids = contents["ids"]
            model._ids = (Ids(_unpack(row_ids)), Ids(_unpack(column_ids)))
        return {
            "model": model,
            "classes": contents["classes"] and _unpack(contents["classes"]),
            "_state": contents["origin"] and Origin(**contents["origin"]),
            **{key: contents[key] for key in ("objective", "history", "converged", "gap", "columns")},
        }
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its parts do not make a solution; restore a copy") from error
