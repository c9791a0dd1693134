"""The identity of a run: every argument and constant that decides its result, by name, as plain values."""

from collections.abc import Mapping
from typing import Any

from .files import PathLike

Identity = Mapping[str, Any]


def check_same_run(path: PathLike, saved: Identity, current: Identity, added_later: Identity | None = None) -> None:
    """Refuse the checkpoint at `path` unless its identity, `saved`, equals that of the `current` run.

    `added_later` holds the keys that older checkpoints lack, each with the value that those runs had in effect.
    """
    saved = {**(added_later or {}), **saved}
    for name in {**current, **saved}:
        if saved.get(name) != current.get(name):
            hint = " (random transforms and samplers give other data at each reading)" if name == "data" else ""
            raise ValueError(
                f"checkpoint {path} is from another run: its {name} is {saved.get(name)}, not {current.get(name)}"
                f"{hint}; repeat that run's arguments to resume it, or name another file"
            )
