"""What each of two processes does in the distributed tests of training."""

import enumeration
import torch
from enumeration import randomised
from torch.nn.parallel import DistributedDataParallel

from torchstoch._kernels.belief_nets import select_backend
from torchstoch._kernels.belief_nets.interface import Step, initial_state
from torchstoch._processes import ProcessGroup
from torchstoch.nn import DBN, RBM, ContrastiveDivergence, SigmoidBeliefNet
from torchstoch.training import fit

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
    learner = engine.machine_learner(state := initial_state(rbm.weight, rbm.hidden_bias, rbm.visible_bias))
    data = (torch.arange(12)[:, None] * torch.arange(40) % 7 < torch.arange(12)[:, None] / 2).float()[part]
    learner.learn(engine.draw(data), engine.draw(torch.zeros(3, 35)), 1, Step(0.1, 0.5, 0.5, 0.01, 0.1))
    return {name: learner.read(name).clone() for name in state}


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
