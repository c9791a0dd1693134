"""`svm`, `least_squares` and `logistic`: their arguments, and the choice of a method."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from .._checks import check_choice, check_number, memory_advice
from .._kernels.linear.losses import HINGE, LOGISTIC, SQUARED
from .._processes import ProcessGroup
from .._seeds import resolve_seed
from ._allreduce import fit_together
from ._design import Design
from ._epochs import Callback, Epochs
from ._fitting import fit_stream, fit_table
from ._methods import SAGA, SGD, SVRG, AllReduce, Method
from ._problem import Problem, find_classes
from ._solution import Solution

_METHODS: dict[str, Method] = {"sgd": SGD(), "saga": SAGA(), "svrg": SVRG(), "allreduce": AllReduce()}
_SGD_EPOCHS = 10
_MOST_EPOCHS = 1000
_TOL = 1e-6


def svm(
    X: Any,
    y: Any = None,
    *,
    l2: float = 1e-4,
    bias: bool = True,
    epochs: int | None = None,
    tol: float | None = None,
    method: str | Method = "auto",
    sample_weight: Any = None,
    classes: Any = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Minimise the mean of max(0, 1 − y (w·x + b)), plus (l2 / 2) ‖w‖². Many classes are each set against the rest.

    Args:
        X: One example a row: a tensor on any device, a NumPy or memory-mapped array, or a sparse matrix from
            PyTorch or SciPy. Contiguous or CSR floats are read in place. Or a stream, perhaps endless: an iterator
            or a `DataLoader` of (X, y) or (X, y, sample_weight) batches, in random order, whose first
            500 rows set the step size.
        y: Labels of any sortable kind.
        l2: The penalty, which spares the bias. scikit-learn's C is 1 / (rows × l2).
        bias: Fit an intercept.
        epochs: The most passes. By default SGD makes 10, or one over a stream, and the other methods run to
            `tol=1e-6`.
        tol: Stop once two epochs in a row have changed the objective by less than this share of it.
        method: "sgd", or for a smooth loss "saga", "svrg" or "allreduce"; or `linear.SGD(...)` and the like, with
            settings. "auto" is SVRG for a smooth loss on a table, and otherwise SGD.
        sample_weight: For a weighted mean of the losses.
        classes: Every label, if `y` or a stream's first batch may lack some.
        resume: An earlier solution of the same problem, to go on from as if it had never stopped.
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
    return _fit(
        HINGE, X, y, l2, bias, Epochs(epochs, tol, callback, progress), method, sample_weight, classes, resume, seed
    )


def logistic(
    X: Any,
    y: Any = None,
    *,
    l2: float = 1e-4,
    bias: bool = True,
    epochs: int | None = None,
    tol: float | None = None,
    method: str | Method = "auto",
    sample_weight: Any = None,
    classes: Any = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Minimise the mean cross-entropy plus (l2 / 2) ‖w‖², with a softmax for many classes. See `svm`."""
    return _fit(
        LOGISTIC, X, y, l2, bias, Epochs(epochs, tol, callback, progress), method, sample_weight, classes, resume, seed
    )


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
    return _fit(
        SQUARED, X, y, l2, bias, Epochs(epochs, tol, callback, progress), method, sample_weight, None, resume, seed
    )


def _choose_method(method: str | Method, loss: int, is_stream: bool) -> Method:
    if not isinstance(method, Method):
        check_choice("method", method, ("auto", *_METHODS))
        method = _METHODS[method if method != "auto" else "sgd" if is_stream or loss == HINGE else "svrg"]
    if not isinstance(method, SGD) and (is_stream or loss == HINGE):
        need = "all the data at once, not a stream" if is_stream else "a smooth loss, which the hinge is not"
        raise ValueError(f"method {type(method).__name__} needs {need}; use method='sgd'")
    return method


@memory_advice("the method's batch_size, or keep X on the CPU")
def _fit(
    loss: int,
    X: Any,
    y: Any,
    l2: float,
    bias: bool,
    epochs: Epochs,
    method: str | Method,
    sample_weight: Any,
    classes: Any,
    resume: Solution | None,
    seed: int | None,
) -> Solution:
    is_stream = isinstance(X, Iterator | DataLoader | IterableDataset)
    l2 = check_number("l2", l2, at_least=0)
    method = _choose_method(method, loss, is_stream)
    seed = resolve_seed(seed if resume is None else 0)  # A resumed fit has its own.
    classes = getattr(resume, "classes", None) if classes is None else find_classes(classes)
    if is_stream:
        if y is not None or sample_weight is not None:
            raise ValueError("X is a stream, so y and sample_weight belong in its batches: yield (X, y, sample_weight)")

        def build(batch: Any, known: Any) -> Problem:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise ValueError(
                    f"each batch of the stream X must be (X, y) or (X, y, sample_weight), got {type(batch).__name__}"
                )
            weights = batch[2] if len(batch) == 3 else None
            return Problem.build(batch[0], batch[1], weights, classes if known is None else known, loss, l2, bias)

        assert isinstance(method, SGD)
        passes = epochs.limit or 1
        epochs.limit = None
        if passes > 1 and isinstance(X, Iterator):
            raise ValueError(
                f"epochs={passes} needs several passes, and the iterator X has only one; pass a DataLoader, "
                "or to limit the batches, itertools.islice(X, count)"
            )
        return fit_stream((batch for _ in range(passes) for batch in X), build, method, epochs, seed, resume)

    if epochs.limit is None and epochs.tol is None and isinstance(method, SGD):
        epochs.limit = _SGD_EPOCHS
    elif epochs.limit is None:
        epochs.limit = _MOST_EPOCHS
        epochs.tol = epochs.tol or _TOL
    if not isinstance(method, AllReduce):
        return fit_table(
            Problem.build(X, y, sample_weight, classes, loss, l2, bias).normalised(), method, epochs, seed, resume
        )

    if resume is not None:
        raise ValueError("resume does not apply to method='allreduce', which runs to its tolerance; lower tol")
    processes = ProcessGroup.join(Design(X).device)
    if loss != SQUARED and classes is None:  # One shard may lack a class.
        classes = find_classes(np.concatenate(processes.gather(find_classes(y, fewest=1))))
    problem = Problem.build(X, y, sample_weight, classes, loss, l2, bias)
    problem, mass = problem.normalised(), problem.mean_weight() * problem.design.rows
    return fit_together(problem, processes.weighted_by(mass), method.warm_start, epochs, seed)
