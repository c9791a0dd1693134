"""Count the L-BFGS iterations that a warm start from one SGD pass saves, on even against odd digits.

Under torchrun, each process takes a shard of the digits.
"""

import os
import time

from matplotlib.figure import Figure

from torchstoch import cli, datasets, linear, plots

GAPS = (1e-2, 1e-3, 1e-4)


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("allreduce", __doc__)
    parser.add_argument("--rows", type=cli.count(100), default=60_000, help="digits to use")
    arguments = parser.parse_args()
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    images, labels = (each[: arguments.rows].tensor_split(size)[rank].to(arguments.device) for each in datasets.mnist())
    runs = {
        name: linear.logistic(images, labels % 2, method=linear.AllReduce(is_warm), tol=1e-7, seed=arguments.seed)
        for name, is_warm in {"from zero": False, "from one AdaGrad pass": True}.items()
    }
    if not cli.is_leader():
        return

    figure = Figure((7, 4.5), layout="constrained")
    optimum = min(run.objective for run in runs.values())
    iterations = {}
    axes = figure.subplots()
    for name, run in runs.items():
        gaps = [record["objective"] - optimum for record in run.history]
        iterations[name] = [next(count for count, gap in enumerate(gaps, 1) if gap < goal) for goal in GAPS]
        axes.semilogy(range(1, len(gaps) + 1), gaps, label=name)
        print(f"{name:<24}{iterations[name]} iterations to gaps of {GAPS}")
    axes.set(xlabel="iteration of L-BFGS", ylabel="gap to the optimum", ylim=(1e-5, 1), title=f"Processes: {size}")
    axes.grid(alpha=0.3)
    axes.legend()
    plots.save(figure, arguments.out / "allreduce.png")
    metrics = {"processes": size, "objective": optimum, "gaps": GAPS, "iterations": iterations}
    cli.write_metrics(arguments.out, {"seconds": time.perf_counter() - started, **metrics})
    print(f"The picture is in {arguments.out}")


if __name__ == "__main__":
    cli.run(main)
