import dataclasses

import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised

import torchstoch
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import SigmoidBeliefNet
from torchstoch.training import fit
from torchstoch.training._sbn.run import GibbsSettings

pytestmark = pytest.mark.filterwarnings("ignore:the weights are still drifting")


def test_samples_and_likelihoods_match_enumeration(device):
    net = randomised(SigmoidBeliefNet([6, 4, 3]), scale=1.5).to(device)
    assert enumeration.p_value(net.sample(20_000), enumeration.marginal(net)) > LEAST_P_VALUE
    exact = log_likelihood(net, enumeration.states(6))
    np.testing.assert_allclose(array(exact.per_example), np.log(enumeration.marginal(net)), rtol=1e-9)
    assert (exact.stderr, log_partition(net).value) == (0, 0)


@pytest.mark.parametrize(("steps", "chains"), [(2, 4000), (60, 100)])
def test_annealing_over_hidden_units_is_unbiased_on_any_path(backend, steps, chains):
    net = randomised(SigmoidBeliefNet([9, 5, 4]), scale=1.5)
    rows = enumeration.draw_rows(net, 40)
    estimate = log_likelihood(net, rows, method="ais", steps=steps, chains=chains, seed=0, backend=backend)
    truth = np.log(enumeration.marginal(net)[enumeration.codes(rows)]).mean()
    assert abs(estimate.value - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1
    assert estimate.bound < truth


def test_features_are_posterior_means():
    net = randomised(SigmoidBeliefNet([5, 3]))
    prior = np.exp(enumeration.states(3) @ array(net.top_bias))
    posterior = prior * np.exp(enumeration.log_conditional(net.generative[0])[:, -1])
    features = array(net.features(torch.ones(2000, 5), steps=20, seed=0))
    error = features.mean(0) - posterior @ enumeration.states(3) / posterior.sum()
    assert (np.abs(error) < MOST_STANDARD_ERRORS * features.std(0) / 2000**0.5).all()


def planted(units):
    """Three causes with ten effects each, and any other units with no weights."""
    net = SigmoidBeliefNet([30, units]).requires_grad_(False)
    net.generative[0].weight.copy_(4 * torch.eye(3, units).repeat(10, 1))
    net.generative[0].bias.fill_(-2)
    net.top_bias.fill_(-1)
    return net


@pytest.mark.slow
def test_a_planted_net_is_learned(device):
    data, test, net = planted(3).sample(3000), planted(3).sample(2000), SigmoidBeliefNet([30, 6, 3], device=device)
    history = fit(net, data, epochs=80, seed=0, progress=False)
    assert list(dict.fromkeys(record["stage"] for record in history)) == ["layer 1", "layer 2", "joint"]
    assert log_likelihood(net, test).value > log_likelihood(planted(3), test).value - 0.1  # Of a gain of 9 nats.


@pytest.mark.slow
def test_error_bars_cover_the_truth_and_spare_units_are_not_counted():
    net, truth = planted(6), planted(6).generative[0].weight
    history = fit(net, planted(3).sample(3000), joint_epochs=300, seed=0, progress=False)
    assert net.units_in_use() == [3] == [history[-1]["units_in_use"]]
    errors = (net.generative[0].weight - truth) / net.generative[0].weight_sd
    assert 0.5 < errors[truth > 0].square().mean().sqrt() < 2


def test_a_chain_that_still_drifts_is_reported():
    with pytest.warns(UserWarning, match="still drifting after 20 joint sweeps.*joint_epochs=80"):
        history = fit(SigmoidBeliefNet([30, 6]), planted(3).sample(3000), epochs=20, seed=0, progress=False)
    assert history[-1]["rhat"] > 1.02


@pytest.mark.slow
def test_a_chain_that_has_settled_stops_unreported_and_stays_within_its_error_bars(recwarn):
    net, data = SigmoidBeliefNet([30, 3]), planted(3).sample(1000)
    assert fit(net, data, seed=0, progress=False)[-1]["epoch"] == 400
    assert not [each for each in recwarn if "drifting" in str(each.message)]
    weight, sd = net.generative[0].weight.detach().clone(), net.generative[0].weight_sd.clone()
    fit(net, data, joint_epochs=200, seed=1, progress=False)
    assert ((net.generative[0].weight - weight) / sd).square().mean().sqrt() < 0.5


def test_a_run_that_drifts_goes_on_and_resumes_exactly(tmp_path, monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        history = fit(net := SigmoidBeliefNet([30, 2]), data, seed=0, progress=False, **options)
        return net.state_dict(), history[-1]["epoch"], history[-1].get("rhat")

    def stop(record):
        if record["epoch"] in (30, 56) and record["stage"] == "joint":
            raise StopIteration

    choose = GibbsSettings.choose
    short = {"epochs": 2, "joint_epochs": 30, "most_joint_epochs": 60}
    monkeypatch.setattr(GibbsSettings, "choose", lambda *given: dataclasses.replace(choose(*given), **short))
    data, path = planted(3).sample(3000), tmp_path / "run.pt"
    assert [run(checkpoint=path, callback=stop)[1] for _ in range(2)] == [30, 56]
    torch.testing.assert_close(run(checkpoint=path), run(), rtol=0, atol=0)


@pytest.mark.parametrize("stop", [2, 6, 9, 15])
def test_resuming_is_exact_and_the_checkpoint_is_a_model(backend, stop, tmp_path, monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        net = SigmoidBeliefNet([7, 4, 3])
        fit(net, data, epochs=5, joint_epochs=6, seed=1, progress=False, backend=backend, **options)
        return net.state_dict()

    def interrupt(record):
        if len(seen := interrupt.__dict__.setdefault("seen", [])) + 1 == stop:
            raise KeyboardInterrupt
        seen.append(record)

    monkeypatch.setattr("torchstoch._storage.pace.Pace.is_due", lambda _: True)
    data, path = torch.rand(50, 7), tmp_path / "run.pt"
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=path, callback=interrupt)
    torch.testing.assert_close(run(checkpoint=path), run(), rtol=0, atol=0)
    torch.testing.assert_close(torchstoch.load(path).state_dict(), run(), rtol=0, atol=0)


def test_results_do_not_depend_on_the_thread_count(set_threads):
    data, results = torch.rand(2500, 70), []
    for threads in (1, 2):
        set_threads(threads)
        torch.manual_seed(0)
        fit(net := SigmoidBeliefNet([70, 9]), data, epochs=2, seed=0, progress=False)
        results.append(net.state_dict())
    torch.testing.assert_close(*results)


def test_a_trained_net_goes_on_jointly_and_misplaced_arguments_are_refused():
    net, data = SigmoidBeliefNet([5, 3]), torch.rand(20, 5)
    fit(net, data, epochs=2, progress=False)
    assert {record["stage"] for record in fit(net, data, joint_epochs=2, progress=False)} == {"joint"}
    for options, message in [({"epochs": 1}, "would undo"), ({"lr": 0.1}, "lr does not apply")]:
        with pytest.raises(ValueError, match=message):
            fit(net, data, **options)
    with pytest.raises(ValueError, match="GB; use fewer hidden units"):
        fit(SigmoidBeliefNet([20, 200_000]), torch.rand(2, 20))
