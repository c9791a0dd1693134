"""Data in every form that users have gives the model that a clean tensor gives."""

import numpy as np
import pytest
import scipy.sparse
import torch
from enumeration import randomised
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchstoch._data.rows import Rows
from torchstoch.nn import RBM
from torchstoch.training import fit

pytestmark = pytest.mark.filterwarnings("error", "ignore:Sparse CS. tensor support")


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def labelled(rows):
    return TensorDataset(rows.view(-1, 1, 6, 6), torch.arange(len(rows)))


def read_only(rows):
    array = rows.numpy().copy()
    array.flags.writeable = False
    return array


FORMS = {
    "numpy": lambda rows: rows.numpy(),
    "read-only": read_only,
    "big-endian": lambda rows: rows.numpy().astype(">f4"),
    "fortran": lambda rows: np.asfortranarray(rows.numpy()),
    "reversed view": lambda rows: rows.flip(0).numpy()[::-1],
    "float64": lambda rows: rows.double(),
    "images": lambda rows: rows.view(-1, 1, 6, 6),
    "strided": lambda rows: rows.repeat_interleave(2, 1)[:, ::2],
    "lists": lambda rows: rows.tolist(),
    "list of tensors": list,
    "list of pairs": lambda rows: [(row, 3) for row in rows],
    "requires grad": lambda rows: rows.clone().requires_grad_(),
    "torch coo": lambda rows: rows.to_sparse(),
    "torch csr": lambda rows: rows.to_sparse_csr(),
    "torch csc": lambda rows: rows.to_sparse_csc(),
    "scipy csr": lambda rows: scipy.sparse.csr_matrix(rows.numpy()),
    "scipy coo": lambda rows: scipy.sparse.coo_array(rows.numpy()),
    "dataset": labelled,
    "iterable dataset": Streamed,
    "loader": lambda rows: DataLoader(labelled(rows), batch_size=8),
    "shuffling loader": lambda rows: DataLoader(labelled(rows), batch_size=8, shuffle=True, drop_last=True),
    "streaming loader": lambda rows: DataLoader(Streamed(rows), batch_size=8),
    "loader of ready batches": lambda rows: DataLoader(Streamed(rows.split(8)), batch_size=None),
}
BINARY_FORMS = {
    "bool": lambda rows: rows.bool(),
    "uint8": lambda rows: rows.byte(),
    "uint16": lambda rows: rows.numpy().astype(np.uint16),
    "int64": lambda rows: rows.long().numpy(),
    "half": lambda rows: rows.half(),
    "sparse bool": lambda rows: scipy.sparse.csr_array(rows.bool().numpy()),
}


def trained_weights(data, backend="auto"):
    rbm = randomised(RBM(36, 5), scale=0.1)
    rbm.visible_bias.data.zero_()
    rbm.hidden_bias.data.zero_()
    fit(rbm, data, epochs=2, batch_size=16, seed=0, progress=False, backend=backend)
    return rbm.weight


@pytest.mark.parametrize("form", [*FORMS, *BINARY_FORMS])
def test_the_model_is_that_of_a_clean_tensor(form, backend):
    rows = torch.rand(53, 36) * (torch.rand(53, 36) < 0.3)
    rows[5] = 0
    rows = rows.ceil() if form in BINARY_FORMS else rows
    clean = rows.clone()
    weights = trained_weights((FORMS | BINARY_FORMS)[form](rows), backend)
    assert torch.equal(rows, clean)
    assert torch.equal(weights, trained_weights(clean, backend))


def test_sparse_data_is_never_made_dense():
    rows, units = 10_000_000, 36
    table = scipy.sparse.csr_array(([1.0], ([3], [7])), shape=(rows, 100_000))
    assert Rows(table, 100_000).take(torch.tensor([2, 3])).nonzero().tolist() == [[1, 7]]
    assert trained_weights(scipy.sparse.csr_array((20, units))).isfinite().all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (255 * torch.eye(36), "data must lie in .* from 0 to 255; divide 8-bit pixels by 255"),
        (np.eye(36, dtype=np.uint8) * 255, "from 0 to 255"),
        (scipy.sparse.csr_array(3 * np.eye(36)), r"to 3; .* \(x > 0\)"),
        (2 * torch.eye(36) - 0.5, "from -0.5 to 1.5; undo any standardisation"),
        (2 * torch.eye(36) - 1, "from -1 to 1; .* visible='spin'"),
        (torch.eye(36).log() * 0, "data contains NaN"),
        (torch.ones(0, 36), "data has no rows"),
        (torch.ones(36), r"shape \(36,\) .* one example a row"),
        (torch.ones(36, 5), r"shape \(36, 5\) but the model has 36 visible units"),
        (torch.ones(3, 36, dtype=torch.complex64), "real numbers"),
        ((torch.ones(5, 36), torch.ones(5)), "leave out any labels"),
        ("digits.npy", "this str is neither"),
        (Streamed([torch.ones(36), torch.ones(35)]), "differ in shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_gets_one_line_with_the_cause(data, message):
    with pytest.raises(ValueError, match=message) as error:
        trained_weights(data)
    assert "\n" not in str(error.value)


def test_a_random_subset_is_read_in_order():
    data = torch.rand(40, 6)
    loader = DataLoader(data, 8, sampler=torch.utils.data.SubsetRandomSampler(range(30)), drop_last=True)
    assert torch.equal(Rows(loader, 6).table, data[:30])


def test_hidden_values_and_a_batch_of_the_wrong_width_are_refused():
    with pytest.raises(ValueError, match="masked array"):
        fit(RBM(6, 4), np.ma.masked_less(np.eye(6), 1))
    with pytest.raises(ValueError, match=r"shape \(2, 3\) but the layer has 6 units"):
        RBM(6, 4)(torch.ones(2, 3))
