"""The state of contrastive divergence, from the layout of format 2, in `fit`'s checkpoints and in those of `PCD`."""

import math
from typing import Any

State = dict[str, Any]


def _trainer(state: State) -> State:
    """The default rule goes on from its squares, and observes its axes before the next step."""
    clustering, jumps = state["modes"] or (None, {})
    chains = {
        "hidden": state["chains"],
        "are_jumping": clustering is not None and clustering["gap"] > 0,
        "jumps": jumps,
    }
    kept = {name: state[name] for name in ("steps", "lower_limits", "offsets", "optimizer")}
    return kept | {"chains": chains, "clustering": clustering}


def _safeguard(trainer: State) -> State:
    return {"weights": [], "step": trainer["steps"], "best_score": -math.inf, "retreats": 0}


def migrate_fit_state(state: State) -> State:
    return {name: state[name] for name in ("iterate", "optimizer", "best")} | {
        "trainer": _trainer(state["trainer"]),
        "clamped_chains": state.get("gap_chains", []),
        "safeguard": _safeguard(state["trainer"]),
        "finding": None,
    }


def migrate_pcd_state(state: State, has_default_optimizer: bool) -> State:
    """The state does not say whether its optimizer was the default, which has a new class."""
    was_default = has_default_optimizer and state["optimizer"] == "PolyakAveraging of CenteredAdam"
    return state | {
        "schedule": {name: state["schedule"][name] for name in ("steps", "lr", "gibbs_steps")},
        "optimizer": "PolyakAveraging of DampedAdam" if was_default else state["optimizer"],
        "trainer": _trainer(state["trainer"]),
        "safeguard": _safeguard(state["trainer"]),
    }
