import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised

from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM, SigmoidBeliefNet
from torchstoch.training import fit

MODELS = {
    "RBM": lambda: RBM(6, 4),
    "lone DBN": lambda: DBN([6, 4]),
    "DBN": lambda: DBN([6, 4, 3, 3]),
    "labelled DBN": lambda: DBN([6, 4, 3], classes=2),
    "SigmoidBeliefNet": lambda: SigmoidBeliefNet([6, 4, 3]),
}
ROW = torch.tensor([1.0, 0.0, 1.0, torch.nan, torch.nan, torch.nan])


def conditional(model):
    weights = enumeration.marginal(model).reshape(8, 8)[0b101]
    return weights / weights.sum()


@pytest.mark.parametrize("name", MODELS)
def test_completions_follow_the_conditional(name, backend):
    model = randomised(MODELS[name](), scale=1.3)
    result = model.impute(ROW.expand(2, -1), ~ROW.isnan(), chains=5000, steps=80, seed=0, backend=backend)
    truth = conditional(model) @ enumeration.states(3)
    assert (result.draws[..., :3] == ROW[:3]).all()
    assert (result.mean[:, :3] == ROW[:3]).all()
    assert not result.std[:, :3].any()
    assert enumeration.p_value(result.draws.flatten(0, 1)[:, 3:], conditional(model)) > LEAST_P_VALUE
    assert (np.abs(array(result.mean[:, 3:]) - truth) < MOST_STANDARD_ERRORS * array(result.stderr[:, 3:])).all()
    torch.testing.assert_close(result.std**2, result.mean * (1 - result.mean))


def test_gibbs_keeps_masked_units(device):
    rbm = randomised(RBM(6, 4)).to(device)
    ends = rbm.gibbs(ROW.nan_to_num().expand(10_000, -1), 30, mask=~ROW.isnan()).cpu()
    assert (ends[:, :3] == ROW[:3]).all()
    assert enumeration.p_value(ends[:, 3:], conditional(rbm)) > LEAST_P_VALUE


def test_images_keep_their_shape_and_what_the_gaps_hold_is_ignored(device):
    rbm, images, mask = randomised(RBM(6, 4)).to(device), torch.rand(5, 1, 2, 3), torch.rand(5, 1, 2, 3) < 0.5
    first, second = (rbm.impute(each, mask.numpy(), steps=4, seed=0) for each in (images, images.where(mask, 255)))
    assert (first.mean.shape, first.draws.shape, first.mean.device) == (images.shape, (8, *images.shape), device)
    assert torch.equal(first.mean, second.mean)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(2, 2), "mask has shape"),
        (torch.full((6,), 0.5), "mask must be True or 1"),
        (None, "isnan"),
        ([1] * 6, "NaN"),
    ],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        RBM(6, 4).impute(ROW.expand(2, -1), mask)


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: RBM(12, 8), lambda: DBN([12, 8, 6])], ids=["RBM", "DBN"])
def test_training_on_gaps_nearly_matches_whole_rows_and_beats_filling_with_means(build, backend):
    patterns = 0.1 + 0.8 * torch.eye(3).repeat_interleave(4, 1)
    data, test = patterns[torch.randint(3, (24_000,))].bernoulli().split(20_000)
    mask = torch.rand(data.shape) < 0.6

    def score(rows, **options):
        fit(model := build(), rows, epochs=8, lr=0.05, seed=0, progress=False, backend=backend, **options)
        return log_likelihood(model, test, samples=50, seed=0).value

    whole, filled = score(data), score(data.where(mask, data.mean(0)))
    assert whole - score(data.where(mask, torch.nan), mask=mask) < (whole - filled) / 4


def test_few_known_values_give_each_mode_its_share(backend):
    """Gibbs sampling alone never leaves the mode where it starts, as the 78 filled values outvote the two known."""
    rbm = RBM(80, 2).requires_grad_(False)
    rbm.weight.copy_(3 * torch.randn(2, 80).sign())
    rbm.visible_bias.copy_(-rbm.weight.sum(0) / 2)
    hidden = torch.tensor(enumeration.states(2), dtype=torch.float32)
    fields = hidden @ rbm.weight + rbm.visible_bias
    rbm.hidden_bias.copy_(-(rbm.weight @ torch.full((80,), 0.5)) + torch.tensor([0.7, 0.4]))
    row = torch.cat([fields[0, :1] > 0, fields[3, 1:] > 0]).float()
    log_joint = hidden @ rbm.hidden_bias + fields[:, :2] @ row[:2] + torch.nn.functional.softplus(fields[:, 2:]).sum(1)
    truth = log_joint.softmax(0) @ fields[:, 2:].sigmoid()
    result = rbm.impute(row[None], torch.arange(80) < 2, chains=100, seed=0, backend=backend)
    unseen = float(log_joint.softmax(0)[log_joint.softmax(0) < 1e-3].sum())  # Too rare to show in the spread.
    assert ((result.mean[0, 2:] - truth).abs() < MOST_STANDARD_ERRORS * result.stderr[0, 2:] + unseen).all()
    assert result.stderr.max() < 0.03
