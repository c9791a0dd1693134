"""An RBM for scikit-learn's pipelines and searches."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._checks import check_count, check_number
from .._data.rows import Rows
from .._warn import warn
from ..nn import RBM
from ..nn._rbm import INITIAL_WEIGHT_SD
from ..training import fit
from ..training._settings import default_lr

_USUAL_RATE = 0.1
_SLACK = 0.5  # New rows often fall a little outside the range that a scaler was fitted to.
_CHUNK_ENTRIES = 2**20


def _rbm_of(weight: Any, hidden_bias: Any, visible_bias: Any) -> RBM:
    rbm = RBM(len(visible_bias), len(hidden_bias), device="meta")
    values = {"weight": weight, "hidden_bias": hidden_bias, "visible_bias": visible_bias}
    rbm.load_state_dict({name: torch.tensor(value) for name, value in values.items()}, assign=True)
    return rbm


class BernoulliRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Takes the place of `sklearn.neural_network.BernoulliRBM`, and is trained by `torchstoch.training.fit`.

    Values are clipped to [0, 1], with a warning if they are far outside.

    Args:
        n_components: Hidden units.
        learning_rate: On scikit-learn's scale: 0.1 is the default step of `fit`, and others are in proportion.
            `partial_fit` takes it as the step of plain SGD, as scikit-learn does.
        batch_size: Rows a step. 100 or more is several times faster on large data.
        n_iter: Passes over the data. With 0, `fit` only sets the starting weights.
        verbose: Show a progress bar.

    Attributes:
        components_: The weights. With `intercept_hidden_`, `intercept_visible_` and `h_samples_`, as in scikit-learn.

    Example:
        >>> BernoulliRBM(2, random_state=0).fit_transform(np.eye(5)).shape
        (5, 2)
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = _USUAL_RATE,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> "BernoulliRBM":
        X = self._checked(X, reset=True)
        batch_size = check_count("batch_size", self.batch_size)
        lr = default_lr(batch_size) * check_number("learning_rate", self.learning_rate, above=0) / _USUAL_RATE
        rbm = self._new_rbm()
        epochs = check_count("n_iter", self.n_iter, 0)
        if epochs == 0:
            return self._keep(rbm, torch.zeros(batch_size, rbm.n_hidden), X.dtype)
        generator = self._generator()
        seed = generator.initial_seed()
        progress = bool(self.verbose)
        fit(rbm, X, epochs=epochs, batch_size=batch_size, lr=lr, seed=seed, progress=progress, distributed=False)
        rows = Rows(X, rbm.n_visible)
        return self._keep(rbm, rbm.sample_hidden(rows.take(rows.spread(batch_size)), generator=generator), X.dtype)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def partial_fit(self, X: Any, y: Any = None) -> "BernoulliRBM":
        """One step of persistent contrastive divergence on all of `X`, as in scikit-learn."""
        rate = check_number("learning_rate", self.learning_rate, above=0)
        if not hasattr(self, "components_"):
            X = self._checked(X, reset=True)
            rbm = self._new_rbm()
            self._keep(rbm, torch.zeros(check_count("batch_size", self.batch_size), rbm.n_hidden), X.dtype)
        rbm = self._rbm()
        generator = self._generator()
        data = torch.cat(list(self._chunks(X, rbm)))
        chains = rbm.sample_visible(torch.tensor(self.h_samples_), generator=generator)
        (rbm.free_energy(data).mean() - rbm.free_energy(chains).mean()).backward()
        torch.optim.SGD(rbm.parameters(), rate).step()
        return self._keep(rbm, rbm.sample_hidden(chains, generator=generator), self.components_.dtype)

    def _new_rbm(self) -> RBM:
        """It leaves PyTorch's global generator alone, which the threads of a search would share."""
        hidden = check_count("n_components", self.n_components)
        self.random_state_ = check_random_state(self.random_state)
        weight = self.random_state_.normal(0, INITIAL_WEIGHT_SD, (hidden, self.n_features_in_))
        return _rbm_of(weight, np.zeros(hidden), np.zeros(self.n_features_in_)).float()

    def _keep(self, rbm: RBM, chains: Tensor, dtype: Any) -> "BernoulliRBM":
        values = (
            each.numpy(force=True).astype(dtype) for each in (rbm.weight, rbm.hidden_bias, rbm.visible_bias, chains)
        )
        self.components_, self.intercept_hidden_, self.intercept_visible_, self.h_samples_ = values
        self._n_features_out = rbm.n_hidden
        return self

    def to_torch(self) -> RBM:
        """A copy as an `nn.RBM` in float32, for likelihoods, samples and filling in gaps."""
        return self._rbm().float()

    def _rbm(self) -> RBM:
        check_is_fitted(self)
        return _rbm_of(self.components_, self.intercept_hidden_, self.intercept_visible_)

    @torch.no_grad()
    def transform(self, X: Any) -> Any:
        """The hidden probabilities."""
        rbm = self._rbm()
        return torch.cat([rbm(rows) for rows in self._chunks(X, rbm)]).numpy()

    def gibbs(self, v: Any) -> Any:
        """The visible units after one sweep from each row, as bools."""
        rbm = self._rbm()
        rows = v if np.ndim(v) != 1 else np.reshape(v, (1, -1))
        ends = torch.cat([rbm.gibbs(each, generator=self._generator()) for each in self._chunks(rows, rbm)])
        return ends.bool().numpy().reshape(np.shape(v))

    @torch.no_grad()
    def score_samples(self, X: Any) -> Any:
        """Each row's pseudo-likelihood, over all its units, where scikit-learn estimates it from a random one."""
        rbm = self._rbm()
        scores = []
        weights = rbm.weight.T.contiguous()
        size = max(1, _CHUNK_ENTRIES // rbm.weight.numel())
        for rows in (rows for chunk in self._chunks(X, rbm) for rows in chunk.split(size)):
            against = -torch.addmm(rbm.hidden_bias, rows, weights)[:, None]
            signs = 1 - 2 * rows
            flipped = logsigmoid(against.addcmul(signs[..., None], weights, value=-1)).sum(2)
            scores.append(logsigmoid(flipped - logsigmoid(against).sum(2) - signs * rbm.visible_bias).sum(1))
        return torch.cat(scores).numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`, which lets a search compare settings without labels."""
        return float(self.score_samples(X).mean())

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.random_state_.randint(2**31 - 1)))

    def _checked(self, X: Any, reset: bool) -> Any:
        X = validate_data(self, X, accept_sparse="csr", dtype=(np.float64, np.float32), reset=reset)
        low = X.min()
        high = X.max()
        if low < -_SLACK or high > 1 + _SLACK:
            warn(
                f"X runs from {low:.4g} to {high:.4g}, and was clipped to [0, 1]; "
                "put a MinMaxScaler or a Binarizer first"
            )
        if low >= 0 and high <= 1:
            return X
        return X.maximum(0).minimum(1) if scipy.sparse.issparse(X) else X.clip(0, 1)

    def _chunks(self, X: Any, rbm: RBM) -> Any:
        rows = Rows(self._checked(X, reset=False), rbm.n_visible, "X")
        return (rows.take(picks).to(rbm.weight.dtype) for picks in rows.chunks(len(rows)))
