"""How a group of processes divides one run."""

from typing import Any

from .._data.rows import Rows
from .._processes import ProcessGroup
from ..nn._belief_net import BeliefNet


def check_alike(processes: ProcessGroup, arguments: dict[str, Any]) -> None:
    """Processes that differ in these would wait for each other for ever, or drift apart."""
    gathered = processes.gather(arguments)
    for name in arguments:
        if len(values := sorted({str(each[name]) for each in gathered})) > 1:
            raise ValueError(f"{name} differs between the processes, {' and '.join(values)}; make the same call in all")


def share_weights(processes: ProcessGroup, model: BeliefNet) -> None:
    """Give every process the leader's weights, and its record of their training."""

    def state_on_cpu() -> dict[str, Any]:
        state = model.state_dict()
        state.update({name: value.cpu() for name, value in state.items()})
        return state

    if processes.size > 1:
        check_alike(processes, {"model": model._description()})
        model.load_state_dict(processes.from_leader(state_on_cpu))


def share_out(processes: ProcessGroup, model: BeliefNet, rows: Rows, fingerprint: str) -> tuple[ProcessGroup, int, str]:
    """Give every process the leader's weights, and its own shard of `rows` unless it came with one.

    Returns the processes with each gradient weighted by its shard's size, and the size and fingerprint of all the data.
    """
    if processes.size == 1:
        return processes, rows.count, fingerprint
    share_weights(processes, model)
    fingerprints = processes.gather(fingerprint)
    if len(set(fingerprints)) == 1:
        if len(rows) < processes.size:
            raise ValueError(f"data has {len(rows)} rows, too few for {processes.size} processes; start fewer")
        rows.keep_shard(processes.rank, processes.size)
    return (
        processes.weighted_by(rows.count),
        sum(processes.gather(rows.count)),
        " and ".join(dict.fromkeys(fingerprints)),
    )
