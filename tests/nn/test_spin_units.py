"""Spins, against a binary model with the same weights."""

import pandas as pd
import pytest
import torch
from enumeration import draw_rows, teacher

import torchstoch
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM
from torchstoch.training import PCD, fit

BITS = draw_rows(teacher(), 400).float()
SPINS = 2 * BITS - 1
QUIET = {"seed": 0, "progress": False}


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("sizes", [[8, 5], [8, 5, 4]])
@pytest.mark.parametrize("has_missing", [False, True])
def test_spins_go_in_and_come_out_where_bits_would(sizes, has_missing, backend, tmp_path):
    mask = torch.rand(BITS.shape) < 0.8 if has_missing else None
    models = []
    for visible, data in (("binary", BITS), ("spin", SPINS)):
        torch.manual_seed(0)
        model = RBM(*sizes, visible=visible) if len(sizes) == 2 else DBN(sizes, visible=visible)
        fit(model, data, mask=mask, epochs=3, backend=backend, **QUIET)
        torchstoch.save(model, tmp_path / "model.pt")
        models.append(torchstoch.load(tmp_path / "model.pt"))
    binary, spin = models
    torch.testing.assert_close(spin.state_dict(), binary.state_dict())
    spin.load_state_dict(binary.state_dict())
    assert log_likelihood(spin, SPINS, seed=0).value == pytest.approx(log_likelihood(binary, BITS, seed=0).value)
    for probabilities in (False, True):
        samples = [each.sample(20, 10, probabilities=probabilities, generator=seeded()) for each in models]
        torch.testing.assert_close(samples[1], 2 * samples[0] - 1)
    known = torch.arange(8) < 5
    of_bits, of_spins = binary.impute(BITS[:9], known, **QUIET), spin.impute(SPINS[:9], known, **QUIET)
    torch.testing.assert_close((of_spins.mean, of_spins.draws), (2 * of_bits.mean - 1, 2 * of_bits.draws - 1))
    torch.testing.assert_close(of_spins.std, 2 * of_bits.std)


def test_means_probabilities_chains_frames_and_classifiers():
    fit(rbm := RBM(8, 4, visible="spin"), pd.DataFrame(SPINS.numpy()), epochs=2, **QUIET)
    hidden = torch.eye(4)
    torch.testing.assert_close(rbm.visible_mean(hidden), 2 * rbm.visible_probabilities(hidden) - 1)
    assert set(rbm.gibbs(SPINS).unique().tolist()) == set(rbm.sample_visible(hidden).unique().tolist()) == {-1, 1}
    dbn = DBN([8, 4], visible="spin")
    torch.testing.assert_close(dbn.classifier(2)[:-1].eval()(SPINS), dbn.features(SPINS))


def test_bits_and_spins_are_not_taken_for_each_other():
    trainer = PCD(RBM(8, 4, visible="spin"))
    trainer.step(SPINS)
    with pytest.raises(ValueError, match=r"must be -1 or 1.*visible='binary'"):
        trainer.step(BITS)
    with pytest.raises(ValueError, match="visible='spin'"):
        fit(RBM(8, 4), SPINS)
    with pytest.raises(ValueError, match="all the columns or none"):
        RBM(2, 2, visible=["spin", "binary"])
