"""Whole fits against scikit-learn's optima, and every form of input."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from linear_problems import optimum
from linear_workers import fit_uneven_shards, sorted_problem, stop_on_one_rank
from processes import on_two_processes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC

from torchstoch import linear
from torchstoch.linear._problems import design as _design
from torchstoch.linear._solvers.scaled import ScaledSgd

SMOOTH_METHODS = ["saga", "svrg", "allreduce"]


def assert_model(solution, peer, atol=1e-4):
    np.testing.assert_allclose(solution.model.weight.numpy(force=True), np.atleast_2d(peer.coef_), atol=atol)
    ours = solution.model.bias.numpy(force=True)
    shift = (ours - peer.intercept_).mean() if len(getattr(peer, "classes_", [])) > 2 else 0  # A softmax ignores it.
    np.testing.assert_allclose(ours - shift, peer.intercept_, atol=atol)


def weights_of(solution):
    return torch.cat([each.detach().flatten() for each in solution.model.parameters()])


@pytest.mark.parametrize("method", SMOOTH_METHODS)
def test_smooth_losses_reach_the_optimum(data, form, method):
    (table, targets), weights = data, np.linspace(0.5, 3, 90)
    options = {"l2": 0.05, "method": method, "tol": 1e-12, "sample_weight": weights, "seed": 0}
    strength = 0.05 * weights.sum()
    peer = Ridge(strength).fit(table, targets["real"], weights)
    assert_model(linear.least_squares(form(table), targets["real"], **options), peer)
    peer = LogisticRegression(C=1 / strength, tol=1e-12).fit(table, targets["three"], weights)
    assert_model(linear.logistic(form(table), targets["three"], **options), peer)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_an_svm_nears_the_optimum_in_any_units(data, unit):
    table, labels = data[0] * unit, np.array(["no", "yes"])[data[1]["two"]]
    peer = SVC(C=1 / (0.05 * 90), kernel="linear", tol=1e-8).fit(data[0], labels)
    optimum = np.maximum(0, 1 - (2 * data[1]["two"] - 1) * peer.decision_function(data[0])).mean()
    optimum += 0.025 * np.square(peer.coef_).sum()
    solution = linear.svm(table, labels, l2=0.05 * unit**2, epochs=200, seed=0)
    assert optimum - 1e-6 < solution.objective < 1.01 * optimum
    assert (solution.predict(table) == peer.predict(data[0])).mean() > 0.95


@pytest.mark.slow
def test_two_processes_with_uneven_shards_reach_the_optimum_of_one(tmp_path):
    table, labels, weights = sorted_problem()
    peers = [LogisticRegression(C=1 / (0.01 * weights.sum()), tol=1e-12), Ridge(0.01 * weights.sum())]
    for first, second, peer in zip(*on_two_processes(fit_uneven_shards, tmp_path), peers, strict=True):
        assert torch.equal(weights_of(first), weights_of(second))
        assert_model(first, peer.fit(table, labels, weights), atol=1e-5)


@pytest.mark.slow
def test_the_callback_of_one_process_stops_both(tmp_path):
    assert list(on_two_processes(stop_on_one_rank, tmp_path)) == [2, 2]


@pytest.mark.parametrize("method", ["sgd", "saga", "svrg"])
def test_going_on_equals_one_longer_run(data, form, method):
    def fit(**options):
        return linear.logistic(form(data[0]), data[1]["three"], method=method, **{"l2": 0.01} | options)

    start, before = pickle.loads(pickle.dumps(fit(epochs=2, seed=3))), torch.get_rng_state()
    for _ in range(2):
        longer = fit(epochs=3, resume=start)
        assert torch.equal(weights_of(longer), weights_of(fit(epochs=5, seed=3)))
    assert [record["epoch"] for record in longer.history] == [1, 2, 3, 4, 5]
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ValueError, match=r"its l2 is 0\.01, not 0\.5"):
        fit(resume=start, l2=0.5)


def test_every_form_of_a_table_gives_one_model(data, tmp_path, monkeypatch):
    monkeypatch.setattr(_design, "_CONVERTED_ENTRIES", 100)
    table, labels = (4 * data[0]).round().astype(np.float32), data[1]["two"]
    np.save(tmp_path / "table.npy", table)
    forms = [
        np.load(tmp_path / "table.npy", mmap_mode="r"),
        np.asfortranarray(table),
        table.astype(np.int8),
        table.tolist(),
        torch.tensor(table, requires_grad=True).bfloat16(),
        torch.tensor(table).to_sparse_csr(),
        scipy.sparse.coo_matrix(table.astype(np.int16)),
    ]
    expected = weights_of(linear.logistic(table, labels, epochs=3, seed=0))
    for each in forms:
        solution = linear.logistic(each, torch.tensor(labels)[:, None].bool(), epochs=3, seed=0)
        torch.testing.assert_close(weights_of(solution).float(), expected)
        assert solution.predict(each).dtype == (torch.bool if torch.is_tensor(each) else bool)


def test_a_file_larger_than_memory_is_read_in_shuffled_runs(tmp_path, monkeypatch):
    for name, value in {"device_memory": lambda _: 1, "_RUN_BYTES": 80, "_RUNS_MIXED": 5}.items():
        monkeypatch.setattr(_design, name, value)
    order = _design.Design(np.memmap(tmp_path / "big", np.float32, "w+", shape=(1003, 2))).shuffle(0)
    assert sorted(order) == list(range(1003))
    assert len(set(order[:50] // 10)) <= 6 < np.ptp(order[:50] // 10)


@pytest.fixture
def long_table():
    """Long enough for shards and runs, and a multiple of neither."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(12_003, 5))
    return table, table @ np.arange(5) + 3 * rng.normal(size=len(table)) > 0


@pytest.mark.parametrize("group", [1, 10, 12_003])
def test_neighbouring_rows_are_visited_together_unless_they_are_alike(long_table, group, monkeypatch):
    """The rows are sorted by their labels, and then shuffled in groups."""
    table, labels = long_table
    rows = labels.argsort(kind="stable")[_design._shuffled_runs(np.random.default_rng(1), len(table), group)]
    orders = []
    visit = ScaledSgd._visit
    monkeypatch.setattr(ScaledSgd, "_visit", lambda *arguments: orders.append(arguments[-1]) or visit(*arguments))
    solution = linear.logistic(table[rows], labels[rows], method="sgd", epochs=2, seed=0)
    assert sorted(orders[-1]) == list(range(len(table)))
    assert (np.diff(orders[-1]) == 1).mean() == pytest.approx(31 / 32 if group == 1 else 0, abs=0.01)
    assert solution.objective < 1.01 * optimum(linear.logistic, table, labels * 1)


def test_shards_and_runs_depend_on_neither_threads_nor_resuming(long_table, set_threads):
    set_threads(1)
    whole = linear.svm(*long_table, method="sgd", epochs=2, seed=0)
    set_threads(2)
    start = linear.svm(*long_table, method="sgd", epochs=1, seed=0)
    assert weights_of(linear.svm(*long_table, method="sgd", epochs=1, resume=start)).equal(weights_of(whole))


def test_float32_data_is_not_copied():
    table = np.random.default_rng(0).random((20_000, 300), np.float32)
    for each in (table, sparse := scipy.sparse.csr_array(table)):
        held = _design.Design(each).table
        assert (held.values() if each is sparse else held).data_ptr() == (
            sparse.data if each is sparse else table
        ).ctypes.data
        linear.svm(each, table[:, 0] > 0.5, epochs=1)
        tracemalloc.start()
        linear.svm(each, table[:, 0] > 0.5, epochs=1)
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 10
        tracemalloc.stop()


def test_results_do_not_depend_on_threads(data, set_threads):
    results = []
    for threads in (1, 2):
        set_threads(threads)
        fits = [linear.logistic(data[0], data[1]["three"], seed=0, l2=0.1), linear.low_rank(data[0], rank=2, seed=0)]
        fits += [linear.low_rank(data[0], rank=2, l2=0.02, seed=0)]
        fits += [linear.svm(np.tile(data[0], (20, 1)), np.tile(data[1]["three"], 20), seed=0, l2=0.1)]
        fits += [
            linear.least_squares(np.tile(data[0], (20, 1)), np.tile(data[1]["real"], (20, 1)), method="sgd", seed=0)
        ]
        results.append([weights_of(each) for each in fits])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_endless_stream():
    def stream():
        for seed in itertools.count():
            table = np.random.default_rng(seed).normal(size=(50, 4))
            yield table[:, :3], table[:, 0] - 2 * table[:, 1] + 5 + table[:, 3]

    whole, batches = linear.least_squares(itertools.islice(stream(), 400), seed=0), stream()
    np.testing.assert_allclose(weights_of(whole), [1, -2, 0, 5], atol=5 * 1.5 / 20_000**0.5)
    assert whole.objective == pytest.approx(0.5, abs=0.15)
    start = linear.least_squares(itertools.islice(batches, 150), seed=0)
    assert torch.equal(
        weights_of(linear.least_squares(itertools.islice(batches, 250), resume=start)), weights_of(whole)
    )
    assert len(linear.least_squares(stream(), tol=0.02).history) < 200
    assert len(linear.least_squares(stream(), callback=lambda solution: len(solution.history) == 4).history) == 4


def test_a_stream_whose_first_batch_lacks_a_class(data):
    batches = [(data[0][at : at + 1], data[1]["two"][at : at + 1]) for at in range(90)]
    with pytest.raises(ValueError, match=r"single class .* pass classes="):
        linear.svm(iter(batches))
    assert linear.svm(iter(batches), classes=[1, 0]).classes.tolist() == [0, 1]


@pytest.mark.parametrize("method", ["sgd", *SMOOTH_METHODS])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_value_among_many_rows_is_found(form, method, bad):
    table = np.random.default_rng(0).normal(size=(20_000, 2))
    table[12_345, 1] = bad
    with pytest.raises(ValueError, match="X has NaN or infinite values, first in row 12345"):
        (linear.svm if method == "sgd" else linear.logistic)(form(table), table[:, 0] > 0, method=method, seed=0)


@pytest.mark.parametrize(("scale", "shift", "message"), [(1e3, 0, "very different sizes"), (1, 25, "mean dwarfs")])
def test_sgd_in_the_units_of_unscaled_features_gets_a_warning(data, scale, shift, message):
    data[0][:, 2] = data[0][:, 2] * scale + shift
    with pytest.warns(UserWarning, match=f"{message}.*scale the columns"):
        linear.svm(data[0], data[1]["two"], method=linear.SGD(batch_size=4), epochs=1)


def test_divergence_and_an_unmet_tolerance_are_reported(data):
    with pytest.raises(FloatingPointError, match=r"diverged.*lower lr=5"):
        linear.least_squares(data[0], data[1]["real"], method=linear.SGD(5, power=0))
    with pytest.warns(UserWarning, match="stopped short of tol=1e-12 after 3 epochs"):
        linear.logistic(data[0], data[1]["two"], tol=1e-12, epochs=3)


TABLE, LABELS = np.eye(4), [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear.svm(TABLE, LABELS[:3]), r"y has shape \(3,\), but X has 4 rows"),
        (lambda: linear.svm(TABLE, [1] * 4), "single class"),
        (lambda: linear.svm(TABLE), "y is missing"),
        (lambda: linear.svm(TABLE, [0, 1, np.nan, 1]), "y has NaN"),
        (lambda: linear.least_squares(TABLE, [0, 1, np.inf, 1]), "y has NaN or infinite"),
        (lambda: linear.svm(TABLE[0], LABELS), "one example a row"),
        (lambda: linear.svm(TABLE, LABELS, l2=-1), "l2 .* got -1"),
        (lambda: linear.svm(TABLE, LABELS, epochs=0), "epochs .* got 0"),
        (lambda: linear.svm(TABLE, LABELS, method="saga"), "needs a smooth loss"),
        (lambda: linear.svm(TABLE, LABELS, method="newton"), "method must be one of"),
        (lambda: linear.svm(TABLE, LABELS, sample_weight=[1, -1, 1, 1]), "sample_weight must be"),
        (lambda: linear.svm(scipy.sparse.csr_array(([1.0], [9], [0, 1, 1, 1, 1]), (4, 4)), LABELS), "corrupt sparse"),
        (lambda: linear.svm(TABLE, LABELS).predict(TABLE[:, :3]), "X has 3 columns"),
        (lambda: linear.SGD(lr=0), "lr .* got 0"),
        (lambda: linear.low_rank(([0, 1], [0], [1.0, 2.0])), "of one length"),
        (lambda: linear.low_rank(([0, -1], [0, 0], [1.0, 2.0])), "whole numbers from 0"),
        (lambda: linear.low_rank(([0, 10**12], [0, 0], [1.0, 2.0])), "number rows and columns from 0"),
        (lambda: linear.low_rank(([0, 5], [0, 0], [1.0, 2.0]), shape=(3, 3)), "shape .* at least 6, got 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
