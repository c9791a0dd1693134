"""Other ways to draw a table's rows or to fill its gaps, and their judges. Text columns are the categorical ones."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
from pandas import DataFrame
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor


def text_columns(frame: DataFrame) -> list[str]:
    return [name for name in frame if frame[name].dtype.kind == "O"]


def with_categories(*frames: DataFrame) -> DataFrame:
    """Return the frames as one, in the form that boosted trees take."""
    whole = pd.concat(frames, ignore_index=True)
    return whole.astype(dict.fromkeys(text_columns(frames[0]), "category"))


def sequential_trees(frame: DataFrame, count: int, rng: np.random.Generator) -> DataFrame:
    """As in synthpop: each column is drawn from the training values in its leaf of a tree on those before it."""
    picks = {frame.columns[0]: rng.integers(len(frame), size=count)}
    features = {name: pd.get_dummies(frame[[name]]).to_numpy(float) for name in frame}
    for name in frame.columns[1:]:
        real = np.hstack([features[each] for each in picks])
        drawn = np.hstack([features[each][rows] for each, rows in picks.items()])
        kind = DecisionTreeClassifier if name in text_columns(frame) else DecisionTreeRegressor
        tree = kind(min_samples_leaf=5, random_state=0).fit(real, frame[name])
        leaves = tree.apply(real)
        order = leaves.argsort()
        starts, stops = (np.searchsorted(leaves[order], tree.apply(drawn), side) for side in ("left", "right"))
        picks[name] = order[rng.integers(starts, stops)]
    return DataFrame({name: frame[name].to_numpy()[rows] for name, rows in picks.items()})


def gaussian_copula(frame: DataFrame, count: int, rng: np.random.Generator) -> DataFrame:
    """Each column keeps its own values, and their normal scores keep their correlations."""
    scores = stats.norm.ppf(frame.rank() / (len(frame) + 1))
    levels = stats.norm.cdf(rng.multivariate_normal(np.zeros(frame.shape[1]), np.corrcoef(scores.T), count))
    ranks = (levels * len(frame)).astype(int).clip(max=len(frame) - 1)
    return DataFrame({name: np.sort(frame[name].to_numpy())[each] for name, each in zip(frame, ranks.T, strict=True)})


def tvae(frame: DataFrame, count: int, rng: np.random.Generator) -> DataFrame:
    """SDV's variational autoencoder, with its defaults. As SDV does, its numbers are rounded and kept in range."""
    from ctgan import TVAE

    model = TVAE()
    model.set_random_state(int(rng.integers(2**31)))
    few_valued = [name for name in frame if name in text_columns(frame) or frame[name].nunique() <= 20]
    model.fit(frame.astype(dict.fromkeys(text_columns(frame), object)), few_valued)
    samples = model.sample(count)
    for name in frame.columns.difference(few_valued):
        decimals = next((each for each in range(7) if frame[name].round(each).equals(frame[name])), 15)
        samples[name] = samples[name].round(decimals).clip(frame[name].min(), frame[name].max())
    return samples


SAMPLERS = {"Sequential trees": sequential_trees, "Gaussian copula": gaussian_copula}
if find_spec("ctgan"):
    SAMPLERS["TVAE"] = tvae


def boosted_imputation(frame: DataFrame) -> DataFrame:
    """Each column's gaps are predicted by boosted trees on the other columns, gaps and all."""
    table = with_categories(frame)
    filled = frame.copy()
    for name in frame:
        is_gap = frame[name].isna()
        others = table.drop(columns=name)
        if name in text_columns(frame):  # Its own stopping rule needs two rows of each label, and keeps it stable.
            is_usable = ~is_gap & (frame[name].map(frame[name].value_counts()) > 1)
            model = HistGradientBoostingClassifier(early_stopping=True, l2_regularization=1, random_state=0)
        else:
            is_usable = ~is_gap
            model = HistGradientBoostingRegressor(early_stopping=True, random_state=0)
        filled.loc[is_gap, name] = model.fit(others[is_usable], frame[name][is_usable]).predict(others[is_gap])
    return filled


def detection_auc(samples: DataFrame, unseen: DataFrame) -> float:
    """Return how well boosted trees tell samples from real rows, in three folds. 0.5 is the best for the samples."""
    is_sample = np.arange(len(unseen) + len(samples)) >= len(unseen)
    judge = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    scores = cross_val_predict(judge, with_categories(unseen, samples), is_sample, cv=folds, method="predict_proba")
    return roc_auc_score(is_sample, scores[:, 1])


def usefulness_auc(rows: DataFrame, unseen: DataFrame, target: str) -> float:
    """Return the AUC on real rows of boosted trees that learn a binary `target` from `rows`."""
    table = with_categories(rows, unseen).drop(columns=target)
    model = HistGradientBoostingClassifier(random_state=0).fit(table[: len(rows)], rows[target])
    return roc_auc_score(unseen[target], model.predict_proba(table[len(rows) :])[:, 1])


def copies(rows: DataFrame, training: DataFrame) -> int:
    return len(rows.merge(training.drop_duplicates().astype(rows.dtypes, errors="ignore")))
