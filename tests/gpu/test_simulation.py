"""The simulated device refuses what a GPU refuses, or the tests on it would prove nothing."""

import io

import pytest
import torch
from simulated_device import SimulatedDevice


def on_gpu():
    return torch.ones(3, device="cuda")


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on_gpu() + torch.ones(3), "same device"),
        (lambda: torch.ones(()).add_(on_gpu().sum()), "same device"),
        (lambda: torch.cat([on_gpu().exp(), torch.ones(3)]), "same device"),
        (lambda: torch.ones(3)[on_gpu().long()], "same device"),
        (lambda: on_gpu().index_select(0, torch.arange(2)), "same device"),
        (lambda: on_gpu().numpy(), "can't convert"),
        (lambda: on_gpu().uniform_(generator=torch.Generator()), "Expected a 'cuda' device type"),
        (lambda: torch.rand(3, generator=torch.Generator("cuda")), "Expected a 'cpu' device type"),
        (lambda: captured(lambda: on_gpu().sum().item()), "not permitted"),
        (lambda: captured(lambda: on_gpu().nonzero()), "not permitted"),
        (lambda: captured(lambda: torch.tensor([1.0], device="cuda")), "during CUDA graph capture"),
        (lambda: captured(lambda: on_gpu()[torch.arange(2)]), "during CUDA graph capture"),
        (lambda: captured(on_gpu().exp).replay(), "has been freed"),
        (lambda: on_gpu().to("cpu", non_blocking=True), "races"),
    ],
)
def test_mistakes_are_refused(gpu, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_the_end_of_a_graph_frees_the_workspace_of_a_later_one(gpu):
    square = on_gpu().diag()
    first, second = (captured(lambda: square @ square) for _ in range(2))
    first.reset()
    with pytest.raises(RuntimeError, match="workspace that has been freed"):
        second.replay()


def test_launches_and_waits_are_counted_through_autograd(gpu):
    weight = on_gpu().requires_grad_()
    gpu.reset_counts()
    loss = weight.view(1, 3).exp().sum()
    assert (gpu.launches, gpu.waits) == (2, 0)
    loss.backward()
    assert gpu.launches > 2
    assert weight.grad.is_cuda
    assert weight.grad.tolist() == pytest.approx([torch.e] * 3)
    assert gpu.waits == 1


def test_a_graph_keeps_numbers_and_addresses_and_draws_afresh(gpu):
    total, factor, noise = on_gpu(), [2], on_gpu()
    graph = captured(lambda: (total.add_(total * factor[0]), noise.copy_(torch.rand(3, device="cuda"))))
    assert total.tolist() == noise.tolist() == [1, 1, 1]
    factor[0] = 100
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert total.tolist() == [9, 9, 9]
    assert not torch.equal(first, noise)


def test_files_remember_the_device():
    with SimulatedDevice():
        torch.save(on_gpu(), file := io.BytesIO())
    locations = []
    torch.load(io.BytesIO(file.getvalue()), map_location=lambda storage, where: locations.append(where) or storage)
    assert locations == ["cuda:0"]


def test_apples_device_has_no_float64():
    with SimulatedDevice("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(3, device="mps").sum(dtype=torch.float64)
