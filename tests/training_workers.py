"""What each of two processes does in the distributed tests of training."""

import enumeration
import torch
from enumeration import randomised
from torch.nn.parallel import DistributedDataParallel

from torchstoch._kernels.belief_nets import select_backend
from torchstoch._kernels.belief_nets.interface import Offsets, RuleState, Step
from torchstoch._processes import ProcessGroup
from torchstoch._units import Weights
from torchstoch.nn import DBN, RBM, ContrastiveDivergence, SigmoidBeliefNet
from torchstoch.optim import SGLD, PolyakAveraging
from torchstoch.training import PCD, fit

SETTINGS = {"epochs": 8, "seed": 0, "progress": False}
BACKENDS = ["numba", "torch", *["triton"] * (not torch.cuda.is_available())]


def teacher():
    return randomised(RBM(8, 4), scale=2)


def sorted_data():
    rows = enumeration.draw_rows(teacher(), 20_001)
    return rows[enumeration.codes(rows).argsort()]


def one_step(backend, processes, part):
    """Weights so large that the chains are certain, which makes a step a function of its batch."""
    rbm = RBM(40, 35).requires_grad_(False)
    rbm.weight.copy_(randomised(RBM(40, 35)).weight.sign() / 4)
    rbm.visible_bias.copy_(200 * randomised(RBM(40, 35)).visible_bias.sign())
    engine = select_backend(backend, rbm.weight)
    engine.processes = processes
    weights = Weights(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
    learner = engine.machine_learner(weights)
    data = (torch.arange(12)[:, None] * torch.arange(40) % 7 < torch.arange(12)[:, None] / 2).float()[part]
    contrast = learner.contrast(engine.draw(data), learner.advance(engine.draw(torch.zeros(3, 35)), 1))
    if not engine.is_fused:
        gradient = learner.gradient(contrast, 0.01)
        return [*gradient.weights, *gradient.means]
    squares, offsets = Weights(*map(torch.zeros_like, weights)), Offsets(torch.zeros(40), torch.zeros(35))
    learner.descend(contrast, RuleState.undamped(squares, offsets), Step(0.1, 0.5, 0.5, 0.01, 0.1))
    return [each.detach() for each in (*weights, *squares, *offsets)]


def train_in_every_way(rank, folder):
    torch.manual_seed(rank)
    processes, results = ProcessGroup.join(torch.device("cpu")).weighted_by(3 + 6 * rank), {}
    for backend in BACKENDS:
        results["step", backend] = one_step(backend, processes, slice(3, None) if rank else slice(3))

    data = sorted_data()
    for name, rows in {"whole": data, "uneven": data[3000:] if rank else data[:3000].to_sparse()}.items():
        model, calls = DBN([8, 8, 6]), []
        history = fit(model, rows, callback=calls.append, checkpoint=folder / f"{name}{rank}.pt", **SETTINGS)
        results[name] = model, history, len(calls)

    def noisy(parameters):
        return PolyakAveraging(SGLD(parameters, 0.3, 10**6), eta=8)

    fit(model := DBN([8, 8, 6]), data, optimizer=noisy, checkpoint=folder / "own.pt", **SETTINGS)
    results["own optimizer"] = model

    codes = torch.randint(3, (1000, 1)).expand(-1, 4)  # Each process has its own rows, whose columns are equal.
    weights = 1.0 + 2 * rank * (codes[:, 0] == 0)
    model = RBM(4, 6, visible="categorical", categories=3)
    fit(model, codes, mask=torch.rand(1000, 4) < 0.8, sample_weight=weights, epochs=60, seed=0, progress=False)
    results["categorical"] = model, torch.bincount(codes[:, 0], weights)

    trainer, part = PCD(model := RBM(8, 8), steps=600), data[10_000:] if rank else data[:10_000]
    for _ in range(600):
        trainer.step(part[torch.randint(len(part), (100,))])
    results["pcd"] = model

    loss = DistributedDataParallel(ContrastiveDivergence(RBM(8, 8), steps=3, persistent=True))
    optimizer = torch.optim.Adam(loss.parameters(), 0.03)
    for _ in range(400):
        optimizer.zero_grad()
        loss(data[torch.randint(len(data), (200,))]).backward()
        optimizer.step()
    results["ddp"] = loss.module.rbm, loss.module.chain_states

    try:
        fit(RBM(8, 3 + rank), data)
    except ValueError as error:
        results["mismatch"] = str(error)
    for name, value in {"lr": 0.01 * (1 + rank), "validation": data if rank else None}.items():
        try:
            fit(RBM(8, 3), data, **{name: value})
        except ValueError as error:
            results["mismatch", name] = str(error)
    try:
        fit(RBM(8, 3), data, epochs=1, callback=lambda record: record["no such key"], progress=False)
    except (KeyError, RuntimeError) as error:
        results["failed callback"] = str(error)
    fit(net := SigmoidBeliefNet([8, 6]), data, epochs=40, checkpoint=folder / "sampled.pt", seed=0, progress=False)
    results["sampled"] = net
    if rank == 0:
        results["alone"] = fit(RBM(8, 3), data, epochs=1, progress=False, distributed=False)
    return results
