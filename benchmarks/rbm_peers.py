"""Other libraries' RBMs behind one interface: `epoch()` trains on the data once, and `model()` copies it out."""

import logging
from types import SimpleNamespace

import numpy as np
import scipy.sparse
import torch
from learnergy.models.bernoulli import RBM as LearnergyRBM
from rbms.bernoulli_bernoulli.classes import BBRBM
from rbms.training.pcd import fit_batch_pcd
from sklearn.neural_network import BernoulliRBM
from torch import Tensor
from torch.utils.data import TensorDataset

from torchstoch.nn import RBM

HIDDEN, BATCH = 500, 100


def as_rbm(weight: object, visible_bias: object, hidden_bias: object) -> RBM:
    rbm = RBM(*torch.as_tensor(weight).shape[::-1])
    values = {"weight": weight, "visible_bias": visible_bias, "hidden_bias": hidden_bias}
    rbm.load_state_dict({name: torch.as_tensor(value) for name, value in values.items()})
    return rbm


class ScikitLearn:
    """PCD-1, the only method it has."""

    def __init__(self, bits: Tensor, lr: float = 0.05, sparse: bool = False, hidden: int = HIDDEN) -> None:
        self.data = scipy.sparse.csr_array(bits.numpy()) if sparse else bits.numpy()
        self.rbm = BernoulliRBM(hidden, learning_rate=lr, batch_size=BATCH, n_iter=1, random_state=0)

    def epoch(self) -> None:
        if not hasattr(self.rbm, "components_"):
            self.rbm.fit(self.data)
            return
        # `fit` would start afresh, and `partial_fit` checks its input at every step; this is the step of both.
        random = np.random.RandomState(int(torch.randint(2**31, ())))
        for start in range(0, self.data.shape[0], BATCH):
            self.rbm._fit(self.data[start : start + BATCH], random)

    def model(self) -> RBM:
        return as_rbm(self.rbm.components_, self.rbm.intercept_visible_, self.rbm.intercept_hidden_)


class Learnergy:
    """CD-k, the only method it has."""

    def __init__(self, bits: Tensor, lr: float = 0.1, steps: int = 1) -> None:
        logging.disable(logging.INFO)
        self.data = TensorDataset(bits, torch.zeros(len(bits)))
        self.rbm = LearnergyRBM(784, HIDDEN, steps=steps, learning_rate=lr)

    def epoch(self) -> None:
        self.rbm.fit(self.data, batch_size=BATCH, epochs=1)

    def model(self) -> RBM:
        return as_rbm(self.rbm.W.T, self.rbm.a, self.rbm.b)


class Rbms:
    """Centered PCD-k: its training step, without the HDF5 write that its own loop makes at every step."""

    def __init__(self, bits: Tensor, lr: float = 0.05, steps: int = 1, hidden: int = HIDDEN) -> None:
        self.bits, self.steps = bits, steps
        self.rbm = BBRBM.init_parameters(hidden, SimpleNamespace(data=bits), torch.device("cpu"), torch.float32)
        self.chains = self.rbm.init_chains(BATCH)
        for parameter in self.rbm.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.SGD(self.rbm.parameters(), lr=lr, maximize=True)

    @torch.no_grad()
    def epoch(self) -> None:
        for rows in torch.randperm(len(self.bits)).split(BATCH):
            self.optimizer.zero_grad(set_to_none=False)
            batch = self.bits[rows], torch.ones(len(rows))
            self.chains, _ = fit_batch_pcd(batch, self.chains, self.rbm, self.steps, beta=1.0)
            self.optimizer.step()

    def model(self) -> RBM:
        return as_rbm(self.rbm.weight_matrix.T, self.rbm.vbias, self.rbm.hbias)
