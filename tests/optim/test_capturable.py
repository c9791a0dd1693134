"""What a CUDA graph needs of a step, checked on the CPU by recording its operations and replaying them."""

import copy

import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS
from optimizers import ALL, PARTS, assert_identical, loss_of, new_model, outcome, prepare, reference, train
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchstoch.optim import SGLD, DecayingSGD, PolyakAveraging


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, with Python's numbers fixed."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        is_read = isinstance(result, int | float) and torch.is_tensor(arguments[0])
        if is_read or torch.Tag.dynamic_output_shape in function.tags:
            raise RuntimeError(f"{function} reads from the device")
        self.calls.append((function, (arguments, options or {}), result))
        return result

    @torch.no_grad()
    def replay(self):
        renewed = {}
        for function, inputs, result in self.calls:
            arguments, options = tree_map_only(torch.Tensor, lambda each: renewed.get(id(each), each), inputs)
            for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **options)), strict=True):
                renewed[id(old)] = new


def build(name):
    model = new_model()
    if name == "Polyak(Adam)":  # Adam is capturable only on a GPU, but its fused form reads nothing either.
        inner = torch.optim.Adam(model.parameters(), 0.05, fused=True)
        return model, PolyakAveraging(inner, eta=2, start=1, capturable=True)
    return model, ALL[name](model.parameters(), capturable=True)


@pytest.mark.parametrize("name", [name for name in ALL if name != "SGLD"])
def test_the_result_is_that_of_the_ordinary_step_and_checkpoints_pass_both_ways(name):
    model, capturable = build(name)
    train(model, capturable, range(5))
    torch.testing.assert_close(outcome(model, capturable), reference(name, 5))
    ordinary = ALL[name](model.parameters())
    ordinary.load_state_dict(capturable.state_dict())
    train(model, ordinary, range(5, 9))
    capturable.load_state_dict(ordinary.state_dict())
    model, capturable = copy.deepcopy((model, capturable))
    train(model, capturable, range(9, 14))
    torch.testing.assert_close(outcome(model, capturable), reference(name, 14))
    assert capturable.capturable
    assert not ordinary.capturable


@pytest.mark.parametrize("name", ALL)
def test_replaying_a_recorded_step_equals_stepping(name):
    results = []
    for replays in (False, True):
        model, optimizer = build(name)
        lr = optimizer.param_groups[0]["lr"]
        if name != "Exponential(SGD)":  # PyTorch's SGD reads a tensor rate.
            lr = optimizer.param_groups[0]["lr"] = torch.tensor(lr)
        graph = Graph()
        for index in range(16):
            prepare(optimizer, index, lambda part, model=model: loss_of(model, part))

            def closure(model=model, optimizer=optimizer):
                optimizer.zero_grad()
                sum((parameter - 1).pow(4).sum() / 50 for parameter in model.parameters()).backward()

            if not replays or index < 2:
                optimizer.step(closure)
            elif index == 2:
                with graph:
                    optimizer.step(closure)
            else:
                graph.replay()
            if torch.is_tensor(lr):
                lr *= 0.9
            if index == PARTS + 1:
                outcome(model, optimizer)  # A look at the average must leave the graph's memory in use.
        results.append(outcome(model, optimizer))
    assert_identical(*results)


def test_the_recording_catches_a_read_and_a_count_on_the_host():
    weight = torch.zeros(1)
    weight.grad = -torch.ones(1)
    with pytest.raises(RuntimeError, match="reads from the device"), Graph():
        DecayingSGD([weight], torch.tensor(1.0)).step()
    with Graph() as graph:
        DecayingSGD([weight], 1, power=1).step()
    graph.replay()
    assert weight == 2  # A true second step would have made it 1.5.


def test_an_ordinary_optimizer_refuses_to_be_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    DecayingSGD([torch.zeros(1)], 1, capturable=True).step()
    with pytest.raises(RuntimeError, match="capturable=True"):
        DecayingSGD([torch.zeros(1)], 1).step()


def test_sglds_counted_noise_is_independent_and_normal():
    parameters = [torch.zeros(50_000), torch.zeros(50_000)]
    optimizer = SGLD(parameters, lr=0.5, size=1, seed=0, capturable=True)
    draws = []
    for _ in range(2):
        for parameter in parameters:
            parameter.zero_().grad = torch.ones_like(parameter)
        optimizer.step()
        draws += [parameter + 0.5 for parameter in parameters]
    assert stats.kstest(torch.cat(draws), "norm").pvalue > LEAST_P_VALUE
    correlations = torch.stack([*draws, draws[0].roll(1)]).corrcoef() - torch.eye(5)
    assert correlations.abs().max() < MOST_STANDARD_ERRORS / 50_000**0.5
