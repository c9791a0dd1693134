"""Alignments, categorical tables and ratings, beside rbms and adabmDCA. Takes about 20 minutes on two cores.

All but the ratings need the folder that TORCHSTOCH_REFERENCE names. Every fifth sequence is held out.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from report import chosen_parts, print_table, seconds
from torch import Tensor

from torchstoch import alignments, analysis, linear
from torchstoch.likelihood import independent_log_likelihood, log_likelihood
from torchstoch.nn import RBM
from torchstoch.training import fit

HIDDEN = 100
LEAST_SEPARATION = 5
SAMPLES = 2000
PEER_SECONDS = 60
PEER_LOOKS = 4
RBMS_SETTINGS = [
    {"lr": 0.03, "sweeps": 1},
    {"lr": 0.1, "sweeps": 1},
    {"lr": 0.3, "sweeps": 1},
    {"lr": 0.1, "sweeps": 5},
]


def reference(name: str) -> Path:
    return Path(os.environ["TORCHSTOCH_REFERENCE"], name)


class Sequences(NamedTuple):
    codes: Tensor
    weights: Tensor

    def split(self) -> tuple["Sequences", "Sequences"]:
        is_held_out = torch.arange(len(self.codes)) % 5 == 0
        return tuple(Sequences(self.codes[rows], self.weights[rows]) for rows in (~is_held_out, is_held_out))

    def draw(self, count: int) -> Tensor:
        return self.codes[torch.multinomial(self.weights, count, replacement=True)]

    def per_site(self, by_row: Tensor) -> float:
        return float(by_row @ self.weights / self.weights.sum()) / self.codes.shape[1]

    def score(self, rbm: RBM, **effort: int) -> float:
        return self.per_site(log_likelihood(rbm, self.codes, seed=0, progress=False, **effort).per_example)


class Family:
    def __init__(self, name: str) -> None:
        alignment = alignments.read(reference(f"alignments/{name}.fasta"))
        codes = alignment.codes if alignment.known is None else alignment.codes[alignment.known.all(1)]
        self.schema = alignment.schema
        self.letters = len(self.schema.columns[0].labels)
        self.sites = codes.shape[1]
        self.train, self.test = Sequences(codes, alignments.sequence_weights(codes).double()).split()

    def new_model(self) -> RBM:
        return RBM(self.sites, HIDDEN, visible="categorical", categories=self.letters)

    def fit(self, seed: int, **settings: float) -> tuple[RBM, float]:
        torch.manual_seed(seed)
        rbm = self.new_model()
        codes, weights = self.train
        return rbm, seconds(lambda: fit(rbm, codes, sample_weight=weights, seed=seed, progress=False, **settings))

    def covariance_correlation(self, rows: Tensor) -> float:
        """Return r between the pair covariances of `rows` and the weighted ones of the training sequences."""

        def covariances(codes: Tensor, weights: Tensor | None = None) -> Tensor:
            bits = torch.nn.functional.one_hot(codes.long(), self.letters).flatten(1).double()
            site = torch.arange(self.sites).repeat_interleave(self.letters)
            return bits.T.cov(correction=0, aweights=weights)[site[:, None] < site]

        return float(torch.stack([covariances(rows), covariances(*self.train)]).corrcoef()[0, 1])

    def couplings(self, rbm: RBM) -> Tensor:
        return analysis.couplings(rbm, self.train.codes, sample_weight=self.train.weights, ignore=0)


def contact_precision(strengths: Tensor) -> str:
    contacts = torch.from_numpy(np.load(reference("alignments/Kunitz_contacts.npy")) != 0)
    pairs = torch.triu_indices(*contacts.shape, LEAST_SEPARATION)
    best = strengths[*pairs].argsort(descending=True)[: len(contacts)]
    return f"{contacts[*pairs[:, best]].float().mean():.0%}"


def family_rows(seeds: int = 2) -> Iterator[list[str]]:
    for name in ("Kunitz", "RF00379"):
        family = Family(name)
        train, test = family.train, family.test
        for seed in range(seeds):
            rbm, _ = family.fit(seed)
            independent = independent_log_likelihood(rbm, test.codes, train.codes, sample_weight=train.weights)
            yield [
                f"{name}, seed {seed}",
                f"{test.score(rbm):.3f}",
                f"{test.per_site(independent):.3f}",
                f"{family.covariance_correlation(rbm.sample(SAMPLES, progress=False)):.3f}",
                f"{family.covariance_correlation(test.draw(SAMPLES)):.3f}",
                f"{family.covariance_correlation(train.draw(SAMPLES)):.3f}",
                contact_precision(family.couplings(rbm)) if name == "Kunitz" else "",
            ]


class PottsPeer:
    """The training step of rbms, without the HDF5 write that its own loop makes at every step."""

    def __init__(self, family: Family, lr: float, sweeps: int, batch_size: int = 100) -> None:
        from rbms.potts_bernoulli.classes import PBRBM

        self.family = family
        self.sweeps = sweeps
        self.batch_size = batch_size
        data = SimpleNamespace(data=family.train.codes.float(), weights=family.train.weights.float())
        self.rbm = PBRBM.init_parameters(HIDDEN, data, torch.device("cpu"), torch.float32)
        self.chains = self.rbm.init_chains(batch_size)
        for parameter in self.rbm.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.SGD(self.rbm.parameters(), lr=lr, maximize=True)

    @torch.no_grad()
    def epoch(self) -> None:
        from rbms.potts_bernoulli.utils import ensure_zero_sum_gauge
        from rbms.training.pcd import fit_batch_pcd

        codes, weights = self.family.train
        for rows in torch.randperm(len(codes)).split(self.batch_size):
            self.optimizer.zero_grad(set_to_none=False)
            batch = codes[rows].float(), weights[rows].float()
            self.chains, _ = fit_batch_pcd(batch, self.chains, self.rbm, self.sweeps, beta=1.0)
            self.optimizer.step()
            ensure_zero_sum_gauge(self.rbm)

    def model(self) -> RBM:
        rbm = self.family.new_model()
        weight = self.rbm.weight_matrix.flatten(0, 1).T
        rbm.load_state_dict({"weight": weight, "visible_bias": self.rbm.vbias.flatten(), "hidden_bias": self.rbm.hbias})
        return rbm


def race_rows() -> Iterator[list[str]]:
    """The peer's setting and stopping point are chosen on the test sequences, which flatters it."""
    family = Family("Kunitz")
    effort = {"steps": 1000, "chains": 128}
    results = []
    for settings in RBMS_SETTINGS:
        torch.manual_seed(0)
        peer = PottsPeer(family, **settings)
        time = 0.0
        looks = []
        for look in range(1, PEER_LOOKS + 1):
            while time < look * PEER_SECONDS / PEER_LOOKS:
                time += seconds(peer.epoch)
            looks.append((family.test.score(model := peer.model(), **effort), time, model))
        score, time, model = max(looks, key=lambda look: look[0])
        results.append((score, time))
        yield [f"rbms, {settings}", f"{time:.1f}", f"{score:.3f}", contact_precision(family.couplings(model)), ""]
    goal, peer_time = max(results)
    family.fit(0, epochs=1)  # Loads the kernels.
    for epochs in (5, 10, 15, 20, 30, 45, 65, 99):
        rbm, time = family.fit(0, epochs=epochs)
        if (score := family.test.score(rbm, **effort)) >= goal:
            break
    speed = f"{peer_time / time:.0f}x" if score >= goal else "not reached"
    yield [f"`fit`, {epochs} epochs", f"{time:.1f}", f"{score:.3f}", contact_precision(family.couplings(rbm)), speed]


def dca_rows() -> Iterator[list[str]]:
    """Its Boltzmann machine has fewer chains and larger steps than by default, which would take hours on a CPU."""
    from adabmDCA.api.contacts import compute_contact_map
    from adabmDCA.api.training import train_model

    def precision(**source: object) -> str:
        return contact_precision(torch.from_numpy(compute_contact_map(device="cpu", **source)))

    family = Family("Kunitz")
    with tempfile.TemporaryDirectory() as folder:
        alignments.write(path := Path(folder, "train.fasta"), family.train.codes, family.schema)
        for pseudocount in (0.2, 0.5, 0.8):
            yield [f"mean field, pseudocount {pseudocount}", precision(fasta_path=path, pseudocount=pseudocount)]
        for penalty in (0.0, 0.01):
            settings = {"n_chains": 500, "n_sweeps": 2, "learning_rate": 0.05, "max_epochs": 1000}
            result = train_model(path, l2_regularization=penalty, clustering_seqid=0.9, device="cpu", **settings)
            yield [f"Boltzmann machine, {settings}, L2 {penalty}", precision(model=result.model)]


def dna_rows() -> Iterator[list[str]]:
    """Each site is stored as three bits with at most one on, and ours is told so."""
    with np.load(reference("tables/dna.npz")) as file:
        train, valid, test = (
            torch.from_numpy(file[part]).long().view(-1, 60, 3) @ torch.arange(1, 4)
            for part in ("train", "valid", "test")
        )
    for seed in range(3):
        torch.manual_seed(seed)
        rbm = RBM(60, HIDDEN, visible="categorical", categories=4)
        fit(rbm, train, validation=valid, seed=seed, progress=False)
        estimate = log_likelihood(rbm, test, seed=0, progress=False)
        independent = independent_log_likelihood(rbm, test, train).mean()
        yield [f"seed {seed}", f"{estimate.value:.2f} ± {estimate.stderr:.2f}", f"{independent:.2f}"]


def rating_rows() -> Iterator[list[str]]:
    """2,000 users give 200 items 1 to 5 stars, from three tastes and noise, and 5% of the ratings are known."""
    torch.manual_seed(0)
    scores = 3 + 0.5 * torch.randn(200) + 0.5 * torch.randn(2000, 3) @ torch.randn(3, 200)
    stars = (scores + 0.4 * torch.randn_like(scores)).round().clamp(1, 5)
    known = torch.rand(stars.shape) < 0.05

    def error(predictions: Tensor) -> str:
        return f"{(predictions - stars[:500])[~known[:500]].square().mean().sqrt():.3f}"

    yield ["The columns' means", error((stars * known).sum(0) / known.sum(0))]
    model = linear.low_rank(stars.where(known, torch.nan), rank=3, seed=0, progress=False).model
    users, items = torch.meshgrid(torch.arange(500), torch.arange(200), indexing="ij")
    yield ["`low_rank`, told the rank", error(model(users.flatten(), items.flatten()).view(500, 200))]
    for epochs in (25, 99, None):
        torch.manual_seed(0)
        rbm = RBM(200, 32, visible="categorical", categories=5)
        fit(rbm, stars - 1, mask=known, epochs=epochs, seed=0, progress=False)
        probabilities = rbm.impute(stars[:500] - 1, known[:500], seed=0, progress=False).probabilities
        yield [
            f"`fit`, {epochs or 'the default'} epochs",
            error(probabilities.view(500, 200, 5) @ torch.arange(1.0, 6)),
        ]


def main() -> None:
    parts = chosen_parts(__doc__, ["families", "race", "dca", "dna", "ratings"], ["torch", "numba", "rbms", "adabmDCA"])
    if "families" in parts:
        header = ["Family", "Nats a site", "Independent", "r of samples", "Of held-out", "Of training", "Contacts"]
        print_table(f"The defaults, with {HIDDEN} hidden units", header, family_rows())
    if "race" in parts:
        print_table("Kunitz beside rbms", ["Trainer", "Seconds", "Nats a site", "Contacts", "Speed"], race_rows())
    if "dca" in parts:
        print_table("Kunitz by adabmDCA", ["Method", "Contacts"], dca_rows())
    if "dna" in parts:
        print_table("dna as 60 categorical columns", ["Run", "Test log-likelihood", "Independent"], dna_rows())
    if "ratings" in parts:
        print_table("Ratings with 95% missing", ["Model", "RMSE in the gaps"], rating_rows())


if __name__ == "__main__":
    main()
