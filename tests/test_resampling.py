import pytest
import torch

from torchstoch._resampling import effective_sample_size, systematic


def test_each_index_comes_as_often_as_its_weight_asks_on_average_and_to_within_one():
    weights = torch.tensor([0, 3.0, 0.2, 0, 1.3, 0], dtype=torch.float64)
    offsets = (torch.arange(1000.0)[:, None] + 0.5) / 1000
    counts = torch.nn.functional.one_hot(systematic(weights.expand(1000, -1), 7, offsets), 6).sum(1).double()
    expected = 7 * weights / weights.sum()
    assert ((counts - expected).abs() < 1).all()
    torch.testing.assert_close(counts.mean(0), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("offset", [0, 1 - 2**-24])
def test_an_index_of_no_weight_never_comes(offset):
    assert set(systematic(torch.tensor([0, 0.1, 0, 0.7, 0]), 4096, offset).tolist()) == {1, 3}


def test_the_effective_sample_size_is_that_of_the_formula_at_any_scale():
    log_weights = torch.tensor([1.0, 2, 0, 5], dtype=torch.float64).log() + 1e4
    assert effective_sample_size(log_weights) == pytest.approx(8**2 / 30)
