"""The commands with their defaults on tables of numbers and labels, beside trees, a copula and SDV's TVAE.

Takes about 15 minutes on two cores. adult needs the folder that TORCHSTOCH_REFERENCE names. Each command runs in its
own process, so its time includes starting Python.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import mixed_tables_peers as peers
import numpy as np
import pandas as pd
from pandas import DataFrame
from report import chosen_parts, print_table, seconds
from sklearn import datasets as bundled
from sklearn.neural_network import BernoulliRBM

from torchstoch import datasets

FOLDER = tempfile.TemporaryDirectory()
HIDDEN_SHARE = 0.15
# A child of this large process would start with its peak of memory, so a small one stands between.
LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


def command(*words: object) -> Cost:
    start = time.perf_counter()
    line = [sys.executable, "-m", "torchstoch", *map(str, words), "--overwrite", "--device", "cpu"]
    child = subprocess.run([sys.executable, "-c", LAUNCHER, *line], cwd=FOLDER.name, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr)
    cpu_seconds, peak = map(float, child.stdout.split()[-2:])
    return Cost(time.perf_counter() - start, cpu_seconds, peak / (1e9 if sys.platform == "darwin" else 1e6))


def saved(frame: DataFrame, name: str) -> str:
    frame.to_csv(Path(FOLDER.name, f"{name}.csv"), index=False)
    return f"{name}.csv"


def result(name: str, like: DataFrame) -> DataFrame:
    return pd.read_csv(Path(FOLDER.name, "out", f"{name}.csv"), dtype=dict.fromkeys(peers.text_columns(like), str))


def adult() -> tuple[DataFrame, DataFrame]:
    folder = Path(os.environ["TORCHSTOCH_REFERENCE"], "tables")
    return pd.read_csv(folder / "adult-train.csv"), pd.read_csv(folder / "adult-test.csv")


def in_parts(frame: DataFrame) -> tuple[DataFrame, DataFrame]:
    frame = frame.sample(frac=1, random_state=0).reset_index(drop=True)
    return frame[: len(frame) * 2 // 3], frame[len(frame) * 2 // 3 :]


def labelled(frame: DataFrame) -> DataFrame:
    return frame.assign(target="class " + frame["target"].astype(str))


def shops(rows: int) -> DataFrame:
    """Strong relations among long tails, a pile at 0, and a label that shifts them."""
    rng = np.random.default_rng(0)
    region = rng.choice(4, rows, p=[0.5, 0.3, 0.15, 0.05])
    staff = np.ceil(rng.lognormal(1.5 + 0.4 * region, 1, rows))
    sales = staff * rng.lognormal(11, 0.3, rows)
    costs = sales * rng.normal(0.8, 0.08, rows)
    fines = rng.lognormal(7, 1.2, rows) * (rng.random(rows) < 0.05 * (1 + region))
    numbers = {"staff": staff, "sales": sales, "costs": costs, "fines": fines, "age": rng.gamma(2, 6, rows)}
    return DataFrame({"region": np.array(list("NESW"))[region], **numbers}).round(2)


TABLES = {
    "wine": lambda: in_parts(labelled(bundled.load_wine(as_frame=True).frame)),
    "diabetes": lambda: in_parts(bundled.load_diabetes(as_frame=True, scaled=False).frame),
    "breast cancer": lambda: in_parts(labelled(bundled.load_breast_cancer(as_frame=True).frame)),
    "generated shops": lambda: in_parts(shops(4500)),
}


def all_samples(train: DataFrame, count: int) -> Iterator[tuple[str, DataFrame, float]]:
    """Yield each method's name, its samples, and the CPU seconds that they took."""
    costs = command("train", saved(train, "train"), "--out", "model")
    drawing = command("sample", "model/model.pt", "--count", count, "--seed", 0, "--out", "out")
    yield "`train` and `sample`", result("samples", train), costs.cpu_seconds + drawing.cpu_seconds
    for name, draw in peers.SAMPLERS.items():
        start = time.process_time()
        yield name, draw(train, count, np.random.default_rng(0)), time.process_time() - start


def adult_rows() -> Iterator[list[object]]:
    train, test = adult()
    yield [
        "The training rows",
        f"{peers.detection_auc(train, test):.3f}",
        f"{peers.usefulness_auc(train, test, 'income'):.3f}",
        "",
        "",
    ]
    for name, samples, cpu_seconds in all_samples(train, len(test)):
        aucs = peers.detection_auc(samples, test), peers.usefulness_auc(samples, test, "income")
        yield [name, *(f"{auc:.3f}" for auc in aucs), peers.copies(samples, train), f"{cpu_seconds:.0f}"]


def other_rows() -> Iterator[list[object]]:
    for name, load in TABLES.items():
        train, test = load()
        aucs = [peers.detection_auc(samples, test) for _, samples, _ in all_samples(train, len(train))]
        yield [f"{name}, {len(train):,} × {train.shape[1]}", *(f"{auc:.2f}" for auc in aucs)]


@cache
def adult_with_gaps() -> tuple[DataFrame, DataFrame, dict[str, Cost]]:
    """Return the whole table, the one with gaps, and the costs of the commands that leave it filled in `out`."""
    whole, test = adult()
    frame = whole.mask(np.random.default_rng(0).random(whole.shape) < HIDDEN_SHARE)
    path = saved(frame.convert_dtypes(), "gaps")
    command("train", saved(frame[:100], "few"), "--epochs", 1, "--hidden", 4, "--out", "model")  # Compiles the kernels.
    costs = {
        "`train`": command("train", path, "--out", "model"),
        "`impute`": command("impute", "model/model.pt", path, "--out", "out"),
        "`score` of 5,000 whole rows": command("score", "model/model.pt", saved(test, "test"), "--out", "out"),
        "`score` of the file with gaps": command("score", "model/model.pt", path, "--out", "out"),
        "`score` of one row, which is start-up": command(
            "score", "model/model.pt", saved(test[:1], "one"), "--out", "out"
        ),
    }
    return whole, frame, costs


def gap_rows() -> Iterator[list[object]]:
    whole, frame, _ = adult_with_gaps()
    text = peers.text_columns(whole)
    numbers = whole.columns.difference(text)
    typical = {name: frame[name].mode()[0] if name in text else frame[name].mean() for name in frame}
    methods = {
        "`train` and `impute`": result("imputed", whole),
        "Boosted trees": peers.boosted_imputation(frame),
        "Modes and means": frame.fillna(typical),
    }
    for name, filled in methods.items():
        wrong = (filled[text] != whole[text]).to_numpy()[frame[text].isna()].mean()
        squares = ((filled[numbers] - whole[numbers]) / whole[numbers].std()).to_numpy()[frame[numbers].isna()] ** 2
        yield [name, f"{wrong:.1%}", f"{np.sqrt(squares.mean()):.3f}"]


def time_rows() -> Iterator[list[object]]:
    bits = datasets.binarize(datasets.mnist(train=True)[0], seed=0).numpy()
    start = time.process_time()
    epoch = seconds(lambda: BernoulliRBM(500, learning_rate=0.05, batch_size=100, n_iter=1).fit(bits))
    yield ["E, an epoch of scikit-learn's RBM on MNIST", f"{epoch:.1f}", "1.0", f"{time.process_time() - start:.1f}"]
    for name, cost in adult_with_gaps()[2].items():
        yield [name, f"{cost.seconds:.1f}", f"{cost.seconds / epoch:.1f}", f"{cost.cpu_seconds:.1f}"]


def line_rows() -> Iterator[list[object]]:
    for others in 0, 6:
        rng = np.random.default_rng(others)
        frame = DataFrame(rng.normal(size=(12_000, 1 + others)), columns=["x", *"abcdef"[:others]])
        frame["y"] = 2 * frame["x"] + 0.5 * rng.normal(size=len(frame))
        command("train", saved(frame[:2000], "line"), "--out", "model")
        unseen = saved(frame[2000:].assign(y=np.nan), "unseen")
        command("impute", "model/model.pt", unseen, "--draw", "--seed", 0, "--out", "out")
        x, y = result("imputed", frame)[["x", "y"]].to_numpy().T
        line = np.polyfit(x, y, 1)
        yield [others, f"{line[0]:.2f}", f"{np.std(y - np.polyval(line, x)):.3f}"]


def growth_rows() -> Iterator[list[object]]:
    for rows in 10_000, 100_000:
        frame = shops(rows)
        path = saved(frame.mask(np.random.default_rng(0).random(frame.shape) < 0.05), "shops")
        training = command("train", path, "--hidden", 64, "--epochs", 10, "--weight-decay", 1e-4, "--out", "model")
        filling = command("impute", "model/model.pt", path, "--out", "out")
        yield [f"{rows:,}", *(f"{each:.2f}" for cost in (training, filling) for each in cost[1:])]


def main() -> None:
    names = ["adult", "others", "gaps", "times", "line", "growth"]
    parts = chosen_parts(__doc__, names, ["torch", "numba", "pandas", "scikit-learn"])
    if "adult" in parts:
        header = ["Rows from", "AUC against unseen rows", "AUC for income", "Copied rows", "CPU seconds"]
        print_table("Samples of adult", header, adult_rows())
    if "others" in parts:
        print_table("AUC against unseen rows", ["Table", "`train`", *peers.SAMPLERS], other_rows())
    if "gaps" in parts:
        print_table("adult with 15% hidden", ["Method", "Wrong labels", "RMSE of numbers, in sds"], gap_rows())
    if "times" in parts:
        print_table("The commands on that file", ["Work", "Seconds", "In E", "CPU seconds"], time_rows())
    if "line" in parts:
        print_table("y = 2x + noise of sd 0.5", ["Unrelated columns", "Slope", "sd of draws"], line_rows())
    if "growth" in parts:
        header = ["Rows", "`train`, CPU seconds", "Peak GB", "`impute`, CPU seconds", "Peak GB"]
        print_table("Ten times the rows", header, growth_rows())


if __name__ == "__main__":
    main()
