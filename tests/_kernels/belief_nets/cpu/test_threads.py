"""The kernels beside threads, forks and other processes."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from enumeration import randomised
from torch.utils.data import DataLoader

from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM
from torchstoch.training import PCD, fit


def seeded_chains(rbm):
    return rbm.gibbs(torch.zeros(301, rbm.n_visible), 5, generator=torch.Generator().manual_seed(1))


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def test_results_do_not_depend_on_the_thread_count(set_threads):
    data, results = torch.rand(500, 100), []
    for threads in (1, 2, 5):
        set_threads(threads)
        torch.manual_seed(0)
        dbn = DBN([100, 70, 40])
        fit(dbn, data, epochs=2, seed=0, progress=False)
        estimate = log_likelihood(dbn, data.round(), steps=50, samples=4, seed=0)
        results.append([*dbn.parameters(), seeded_chains(dbn.top), estimate.per_example])
    for other in results[1:]:
        torch.testing.assert_close(other[:-1], results[0][:-1], rtol=0, atol=0)
        torch.testing.assert_close(other[-1], results[0][-1], rtol=1e-12, atol=0)


@pytest.mark.slow
def test_threads_that_share_out_the_weights_draw_as_those_that_share_out_the_chains(set_threads):
    start, data, results = randomised(RBM(700, 420), scale=0.1), torch.rand(200, 700), []
    for threads in (1, 2, 5, 40):
        set_threads(threads)
        trainer = PCD(rbm := copy.deepcopy(start), gibbs_steps=2, chains=70, seed=0)
        for batch in data.split(100):
            trainer.step(batch)
        results.append([*rbm.parameters(), rbm.gibbs(data[:70].round(), 2, generator=torch.Generator().manual_seed(1))])
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers_can_sample_after_the_parent_has():
    rbm = randomised(RBM(40, 20))
    expected = seeded_chains(rbm)
    loader = DataLoader(
        range(3),
        collate_fn=lambda _: seeded_chains(rbm),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    for chains in loader:
        assert torch.equal(chains, expected)
        assert torch.equal(seeded_chains(rbm), expected)


def test_python_threads_can_sample_at_once():
    rbm = randomised(RBM(40, 20))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(seeded_chains, [rbm] * 16))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.slow
def test_a_new_process_follows_pytorchs_threads_and_compiles_nothing(set_threads):
    set_threads(2)
    seeded_chains(RBM(4, 4))
    code = """
import numba, torch
from torchstoch.nn import RBM
torch.set_num_threads(2)
RBM(4, 4).gibbs(torch.zeros(9, 4))
print("threads", numba.get_num_threads(), torch.get_num_threads())
"""
    output = run_python(code, NUMBA_NUM_THREADS="6", NUMBA_DEBUG_CACHE="1")
    assert "threads 2 2" in output
    assert "data loaded" in output
    assert "data saved" not in output
