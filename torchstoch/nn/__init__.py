"""Belief nets, and the loss that trains an RBM in your own loop."""

from ._contrastive_divergence import ContrastiveDivergence
from ._dbn import DBN
from ._imputation import Imputation
from ._rbm import RBM
from ._sigmoid_belief_net import SigmoidBeliefNet

__all__ = ["DBN", "RBM", "ContrastiveDivergence", "Imputation", "SigmoidBeliefNet"]
