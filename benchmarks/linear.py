"""Linear and low-rank models beside scikit-learn and Surprise. Takes about 10 minutes on two cores."""

import warnings
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from linear_defaults import stream_rows, table_rows
from report import chosen_parts, median_seconds, print_table, seconds
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.svm import LinearSVC

from torchstoch import datasets, linear

L2 = 1e-4
_HOPELESS = 6  # Seconds. A solver that is short of a goal by then is not the fastest.
EPOCHS = [1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 50, 70, 100]
QUIET = {"l2": L2, "bias": False, "seed": 0, "progress": False}


def text_like(rows: int) -> tuple[Any, Any]:
    """Rows of unit length with 75 of 47,000 words, which follow Zipf's law, and noisy labels."""
    random = np.random.default_rng(0)
    ranks = 30 * (47_030 / 30) ** random.random((rows, 75), np.float32) - 30
    words = np.sort(random.permutation(47_000).astype(np.int32)[ranks.astype(np.int32).clip(0, 46_999)])
    values = random.random((rows, 75), np.float32) + 0.2
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    table = scipy.sparse.csr_array(
        (values.ravel(), words.ravel(), np.arange(0, 75 * rows + 1, 75, np.int32)), (rows, 47_000)
    )
    table.sum_duplicates()
    return table, table @ random.normal(size=47_000).astype(np.float32) + 0.3 * random.normal(size=rows) > 0


def hinge_objective(table: Any, labels: Any, weights: Any) -> float:
    classes = np.unique(labels)
    signs = 2.0 * (labels[:, None] == classes[-len(weights) :]) - 1
    return (
        np.maximum(0, 1 - signs * (table @ weights.T.astype(np.float32))).sum(1).mean()
        + L2 / 2 * np.square(weights).sum()
    )


def peer_sgd(table: Any, labels: Any, epochs: int, **schedule: Any) -> Any:
    average = len(labels) * epochs // 2
    peer = SGDClassifier(
        alpha=L2, fit_intercept=False, max_iter=epochs, tol=None, average=average, n_jobs=2, random_state=0, **schedule
    )
    return peer.fit(table, labels).coef_


def epoch_row(name: str, table: Any, labels: Any) -> list[str]:
    """The peer's schedule is the better of its default and one that was tuned by hand."""
    schedules = [{}, {"learning_rate": "invscaling", "eta0": 1.0, "power_t": 0.5}]
    objective, schedule = min(
        ((hinge_objective(table, labels, peer_sgd(table, labels, 5, **each)), each) for each in schedules),
        key=lambda pair: pair[0],
    )
    ours = partial(linear.svm, table, labels, epochs=5, **QUIET)
    values = torch.from_numpy(table.data if scipy.sparse.issparse(table) else table)
    theirs, own, reading = median_seconds(
        {"peer": partial(peer_sgd, table, labels, 5, **schedule), "ours": ours, "read": values.sum}, 3
    ).values()
    bandwidth = 7 * (1 + scipy.sparse.issparse(table)) * reading / own  # The moments, five epochs and the objective.
    return [
        name,
        f"{theirs:.2f}",
        f"{own:.3f}",
        f"{theirs / own:.1f}x",
        f"{objective:.4f}",
        f"{ours().objective:.4f}",
        f"{bandwidth:.0%}",
    ]


def time_to(goal: float, fit: Any, objective: Any, efforts: Any, repeats: int = 1) -> float:
    """The time of the least effort that reaches the goal. A quick one is repeated, and its best time is taken."""
    for effort in efforts:
        results: list[Any] = []
        time = seconds(lambda effort=effort, results=results: results.append(fit(effort)))
        if objective(results[0]) <= goal:
            return min(time, *(seconds(partial(fit, effort)) for _ in range(repeats))) if time < 3 else time
        if time > _HOPELESS:
            break
    return np.inf


def own_fit(fit: Any, table: Any, labels: Any, effort: str, **options: Any) -> Any:
    """Return a function from the value of the argument `effort` to the weights."""
    fit(table, labels, **{effort: 1 if effort == "epochs" else 0.01}, **options, **QUIET)  # Loads the kernels.
    return lambda value: fit(table, labels, **{effort: value}, **options, **QUIET).model.weight.detach().numpy()


def svm_rows(images: Any, labels: Any) -> Iterator[list[str]]:
    ours = partial(own_fit, linear.svm, images, labels)
    strength = 1 / (L2 * len(images))
    doubles = images.astype(np.float64)
    contenders = {
        "torchstoch, by epochs": (ours("epochs"), EPOCHS),
        "torchstoch, proven by tol=0.01": (ours("tol"), [0.01]),
        "SGDClassifier": (partial(peer_sgd, images, labels, learning_rate="invscaling", eta0=1.0, power_t=0.5), EPOCHS),
        "LinearSVC": (
            lambda effort: (
                LinearSVC(loss="hinge", C=strength, fit_intercept=False, max_iter=effort, random_state=0)
                .fit(doubles, labels)
                .coef_
            ),
            [*EPOCHS, 150, 250, 500],
        ),
    }
    for name, (fit, efforts) in contenders.items():
        # NumPy's threads spin for a while after the objective, and take a core from the next short fit.
        yield [name, f"{time_to(1.01 * 0.2538, fit, partial(hinge_objective, images, labels), efforts, 3):.3f}"]


def logistic_rows(images: Any, labels: Any) -> Iterator[list[str]]:
    ours = partial(own_fit, linear.logistic, images, labels)
    strength = 1 / (L2 * len(images))
    doubles = images.astype(np.float64)

    def logistic_objective(weights: Any) -> float:
        return (
            np.logaddexp(0, (1 - 2 * labels) * (doubles @ weights[0])).mean()
            + L2 / 2 * np.square(weights, dtype=float).sum()
        )

    def peer(solver: str) -> Any:
        return lambda tol: (
            LogisticRegression(C=strength, fit_intercept=False, solver=solver, tol=tol, max_iter=999)
            .fit(images, labels)
            .coef_
        )

    goal = logistic_objective(linear.logistic(doubles, labels, tol=1e-11, **QUIET).model.weight.detach().numpy()) + 1e-6
    tolerances = [1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6]
    contenders = {
        "torchstoch, by tol": (ours("tol"), tolerances),
        "torchstoch, proven by the default": (ours("tol"), [None]),
        "torchstoch, svrg": (ours("epochs", method="svrg"), EPOCHS[4:]),
    }
    contenders |= {
        solver: (peer(solver), tolerances)
        for solver in ("newton-cholesky", "newton-cg", "lbfgs", "liblinear", "sag", "saga")
    }
    for name, (fit, efforts) in contenders.items():
        yield [name, f"{time_to(goal, fit, logistic_objective, efforts):.2f}"]


def low_rank_rows() -> Iterator[list[str]]:
    """Ten million ratings of rank 10 by 70,000 users of 10,000 items, with noise of sd 0.8."""
    import surprise

    random, count = np.random.default_rng(0), 10**7
    users, items = random.integers(70_000, size=count + 10**5), (10_000 * random.random(count + 10**5) ** 2).astype(int)
    truth = linear.LowRank(70_000, 10_000, 10).requires_grad_(False)
    for parameter in truth.parameters():
        parameter.normal_(std=0.45, generator=torch.Generator().manual_seed(parameter.numel()))
    clean = torch.cat(
        [truth(*pair) for pair in zip(*(torch.from_numpy(each).split(10**5) for each in (users, items)), strict=True)]
    )
    ratings = (clean.numpy() + 3.5 + 0.8 * random.normal(size=len(users))).astype(np.float32)
    by_user = scipy.sparse.coo_array((ratings[:count], (users[:count], items[:count])))
    order = np.argsort(by_user.row, kind="stable")
    lists = zip(
        *(np.split(each[order], np.bincount(by_user.row).cumsum()[:-1]) for each in (by_user.col, by_user.data)),
        strict=True,
    )
    rated = {user: list(zip(own.tolist(), values.tolist(), strict=True)) for user, (own, values) in enumerate(lists)}
    trainset = surprise.Trainset(rated, {}, 70_000, 10_000, count, (-99, 99), {}, {})
    row, column = users[count:], items[count:]

    def error(predictions: Any) -> float:
        return np.sqrt(np.square(np.asarray(predictions) - ratings[count:]).mean())

    def fit(epochs: int) -> Any:
        with torch.no_grad():
            return linear.low_rank(by_user, rank=16, l2=0.02, epochs=epochs, seed=0, progress=False).model(row, column)

    fit(1)
    for epochs, lr in [(3, 0.02), (5, 0.015), (10, 0.01)]:
        peer = surprise.SVD(n_factors=16, n_epochs=epochs, lr_all=lr, random_state=0)
        theirs = seconds(partial(peer.fit, trainset))
        goal = error(trainset.global_mean + peer.bu[row] + peer.bi[column] + (peer.pu[row] * peer.qi[column]).sum(1))
        own = time_to(goal, fit, error, [1, 2, 3, 4, 6, 8, 11, 15, 20, 30])
        yield [str(epochs), f"{goal:.4f}", f"{theirs:.1f}", f"{own:.2f}", f"{theirs / own:.1f}x"]


def growth_rows() -> Iterator[list[str]]:
    """The larger table is ten copies of the smaller. Memory is what NumPy and PyTorch come to hold beside it."""
    table, labels = text_like(800_000)
    linear.svm(table[:1000], labels[:1000], epochs=1, **QUIET)
    for copies in (1, 10):
        big, targets = scipy.sparse.vstack([table] * copies, "csr"), np.tile(labels, copies)
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before, time = peak_gigabytes(), seconds(partial(linear.svm, big, targets, epochs=2, **QUIET))
        size = (big.data.nbytes + big.indices.nbytes) / 1e9
        yield [f"{big.shape[0]:,}", f"{size:.2f}", f"{time:.2f}", f"{peak_gigabytes() - before:.2f}"]


def peak_gigabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e6


def main() -> None:
    parts = chosen_parts(
        __doc__,
        ["tables", "streams", "epochs", "svm", "logistic", "low-rank", "growth"],
        ["torch", "numba", "scikit-learn"],
    )
    warnings.simplefilter("ignore")
    images, labels = (each.numpy() for each in datasets.mnist(train=True))
    if "tables" in parts:
        header = ["Tables", "svm", "Peer", "logistic", "Peer", "least_squares", "Peer", "Warnings"]
        print_table("The worst excess over the optimum", header, table_rows())
    if "streams" in parts:
        header = [
            "Model",
            "Rows held",
            "Refused",
            "Warned",
            "Median excess",
            "Worst",
            "Worst error of objective",
            "Peer",
        ]
        print_table("200 streams with rare large values", header, stream_rows())
    if "epochs" in parts:
        cases = [("MNIST, even against odd", images, labels % 2), ("MNIST, ten classes", images, labels)]
        cases += [("sparse, 800,000 x 47,000", *text_like(800_000))]
        header = ["Data", "SGDClassifier", "Ours", "Speed", "Its objective", "Ours", "Share of read bandwidth"]
        print_table("Seconds for five averaged epochs of an SVM", header, (epoch_row(*case) for case in cases))
    if "svm" in parts:
        print_table("An SVM to within 1% of 0.2538", ["Solver", "Seconds"], svm_rows(images, labels % 2))
    if "logistic" in parts:
        print_table("Logistic regression to a gap of 1e-6", ["Solver", "Seconds"], logistic_rows(images, labels % 2))
    if "low-rank" in parts:
        print_table(
            f"Rank 16 on ten million ratings, beside Surprise {version('scikit-surprise')}",
            ["Surprise's epochs", "Held-out RMSE", "Its seconds", "Ours", "Speed"],
            low_rank_rows(),
        )
    if "growth" in parts:
        print_table("Two sparse epochs", ["Rows", "Data, GB", "Seconds", "Extra memory, GB"], growth_rows())


if __name__ == "__main__":
    main()
