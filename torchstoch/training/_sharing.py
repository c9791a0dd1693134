"""How a team of processes divides one run."""

from .._rows import Rows
from .._team import Team
from ..nn import DBN, RBM
from ..serialization import describe


def share_out(team: Team, model: RBM | DBN, rows: Rows, fingerprint: str) -> tuple[Team, int, str]:
    """Give every process the leader's weights, and its own shard of `rows` unless it came with one.

    Returns the team with each gradient weighted by its shard's size, and the size and fingerprint of all the data.
    """
    if team.size == 1:
        return team, len(rows), fingerprint
    models, fingerprints = zip(*team.gather((str(describe(model)), fingerprint)), strict=True)
    if len(set(models)) > 1:
        raise ValueError(f"model differs between the processes, {' and '.join(sorted(set(models)))}; build one for all")
    if len(set(fingerprints)) == 1:
        if len(rows) < team.size:
            raise ValueError(f"data has {len(rows)} rows, too few for {team.size} processes; start fewer")
        rows.keep_shard(team.rank, team.size)
    model.load_state_dict(team.from_leader(lambda: {name: value.cpu() for name, value in model.state_dict().items()}))
    return team.weighted_by(len(rows)), sum(team.gather(len(rows))), " and ".join(dict.fromkeys(fingerprints))
