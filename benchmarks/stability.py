"""The defaults on Ising spins and on random small tables, and what each mechanism of `fit` adds. About 90 minutes."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from clusters import Problem, read_table
from report import chosen_parts, print_table
from torch import Tensor

from torchstoch._modes.correction import Correction
from torchstoch.evaluation import check_samples
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM
from torchstoch.optim import DampedAdam
from torchstoch.optim._rules import damped_adam
from torchstoch.training import _correction, _loop, _search, _start, _trainer, fit
from torchstoch.training._chains import Chains
from torchstoch.training._divergence import Safeguard

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import ising

SEEDS = range(3)
TABLES = range(200)
TEMPERATURES = (1.8, 2.269, 3.0)
SAMPLES = 2000
AIS = {"chains": 128, "steps": 2000, "seed": 0, "progress": False}
_observe = DampedAdam.observe


def _observe_without_damping(rule: DampedAdam, weight: Tensor, *sides: Tensor, **spared: float) -> None:
    _observe(rule, weight, *sides, **spared)
    for side in ("input", "output"):
        rule._damping(weight, side).cuts.zero_()
        rule._damping(weight, side).scale.fill_(1)


WITHOUT = {
    "nothing": nullcontext,
    "damping": lambda: patch.object(DampedAdam, "observe", _observe_without_damping),
    "sparing long rows the decay": lambda: patch.object(damped_adam, "_LONG", torch.inf),
    "sparing large weights": lambda: patch.object(_trainer, "_DEGREES_OF_FREEDOM", 1e12),
    "a unit for each distant cluster": lambda: patch.object(_start, "_DISTANT_GAP", torch.inf),
    "jumps": lambda: patch.object(Chains, "jump", lambda *_: None),
    "corrections during training": lambda: patch.object(_loop.Loop, "_due_effort", lambda *_: None),
    "the longer ones late in a run": lambda: patch.object(_correction, "_LATE", 0),
    "tilts": lambda: patch.object(Correction, "_apply", lambda *_: None),
    "the search": lambda: patch.object(_search.DecaySearch, "plan", lambda *_: None),
}


def trained(data: Tensor, hidden: int, seed: int, **units: object) -> tuple[RBM, list[str]]:
    """Return an RBM that `fit` has trained with its defaults, and its warnings."""
    torch.manual_seed(seed)
    rbm = RBM(data.shape[1], hidden, **units)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(rbm, data, seed=seed, progress=False)
    return rbm, [str(each.message) for each in caught]


def ising_rows(temperatures: Iterable[float], seeds: Iterable[int], hidden: int = 288) -> Iterator[list[object]]:
    for temperature in temperatures:
        for seed in seeds:
            data, test = (ising.draw(rows, temperature, 10 + 2 * seed + part) for part, rows in enumerate((8000, 4000)))
            rbm, said = trained(data, hidden, seed, visible="spin")
            loss = ising.log_likelihood(test, temperature) - log_likelihood(rbm, test, **AIS).value
            samples = rbm.sample(SAMPLES, 1000, progress=False)
            pairs = zip(
                ising.energy_and_heat(samples, temperature), ising.exact_energy_and_heat(temperature), strict=True
            )
            auc = check_samples(samples, data, test, model=rbm).classifier_auc
            errors = [f"{found / exact - 1:+.1%}" for found, exact in pairs]
            yield [temperature, seed, f"{loss:.2f}", *errors, f"{auc:.2f}", len(said)]


def random_table(seed: int) -> tuple[Tensor, int, dict[str, object]]:
    """Return 30 to 1,000 rows of bits, categories or badly scaled numbers, the hidden units, and their kind."""
    generator = np.random.default_rng(seed)
    rows, columns, hidden = (
        round(low * (high / low) ** generator.random()) for low, high in ((30, 1000), (3, 60), (8, 1000))
    )
    torch.manual_seed(seed)
    centers = generator.choice([0, 2, 10]) * torch.randn(generator.integers(1, 9), columns)
    factors = torch.randn(rows, 2) @ torch.randn(2, columns) * generator.choice([0, 1, 5])
    values = centers[torch.randint(len(centers), (rows,))] + factors + torch.randn(rows, columns)
    if seed % 4 == 0:
        return (values > values.quantile(generator.uniform(0.3, 0.95))).float(), hidden, {}
    if seed % 4 == 1:
        return values.round().remainder(4), hidden, {"visible": "categorical", "categories": 4}
    if seed % 4 == 3:
        values[:, 0] = (2 * torch.randn(rows)).exp() * (torch.rand(rows) < 0.1)
    return values * (5 * torch.randn(columns)).exp(), hidden, {"visible": "gaussian"}


def table_rows(seeds: Iterable[int]) -> Iterator[list[object]]:
    for seed in seeds:
        data, hidden, units = random_table(seed)
        with patch.object(Safeguard, "retreat", autospec=True, side_effect=Safeguard.retreat) as retreats:
            _, said = trained(data, hidden, seed, **units)
        shape = " × ".join(map(str, [*data.shape, hidden]))
        yield [seed, units.get("visible", "binary"), shape, retreats.call_count, "; ".join(each[:40] for each in said)]


def ablation_rows(names: Iterable[str]) -> Iterator[list[object]]:
    """Each cell is the nats lost against the truth, or for `mushrooms` the loss on its validation rows."""
    cases = []
    for seed in (1, 3):
        problem = Problem.random(seed)
        torch.manual_seed(seed)
        test = problem.draw(3000)
        cases.append((problem.draw(3000), test, 14, {}, problem.log_likelihood(test)))
    test = ising.draw(4000, 1.8, 1)
    cases.append((ising.draw(8000, 1.8, 0), test, 288, {"visible": "spin"}, ising.log_likelihood(test, 1.8)))
    mushrooms = read_table("mushrooms")
    cases.append((mushrooms["train"], mushrooms["valid"], 100, {}, 0.0))
    for name in names:
        cells = []
        for data, test, hidden, units, best in cases:
            with WITHOUT[name](), warnings.catch_warnings(action="ignore"):
                rbm, said = trained(data, hidden, 0, **units)
                cells.append(f"{best - log_likelihood(rbm, test, **AIS).value:.2f}{', warns' * bool(said)}")
        yield [name, *cells]


def main() -> None:
    parts = chosen_parts(__doc__, ["ising", "tables", "ablation"], ["torch", "numba"])
    if "ising" in parts:
        header = ["T", "Seed", "Nats lost", "Energy", "Specific heat", "AUC", "Warnings"]
        print_table("Ising spins", header, ising_rows(TEMPERATURES, SEEDS))
    if "tables" in parts:
        header = ["Seed", "Units", "Rows × columns × hidden", "Retreats", "Warnings"]
        print_table("Random small tables", header, table_rows(TABLES))
    if "ablation" in parts:
        print_table(
            "Nats lost", ["Without", "Mixture 1", "Mixture 3", "Ising, T = 1.8", "mushrooms"], ablation_rows(WITHOUT)
        )


if __name__ == "__main__":
    main()
