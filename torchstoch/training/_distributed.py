"""How a group of processes divides one run."""

from typing import Any

from .._data.rows import Rows
from .._kernels.belief_nets import proven_paths
from .._kernels.belief_nets.interface import Backend
from .._processes import ProcessGroup
from ..nn._belief_net import BeliefNet


def check_alike(processes: ProcessGroup, arguments: dict[str, Any]) -> None:
    """Processes that differ in these would wait for each other for ever, or drift apart."""
    gathered = processes.gather(arguments)
    for name in arguments:
        if len(values := sorted({str(each[name]) for each in gathered})) > 1:
            raise ValueError(f"{name} differs between the processes, {' and '.join(values)}; make the same call in all")


def common_backend(processes: ProcessGroup, model: BeliefNet, name: str) -> Backend:
    """Return the back end of a shared run. Each lays its gradient out in its own way, so all must take the same.

    For "auto" on GPUs that is the leader's fastest among those that are proven on every card.
    """
    if name == "auto" and processes.size > 1 and model._like.is_cuda and not model._infers:
        proven = processes.gather(proven_paths(model._like, model._units))
        name = next(path for path in proven[0] if all(path in paths for paths in proven))
    engine = model._backend(name)
    check_alike(processes, {"backend": type(engine).__name__})
    return engine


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
