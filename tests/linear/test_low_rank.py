import pytest
import scipy.sparse
import torch

from torchstoch import linear
from torchstoch.linear import _low_rank


@pytest.fixture
def matrix():
    """A matrix of rank 2 with biases, and a noisy third of it."""
    truth = torch.randn(150, 2) @ torch.randn(2, 120) + torch.randn(150, 1) + torch.randn(120) + 3
    return truth, (truth + 0.1 * torch.randn(150, 120)).where(torch.rand(150, 120) < 1 / 3, torch.nan)


def completed(solution):
    return solution.model(torch.arange(150)[:, None], torch.arange(120)).detach().cpu()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("unit", [1, 1000])
def test_the_gaps_are_filled_to_within_the_noise(matrix, batched, unit, device, monkeypatch):
    if batched:
        monkeypatch.setattr(_low_rank, "_compiled", _low_rank._in_batches)
    solution = linear.low_rank(unit * matrix[1].to(device), rank=2, l2=0.002, epochs=40, seed=0)
    assert (completed(solution) / unit - matrix[0])[matrix[1].isnan()].square().mean().sqrt() < 0.1


def test_each_form_and_going_on_give_one_model(matrix):
    table = matrix[1].round().index_fill(0, torch.tensor(149), torch.nan)  # With stored zeros and an empty row.
    rows, columns = (~table.isnan()).nonzero(as_tuple=True)
    expected = linear.low_rank(table, rank=3, epochs=4, seed=0)
    stored = scipy.sparse.coo_array((table[rows, columns], (rows, columns)), table.shape)
    start = linear.low_rank(
        (rows.int(), columns.numpy(), table[rows, columns]), shape=(150, 120), rank=3, epochs=1, seed=0
    )
    assert torch.equal(completed(linear.low_rank(stored, rank=3, epochs=3, resume=start)), completed(expected))
    assert not expected.model.row_factors[149].any()
    assert expected.objective < start.objective


@pytest.mark.parametrize("batched", [False, True])
def test_the_objective_is_the_documented_one(matrix, batched, monkeypatch):
    if batched:
        monkeypatch.setattr(_low_rank, "_compiled", _low_rank._in_batches)
    rows, columns = (~matrix[1].isnan()).nonzero(as_tuple=True)
    values = matrix[1][rows, columns].double()
    values = (values - values.mean()) / values.std(correction=0)
    model = (solution := linear.low_rank((rows, columns, values), rank=19, l2=0.1, epochs=3, seed=0)).model
    used = [model.row_factors[rows], model.column_factors[columns], model.row_bias[rows], model.column_bias[columns]]
    total = (model(rows, columns) - values).square().sum() + 0.1 * sum(each.square().sum() for each in used)
    assert solution.objective == pytest.approx(total.item() / (2 * len(values)), rel=1e-10)


def test_divergence_names_the_step(matrix):
    with pytest.raises(FloatingPointError, match="lower lr=5"):
        linear.low_rank(matrix[1], lr=5)
