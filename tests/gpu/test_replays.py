"""Graphs on the simulated device: what they compute, and what each step costs the host."""

import gc

import pytest
import torch

from torchstoch._gpu_check import timing
from torchstoch._kernels.belief_nets.replay import LONGEST, capturing_after
from torchstoch.likelihood import log_partition
from torchstoch.nn import DBN, RBM
from torchstoch.training import PCD, fit

QUIET = {"seed": 0, "progress": False}
EARLY = {4: 1, 1: 1}


@pytest.fixture(params=["graphs", "triton"])
def path(request, gpu):
    """The name of a fast path. Triton's kernels are counted and not run."""
    if request.param == "graphs":
        yield "graphs"
        return
    pytest.importorskip("triton")
    gpu.is_dry = True
    with gpu.with_triton():
        yield "triton"


def cost(gpu, work):
    """The launches and waits of `work`, once it has been compiled and captured."""
    with capturing_after({LONGEST: 1, 1: 1}):
        for _ in range(3):
            gpu.reset_counts()
            work()
    assert gpu.captured == 0
    return gpu.launches, gpu.waits


def test_a_block_of_steps_is_one_graph_and_never_waits(gpu, path):
    launches, waits = cost(gpu, timing.training_block(path, gpu.device, timing.Size(6, 4, 5)))
    assert (gpu.replays, waits) == (1, 0)
    assert launches <= 5


@pytest.mark.slow
def test_a_plain_step_keeps_to_its_budget(gpu):
    launches, waits = cost(gpu, timing.training_block("torch", gpu.device, timing.Size(6, 4, 5)))
    assert 80 * LONGEST < launches <= (60 + 6 + 8 * 10) * LONGEST  # The step, its damping, and ten sweeps.
    assert waits == 0


def test_a_step_of_ones_own_loop_is_one_graph(gpu, path):
    trainer = PCD(RBM(6, 4, device="cuda"), gibbs_steps=10, backend=path)
    batch = torch.rand(5, 6, device="cuda")
    launches, waits = cost(gpu, lambda: trainer.step(batch))
    assert (gpu.replays, waits) == (1, 1)  # The wait is for the check of the batch's values.
    assert launches <= 12


def test_sweeps_cost_the_host_one_launch_for_each_block(gpu, path):
    rbm = RBM(6, 4, device="cuda")
    engine = rbm._backend(path)
    machine = engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
    starts = engine.draw(torch.rand(5, 6))
    launches, waits = cost(gpu, lambda: machine.gibbs(starts, 3 * LONGEST))
    assert (launches, waits) == (3 + 2, 0)
    path_from = (torch.linspace(0, 1, 3 * LONGEST + 1), rbm.visible_bias[None], torch.zeros(5, dtype=torch.long))
    launches, waits = cost(gpu, lambda: machine.anneal(starts, *path_from))
    assert (gpu.replays, waits) == (3, 0)
    assert launches <= 30


@pytest.mark.parametrize("where", ["simulated", pytest.param("card", marks=pytest.mark.cuda)])
def test_a_machines_graphs_outlive_those_of_another(where, request):
    if where == "simulated":
        request.getfixturevalue("gpu")
    rbm = RBM(784, 200, device="cuda")
    engine = rbm._backend("graphs")
    starts = engine.draw(torch.rand(16, 784))
    machines = [engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias) for _ in range(2)]
    with capturing_after({1: 1}):
        for index in range(2):
            engine.reseed(0)
            expected = machines[index].gibbs(starts, 3)
        del machines[0]
        gc.collect()
        torch.cuda.empty_cache()
        engine.reseed(0)
        assert torch.equal(machines[0].gibbs(starts, 3), expected)


def test_gibbs_can_be_captured_in_a_graph_of_ones_own(gpu, path):
    rbm = RBM(6, 4, device="cuda")
    engine = rbm._backend(path)
    machine = engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
    starts = engine.draw(torch.rand(5, 6))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        engine.reseed_from(None)
        machine.gibbs(starts, 2)
    assert gpu.captured > 4


def test_rows_on_the_device_may_pick_from_a_table_on_the_host(gpu, path):
    engine = RBM(6, 4, device="cuda")._backend(path)
    assert len(engine.draw(torch.eye(6), torch.arange(2, device="cuda"))) == 2


def clustered(rows):
    return (torch.rand(rows, 12) < 0.02 + 0.96 * (torch.arange(rows) % 2)[:, None]).float()


CASES = {
    "jumps at every step": lambda: (RBM(12, 4), {}),
    "labels": lambda: (DBN([12, 5, 4], classes=2), {"labels": torch.arange(60) % 2}),
    "gaps": lambda: (RBM(12, 4), {"mask": torch.rand(60, 12) < 0.9}),
    "mixed": lambda: (RBM(12, 4, visible=["categorical", "binary", "gaussian"] * 4, categories=2), {}),
    "float64": lambda: (RBM(12, 4).double(), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:log Z", "ignore:the model puts most")
def test_replays_give_exactly_what_plain_launches_give(gpu, case):
    def run(lengths):
        torch.manual_seed(0)
        model, settings = CASES[case]()
        gpu.reset_counts()
        with capturing_after(lengths):
            fit(
                model.cuda(),
                clustered(60),
                epochs=1,
                batch_size=5,
                gibbs_steps=1,
                backend="graphs",
                **settings,
                **QUIET,
            )
            assert bool(gpu.replays) == bool(lengths)
            log_z = log_partition(model, method="ais", steps=9, chains=8, backend="graphs", **QUIET).value
        return model.state_dict(), log_z

    torch.testing.assert_close(run(EARLY), run({}), rtol=0, atol=0)


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
@pytest.mark.filterwarnings("ignore:the samples may not")
def test_replayed_jumps_give_the_same_samples(gpu, visible):
    def run(lengths):
        torch.manual_seed(0)
        rbm = RBM(12, 4, visible=visible, device="cuda")
        gpu.reset_counts()
        with capturing_after(lengths):
            return rbm.sample(20, 15, backend="graphs", progress=False)

    replayed = run({1: 1})
    assert any(function == "jump" for _, function in gpu.places["captured"])
    assert torch.equal(replayed, run({}))


@pytest.mark.slow
def test_a_run_that_is_resumed_ends_as_an_unbroken_one(gpu, tmp_path):
    def run(**settings):
        torch.manual_seed(0)
        rbm = RBM(12, 4, device="cuda")
        with capturing_after(EARLY):
            fit(rbm, clustered(60), epochs=2, batch_size=10, gibbs_steps=1, backend="graphs", **settings, **QUIET)
        return rbm.state_dict()

    def interrupt(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run.pt", callback=interrupt)
    torch.testing.assert_close(run(checkpoint=tmp_path / "run.pt"), run(), rtol=0, atol=0)
