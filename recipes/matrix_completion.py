"""Fill in a matrix of low rank from a few noisy entries."""

import time

import torch
from matplotlib.figure import Figure

from torchstoch import cli, linear, plots

SIZE = 300
TRUE_RANK = 4
NOISE = 0.2


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("matrix-completion", __doc__, device="cpu")
    parser.add_argument("--percent", type=cli.count(1), default=15, help="of the entries to observe, up to 90")
    parser.add_argument("--rank", type=cli.count(1), default=6, help="of the model")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    waves = torch.linspace(0, 6, SIZE)[:, None] * torch.arange(1, TRUE_RANK + 1)
    truth = (waves + 6 * torch.rand(TRUE_RANK)).sin() @ (1.3 * waves).cos().T
    is_seen = 100 * torch.rand(SIZE, SIZE) < min(arguments.percent, 90)
    observed = (truth + NOISE * torch.randn(SIZE, SIZE)).where(is_seen, torch.nan)
    errors = []

    def completed(solution: linear.Solution) -> torch.Tensor:
        return solution.model(torch.arange(SIZE)[:, None], torch.arange(SIZE)).detach().cpu()

    def measure(solution: linear.Solution) -> None:
        errors.append((completed(solution) - truth)[~is_seen].square().mean().sqrt().item())

    solution = linear.low_rank(
        observed.to(arguments.device), rank=arguments.rank, seed=arguments.seed, callback=measure
    )
    figure = Figure((14, 3.7), layout="constrained")
    *pictures, curve = figure.subplots(1, 4)
    tables = {
        "Truth": truth,
        f"{is_seen.float().mean():.0%} seen, with noise": observed,
        "Completed": completed(solution),
    }
    for axes, (title, table) in zip(pictures, tables.items(), strict=True):
        axes.imshow(table.numpy(), "RdBu_r", vmin=-3, vmax=3)
        axes.set(title=title, xticks=[], yticks=[])
    curve.plot(range(1, len(errors) + 1), errors, label="on the unseen entries")
    curve.axhline(NOISE, color="gray", linestyle=":", label="noise of one observation")
    curve.set(xlabel="epoch", ylabel="RMS error", ylim=(0, None))
    curve.legend()
    plots.save(figure, arguments.out / "completion.png")
    cli.write_metrics(
        arguments.out, {"seconds": time.perf_counter() - started, "test_rmse": errors[-1], "noise": NOISE}
    )
    print(
        f"The unseen entries are off by {errors[-1]:.3f}, against noise of {NOISE}. The picture is in {arguments.out}"
    )


if __name__ == "__main__":
    cli.run(main)
