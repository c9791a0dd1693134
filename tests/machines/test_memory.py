"""Work that is too large is done in pieces, or refused at once with its size."""

import itertools
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchstoch import _checks
from torchstoch._data.rows import as_table
from torchstoch.nn import DBN, RBM, SigmoidBeliefNet
from torchstoch.training import fit


class PeakMemory(TorchDispatchMode):
    """The most bytes that new dense tensors held at one time."""

    def __init__(self):
        super().__init__()
        self.live = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.fixture
def set_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(_checks, "_host_memory", lambda: size)


@pytest.mark.skipif(sys.platform == "win32", reason="control groups are Linux's")
@pytest.mark.parametrize("text", ["max\n", "123456789\n"])
def test_a_containers_limit_is_the_memory(tmp_path, monkeypatch, text):
    monkeypatch.setattr(_checks, "_MEMORY_LIMITS", [limit := tmp_path / "memory.max"])
    whole = _checks._host_memory.__wrapped__()
    limit.write_text(text)
    assert _checks._host_memory.__wrapped__() == (whole if text == "max\n" else 123_456_789)


@pytest.mark.parametrize("build", [lambda: RBM(784, 20), lambda: DBN([784, 9, 9]), lambda: SigmoidBeliefNet([784, 9])])
def test_too_many_samples_are_refused(set_memory, build):
    set_memory(16e9)
    with pytest.raises(ValueError, match=r"count=100,000,000 would take 947\.2 GB, and cpu has 16\.0 GB; draw fewer"):
        build().sample(10**8)


class Endless(IterableDataset):
    def __init__(self, columns):
        self.columns = columns

    def __iter__(self):
        return itertools.repeat(torch.zeros(self.columns))


class Nominal(Endless):
    def __len__(self):
        return 100


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 10)], ids=["bare", "loader"])
@pytest.mark.parametrize("kind", [Endless, Nominal])
@pytest.mark.parametrize("columns", [2, 50_000])
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
def test_an_endless_stream_is_refused(set_memory, wrap, kind, columns):
    set_memory(2e8)
    with pytest.raises(ValueError, match=r"has not ended after [\d,]+ examples and 0\.\d GB"):
        fit(RBM(columns, 2), wrap(kind(columns)))


def test_a_long_stream_gets_a_warning_and_is_still_read(monkeypatch):
    class Finite(Endless):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 150)

    monkeypatch.setattr("torchstoch._data.rows._LONG_STREAM", 100)
    with pytest.warns(UserWarning, match="has not ended after 100 items"):
        assert len(fit(RBM(2, 2), Finite(2), epochs=1, progress=False)) == 1


def test_a_dataset_too_large_to_hold_is_refused_at_its_first_example(set_memory):
    set_memory(16e9)
    with pytest.raises(ValueError, match=r"reading data whole would take 707\.2 GB"):
        fit(RBM(784, 2), TensorDataset(torch.zeros(784).expand(10**8, -1)))


def test_a_loaders_way_of_starting_workers_is_kept(monkeypatch):
    methods = []

    def start(loader):
        methods.append(loader.multiprocessing_context.get_start_method())
        return iter([torch.eye(4)])

    monkeypatch.setattr(DataLoader, "__iter__", start)
    as_table(DataLoader(torch.eye(4), 2, shuffle=True, num_workers=1, multiprocessing_context="spawn"), "data")
    assert methods == ["spawn"]


@pytest.mark.slow
def test_a_million_rows_are_imputed_in_pieces():
    rbm = RBM(4, 16)
    known = torch.tensor([True, True, True, False])
    with PeakMemory() as memory:
        result = rbm.impute(torch.ones(10**6, 4), known, chains=4, steps=2, progress=False)
    assert memory.peak < 4 * 10**6 * 16 * 4  # The hidden states of all the chains, alone.
    odds = rbm.free_energy(known.float()) - rbm.free_energy(torch.ones(4))
    assert (result.mean[:, 3] - odds.sigmoid()).abs().max() < 0.05


def test_an_imputation_with_no_room_for_its_results_is_refused(set_memory):
    set_memory(16e9)
    with pytest.raises(ValueError, match=r"\(1000000, 784\) with chains=8 would take 37\.6 GB"):
        RBM(784, 2).impute(torch.zeros(784).expand(10**6, -1), torch.ones(784))


def sparse_bits(rows, columns, kind):
    places = np.random.default_rng(0).choice(rows * columns, 5 * rows, replace=False)
    matrix = scipy.sparse.csr_array((np.ones(len(places), np.float32), divmod(places, columns)), (rows, columns))
    return matrix, matrix if kind == "scipy" else as_table(matrix, "data")


@pytest.mark.parametrize("kind", ["scipy", "torch"])
@pytest.mark.parametrize("rows", [10, 1500])
@pytest.mark.parametrize("method", ["forward", "free_energy", "hidden_probabilities", "features"])
def test_sparse_rows_give_the_values_and_gradients_of_dense_ones(kind, rows, method):
    model = DBN([3000, 4, 3]) if method == "features" else RBM(3000, 4)
    matrix, data = sparse_bits(rows, 3000, kind)
    results = []
    for each in (data, matrix.toarray()):
        values = getattr(model, method)(each)
        gradients = torch.autograd.grad(values.square().mean(), model.parameters(), materialize_grads=True)
        results.append([values, *gradients])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("size", "kind"), [(8000, "scipy"), pytest.param(50_000, "torch", marks=pytest.mark.slow)])
def test_a_large_sparse_matrix_is_never_dense(size, kind):
    rbm = RBM(size, 2)
    matrix, data = sparse_bits(size, size, kind)
    with PeakMemory() as memory:
        features = rbm(data)
    assert memory.peak < 5e7
    assert features.requires_grad
    torch.testing.assert_close(features.detach(), torch.tensor(matrix @ rbm.weight.detach().numpy().T).sigmoid())


def test_chains_from_too_many_sparse_rows_are_refused(set_memory):
    set_memory(8e9)
    with pytest.raises(ValueError, match=r"made dense, would take 10\.0 GB"):
        RBM(50_000, 2).gibbs(sparse_bits(50_000, 50_000, "scipy")[1])
