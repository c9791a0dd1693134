"""The migration of models and of `fit`'s checkpoints from format 1. The numbers here are those of that format."""

import math
from typing import Any

from ..archives import Contents


def migrate_from_format_1(contents: Contents) -> Contents:
    """Format 1 does not say how far a model was trained, which leaves that to be guessed from its weights."""
    training = contents["training"]
    if training is not None and contents["kind"] == "SigmoidBeliefNet":
        training = training | {"identity": _gibbs_identity(training["identity"])}
    elif training is not None:
        identity = _descent_identity(training["identity"], contents["sizes"])
        training = training | {"identity": identity, "state": _descent_state(contents)}
    return contents | {"trained": {}, "summaries": {}, "training": training}


def _with_defaults(identity: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not say which settings were left out, so those that equal their defaults are taken to be."""
    return identity | {"defaults": sorted(name for name, value in defaults.items() if identity[name] == value)}


def _gibbs_identity(identity: dict[str, Any]) -> dict[str, Any]:
    sweeps = min(max(round(60 * math.sqrt(60_000 / identity["rows"])), 30), 400)
    defaults = {"epochs": identity["epochs"] and sweeps, "joint_epochs": identity["epochs"] or sweeps}
    return _with_defaults(identity, defaults)


def _descent_identity(identity: dict[str, Any], sizes: list[int]) -> dict[str, Any]:
    rows = identity["rows"]
    batch_size = 250 if identity["batch_size"] == min(250, rows) else identity["batch_size"]
    epochs = max(1, round(6000 * min(250, batch_size, rows) / rows))
    scale = math.sqrt(min(batch_size, 250) / 250)
    defaults = {
        "epochs": identity["epochs"] and epochs,
        "joint_epochs": (identity["epochs"] or epochs) if len(sizes) > 2 else 0,
        "batch_size": min(250, rows),
        "chains": batch_size,
        "gibbs_steps": None,
        "lr": 0.016 * scale,
        "joint_lr": 0.005 * scale,
        "weight_decay": max(1e-4, 0.01 * math.sqrt(sizes[0] * sizes[1]) / rows),
        "eta": 30,
    }
    return _with_defaults(identity, defaults) | {"optimizer": "the default"}


def _parameter_names(contents: Contents) -> list[dict[str, str]]:
    """Return, for each learner of the checkpoint's stage, the model's names for the learner's parameters."""
    stage = contents["training"]["stage"]
    pairs = len(contents["sizes"]) - 2
    prefix = "" if contents["kind"] == "RBM" else "top."
    top = {"weight": f"{prefix}weight", "bias": f"{prefix}hidden_bias", "input_bias": f"{prefix}visible_bias"}
    if stage == "joint":
        layers = [f"{half}.{index}" for half in ("recognition", "generative") for index in range(pairs)]
        return [top, *({"weight": f"{layer}.weight", "bias": f"{layer}.bias"} for layer in layers)]
    index = int(stage.removeprefix("layer ")) - 1
    up = f"recognition.{index}"
    names = {"weight": f"{up}.weight", "bias": f"{up}.bias", "input_bias": f"generative.{index}.bias"}
    names = top if index == pairs else names
    if "log_sd" in contents["training"]["state"]["learners"][0]:
        names["log_sd"] = ("" if pairs else prefix) + "gaussian.log_sd"
    return [names]


def _descent_state(contents: Contents) -> dict[str, Any]:
    """Format 1 has a state for each learner. That of `PolyakAveraging(CenteredAdam(...))` is made from them."""
    training = contents["training"]
    state = training["state"]
    blocks = state["averaged_blocks"]
    iterate = {}
    entries = []
    for learner, averages, names in zip(state["learners"], state["averages"], _parameter_names(contents), strict=True):
        for key, name in names.items():
            iterate[name] = learner[key]
            rule = {"step": training["steps"], "square": learner[f"{key}_square"].contiguous()}
            average = {"step": blocks, "mass": float(blocks), "swapped": False, "aside": averages[key]}
            entries.append(rule | {f"average_{field}": value for field, value in average.items()})
    group = {"lr": 0.0, "beta": 0.999, "eps": 3e-3, "weight_decay": 0.0}
    first = state["learners"][0]
    trainer = {
        "steps": training["steps"],
        "chains": state["chains"],
        "modes": None,
        "lower_limits": {"log_sd": first["least_log_sd"]} if "least_log_sd" in first else {},
        "offsets": [[learner["input_offset"], learner["output_offset"]] for learner in state["learners"]],
        "optimizer": {
            "state": dict(enumerate(entries)),
            "param_groups": [group | {"params": list(range(len(entries)))}],
        },
    }
    return {"iterate": iterate, "trainer": trainer, "optimizer": None, "best": None}
