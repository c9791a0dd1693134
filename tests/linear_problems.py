"""Awkward tables and streams, and their optima by solvers that share nothing with ours. The benchmarks use them too."""

import clarabel
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
from scipy.special import log_softmax, softmax
from sklearn import datasets

from torchstoch import linear

BUNDLED = ["iris", "wine", "breast_cancer", "digits", "diabetes"]
GENERATED = [
    "scales from 1e-6 to 1e9",
    "heavy tails",
    "skewed weights",
    "years and timestamps",
    "powers of a year",
    "dummies and copies",
    "rare large values",
    "wider than long",
    "all at once",
]
DEFAULT_L2 = {linear.svm: 1e-4, linear.logistic: 1e-4, linear.least_squares: 0.0}


def bundled_table(name):
    """Return the rows, real targets, labels and weights of one of scikit-learn's tables, unscaled."""
    options = {"scaled": False} if name == "diabetes" else {}
    table, targets = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    labels = targets > np.median(targets) if name == "diabetes" else targets
    return table, targets.astype(float), labels * 1, None


def generated_table(name, seed):
    """As `bundled_table`. The columns are correlated, and an odd seed gives three classes."""
    rng = np.random.default_rng(seed)
    rows, columns = (60, 150) if name == "wider than long" else (1000, 12)
    table = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    weights = None
    if name in ("heavy tails", "all at once"):
        table[:, ::2] = rng.standard_cauchy(table[:, ::2].shape)
        table[:, 1] = rng.lognormal(0, 3, rows)
    if name == "rare large values":
        table[:, :6] *= 10.0 ** rng.integers(1, 5, 6) * (rng.random((rows, 6)) < 0.01)
    if name == "dummies and copies":
        table[:, :5] = np.eye(5)[rng.integers(5, size=rows)]
        table[:, 5] = 3 * table[:, 6]
        table[:, 7] = 42
    if name == "powers of a year":
        table[:, :3] = np.polynomial.legendre.legvander(rng.uniform(-1, 1, rows), 3)[:, 1:]
    scores = np.arcsinh(table) @ rng.normal(size=(columns, 3)) + 10 ** rng.uniform(-1, 0.5) * rng.normal(size=(rows, 3))
    scores -= scores.mean(0)
    if name == "powers of a year":
        table[:, :3] = (2000 + 25 * table[:, :1]) ** [1, 2, 3]
    if name in ("scales from 1e-6 to 1e9", "all at once"):
        table *= rng.permutation(np.logspace(-6, 9, columns))
    if name in ("years and timestamps", "all at once"):
        table[:, 3] = 2000 + np.round(8 * table[:, 3] / table[:, 3].std())
        table[:, 5] = 1.7e9 + 1e4 * table[:, 5] / table[:, 5].std()
    if name in ("skewed weights", "all at once"):
        weights = rng.lognormal(0, 4, rows)
    return table, scores[:, 0], scores.argmax(1) if seed % 2 else (scores[:, 0] > 0) * 1, weights


def rare_value_stream(seed, rows=20_000):
    """Return the batches of a stream whose last column is 0 at first and then rarely large, and its whole table."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(rows, rng.integers(3, 12)))
    size = 10 ** rng.uniform(1, 5)
    is_large = (np.arange(rows) >= rng.integers(500, 5000)) & (rng.random(rows) < 10 ** rng.uniform(-2.7, -1.3))
    table[:, -1] = size * is_large * rng.lognormal(0, 0.5, rows)
    truth = rng.normal(size=table.shape[1])
    truth[-1] *= 5 / size
    values = table @ truth + 10 ** rng.uniform(-1, 0) * rng.normal(size=rows)
    return table, values, int(rng.choice([32, 100, 1000]))


def batches_of(table, targets, size):
    return ((table[at : at + size], targets[at : at + size]) for at in range(0, len(targets), size))


def objective(fit, table, targets, weights, l2, weight, bias):
    """Return the objective of the model with this `weight`, of shape (outputs, columns), and `bias`."""
    scores = table @ np.asarray(weight, float).T + bias
    if fit is linear.least_squares:
        losses = np.square(scores - targets.reshape(len(scores), -1)).sum(1) / 2
    elif fit is linear.svm:
        losses = np.maximum(0, 1 - _signs(targets) * scores).sum(1)
    elif scores.shape[1] == 1:
        losses = np.logaddexp(0, -_signs(targets) * scores)[:, 0]
    else:
        losses = -log_softmax(scores, 1)[np.arange(len(scores)), targets]
    return np.average(losses, weights=weights) + l2 / 2 * np.square(weight, dtype=float).sum()


def objective_of(solution, fit, table, targets, weights=None, l2=None):
    model = solution.model
    bias = 0 if model.bias is None else model.bias.numpy(force=True)
    l2 = DEFAULT_L2[fit] if l2 is None else l2
    return objective(fit, table, targets, weights, l2, model.weight.numpy(force=True), bias)


def optimum(fit, table, targets, weights=None, l2=None):
    """Return the least objective, by LAPACK, by SciPy's trust regions or by Clarabel's interior points."""
    l2 = DEFAULT_L2[fit] if l2 is None else l2
    shares = np.full(len(table), 1 / len(table)) if weights is None else weights / weights.sum()
    center = np.median(table, 0)
    spread = np.sqrt(shares @ np.square(table - center) + l2)
    spread[spread == 0] = 1
    features = np.column_stack([(table - center) / spread, np.ones(len(table))])
    penalties = np.append(l2 / spread**2, 0)
    solve = {linear.least_squares: _ridge, linear.logistic: _logistic, linear.svm: _svm}[fit]
    scaled = solve(features, targets, shares, penalties)
    return objective(fit, table - center, targets, weights, l2, scaled[:, :-1] / spread, scaled[:, -1])


def _signs(labels):
    classes = np.unique(labels)
    return 2.0 * (labels[:, None] == (classes if len(classes) > 2 else classes[1:])) - 1


def _ridge(features, targets, shares, penalties):
    stacked = np.vstack([np.sqrt(shares)[:, None] * features, np.diag(np.sqrt(penalties))])
    padded = np.append(np.sqrt(shares) * targets, 0 * penalties)
    return np.linalg.lstsq(stacked, padded, rcond=1e-13)[0][None]


def _logistic(features, labels, shares, penalties):
    classes = labels.max() + 1
    free = slice(1, None) if classes == 2 else slice(None)  # With two classes, the first has a score of 0.

    def scores(point):
        own = features @ point.reshape(-1, features.shape[1]).T
        return np.column_stack([0 * own, own]) if classes == 2 else own

    def value_and_gradient(point):
        logs = log_softmax(scores(point), 1)
        slopes = shares[:, None] * (np.exp(logs) - np.eye(classes)[labels])[:, free]
        shrinkage = np.resize(penalties, len(point)) * point
        value = point @ shrinkage / 2 - shares @ logs[np.arange(len(labels)), labels]
        return value, (slopes.T @ features).ravel() + shrinkage

    def hessian(point):
        chances = softmax(scores(point), 1)[:, free]
        own = scipy.linalg.block_diag(*[features.T * (shares * each) @ features for each in chances.T])
        joint = (chances[:, :, None] * features[:, None]).reshape(len(features), -1)
        return own - joint.T * shares @ joint + np.diag(np.resize(penalties, len(point)))

    start = np.zeros(features.shape[1] * (1 if classes == 2 else classes))
    options = {"gtol": 1e-12, "initial_trust_radius": 10, "max_trust_radius": 1e9, "maxiter": 200}
    found = scipy.optimize.minimize(
        value_and_gradient, start, jac=True, hess=hessian, method="trust-exact", options=options
    )
    return found.x.reshape(-1, features.shape[1])


def _svm(features, labels, shares, penalties):
    """The variables are the coefficients, and then a slack for each row."""
    rows, width = features.shape
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    quadratic = scipy.sparse.diags(np.append(penalties, np.zeros(rows)) * rows, format="csc")
    costs = np.append(np.zeros(width), shares * rows)
    slacks = -scipy.sparse.identity(rows)
    solutions = []
    for signs in _signs(labels).T:
        margins = scipy.sparse.csc_array(-signs[:, None] * features)
        constraints = scipy.sparse.bmat([[margins, slacks], [None, slacks]], format="csc")
        limits = np.append(-np.ones(rows), np.zeros(rows))
        cones = [clarabel.NonnegativeConeT(2 * rows)]
        solutions.append(
            clarabel.DefaultSolver(quadratic, costs, constraints, limits, cones, settings).solve().x[:width]
        )
    return np.array(solutions)
