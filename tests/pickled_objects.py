"""The objects in `fixtures/pickles`, and what is asked of each.

`python tests/pickled_objects.py FILE`, with a release on the path, writes that release's fixture: for each name, the
pickle of an object and what the object then answered. A release leaves out the objects that it does not have.
"""

import importlib
import pickle
import sys
from pathlib import Path

import pandas as pd
import torch
from torch.distributions import Normal, constraints

from torchstoch import likelihood, linear, mcmc, nn, optim, sklearn, training

QUIET = {"seed": 0, "progress": False}
_INDICES = torch.arange(120)[:, None]
IS_RARE = _INDICES % 4 == 0
# Two clusters, in which every 11th bit is flipped.
BITS = (IS_RARE ^ (torch.arange(24) < 12) ^ ((7 * _INDICES + 3 * torch.arange(24)) % 11 == 0)).float()
REALS = (_INDICES * torch.arange(1, 6) * 0.7).sin().double() + IS_RARE
LABELS = IS_RARE[:, 0].long()
FRAME = pd.DataFrame(
    {
        "height": [150.0 + index * 7 % 41 / 2 for index in range(120)],
        "income": [1.1**index for index in range(120)],
        "day": pd.date_range("2020-01-01", periods=120),
        "eyes": ["blue", "brown", "green"] * 40,
        "bit": BITS[:, 0].numpy(),
    }
)
RATINGS = pd.DataFrame({"user": list("abcdefgh") * 15, "item": list(range(15)) * 8, "stars": REALS[:, 0].numpy()})
PAIRS = (torch.arange(5), torch.arange(5))


def part(name):
    return importlib.import_module(f"torchstoch.{name}")


def log_prob(x):
    return -x["real"].square().sum(1) / 2 + 2 * x["rate"].log() - x["rate"]


def normal(x):
    return -x.square().sum(1) / 2


def proposal(x):
    return {name: Normal(value, 1.0) for name, value in x.items()}


def sample(kernel, width=2, **options):
    initial = {"real": torch.zeros(10, width), "rate": torch.ones(10)}
    positive = {"rate": constraints.positive}
    return mcmc.sample(log_prob, initial, kernel=kernel, draws=4, warmup=40, constraints=positive, **QUIET, **options)


def fitted(model, data, **options):
    training.fit(model, data, epochs=2, **QUIET, **options)
    return model


def stepped(make):
    optimizer = make([torch.ones(3, requires_grad=True)])
    step(optimizer)
    return optimizer


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = weight.detach() - torch.arange(3.0)
    optimizer.step()
    return weight.detach().clone()


def stream(labels, passes=1, form=torch.clone):
    return iter(passes * list(zip(map(form, REALS.split(10)), labels.split(10), strict=True)))


def table_model():
    tables = part("tables")
    return fitted(tables.build_model(tables.infer_schema(FRAME), 3), FRAME)


def of_linear(make):
    return make, lambda solution: (solution.objective, solution.model(REALS))


def of_trace(make):
    return make, lambda trace: (trace.mean(), trace.std(), trace.acceptance_rate, trace.summary() != "")


def of_kernel(make):
    return make, lambda kernel: sample(kernel).draws["real"].shape


def of_optimizer(make):
    return lambda: stepped(make), step


def of_estimator(make):
    return lambda: make().fit(REALS.numpy(), LABELS.numpy()), lambda model: torch.tensor(model.predict(REALS.numpy()))


def decoded(model):
    """The cells that a table's model gives for its own encoding of the table, with their free energies."""
    values = model.schema.encode(FRAME)[0]
    return (model.schema.decode(values)["eyes"] == FRAME["eyes"]).all().item(), model.free_energy(values.float())


# How each object is made, and the question that it must always answer alike.
OBJECTS = {
    "rbm": (lambda: fitted(nn.RBM(24, 3), BITS), lambda model: model.free_energy(BITS)),
    "gaussian rbm": (lambda: fitted(nn.RBM(5, 3, visible="gaussian"), REALS), lambda model: model(REALS.float())),
    "categorical rbm": (
        lambda: fitted(nn.RBM(24, 3, visible="categorical", categories=2), BITS),
        lambda model: model.free_energy(BITS),
    ),
    "table's rbm": (table_model, decoded),
    "dbn": (
        lambda: fitted(nn.DBN([24, 4, 3], classes=2), BITS, labels=LABELS),
        lambda model: model.label_probabilities(BITS),
    ),
    "sigmoid belief net": (lambda: fitted(nn.SigmoidBeliefNet([24, 4, 3]), BITS), lambda model: model.state_dict()),
    "classifier": (
        lambda: nn.DBN([5, 4], visible="gaussian").classifier(2).eval(),
        lambda net: net[:-1](REALS.float()),
    ),
    "categorical classifier": (
        lambda: nn.DBN([24, 4], visible="categorical", categories=2).classifier(2).eval(),
        lambda net: net[:-1](BITS),
    ),
    "mixed classifier": (
        lambda: nn.DBN([2, 4], visible=["gaussian", "categorical"], categories=2).classifier(2).eval(),
        lambda net: net[:-1](BITS[:, :2]),
    ),
    "loss": (lambda: nn.ContrastiveDivergence(nn.RBM(24, 3), persistent=True), lambda loss: loss(BITS).shape),
    "imputation": (lambda: nn.RBM(24, 3).impute(BITS[:2], BITS[:2] > 0, steps=5, **QUIET), lambda result: result.mean),
    "estimate": (lambda: likelihood.log_likelihood(nn.RBM(24, 3), BITS, **QUIET), lambda estimate: estimate.value),
    "sample check": (lambda: part("evaluation").check_samples(BITS[:60], BITS[60:]), lambda check: str(check) != ""),
    "alignment's schema": (lambda: part("alignments").schema_of(4), lambda schema: len(schema.names)),
    "DecayingSGD": of_optimizer(lambda weights: optim.DecayingSGD(weights, 0.1, momentum=0.5)),
    "Pegasos": of_optimizer(lambda weights: optim.Pegasos(weights, 0.5)),
    "AutoSGD": of_optimizer(lambda weights: optim.AutoSGD(weights)),
    "SGLD": of_optimizer(lambda weights: optim.SGLD(weights, 0.1, 10, temperature=0)),
    "CenteredAdam": of_optimizer(lambda weights: optim.CenteredAdam(weights)),
    "PolyakAveraging": of_optimizer(lambda weights: optim.PolyakAveraging(torch.optim.Adam(weights))),
    "ExponentialAveraging": of_optimizer(lambda weights: optim.ExponentialAveraging(torch.optim.Adam(weights))),
    "WeightedAveraging": of_optimizer(lambda weights: optim.WeightedAveraging(torch.optim.Adam(weights), abs)),
    "PostHocAveraging": of_optimizer(lambda weights: optim.PostHocAveraging(torch.optim.Adam(weights))),
    "SAGA": (lambda: optim.SAGA([torch.ones(3)], 0.1, 4), lambda optimizer: optimizer.param_groups[0]["lr"]),
    "SVRG": (lambda: optim.SVRG([torch.ones(3)], 0.1), lambda optimizer: optimizer.param_groups[0]["lr"]),
    "InversePowerLR": (lambda: optim.InversePowerLR(torch.optim.SGD([torch.ones(3)])), lambda each: each.get_last_lr()),
    "GradientVariance": (lambda: optim.GradientVariance(2.0, 1.0), lambda result: result.in_confusion),
    "Metropolis": of_kernel(lambda: mcmc.Metropolis()),
    "MetropolisHastings": of_kernel(lambda: mcmc.MetropolisHastings(proposal)),
    "HMC": of_kernel(lambda: mcmc.HMC(max_steps=4)),
    "NUTS": of_kernel(lambda: mcmc.NUTS(max_depth=2)),
    "Gibbs": of_kernel(lambda: mcmc.Gibbs({"real": mcmc.Metropolis(), "rate": mcmc.Metropolis()})),
    "ParallelTempering": of_kernel(lambda: mcmc.ParallelTempering(mcmc.Metropolis(), 3)),
    "SingleFlip": (lambda: mcmc.SingleFlip(), repr),
    "Ordered": (lambda: mcmc.Ordered(), lambda constraint: constraint.check(REALS)),
    "Quadratic": (lambda: mcmc.Quadratic(REALS[:5].float()), lambda density: density(BITS[:, :5])),
    "trace": of_trace(lambda: sample(mcmc.Metropolis())),
    "streamed trace": of_trace(lambda: sample(mcmc.Metropolis(), keep_draws=False)),
    "trace of HMC": of_trace(lambda: sample(mcmc.HMC(max_steps=4))),
    "tempered trace": of_trace(lambda: sample(mcmc.ParallelTempering(mcmc.HMC(max_steps=4), 3))),
    "annealed": (lambda: mcmc.anneal(normal, torch.ones(4, 2), steps=10, **QUIET), lambda result: result.best),
    "evidence": (lambda: mcmc.smc(normal, normal, torch.randn(400, 2), **QUIET), lambda result: result.log_evidence),
    "newton": of_linear(lambda: linear.logistic(REALS, LABELS, **QUIET)),
    "sgd": of_linear(lambda: linear.logistic(REALS, LABELS, method="sgd", epochs=2, **QUIET)),
    "batches": of_linear(lambda: linear.svm(REALS, LABELS, method=linear.SGD(0.1, batch_size=8), epochs=2, **QUIET)),
    "saga": of_linear(lambda: linear.logistic(REALS, LABELS, method="saga", epochs=2, **QUIET)),
    "svrg": of_linear(lambda: linear.logistic(REALS, LABELS, method=linear.SVRG(0.1), epochs=2, **QUIET)),
    "sparse": of_linear(lambda: linear.logistic(REALS.to_sparse_csr(), LABELS, method="sgd", epochs=2, **QUIET)),
    "stream": of_linear(lambda: linear.least_squares(stream(LABELS.double()), **QUIET)),
    "long stream": of_linear(lambda: linear.logistic(stream(LABELS, 6), **QUIET)),
    "sparse stream": of_linear(lambda: linear.logistic(stream(LABELS, 6, torch.Tensor.to_sparse_csr), **QUIET)),
    "state": (
        lambda: mcmc.Metropolis().init(normal, torch.ones(4, 2), constraints=constraints.positive),
        lambda state: mcmc.Metropolis().step(state)[0].step,
    ),
    "functions": (lambda: [mcmc.sample, mcmc.smc, mcmc.anneal, linear.svm, linear.low_rank], len),
    "AllReduce": (lambda: linear.AllReduce(), repr),
    "low rank": (lambda: linear.low_rank(REALS, rank=2, epochs=2, **QUIET), lambda solution: solution.model(*PAIRS)),
    "ratings": (
        lambda: linear.low_rank(RATINGS, rank=2, l2=0.1, epochs=2, **QUIET),
        lambda solution: torch.tensor(solution.predict(RATINGS)),
    ),
    "BernoulliRBM": (
        lambda: sklearn.BernoulliRBM(3, n_iter=1, random_state=0).fit(BITS.numpy()),
        lambda model: torch.tensor(model.transform(BITS.numpy())),
    ),
    "LogisticRegression": of_estimator(lambda: sklearn.LogisticRegression()),
    "LinearSVC": of_estimator(lambda: sklearn.LinearSVC()),
    "Ridge": of_estimator(lambda: sklearn.Ridge()),
}


def write_fixture(path):
    fixture = {}
    for name, (make, ask) in OBJECTS.items():
        torch.manual_seed(0)
        try:
            pickled = pickle.dumps(make())
            fixture[name] = (pickled, ask(pickle.loads(pickled)))
        except Exception as error:
            print(f"{name} is left out: {error!r}")
    Path(path).write_bytes(pickle.dumps(fixture))


if __name__ == "__main__":
    importlib.import_module("pickled_objects").write_fixture(sys.argv[1])  # So that no pickle names `__main__`.
