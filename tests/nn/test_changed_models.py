"""Models that their users have changed are honoured or refused, and never crash or train wrongly in silence."""

import copy

import enumeration
import numpy as np
import pytest
import scipy.sparse
import torch
from enumeration import randomised
from torch.nn.utils import parametrizations, prune

import torchstoch
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM, ContrastiveDivergence
from torchstoch.optim import PolyakAveraging
from torchstoch.training import PCD, fit

DATA = enumeration.draw_rows(enumeration.teacher(), 1000)
QUIET = {"seed": 0, "progress": False}
USES = {
    "sample": lambda model: model.sample(2, 2),
    "fit": lambda model: fit(model, DATA, epochs=1, **QUIET),
    "PCD": lambda model: PCD(model).step(DATA),
    "log_likelihood": lambda model: log_likelihood(model, DATA, method="ais", steps=2),
    "impute": lambda model: model.impute(DATA, DATA > 0, steps=2),
}
REPARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "prune": lambda rbm: prune.random_unstructured(rbm, "weight", 0.3),
}


@pytest.mark.parametrize("use", USES)
def test_weights_of_the_wrong_shape_are_refused(use):
    rbm, dbn = RBM(8, 40), DBN([8, 6, 4])
    rbm.weight.data = torch.randn(8, 40)
    dbn.top = RBM(60, 4)
    for model in (rbm, dbn):
        with pytest.raises(ValueError, match=r"weight has shape \(\d+, \d+\), but"):
            USES[use](model)


def test_each_way_into_a_kernel_checks_shapes(engine):
    weight, rows, columns = torch.zeros(3, 70), torch.zeros(3), torch.zeros(70)
    for call in (
        lambda: engine.layer(weight, columns),
        lambda: engine.machine(weight, rows, rows),
        lambda: engine.inference(weight, columns),
    ):
        with pytest.raises(ValueError, match="does not fit biases"):
            call()
    with pytest.raises((ValueError, RuntimeError)):
        engine.machine(weight, rows, columns).gibbs(engine.draw(torch.ones(5, 3)), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
def test_computed_weights_are_refused_by_fit_and_trained_by_the_loss(name):
    REPARAMETRIZATIONS[name](rbm := RBM(8, 8))
    for use in ("fit", "PCD"):
        with pytest.raises(ValueError, match="train it with ContrastiveDivergence"):
            USES[use](rbm)
    loss = ContrastiveDivergence(rbm, 5, persistent=True)
    optimizer = PolyakAveraging(torch.optim.Adam(rbm.parameters(), 0.03), eta=8)
    for _ in range(600):
        optimizer.zero_grad()
        loss(DATA).backward()
        optimizer.step()
    optimizer.eval()  # At a constant step the iterate wanders by a tenth of a nat.
    fit(plain := RBM(8, 8), DATA, epochs=300, **QUIET)
    assert log_likelihood(rbm, DATA).value > log_likelihood(plain, DATA).value - 0.05


def test_a_pruned_model_is_scored_at_the_weights_that_it_was_given():
    source = prune.random_unstructured(randomised(RBM(8, 4)), "weight", 0.3)
    loaded = prune.identity(RBM(8, 4), "weight")
    loaded.load_state_dict(source.state_dict())
    assert log_likelihood(loaded, DATA).value == log_likelihood(source, DATA).value


def test_the_compiled_loss_has_autograds_value_and_first_and_second_derivatives():
    rbm = parametrizations.weight_norm(randomised(RBM(8, 40)))
    loss, parameters = ContrastiveDivergence(rbm, persistent=True, chains=77), list(rbm.parameters())

    def derivatives(value):
        kept = torch.autograd.grad(value, parameters, retain_graph=True)
        first = torch.autograd.grad(value, parameters, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), parameters, materialize_grads=True)
        return value, kept, first, second

    compiled = loss(DATA)
    assert "CompiledLoss" in compiled.grad_fn.name()
    expected = rbm.free_energy(DATA).mean() - rbm.free_energy(loss.chain_states).mean()
    torch.testing.assert_close(derivatives(compiled), derivatives(expected), atol=1e-4, rtol=1e-4)


def test_a_model_with_units_sliced_away_is_saved_whole(tmp_path):
    rbm, path = randomised(RBM(8, 6)), tmp_path / "rbm.pt"
    torchstoch.save(rbm, path)
    rbm.weight.data = rbm.weight.data[:4]
    with pytest.raises(ValueError, match="weight has shape"):
        torchstoch.save(rbm, path)
    assert torchstoch.load(path).sizes == (8, 6)
    rbm.hidden_bias.data = rbm.hidden_bias.data[:4]
    torchstoch.save(rbm, path)
    torch.testing.assert_close(torchstoch.load(path).state_dict(), rbm.state_dict())


def test_how_far_a_net_is_trained_is_recorded_and_not_guessed(tmp_path):
    dbn = DBN([8, 6, 4])
    for _ in range(2):
        dbn.recognition[0].weight.data[0, 0] += 1e-6
        assert fit(dbn, DATA, epochs=1, joint_epochs=0, **QUIET)[0]["stage"] == "layer 1"
    fit(dbn, DATA, epochs=0, joint_epochs=1, **QUIET)
    torchstoch.save(dbn, tmp_path / "dbn.pt")
    torch.save(dbn.state_dict(), tmp_path / "state.pt")
    from_state, from_bare_tensors = DBN([8, 6, 4]), DBN([8, 6, 4])
    from_state.load_state_dict(torch.load(tmp_path / "state.pt"))
    from_bare_tensors.load_state_dict(dict(dbn.state_dict()))  # As the first release wrote them, with no record.
    for model in (copy.deepcopy(dbn), torchstoch.load(tmp_path / "dbn.pt"), from_state, from_bare_tensors):
        with pytest.raises(ValueError, match="would undo this net's joint training"):
            fit(model, DATA, epochs=1)


def test_a_gaussian_center_that_was_set_is_kept():
    rbm, data = RBM(3, 4, visible="gaussian"), 100 + torch.randn(500, 3)
    rbm.gaussian.center.fill_(99)
    fit(rbm, data, epochs=20, **QUIET)
    assert rbm.gaussian.center.tolist() == [99] * 3
    assert log_likelihood(rbm, data).value > -3 * 1.5


@pytest.mark.slow
def test_one_huge_weight_does_not_coarsen_the_others():
    def trained(backend, seed):
        torch.manual_seed(seed)
        rbm = RBM(9, 8)
        rbm.weight.data[0, 8] = -10_000
        fit(rbm, data, epochs=200, weight_decay=0, seed=seed, backend=backend, progress=False)
        return log_likelihood(rbm, data).value

    data = torch.nn.functional.pad(DATA, (0, 1))
    compiled, plain = (np.array([trained(backend, seed) for seed in range(4)]) for backend in ("numba", "torch"))
    stderr = np.sqrt((compiled.var(ddof=1) + plain.var(ddof=1)) / 4)
    assert abs(compiled.mean() - plain.mean()) < enumeration.MOST_STANDARD_ERRORS * stderr < 0.1


@pytest.mark.parametrize("use", [*USES, "save"])
def test_a_subclass_with_another_law_is_refused(use, tmp_path):
    class Tempered(RBM):
        def free_energy(self, visible):
            return super().free_energy(visible) / 2

    class Logged(RBM):
        def free_energy(self, visible):
            return super().free_energy(visible)

    call = USES.get(use, lambda model: torchstoch.save(model, tmp_path / "rbm.pt"))
    call(Logged(8, 4))
    with pytest.raises(ValueError, match="Tempered overrides free_energy"):
        call(Tempered(8, 4))


def corrupt(matrix, part, index, value):
    getattr(matrix, part)[index] = value
    return matrix


@pytest.mark.parametrize(
    "data",
    [
        lambda: corrupt(scipy.sparse.csr_array(np.eye(8)), "indptr", 3, 10**6),
        lambda: corrupt(scipy.sparse.csc_array(np.eye(8)), "indptr", 3, -5),
        lambda: corrupt(scipy.sparse.csr_array(np.eye(8)), "indices", 3, 8),
        lambda: corrupt(scipy.sparse.coo_array(np.eye(8)), "row", 3, 8),
        lambda: torch.sparse_coo_tensor([[9], [0]], [1.0], (8, 8), check_invariants=False),
        lambda: torch.sparse_csr_tensor([0, 5, 1], [0], [1.0], (2, 8), check_invariants=False),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_corrupt_sparse_data_is_refused(data):
    with pytest.raises(ValueError, match="data is a corrupt"):
        fit(RBM(8, 4), data(), epochs=1, **QUIET)
