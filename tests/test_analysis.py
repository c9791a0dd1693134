import itertools

import numpy as np
import pytest
import torch
from enumeration import array, randomised

from torchstoch import alignments, analysis, tables
from torchstoch.likelihood import independent_log_likelihood, log_likelihood
from torchstoch.nn import DBN, RBM

UNITS = {"visible": ["categorical", "binary", "categorical"], "categories": [3, None, 4]}


@pytest.mark.parametrize("build", [lambda: RBM(3, 4, **UNITS), lambda: DBN([3, 4, 3], **UNITS)], ids=["RBM", "DBN"])
def test_substitutions_are_differences_of_likelihoods(build):
    model, row = randomised(build(), scale=0.5), [2, 1, 0]
    found = analysis.substitutions(model, row, seed=0)
    rows = list(itertools.product(range(3), range(2), range(4)))
    scores = dict(zip(rows, log_likelihood(model, np.array(rows), samples=50_000).per_example.tolist(), strict=True))
    expected = [
        [scores.get((*row[:column], code, *row[column + 1 :]), np.nan) - scores[tuple(row)] for code in range(4)]
        for column in range(3)
    ]
    # The DBN's 3,200 draws have terms with an sd of about 1, so 0.1 is five standard errors.
    np.testing.assert_allclose(found, expected, atol=1e-5 if isinstance(model, RBM) else 0.1)


def test_a_sequence_may_be_given_in_its_letters():
    model = randomised(tables.build_model(alignments.schema_of(3, alignments.RNA), 4))
    assert torch.equal(analysis.substitutions(model, "U-C"), analysis.substitutions(model, [4, 0, 2]))
    with pytest.raises(ValueError, match="'N' at site 2"):
        analysis.substitutions(model, "UNC")


def test_weak_couplings_are_the_pair_terms_of_the_free_energy():
    rbm = randomised(RBM(3, 5, visible="categorical", categories=4)).double().requires_grad_(False)
    rbm.weight *= 1e-3
    rows = torch.tensor(list(itertools.product(range(4), repeat=3)))
    table = -array(rbm.free_energy(rows)).reshape(4, 4, 4).mean(1)
    pair_terms = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    raw = analysis.couplings(rbm, rows, corrected=False)
    assert raw[0, 2].item() == pytest.approx(np.linalg.norm(pair_terms), rel=0.01)
    without_first = analysis.couplings(rbm, rows, ignore=0, corrected=False)
    assert without_first[2, 0].item() == pytest.approx(np.linalg.norm(pair_terms[1:, 1:]), rel=0.01)
    assert analysis.couplings(rbm, rows)[0, 1] == pytest.approx(raw[0, 1] - raw[0].sum() * raw[1].sum() / raw.sum())


def test_independent_columns_have_their_frequencies_and_normal_laws():
    model = RBM(2, 1, visible=["categorical", "gaussian"], categories=2)
    scores = independent_log_likelihood(
        model, [[1, 2.0], [0, np.nan]], [[0, 1.0], [1, 4.0]], mask=[[1, 1], [1, 0]], sample_weight=[2, 1]
    )
    np.testing.assert_allclose(scores, [np.log(1.5 / 4) - np.log(2 * np.pi * 2) / 2, np.log(2.5 / 4)], rtol=1e-6)
