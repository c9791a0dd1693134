"""How a team of processes divides one run."""

from typing import Any

from .._rows import Rows
from .._team import Team
from ..nn._belief_net import BeliefNet
from ..serialization import describe


def check_alike(team: Team, arguments: dict[str, Any]) -> None:
    """Processes that differ in these would wait for each other for ever, or drift apart."""
    gathered = team.gather(arguments)
    for name in arguments:
        if len(values := sorted({str(each[name]) for each in gathered})) > 1:
            raise ValueError(f"{name} differs between the processes, {' and '.join(values)}; make the same call in all")


def share_out(team: Team, model: BeliefNet, rows: Rows, fingerprint: str) -> tuple[Team, int, str]:
    """Give every process the leader's weights, and its own shard of `rows` unless it came with one.

    Returns the team with each gradient weighted by its shard's size, and the size and fingerprint of all the data.
    """
    if team.size == 1:
        return team, len(rows), fingerprint
    check_alike(team, {"model": describe(model)})
    fingerprints = team.gather(fingerprint)
    if len(set(fingerprints)) == 1:
        if len(rows) < team.size:
            raise ValueError(f"data has {len(rows)} rows, too few for {team.size} processes; start fewer")
        rows.keep_shard(team.rank, team.size)
    model.load_state_dict(team.from_leader(lambda: {name: value.cpu() for name, value in model.state_dict().items()}))
    return team.weighted_by(len(rows)), sum(team.gather(len(rows))), " and ".join(dict.fromkeys(fingerprints))
