"""What AutoSGD promises beyond its formula: a quick start, a plain `lr`, and no lasting harm from one batch."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizers import PARTS, assert_identical, loss_of, new_model, outcome, train, weights
from simulated_device import SimulatedDevice
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from torchstoch import datasets
from torchstoch.optim import AutoSGD

RELEASE = Path(__file__).parent.parent / "fixtures" / "format-1" / "auto-sgd.pt"


class LowRank(nn.Module):
    """A frozen layer with a LoRA adapter, one of whose factors starts at zero."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(layer.in_features, 4) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(4, layer.out_features))

    def forward(self, inputs):
        return self.layer(inputs) + inputs @ self.down @ self.up


def shifted_task(start, dtype=torch.float32):
    """A net, and the loss on a fresh batch against a teacher that differs from it in one layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 16))
    teacher = copy.deepcopy(model).requires_grad_(False)
    teacher[0].weight += 0.03 * torch.randn(64, 2) @ torch.randn(2, 32)
    if start == "LoRA":
        model[0] = LowRank(model[0])
        model[2].requires_grad_(False)
    elif start == "zero":
        model = nn.Linear(32, 16).apply(lambda layer: [nn.init.zeros_(each) for each in layer.parameters()])
    model.to(dtype)

    def loss(rows=32):
        inputs = torch.randn(rows, 32)
        return (model(inputs.to(dtype)).float() - teacher(inputs)).square().mean()

    return model, loss


def descend(optimizer, loss, steps, scheduler=None):
    sizes = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        sizes.append(getattr(optimizer, "step_size", None))
        if scheduler is not None:
            scheduler.step()
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", ["pretrained", "LoRA", "zero"])
def test_it_starts_within_about_ten_steps_and_nears_tuned_adam_in_sixty(start, dtype):
    gains = []
    for lr in (1e-3, 3e-3, 1e-2, 3e-2):
        model, loss = shifted_task(start)
        before = loss(4000).item()
        adam = torch.optim.Adam(model.parameters(), lr)
        descend(adam, loss, 60, torch.optim.lr_scheduler.CosineAnnealingLR(adam, 60))
        gains.append(before - loss(4000).item())
    model, loss = shifted_task(start, dtype)
    sizes = descend(AutoSGD(model.parameters()), loss, 60)
    assert max(sizes[:10]) > sizes[-1] / 3
    assert before - loss(4000).item() > 0.85 * max(gains)


@pytest.mark.slow
def test_it_fine_tunes_a_pretrained_resnet_as_adamw_does():
    timm = pytest.importorskip("timm")
    try:
        pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    except OSError as error:
        pytest.skip(f"the weights could not be downloaded: {error}")
    images, labels = datasets.mnist(train=False)
    images = images.view(-1, 1, 28, 28).expand(-1, 3, -1, -1)

    def accuracy(make):
        torch.manual_seed(0)
        model = copy.deepcopy(pretrained)
        batches = iter(torch.randint(9000, (90, 16)))

        def loss():
            rows = next(batches)
            return nn.functional.cross_entropy(model(images[rows]), labels[rows])

        descend(make(model.parameters()), loss, 90)
        with torch.no_grad():  # In train mode, so that neither is judged by stale statistics.
            return (model(images[9500:]).argmax(1) == labels[9500:]).float().mean()

    assert accuracy(AutoSGD) > 0.85 * accuracy(lambda parameters: torch.optim.AdamW(parameters, 2e-3, fused=True)) > 0.5


def test_half_precision_starts_as_single_precision_does():
    sizes = {}
    for dtype in (torch.float32, torch.bfloat16):
        model, loss = shifted_task("pretrained", dtype)
        sizes[dtype] = descend(AutoSGD(model.parameters()), loss, 4)
    assert sizes[torch.bfloat16] == pytest.approx(sizes[torch.float32], rel=0.01)


def test_steps_below_half_precision_add_up():
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        weight = torch.ones(4, dtype=dtype)
        weight.grad = torch.ones_like(weight)
        optimizer = AutoSGD([weight])
        for _ in range(3):
            optimizer.step()
        results.append(weight + optimizer.state[weight].get("residual", 0))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)
    assert results[0][0] < 0.999


@pytest.mark.parametrize("step", [0, 3, 50])
def test_lr_multiplies_the_step(step):
    model = new_model()
    optimizer = AutoSGD(model.parameters())
    train(model, optimizer, range(step))
    twin, slower = copy.deepcopy((model, optimizer))
    slower.param_groups[0]["lr"] = 0.1
    train(model, optimizer, [step])
    train(twin, slower, [step])
    assert slower.step_size == pytest.approx(0.1 * optimizer.step_size)


@pytest.mark.parametrize("start", ["pretrained", "LoRA"])
@pytest.mark.parametrize(
    ("factor", "steps"), [(lambda k: 0.1, 300), (lambda k: 1 - k / 60, 60), (lambda k: min(1, k / 100), 200)]
)
def test_it_learns_under_a_small_lr_a_decay_or_a_warm_up(start, factor, steps):
    model, loss = shifted_task(start)
    before = loss(4000).item()
    optimizer = AutoSGD(model.parameters())
    descend(optimizer, loss, steps, torch.optim.lr_scheduler.LambdaLR(optimizer, factor))
    assert loss(4000).item() < 0.15 * before


def test_a_tiny_lr_gets_a_warning():
    with pytest.warns(UserWarning, match="lr=0.001 will be slow"):
        AutoSGD(new_model().parameters(), lr=1e-3)


def regression_error(outlier_step):
    torch.manual_seed(0)
    model = nn.Linear(10, 1)
    truth = torch.randn(10, 1)
    optimizer = AutoSGD(model.parameters())
    for step in range(2000):
        inputs = torch.randn(16, 10)
        targets = inputs @ truth + 0.5 * torch.randn(16, 1)
        if step == outlier_step:
            inputs[0, 0] = 999
        descend(optimizer, lambda inputs=inputs, targets=targets: (model(inputs) - targets).square().mean(), 1)
    return (model.weight.T - truth).norm().item()


@pytest.mark.slow
def test_it_recovers_from_an_outlying_batch_at_any_time():
    clean = regression_error(None)
    assert clean < 0.05  # The first release ends 0.044 away.
    assert max(regression_error(step) for step in (0, 3, 200)) < 2 * clean


@pytest.mark.slow
def test_large_gradients_that_recur_are_not_clipped_away():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = AutoSGD([weight])
    for step in range(4400):  # The mean of the targets is 1. The first release, which never clips, gets to 0.99.
        weight.grad = weight.detach() - 100 * (step % 100 == 50)
        optimizer.step()
    assert weight.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_the_search_does_not_run_away_on_single_examples_of_which_most_are_right(seed):
    torch.manual_seed(seed)
    rows = torch.randn(60, 3)
    rows *= torch.sign(rows[:, :1] + torch.randn(60, 1))
    weight = torch.randn(3, requires_grad=True)
    optimizer = AutoSGD([weight])
    for row in rows:
        descend(optimizer, lambda row=row: nn.functional.softplus(-row @ weight), 1)
        assert weight.norm() < 30  # The optimum has a norm of about 1.7.


def test_maximize_in_a_group_goes_up():
    model, twin = new_model(), new_model()
    train(model, AutoSGD(model.parameters(), weight_decay=0.1), range(30))
    upward = AutoSGD([{"params": twin.parameters(), "maximize": True}], weight_decay=0.1)
    train(twin, upward, range(30), lambda *given: -loss_of(*given))
    assert_identical(weights(twin), weights(model))


def test_eval_gives_the_average_and_allows_no_step():
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = AutoSGD([weight])
    descend(optimizer, lambda: (weight - torch.randn(1)).square().sum(), 50)
    shown = weight.item()
    optimizer.eval()
    iterate = weight.item() + optimizer.state[weight]["lead"].item()
    assert shown == pytest.approx(0.9 * weight.item() + 0.1 * iterate)
    assert shown != weight.item()
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1, "maximize": True}, {"weight_decay": 0.1, "decoupled_weight_decay": True}]
)
def test_the_fused_step_equals_the_plain_one_on_any_number_of_threads(options, set_threads):
    starts = [
        torch.randn(301, 257),
        torch.randn(5, 4, 3, 3).contiguous(memory_format=torch.channels_last),
        torch.randn(()),
        torch.randn(0),
        torch.randn(7, dtype=torch.float64),
    ]

    def run(dtype, threads):
        set_threads(threads)
        torch.manual_seed(0)
        parameters = nn.ParameterList(start.to(dtype or start.dtype, copy=True) for start in starts)
        optimizer = AutoSGD(parameters, **options)
        for index in range(25):
            for parameter in parameters:
                noise = torch.randn(parameter.shape) * (30 if index == 20 else 0.3)
                parameter.grad = (parameter.detach() - 1 + noise) * (-1 if "maximize" in options else 1)
            stale = parameters[0].square().sum()
            optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        return outcome(parameters, optimizer)

    fused = run(None, 2)
    torch.testing.assert_close(fused, run(torch.float64, 2), check_dtype=False, rtol=0, atol=1e-4)
    assert_identical(fused, run(None, 1))


@pytest.mark.parametrize("oddity", ["negative bit", "overflowing"])
def test_odd_gradients_in_a_large_model_act_as_in_a_small_one(oddity):
    results = []
    for length in (64, 2**16):  # Only a large model is given to the fused kernel.
        weight = torch.ones(length)
        optimizer = AutoSGD([weight])
        for step in range(3):
            weight.grad = torch.ones(length)
            if step == 1:
                weight.grad = torch._neg_view(-weight.grad) if oddity == "negative bit" else weight.grad * 1e30
            optimizer.step()
        results.append(weight[0].item())
    assert results[0] == pytest.approx(results[1], abs=1e-6)
    assert 0.99 < results[0] < 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("distributed", [False, True])
def test_the_state_of_the_first_release_goes_on(distributed, tmp_path):
    saved = torch.load(RELEASE)  # After 150 steps; "next" is one step later, and "loss" is after 300.
    model = new_model(seed=1)
    model.load_state_dict(saved["model"])
    optimizer = AutoSGD(model.parameters())
    if distributed:
        dcp.save({"optimizer": saved["distributed"]}, checkpoint_id=tmp_path)
        state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
        dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
    else:
        optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, [150])
    ours, theirs = (
        torch.cat([(after[name] - saved["model"][name]).flatten() for name in after])
        for after in (model.state_dict(), saved["next"])
    )
    assert (ours - theirs).norm() < 0.2 * theirs.norm()
    train(model, optimizer, range(151, 300))
    assert sum(loss_of(model, index).item() for index in range(PARTS)) < 1.1 * saved["loss"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("capturable", [False, True])
def test_a_look_at_the_state_before_the_weights_are_loaded_changes_nothing(capturable):
    results = []
    for looks in (False, True):
        model = new_model(seed=1)
        optimizer = AutoSGD(model.parameters(), capturable=capturable)
        if looks:
            optimizer.load_state_dict(optimizer.state_dict())
            set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
        model.load_state_dict(new_model().state_dict())
        train(model, optimizer, range(20))
        results.append(outcome(model, optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("company", [1, 2**16])  # Only a large model is given to the fused kernel.
def test_weights_that_a_hook_clamps_stay_clamped_in_eval_and_after_resuming(company, capturable):
    def build():
        parameters = nn.ParameterList([torch.full((2,), 0.5), torch.zeros(company)])
        optimizer = AutoSGD(parameters, capturable=capturable)
        optimizer.register_step_post_hook(lambda *_: parameters[0].data.clamp_(0, 1))
        return parameters, optimizer

    parameters, optimizer = build()
    clamped, free = parameters
    for _ in range(60):
        clamped.grad = clamped.detach() - torch.tensor([300.0, -200.0])
        free.grad = free.detach() - 1 - 0.1 * torch.randn(company)
        optimizer.step()
    found = outcome(parameters, optimizer)
    assert found[0].tolist() == found[2].tolist() == [1, 0]
    assert not torch.equal(found[1], found[3])
    assert optimizer.step_size < 100  # If the clamped weights kept their vote in the search, it would reach 1e13.
    twins, resumed = build()
    twins.load_state_dict(parameters.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert_identical(outcome(twins, resumed), found)
    assert resumed.state[twins[0]]["size"] == optimizer.state[clamped]["size"] > 0


def test_the_plain_path_off_the_host_equals_the_one_on_it_however_it_is_cut():
    def run(device):
        torch.manual_seed(0)
        shapes = [(3, 40_000), (50,), (), (20, 30)]
        parameters = nn.ParameterList(torch.randn(shape).to(device) for shape in shapes)
        optimizer = AutoSGD(parameters, weight_decay=0.1)
        for _ in range(14):
            for parameter in parameters:
                parameter.grad = parameter.detach() - 1 + torch.randn(parameter.shape).to(device)
            optimizer.step()
        return [each.cpu() for each in outcome(parameters, optimizer)]

    with SimulatedDevice():
        found = run("cuda")
    torch.testing.assert_close(found, run("cpu"), rtol=0, atol=1e-4)
    assert not torch.equal(found[1], found[5])
