"""Belief nets and optimizers on each device there is, and on fake CUDA tensors where there is no GPU.

A fake tensor has a device and a shape but no values, so mixing devices or reading a value raises an error.
"""

import enumeration
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, randomised
from optimizers import ALL, new_model, outcome, reference, train
from torch._subclasses import FakeTensorMode

import torchstoch
from torchstoch import cli, optim
from torchstoch._data.rows import Rows
from torchstoch._kernels.belief_nets import select_backend
from torchstoch._units import Weights
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM, ContrastiveDivergence, SigmoidBeliefNet
from torchstoch.training import fit
from torchstoch.training._trainer import Trainer

needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this PyTorch has no CUDA support")


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse, torch.Tensor.bool])
def test_a_net_is_trained_scored_sampled_and_moved(device, form, tmp_path):
    data = enumeration.draw_rows(randomised(RBM(6, 3), scale=2), 5000)
    dbn = DBN([6, 6, 4], device=device)
    fit(dbn, form(data), epochs=5, validation=data.to(device), checkpoint=tmp_path / "run.pt", progress=False)
    on_cpu = torchstoch.load(tmp_path / "run.pt")
    truth = torch.from_numpy(enumeration.marginal(on_cpu)[enumeration.codes(data[:200])]).log().mean()
    estimate = log_likelihood(dbn, form(data[:200]), method="ais", steps=100, seed=0)
    assert abs(estimate.value - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 0.1
    torchstoch.save(on_cpu, tmp_path / "model.pt")
    moved = torchstoch.load(tmp_path / "model.pt", device=device)
    samples = moved.sample(5000, 200, generator=torch.Generator(device).manual_seed(0))
    assert samples.device == moved(data).device == device
    assert enumeration.p_value(samples, enumeration.marginal(on_cpu)) > LEAST_P_VALUE


@pytest.mark.parametrize("name", sorted(set(ALL) - {"SGLD"}))
def test_optimizers_give_the_same_result_and_their_state_moves(name, device):
    model = new_model()
    train(model, on_cpu := ALL[name](model.parameters()), range(3))
    optimizer = ALL[name](model.to(device).parameters())
    optimizer.load_state_dict(on_cpu.state_dict())
    train(model, optimizer, range(3, 9))
    torch.testing.assert_close(outcome(model, optimizer), reference(name, 9), check_device=False)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_state_of_sgld_moves_and_its_noise_has_the_right_size(temperature, device):
    """Each kind of device has its own random numbers, so only their law can be compared."""
    weight = torch.zeros(10_000, requires_grad=True)
    options = {"lr": 0.5, "size": 4, "temperature": temperature, "seed": 0}
    weight.grad = torch.ones_like(weight)
    on_cpu = optim.SGLD([weight], **options)
    on_cpu.step()
    moved = weight.detach().to(device, copy=True).requires_grad_()
    optimizer = optim.SGLD([moved], **options)
    optimizer.load_state_dict(on_cpu.state_dict())
    moved.grad = torch.ones_like(moved)
    optimizer.step()
    variance = 2 * (2 * 0.5 * temperature / 4)  # Noise that was repeated would have twice this.
    assert abs(moved.mean().item() + 1) <= MOST_STANDARD_ERRORS * (variance / len(moved)) ** 0.5
    assert abs(moved.var().item() - variance) <= MOST_STANDARD_ERRORS * variance * (2 / len(moved)) ** 0.5


@needs_cuda_build
def test_no_step_of_training_or_sampling_leaves_the_gpu_or_reads_from_it():
    with FakeTensorMode():
        rbm, data = RBM(6, 4, device="cuda").requires_grad_(False), torch.rand(20, 6, device="cuda")
        engine = select_backend("auto", rbm.weight)
        machine = engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias)
        visible = engine.draw(data, torch.arange(5))
        hidden = machine.up.sample(visible)
        directed = engine.layer_learner(Weights(rbm.weight, rbm.hidden_bias))
        learner = engine.machine_learner(Weights(rbm.weight, rbm.hidden_bias, rbm.visible_bias))
        results = [
            *learner.gradient(learner.contrast(visible, learner.advance(hidden, 2))).weights,
            *machine.anneal(
                visible, torch.linspace(0, 1, 3), rbm.visible_bias[None], torch.zeros(len(visible), dtype=torch.long)
            ),
            directed.gradient(directed.contrast(visible, hidden)).weights.weight,
            rbm.gibbs(data, 2),
            rbm.sample(3, 4),
            rbm.sample_visible(rbm.sample_hidden(data)),
            ContrastiveDivergence(rbm, persistent=True)(data),
            DBN([6, 5, 4], device="cuda").sample(3, 4),
            DBN([6, 5, 4], visible="gaussian", device="cuda").sample(3, 4),
            SigmoidBeliefNet([6, 5, 4], device="cuda").sample(3),
            *(inference := engine.inference(rbm.weight.T, rbm.visible_bias)).moments(hidden, visible),
            *inference.resample(hidden, rbm.hidden_bias[None], visible, visible, 0.5),
        ]
        with pytest.raises(RuntimeError):  # The check can fail.
            float(results[0].sum())
    assert {result.device.type for result in results} == {"cuda"}


@needs_cuda_build
@pytest.mark.parametrize("name", sorted(set(ALL) - {"SGLD", "SVRG"}))  # They need a real generator.
def test_no_optimizer_step_reads_from_the_gpu(name):
    with FakeTensorMode():
        weight = torch.zeros(3, device="cuda")
        weight.grad = torch.ones_like(weight)
        optimizer = ALL[name]([weight]) if "Adam" not in name else optim.PolyakAveraging(torch.optim.SGD([weight]))
        for index in range(4):
            getattr(optimizer, "select", int)(index)
            optimizer.step()
    assert all(value.is_cuda for value in optimizer.state[weight].values() if torch.is_tensor(value))


def test_sparse_rows_are_taken_in_a_fixed_shape(device):
    table = (torch.rand(30, 7) * (torch.rand(30, 7) < 0.3)).index_fill(0, torch.tensor([0, 29]), 0)
    rows, picks = Rows(table.to_sparse(), 7), torch.tensor([29, 3, 3, 0, 11])
    rows.move_to(device)
    assert torch.equal(rows.take(picks), table[picks].to(device))
    rows.keep_shard(1, 4)
    assert torch.equal(rows.take(torch.arange(len(rows))), table[1::4].to(device))


def test_running_out_of_memory_names_a_setting_and_the_checkpoint_stands(tmp_path, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    data, path = torch.rand(50, 6), tmp_path / "run.pt"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "end_block", run_out)
        patch.setattr("torchstoch.likelihood._partition.Annealer", run_out)
        with pytest.raises(SystemExit, match="error: the GPU ran out of memory; lower batch_size or chains"):
            cli.run(lambda: fit(RBM(6, 4), data, epochs=2, checkpoint=path, progress=False))
        with pytest.raises(torch.OutOfMemoryError, match="lower chains"):
            log_partition(RBM(6, 4), method="ais")
    assert len(fit(RBM(6, 4), data, epochs=2, checkpoint=path, progress=False)) == 2
