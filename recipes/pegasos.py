"""Train an SVM by Pegasos, with and without averaging, and by the default steps; plot each against time."""

import fileinput
import io
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from torchstoch import cli, datasets, linear, plots


def load(path: Path | None, device: Any) -> tuple[Any, Any, Any, Any]:
    """Training rows and labels, then held-out ones."""
    if path is None:
        train, labels = datasets.mnist(train=True)
        test, test_labels = datasets.mnist(train=False)
        return train.to(device), labels.numpy() % 2, test.to(device), test_labels.numpy() % 2
    try:
        from sklearn.datasets import load_svmlight_file
    except ImportError:
        raise ValueError("--data needs scikit-learn's reader; install torchstoch[sklearn]") from None
    try:
        with fileinput.hook_compressed(path, "r", encoding="utf-8-sig") as text:
            table, labels = load_svmlight_file(io.BytesIO(text.read().encode()), dtype=np.float32)
    except (OSError, zlib.error, EOFError) as error:
        if getattr(error, "errno", None):  # The system's own message names the file and the fault.
            raise
        raise ValueError(f"{path} is cut off or damaged ({error}); download or compress it again") from None
    except OverflowError:
        raise ValueError(f"{path} has an index above {2**31 - 1:,}; number its columns from 1") from None
    except ValueError as error:
        raise ValueError(f"{path} is not LIBSVM text, with lines like '1 3:0.5 8:2' in UTF-8: {error}") from None
    if len(labels) < 5:
        raise ValueError(f"{path} has {len(labels)} examples, too few to hold a fifth out")
    held, kept = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    return table[kept], labels[kept], table[held], labels[held]


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("pegasos", __doc__)
    parser.add_argument("--data", type=Path, help="a LIBSVM file, fitted on the CPU; otherwise MNIST, even against odd")
    parser.add_argument("--l2", type=float, default=1e-4, help="the penalty λ")
    parser.add_argument("--epochs", type=cli.count(1), default=20, help="passes over the data")
    arguments = parser.parse_args()
    train, labels, test, test_labels = load(arguments.data, arguments.device)
    methods = {
        "Pegasos": linear.SGD.pegasos(arguments.l2, eta=None),
        "Pegasos, averaged": linear.SGD.pegasos(arguments.l2),
        "default steps, averaged": linear.SGD(),
    }

    for method in (linear.SGD(lr=1e-9), linear.SGD()):  # So that the clock leaves out compilation.
        linear.svm(train, labels, epochs=1, l2=arguments.l2, bias=False, method=method)
    figure = Figure((11, 4.5), layout="constrained")
    metrics = {}
    objectives, errors = figure.subplots(1, 2)
    for name, method in methods.items():
        settings: dict[str, Any] = {"l2": arguments.l2, "bias": False, "method": method, "seed": arguments.seed}
        wrong: list[float] = []

        def measure(solution: linear.Solution, wrong: list[float] = wrong) -> None:
            guesses = torch.as_tensor(solution.predict(test)).numpy(force=True)
            wrong.append(float((guesses != test_labels).mean()))

        solution = linear.svm(train, labels, epochs=arguments.epochs, callback=measure, **settings)
        times = [record["seconds"] for record in solution.history]
        objectives.semilogy(times, [record["objective"] for record in solution.history], ".-", label=name)
        errors.plot(times, 100 * np.array(wrong), ".-")
        metrics[name] = {"objective": solution.objective, "test_error": wrong[-1], "seconds": times[-1]}
        print(f"{name:<26}objective {solution.objective:.4f}, held-out error {wrong[-1]:.2%}, {times[-1]:.2f} s")
    objectives.set(xlabel="seconds", ylabel="objective", title="Each point is an epoch")
    errors.set(xlabel="seconds", ylabel="held-out error (%)")
    objectives.legend()
    plots.save(figure, arguments.out / "pegasos.png")
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, **metrics})
    print(f"The picture is in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
