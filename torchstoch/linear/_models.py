"""`svm`, `least_squares` and `logistic`: their arguments, and the choice of a method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from .._checks import check_choice, check_number, memory_advice
from .._data.frames import column_names, match_columns
from .._kernels.linear.losses import HINGE, LOGISTIC, SQUARED
from .._processes import ProcessGroup
from .._seeds import resolve_seed
from ._fits.allreduce import AllReduceFit
from ._fits.epochs import Callback, Epochs
from ._fits.state import check_resumable, steps_on_cpu
from ._fits.tables import CheckedFit, NewtonFit, StochasticFit
from ._problems.default_penalty import DEFAULT_L2, warn_if_penalty_dominates
from ._problems.design import Design
from ._problems.labels import find_classes
from ._problems.problem import Problem
from ._solutions.solution import Solution
from ._solvers.methods import SAGA, SGD, SVRG, AllReduce, Method
from ._streams.fit import StreamFit

_METHODS: dict[str, Method] = {"sgd": SGD(), "saga": SAGA(), "svrg": SVRG(), "allreduce": AllReduce()}
_MOST_EPOCHS = 1000
_SMOOTH_TOL = 1e-6
_HINGE_TOL = 1e-4
_MOST_SGD_EPOCHS = 100
_SGD_TOL = 1e-2


def svm(
    X: Any,
    y: Any = None,
    *,
    l2: float = DEFAULT_L2,
    bias: bool = True,
    epochs: int | None = None,
    tol: float | None = None,
    method: str | Method = "auto",
    sample_weight: Any = None,
    class_weight: Any = None,
    classes: Any = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Minimise the mean of max(0, 1 − y (w·x + b)), plus (l2 / 2) ‖w‖². Many classes are each set against the rest.

    The columns need no scaling. Without `epochs`, the fit runs to a tolerance, and warns if it stops short.

    Args:
        X: One example a row: a frame, a tensor on any device, a NumPy or memory-mapped array, or a sparse matrix from
            PyTorch or SciPy. Contiguous or CSR floats are read in place. Or a stream, perhaps endless: an iterator
            or a `DataLoader` of (X, y) or (X, y, sample_weight) batches, in random order.
        y: Labels of any sortable kind.
        l2: The penalty, which spares the bias. scikit-learn's C is 1 / (rows × l2). If the columns are so small that
            the default leaves the fit nearly empty, a warning says so.
        bias: Fit an intercept.
        epochs: Without `tol`, make this many passes, however far they get. With it, the most epochs.
        tol: Stop once the objective is within this fraction of the optimum. By default 1e-4 for the hinge, 1e-6 for
            a smooth loss, and 1e-2 for SGD. A stream stops once its objective has changed by less, twice in a row.
        method: "sgd", or for a smooth loss "saga", "svrg" or "allreduce"; or `linear.SGD(...)` and the like, with
            settings. "auto" reaches a tolerance by SGD and then Newton's method. For a fixed number of `epochs`, it
            is SGD for the hinge and SVRG for a smooth loss.
        sample_weight: For a weighted mean of the losses.
        class_weight: A dict from labels to factors of their sample weights, or "balanced", which gives each class
            the same total weight.
        classes: Every label, if `y` or a stream's first batch may lack some.
        resume: An earlier solution of the same problem. A stochastic method goes on as if it had never stopped.
            A solution from Newton's method or from a file gives only its model, as the start.
        seed: For the order of the examples; by default one drawn from PyTorch's global generator.
        callback: Called with the solution after each epoch. If it returns True, the fit stops.
        progress: Show a bar for a fit that takes over a second.

    Raises:
        FloatingPointError: If the fit diverges.

    Example:
        >>> solution = svm([[0.0, 1.0], [1.0, 0.0], [1.0, 0.2]], ["up", "right", "right"], seed=0)
        >>> solution.predict([[0.1, 0.9]]).tolist()
        ['up']
    """
    objective = _Objective(HINGE, l2, bias, classes, class_weight)
    return _fit(objective, X, y, sample_weight, method, Epochs(epochs, tol, callback, progress), resume, seed)


def logistic(
    X: Any,
    y: Any = None,
    *,
    l2: float = DEFAULT_L2,
    bias: bool = True,
    epochs: int | None = None,
    tol: float | None = None,
    method: str | Method = "auto",
    sample_weight: Any = None,
    class_weight: Any = None,
    classes: Any = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Minimise the mean cross-entropy plus (l2 / 2) ‖w‖², with a softmax for many classes. See `svm`."""
    objective = _Objective(LOGISTIC, l2, bias, classes, class_weight)
    return _fit(objective, X, y, sample_weight, method, Epochs(epochs, tol, callback, progress), resume, seed)


def least_squares(
    X: Any,
    y: Any = None,
    *,
    l2: float = 0.0,
    bias: bool = True,
    epochs: int | None = None,
    tol: float | None = None,
    method: str | Method = "auto",
    sample_weight: Any = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Minimise the mean of ½ ‖Wx + b − y‖², plus (l2 / 2) ‖W‖². `y` may have many columns. See `svm`."""
    objective = _Objective(SQUARED, l2, bias)
    return _fit(objective, X, y, sample_weight, method, Epochs(epochs, tol, callback, progress), resume, seed)


@dataclass(frozen=True)
class _Objective:
    """The arguments that say what is minimised, apart from the examples."""

    loss: int
    l2: float
    bias: bool
    classes: Any = None
    class_weight: Any = None

    def on(self, design: Design, y: Any, sample_weight: Any, processes: ProcessGroup | None = None) -> Problem:
        """Return its problem on these examples, with their weights as given."""
        problem = Problem.build(
            design, y, sample_weight, classes=self.classes, loss=self.loss, l2=self.l2, bias=self.bias
        )
        if self.classes is None:
            problem.check_labels()
        return problem.with_class_weight(self.class_weight, processes or ProcessGroup())


@memory_advice("the method's batch_size, or keep X on the CPU")
def _fit(
    objective: _Objective,
    X: Any,
    y: Any,
    sample_weight: Any,
    method: str | Method,
    epochs: Epochs,
    resume: Solution | None,
    seed: int | None,
) -> Solution:
    is_stream = isinstance(X, Iterator | DataLoader | IterableDataset)
    chosen = _choose_method(method, objective.loss, is_stream)
    classes = None if objective.classes is None else find_classes(objective.classes)
    if resume is not None:
        check_resumable(resume)
        classes = resume.classes if classes is None else classes
        seed = getattr(resume._state, "seed", 0)
    objective = replace(objective, l2=check_number("l2", objective.l2, at_least=0), classes=classes)
    seed = resolve_seed(seed)
    if is_stream:
        if y is not None or sample_weight is not None:
            raise ValueError("X is a stream, so y and sample_weight belong in its batches: yield (X, y, sample_weight)")
        assert isinstance(chosen, SGD)
        return _fit_stream(objective, X, chosen, method == "auto", epochs, resume, seed)

    X = match_columns(X, resume.columns if resume else None, "X")
    # A model from Newton's method would only be spoilt by more SGD.
    has_no_solver = resume is not None and getattr(resume._state, "solver", None) is None
    if method == "auto" and (epochs.limit is None or epochs.tol is not None or has_no_solver):
        tol = epochs.tol or (_HINGE_TOL if objective.loss == HINGE else _SMOOTH_TOL)
        problem = objective.on(Design(X), y, sample_weight).normalised()
        solution = _to_tolerance(epochs, _MOST_EPOCHS, tol).run(NewtonFit(problem, tol, seed, resume))
        warn_if_penalty_dominates(problem, solution.objective)
        return solution
    if isinstance(chosen, SGD):
        epochs = _to_tolerance(epochs, _MOST_SGD_EPOCHS, _SGD_TOL)
    else:
        epochs = _to_tolerance(epochs, _MOST_EPOCHS, _SMOOTH_TOL)
    if isinstance(chosen, AllReduce):
        if resume is not None:
            raise ValueError("resume does not apply to method='allreduce', which runs to its tolerance; lower tol")
        return _fit_together(objective, X, y, sample_weight, chosen, epochs, seed)
    problem = objective.on(Design(X, on_cpu=steps_on_cpu(chosen)), y, sample_weight).normalised()
    # One who watches the epochs, or takes them a few at a time, knows that the fit is not over.
    is_checked = method == "auto" and resume is None and epochs.callback is None
    solution = epochs.run((CheckedFit if is_checked else StochasticFit)(problem, chosen, seed, resume))
    warn_if_penalty_dominates(problem, solution.objective)
    return solution


def _choose_method(method: str | Method, loss: int, is_stream: bool) -> Method:
    """Return the method that is named. For "auto" it is the one that makes a fixed number of passes."""
    if not isinstance(method, Method):
        check_choice("method", method, ("auto", *_METHODS))
        automatic = "sgd" if is_stream or loss == HINGE else "svrg"
        method = _METHODS[automatic if method == "auto" else method]
    if not isinstance(method, SGD) and (is_stream or loss == HINGE):
        need = "all the data at once, not a stream" if is_stream else "a smooth loss, which the hinge is not"
        raise ValueError(f"method {type(method).__name__} needs {need}; use method='auto' or 'sgd'")
    return method


def _to_tolerance(epochs: Epochs, limit: int, tol: float) -> Epochs:
    """Fill in these defaults, unless the user has given the number of epochs."""
    if epochs.limit is not None:
        return epochs
    return replace(epochs, limit=limit, tol=tol) if epochs.tol is None else replace(epochs, limit=_MOST_EPOCHS)


def _fit_stream(
    objective: _Objective, X: Any, method: SGD, is_finished: bool, epochs: Epochs, resume: Solution | None, seed: int
) -> Solution:
    passes = epochs.limit or 1
    if passes > 1 and isinstance(X, Iterator):
        raise ValueError(
            f"epochs={passes} needs several passes, and the iterator X has only one; pass a DataLoader, "
            "or to limit the batches, itertools.islice(X, count)"
        )
    if isinstance(objective.class_weight, str):
        raise ValueError("X is a stream, whose classes cannot be counted beforehand; pass class_weight as a dict")

    def build(batch: Any, first: Problem | None) -> Problem:
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise ValueError(
                f"each batch of the stream X must be (X, y) or (X, y, sample_weight), got {type(batch).__name__}"
            )
        names = first.design.names if first else resume.columns if resume else None
        design = Design(match_columns(batch[0], names, "X"), on_cpu=steps_on_cpu(method))
        known = objective if first is None else replace(objective, classes=first.classes)
        return known.on(design, batch[1], batch[2] if len(batch) == 3 else None)

    batches = (batch for _ in range(passes) for batch in X)
    return replace(epochs, limit=None).run(StreamFit(batches, build, method, is_finished, seed, resume))


def _fit_together(
    objective: _Objective, X: Any, y: Any, sample_weight: Any, method: AllReduce, epochs: Epochs, seed: int
) -> Solution:
    design = Design(X)
    processes = ProcessGroup.join(design.device)
    names = processes.gather(column_names(X))[0]
    if names != design.names:
        design = Design(match_columns(X, names, "X"))
    if objective.loss != SQUARED and objective.classes is None and processes.size > 1:  # One shard may lack a class.
        classes = find_classes(np.concatenate(processes.gather(find_classes(y, fewest=1))))
        objective = replace(objective, classes=classes)
    problem = objective.on(design, y, sample_weight, processes)
    processes = processes.weighted_by(problem.mean_weight() * design.rows) if processes.size > 1 else processes
    epochs = replace(epochs, progress=epochs.progress and processes.is_leader, processes=processes)
    solution = epochs.run(AllReduceFit(problem.normalised(), processes, method.warm_start, seed))
    warn_if_penalty_dominates(problem, solution.objective, processes)
    return solution
