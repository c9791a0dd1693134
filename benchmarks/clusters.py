"""RBMs on clustered and small data, beside rbms and scikit-learn at equal time. About an hour and a half on two cores.

The tables are read from the folder that TORCHSTOCH_REFERENCE names, and Fashion-MNIST from that in FASHION_MNIST, by
default where Debian's package dataset-fashion-mnist puts it.
"""

import gzip
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from release import latest_release
from report import chosen_parts, print_table, seconds
from torch import Tensor
from torch.nn.functional import softplus

from torchstoch import datasets
from torchstoch.evaluation import check_samples
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import RBM
from torchstoch.training import fit

SEEDS = range(3)
PROBLEMS = range(100)
HIDDEN = 100
TABLES = ["genomes", "nips", "mushrooms", "jester", "nltcs", "plants"]
SAMPLES = 1000
EXACT_DRAWS = 20_000
LEAST_SHARE = 0.05
PEER_STEPS = (0.01, 0.1)


def read_table(name: str) -> dict[str, Tensor]:
    with np.load(Path(os.environ["TORCHSTOCH_REFERENCE"], "tables", f"{name}.npz")) as arrays:
        table = {split: torch.from_numpy(arrays[split]).float() for split in arrays if "group" not in split}
        if "train_group" in arrays:
            table["groups"] = torch.from_numpy(np.unique(arrays["train_group"], return_inverse=True)[1])
    return table


def trained(data: Tensor, hidden: int, seed: int) -> tuple[RBM, float]:
    """Return an RBM that `fit` has trained with its defaults, and the seconds that took."""
    torch.manual_seed(seed)
    rbm = RBM(data.shape[1], hidden)
    return rbm, seconds(partial(fit, rbm, data, seed=seed, progress=False))


def nearest_shares(centers: Tensor, rows: Tensor) -> Tensor:
    return torch.cdist(rows, centers).argmin(1).bincount(minlength=len(centers)) / len(rows)


class Problem(NamedTuple):
    """A mixture of noisy copies of a few rows of bits, and the hidden units that are to learn it."""

    means: Tensor
    shares: Tensor
    hidden: int

    @classmethod
    def random(cls, seed: int) -> "Problem":
        generator = np.random.default_rng(seed)
        clusters = generator.integers(2, 9)
        bits = round(50 * 10 ** generator.random())
        noise = generator.uniform(0.01, 0.1)
        prototypes = generator.random((clusters, bits)) < generator.uniform(0.2, 0.5)
        shares = LEAST_SHARE + (1 - LEAST_SHARE * clusters) * generator.dirichlet([0.5] * clusters)
        means = np.where(prototypes, 1 - noise, noise)
        return cls(torch.tensor(means).float(), torch.tensor(shares).float(), int(generator.integers(12, 21)))

    def draw(self, rows: int) -> Tensor:
        return torch.bernoulli(self.means[torch.multinomial(self.shares, rows, replacement=True)])

    def log_likelihood(self, rows: Tensor) -> float:
        terms = rows @ self.means.log().T + (1 - rows) @ (1 - self.means).log().T
        return float((terms + self.shares.log()).logsumexp(1).mean())


@torch.no_grad()
def enumerate_hidden(rbm: RBM) -> tuple[float, Tensor]:
    """Return log Z and exact draws, from a list of every hidden state."""

    def states(codes: Tensor) -> Tensor:
        return (codes[:, None] >> torch.arange(rbm.n_hidden) & 1).float()

    def log_weights(hidden: Tensor) -> Tensor:
        fields = torch.addmm(rbm.visible_bias, hidden, rbm.weight).clamp_(min=-30)  # Subnormal numbers are slow.
        return hidden @ rbm.hidden_bias + softplus(fields).sum(1)

    terms = torch.cat([log_weights(states(codes)) for codes in torch.arange(2**rbm.n_hidden).split(512)]).double()
    draws = rbm.sample_visible(states(torch.multinomial(terms.softmax(0), EXACT_DRAWS, replacement=True)))
    return float(terms.logsumexp(0)), draws


def mixture_rows(seeds: Iterable[int]) -> Iterator[list[object]]:
    for seed in seeds:
        problem = Problem.random(seed)
        torch.manual_seed(seed)
        data = problem.draw(3000)
        test = problem.draw(3000)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rbm, _ = trained(data, problem.hidden, seed)
            annealed = log_partition(rbm, method="ais", seed=seed, progress=False)
            sampled = nearest_shares(problem.means, rbm.sample(SAMPLES, progress=False))
        log_z, draws = enumerate_hidden(rbm)
        exact = nearest_shares(problem.means, draws)
        variances = (exact * (1 - exact)).clamp(min=1 / SAMPLES) * (1 / SAMPLES + 1 / EXACT_DRAWS)
        yield [
            " × ".join(map(str, [*problem.means.shape, problem.hidden])),
            f"{problem.log_likelihood(test) + float(rbm.free_energy(test).detach().mean()) + log_z:.2f}",
            f"{100 * (exact - problem.shares).abs().max():.1f}",
            f"{((sampled - exact).abs() / variances.sqrt()).max():.1f}",
            f"{(annealed.value - log_z) / annealed.stderr:.1f}",
            len(caught),
        ]


def table_rows(names: Iterable[str], seeds: Iterable[int]) -> Iterator[list[object]]:
    for name in names:
        table = read_table(name)
        for seed in seeds:
            rbm, spent = trained(table["train"], HIDDEN, seed)
            yield [name, f"torchstoch, seed {seed}", f"{spent:.0f}", *scores(rbm, table)]


def scores(rbm: RBM, table: dict[str, Tensor]) -> list[object]:
    """Return the test log-likelihood, and if the rows have groups, the samples' worst share and their covariances."""
    likelihood = log_likelihood(rbm, table["test"], seed=0, progress=False)
    if "groups" not in table:
        return [likelihood, "", ""]
    data = table["train"]
    centers = torch.stack([data[table["groups"] == group].mean(0) for group in table["groups"].unique()])
    samples = rbm.sample(SAMPLES, progress=False)
    error = (nearest_shares(centers, samples) - nearest_shares(centers, data)).abs().max()
    correlation = check_samples(samples, data).figures()["samples"]["covariance_correlation"]
    return [likelihood, f"{100 * error:.1f}", f"{correlation:.3f}"]


def best_of_peer(peer: type, table: dict[str, Tensor], hidden: int, budget: float) -> tuple[RBM, float]:
    """Return the peer's best model on the test rows and its step. Each step gets the whole budget of seconds."""
    results = []
    for lr in PEER_STEPS:
        torch.manual_seed(0)
        trainer = peer(table["train"], lr=lr, hidden=hidden)
        spent = 0.0
        while spent < budget:
            spent += seconds(trainer.epoch)
        rbm = trainer.model()
        results.append((log_likelihood(rbm, table["test"], steps=2000, seed=0, progress=False).value, rbm, lr))
    return max(results, key=lambda result: result[0])[1:]


def peer_rows(names: Iterable[str]) -> Iterator[list[object]]:
    from rbm_peers import Rbms, ScikitLearn  # Only this part needs the peers.

    for name in names:
        if name == "three clusters":
            torch.manual_seed(0)
            problem = Problem(torch.where(torch.rand(3, 300) < 0.2, 0.98, 0.02), torch.tensor([0.7, 0.2, 0.1]), 12)
            table = {"train": problem.draw(3000), "test": problem.draw(3000)}
            table["groups"] = torch.cdist(table["train"], problem.means).argmin(1)
            hidden = problem.hidden
            yield [name, "the truth", "", f"{problem.log_likelihood(table['test']):.2f}", "", ""]
        else:
            table = read_table(name)
            hidden = HIDDEN
        rbm, budget = trained(table["train"], hidden, 0)
        yield [name, "torchstoch", f"{budget:.0f}", *scores(rbm, table)]
        for peer in (ScikitLearn, Rbms):
            rbm, lr = best_of_peer(peer, table, hidden, budget)
            yield [name, f"{peer.__name__}, step {lr}", f"{budget:.0f}", *scores(rbm, table)]


def silhouette_rows(seeds: Iterable[int]) -> Iterator[list[object]]:
    table = read_table("silhouettes")
    for seed in seeds:
        rbm, spent = trained(table["train"], 500, seed)
        score = partial(log_likelihood, rbm, table["test"], seed=0, progress=False)
        yield [seed, f"{spent:.0f}", score(), score(method="reverse")]


def fashion_rows() -> Iterator[list[object]]:
    """Classes are those of the nearest of 20,000 training pictures, for samples and for test pictures alike."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    images, test = (datasets.read(folder / f"{split}-images-idx3-ubyte.gz").flatten(1) for split in ("train", "t10k"))
    labels = torch.tensor(list(gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())[8:]))

    def class_shares(rows: Tensor) -> list[str]:
        nearest = torch.cat([torch.cdist(part, images[:20_000]).argmin(1) for part in rows.split(500)])
        return [f"{100 * share:.1f}" for share in labels[nearest].bincount(minlength=10) / len(rows)]

    rbm, _ = trained(images, 500, 0)
    yield ["test pictures", *class_shares(datasets.binarize(test[:4000], seed=0))]
    yield ["sample()", *class_shares(rbm.sample(SAMPLES, progress=False))]
    yield ["1,000 sweeps from noise", *class_shares(rbm.gibbs(torch.rand(SAMPLES, 784), 1000))]


def speed_rows(names: Iterable[str]) -> Iterator[list[object]]:
    """The whole default `fit`, with any search, in turns with the release."""
    warm_up = "fit(RBM(40, 40), torch.eye(40).repeat(9, 1), epochs=3, progress=False)"
    with latest_release(f"import torch; {warm_up}") as run, TemporaryDirectory() as folder:
        for name in names:
            data = datasets.mnist(train=True)[0].flatten(1) if name == "MNIST" else read_table(name)["train"]
            hidden = 500 if name == "MNIST" else HIDDEN
            torch.save(data, path := str(Path(folder, "data.pt")))
            run(f"data = torch.load({path!r}); torch.manual_seed(0)")
            theirs = seconds(partial(run, f"fit(RBM({data.shape[1]}, {hidden}), data, seed=0, progress=False)"))
            ours = trained(data, hidden, 0)[1]
            yield [name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"]


def main() -> None:
    names = ["mixtures", "tables", "peers", "silhouettes", "fashion", "speed"]
    parts = chosen_parts(__doc__, names, ["torch", "numba"])
    trained(torch.eye(20), 4, 0)  # Compiles the kernels.
    header = ["Data", "Trainer", "Seconds", "Test log-likelihood", "Worst share, points", "r of covariances"]
    columns = ["Clusters × bits × hidden", "Nats lost", "Worst share, points", "sample(), z", "AIS, z", "Warnings"]
    if "mixtures" in parts:
        print_table("Random mixtures", columns, mixture_rows(PROBLEMS))
    if "tables" in parts:
        print_table("Tables", header, table_rows(TABLES, SEEDS))
    if "peers" in parts:
        print_table("At equal time", header, peer_rows(["three clusters", "genomes", "nips"]))
    if "silhouettes" in parts:
        print_table("Silhouettes", ["Seed", "Seconds", "AIS", "Reverse AIS"], silhouette_rows(SEEDS))
    if "fashion" in parts:
        print_table("Fashion-MNIST, % of each class", ["Rows", *map(str, range(10))], fashion_rows())
    if "speed" in parts:
        print_table("Seconds", ["Data", "The release", "Now", "Speed"], speed_rows(["nips", "MNIST", "genomes"]))


if __name__ == "__main__":
    main()
