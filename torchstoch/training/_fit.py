"""`fit`: its arguments, their checks and their defaults."""

import math
from typing import Any

import torch

from .._backends import select_backend
from .._checks import check_count, check_finite, check_number, memory_advice
from .._files import PathLike
from .._rows import Rows
from .._seeds import resolve_seed
from .._team import Team
from ..nn import DBN, RBM
from ..serialization import describe
from ._checkpoint import Checkpoint
from ._plan import Settings
from ._run import Callback, Record, Run
from ._sharing import share_out

# Chosen on validation rows; docs/belief-nets.md has the reasons.
_BATCH_SIZE = 250
_LR = 0.016
_JOINT_LR = 0.005
_STEPS = 6000
_LEAST_WEIGHT_DECAY = 1e-4
_PRIOR_PRECISION = 0.01


def _is_untied(model: RBM | DBN) -> bool:
    layers = model._directed_layers() if isinstance(model, DBN) else []
    return not all(torch.equal(up.weight, down.weight.T) for up, down in layers)


@memory_advice("batch_size or chains, or else the layers' sizes; a checkpoint keeps the weights so far")
def fit(
    model: RBM | DBN,
    data: Any,
    *,
    epochs: int | None = None,
    joint_epochs: int | None = None,
    batch_size: int = _BATCH_SIZE,
    gibbs_steps: int | None = None,
    chains: int | None = None,
    lr: float | None = None,
    joint_lr: float | None = None,
    weight_decay: float | None = None,
    eta: float = 30,
    seed: int | None = None,
    validation: Any = None,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    backend: str = "auto",
    distributed: bool = True,
) -> list[Record]:
    """Train `model` in place by centered persistent contrastive divergence, and leave it at the averaged weights.

    A DBN is trained one layer at a time, and then all together by up-down. Biases that are all zero, as in a new
    model, are first set from the data; otherwise training goes on from the model as it is.

    Args:
        model: An RBM or a DBN, on any device.
        data: One example a row, in [0, 1]. Grey values are probabilities, drawn afresh at each visit. A tensor or
            array of any real dtype, a sparse one from PyTorch or SciPy, or a Dataset or DataLoader, which is read
            into memory once and whose labels are ignored. Images are flattened. It is not changed.
        epochs: Passes over the data for each layer; by default enough for about 6,000 steps of at most 250 rows,
            and at least one. With 0 a DBN skips pre-training, as one that has had joint training must.
        joint_epochs: Passes of up-down training for a DBN; by default as many as `epochs`.
        batch_size: Rows a step.
        gibbs_steps: Sweeps of the chains a step; by default rising from 1 to 9 over each stage.
        chains: The number of persistent chains; by default `batch_size`.
        lr: The largest step of a weight, which falls linearly to 0; by default 0.016, times
            √(batch_size / 250) for smaller batches.
        joint_lr: The same for up-down training; by default 0.005, scaled alike.
        weight_decay: The L2 penalty; by default 0.01 √(visible × hidden units) / rows, and at least 1e-4.
        eta: The memory of the average of the iterates, as in `PolyakAveraging`: about the last 1 / eta of a stage.
        seed: For a repeatable run from the same initial weights; by default that of the checkpoint, or one drawn
            from PyTorch's global generator.
        validation: Held-out rows, to be scored in the history.
        callback: Called with each record, when `model` holds that moment's averaged weights. Numbers in a dict that
            it returns are added to the record.
        checkpoint: A file that is rewritten, atomically, about once a second. If it exists, the same call resumes
            from it and ends exactly as an unbroken run would. A checkpoint of other settings, data or
            starting weights is refused. After an interruption, `model` holds the checkpoint's weights.
        progress: Show a bar.
        backend: As for `RBM.gibbs`.
        distributed: Under `torchrun`, or in any process group, share the work. Every process must then make this
            call, with all the data or each with its own part. `batch_size` and `chains` are totals; rank 0 gives
            the starting weights, and alone writes the checkpoint, shows the bar and calls `callback`.

    Returns:
        The history: for each epoch (or up to 100 of them a stage), a dict of its `stage`, `epoch`, `seconds` and
        `pseudo_likelihood`, and with `validation` its `validation_pseudo_likelihood`.

    Raises:
        FloatingPointError: If training diverges. The model and the checkpoint keep their last sound weights.

    Example:
        >>> import torch
        >>> history = fit(RBM(8, 4), torch.eye(8), epochs=50, seed=0, progress=False)
        >>> history[-1]["stage"], history[-1]["epoch"]
        ('layer 1', 50)
    """
    sizes = describe(model)[1]
    check_finite(model)
    if len({parameter.requires_grad for parameter in model.parameters()}) > 1:
        raise ValueError("model has some frozen parameters, and fit trains all of them; call model.requires_grad_()")
    engine = select_backend(backend, next(model.parameters()))
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of one record, got {callback!r}")
    batch_size = check_count("batch_size", batch_size)
    rows = Rows(data, model.n_visible)
    held_out = None if validation is None else Rows(validation, model.n_visible, "validation")
    team = Team.join(engine.device) if distributed else Team()
    fingerprint = rows.fingerprint() if checkpoint is not None or team.size > 1 else ""
    engine.team, count, fingerprint = share_out(team, model, rows, fingerprint)
    rows.move_to(engine.device)
    store = None if checkpoint is None else Checkpoint(checkpoint, team, fingerprint)
    resumed = None if store is None or store.saved is None else store.saved["identity"]
    if seed is None and resumed is not None:
        seed = resumed["seed"]

    is_deep = len(sizes) > 2
    default_epochs = max(1, round(_STEPS * min(_BATCH_SIZE, batch_size, count) / count))
    skips_layers = _is_untied(model) if resumed is None else resumed["epochs"] == 0
    if epochs is None:
        epochs = 0 if skips_layers else default_epochs
    epochs = check_count("epochs", epochs, 0 if is_deep else 1)
    if epochs and skips_layers and resumed is None:
        raise ValueError(
            f"epochs={epochs} would undo this DBN's joint training, as pre-training ties its two sets of weights; "
            f"pass joint_epochs={epochs} in its place, or call reset_parameters() to start again"
        )
    if joint_epochs is None:
        joint_epochs = (epochs or default_epochs) if is_deep else 0
    if check_count("joint_epochs", joint_epochs, 0 if epochs else 1) and not is_deep:
        raise ValueError(f"joint_epochs={joint_epochs} needs a DBN with at least two hidden layers; leave it out")
    noise_scale = math.sqrt(min(batch_size, _BATCH_SIZE) / _BATCH_SIZE)
    if weight_decay is None:
        weight_decay = max(_LEAST_WEIGHT_DECAY, _PRIOR_PRECISION * math.sqrt(sizes[0] * sizes[1]) / count)
    settings = Settings(
        rows=count,
        epochs=epochs,
        joint_epochs=int(joint_epochs),
        batch_size=min(batch_size, count),
        chains=batch_size if chains is None else check_count("chains", chains),
        gibbs_steps=None if gibbs_steps is None else check_count("gibbs_steps", gibbs_steps),
        lr=_LR * noise_scale if lr is None else check_number("lr", lr, above=0),
        joint_lr=_JOINT_LR * noise_scale if joint_lr is None else check_number("joint_lr", joint_lr, above=0),
        weight_decay=check_number("weight_decay", weight_decay, at_least=0),
        eta=check_number("eta", eta, at_least=1),
        seed=team.from_leader(lambda: resolve_seed(seed)),
    )
    return Run(model, rows, held_out, settings, engine, store, callback, progress and team.is_leader).train()
