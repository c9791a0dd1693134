"""`fit`: its arguments, and the run that they describe."""

from dataclasses import asdict
from typing import Any

from .._checks import memory_advice
from .._processes import ProcessGroup
from .._seeds import resolve_seed
from .._storage.files import PathLike
from ..nn import DBN, RBM, SigmoidBeliefNet
from ..nn._belief_net import JOINT
from ._checkpoint import Checkpoint
from ._descent import Descent
from ._distributed import check_alike, common_backend, share_out
from ._inputs import check_trainable, training_rows, validation_rows, weigh
from ._run import Callback, MakeOptimizer, Record, Run
from ._sbn.run import Gibbs

_PLANS: dict[str, type[Run]] = {"contrastive divergence": Descent, "Gibbs sampling": Gibbs}


@memory_advice("batch_size or chains, or else the layers' sizes; a checkpoint keeps the weights so far")
def fit(
    model: RBM | DBN | SigmoidBeliefNet,
    data: Any,
    *,
    labels: Any = None,
    mask: Any = None,
    sample_weight: Any = None,
    epochs: int | None = None,
    joint_epochs: int | None = None,
    batch_size: int | None = None,
    gibbs_steps: int | None = None,
    chains: int | None = None,
    posterior_draws: int | None = None,
    lr: float | None = None,
    joint_lr: float | None = None,
    weight_decay: float | None = None,
    eta: float | None = None,
    optimizer: MakeOptimizer | None = None,
    seed: int | None = None,
    validation: Any = None,
    validation_mask: Any = None,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    backend: str = "auto",
    distributed: bool = True,
) -> list[Record]:
    """Train `model` in place, one layer at a time and then all together.

    An RBM or a DBN learns by centered persistent contrastive divergence, and is left at its averaged weights. In a
    DBN's joint stage, all layers learn from latents that are picked by their importance weights. Each step is that of
    `PCD`. The biases of a new model are first set from the data; otherwise training goes on from the model as it is.

    The rows are clustered first. Now and then, and at the end, annealing weighs the model's modes, and their shares
    are corrected to the data's. The model keeps a summary for `sample` and `log_likelihood`: at most 32 means, each of
    at least 10 rows.

    A SigmoidBeliefNet's weights are sampled. An epoch is then a Gibbs sweep, by default 60 for 60,000 rows and up to
    400 for fewer; single layers see at most 10,000 rows; and the net is left at the mean and sd of the second half of
    the sweeps. It takes none of the arguments from `batch_size` to `optimizer`, nor `labels`, `mask` or `validation`.

    Args:
        model: On any device.
        data: One example a row. For binary units it lies in [0, 1], and grey values are probabilities, drawn afresh at
            each visit, or for a SigmoidBeliefNet once. A tensor or array of any real dtype, a sparse one from PyTorch
            or SciPy, or a Dataset or DataLoader, which is read into memory once and whose labels are ignored. Images
            are flattened. A pandas frame gives the model its `schema`, and its empty cells are gaps. It is not changed.
        labels: For a DBN with `classes`, a whole number from 0 for each row.
        mask: True where a value is known. Each row keeps a clamped chain, which fills its gaps at each visit.
        sample_weight: How much each row counts. Whole weights act as repeated rows. Weights that sum to less than
            their effective sample size are scaled up to it, and those that sum to over 1.5 million down to that.
        epochs: Passes over the data for each layer; by default enough for about 4,500 steps of at most 250 rows,
            and at least one. With 0 a DBN skips pre-training, as one that has had joint training must.
        joint_epochs: Passes of joint training for a DBN; by default as many as `epochs`.
        batch_size: Rows a step; by default 250.
        gibbs_steps: Sweeps of the chains a step; by default rising from 1 to 9 over each stage.
        chains: The number of persistent chains; by default `batch_size`.
        posterior_draws: In joint training, the draws of a row's latents from which one is picked; by default 4 with
            one sweep, and 2 more with each further sweep. With 1, joint training is up-down.
        lr: The largest step of a weight, which falls to 0 as the square of the steps that are left; by default 0.04,
            times √(batch_size / 250) for smaller batches. If steps of the default go wrong, training goes back to the
            last sound weights, and on at half the rate.
        joint_lr: The same for joint training; by default 0.012, and less for smaller batches.
        weight_decay: The L2 penalty, from which `DampedAdam` spares large weights and units that stand for clusters. By
            default it is 0.01 √(visible × hidden units) / rows, and at least 1e-4; but for a new model that has more
            than 30 epochs, a search on held-out rows chooses it, in a third of the epochs beyond those. Upper layers
            then get no more than the usual value. In joint training, `DampedAdam` decays toward the starting weights.
        eta: The memory of the average of the iterates, as in `PolyakAveraging`: about the last 1 / eta of a stage;
            by default 30.
        optimizer: A function that takes a list of parameters and returns any optimizer for them, wrapped or not. It is
            called at the start of each stage. If the optimizer keeps an average, that is what the model keeps. It
            takes the place of `lr`, `joint_lr` and `eta`, and `weight_decay` is still added to its gradient. Unless
            `epochs` and `batch_size` say otherwise, it gets 24,000 steps of 100 rows. The default is
            `PolyakAveraging(DampedAdam(parameters))`.
        seed: For a repeatable run from the same initial weights; by default that of the checkpoint, or one drawn
            from PyTorch's global generator.
        validation: Held-out rows, to be scored in the history and to choose `weight_decay`. If an earlier model of
            the last stage has an evidently higher likelihood on them, that one is kept. NaN marks a gap.
        validation_mask: In its place, True where a value of `validation` is known.
        callback: Called with each record, when `model` holds that moment's averaged weights. Numbers in a dict that
            it returns are added to the record. If it raises StopIteration, training ends there.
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
        `pseudo_likelihood`, and of `share_error`, the largest gap between a cluster's share in the model and in the
        data. With `validation` it has `validation_pseudo_likelihood`, and the last has the `kept_epoch`. The last
        record describes the finished model, and has its `weight_decay`. A SigmoidBeliefNet has, in place of these
        measures, `log_probability_given_hidden`, `units_in_use` and, once it keeps draws, their split `rhat`.

    Raises:
        FloatingPointError: If training diverges under an `lr` or an `optimizer` of your own. The model and the
            checkpoint keep their last sound weights.

    Example:
        >>> import torch
        >>> history = fit(RBM(8, 4), torch.eye(8), epochs=50, seed=0, progress=False)
        >>> history[-1]["stage"], history[-1]["epoch"]
        ('layer 1', 50)
    """
    check_trainable(model)
    if len({parameter.requires_grad for parameter in model.parameters()}) > 1:
        raise ValueError("model has some frozen parameters, and fit trains all of them; call model.requires_grad_()")
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of one record, got {callback!r}")
    if optimizer is not None and not callable(optimizer):
        raise ValueError(
            f"optimizer must be a function that builds one, as each stage needs its own, got {type(optimizer).__name__}"
            "; pass optimizer=lambda parameters: ..."
        )
    plan = _PLANS[model._plan]
    arguments = {
        "epochs": epochs,
        "joint_epochs": joint_epochs,
        "batch_size": batch_size,
        "gibbs_steps": gibbs_steps,
        "chains": chains,
        "posterior_draws": posterior_draws,
        "lr": lr,
        "joint_lr": joint_lr,
        "weight_decay": weight_decay,
        "eta": eta,
        "optimizer": optimizer,
    }
    for name, value in (
        arguments | {"mask": mask, "validation": validation, "validation_mask": validation_mask}
    ).items():
        if value is not None and name in plan.unsupported:
            raise ValueError(f"{name} does not apply to a {model._kind}, {plan.reason}; leave it out")

    rows = training_rows(model, data, labels, mask)
    if rows.known is not None and "mask" in plan.unsupported:
        raise ValueError(f"data has empty cells, which a {model._kind} cannot be trained on; use an RBM or a DBN")
    held_out = validation_rows(model, validation, validation_mask)
    processes = ProcessGroup.join(model._like.device) if distributed else ProcessGroup()
    engine = common_backend(processes, model, backend)
    optional = {"checkpoint": checkpoint, "validation": validation, "mask": rows.known, "sample_weight": sample_weight}
    check_alike(processes, {name: "left out" if value is None else "given" for name, value in optional.items()})
    if sample_weight is not None:
        weigh(rows, data, sample_weight, processes)
    fingerprint = rows.fingerprint() if checkpoint is not None or processes.size > 1 else ""
    engine.processes, count, fingerprint = share_out(processes, model, rows, fingerprint)
    rows.move_to(engine.device)
    store = None if checkpoint is None else Checkpoint(checkpoint, processes, fingerprint)
    resumed = None if store is None or store.saved is None else store.saved["identity"]
    seed = processes.from_leader(
        lambda: resumed["seed"] if seed is None and resumed is not None else resolve_seed(seed)
    )

    skips_layers = model._has_trained(JOINT) if resumed is None else resumed["epochs"] == 0
    if epochs and skips_layers and resumed is None:
        raise ValueError(
            f"epochs={epochs} would undo this net's joint training, as it trains each layer anew; "
            f"pass joint_epochs={epochs} in its place, or call reset_parameters() to start again"
        )
    given = {name: value for name, value in arguments.items() if value is not None}
    settings = plan.settings_type.choose(model, count, skips_layers, seed, **given)
    check_alike(processes, asdict(settings))
    shows_bar = progress and processes.is_leader
    left_out = arguments.keys() - given.keys() - set(plan.unsupported)
    run = plan(model, rows, held_out, settings, engine, optimizer, store, callback, shows_bar, left_out)
    if resumed is None:
        run.settings = run.choose_settings()
    if store is not None:
        run.settings = store.begin(model, run.settings, left_out)
    return run.train()
