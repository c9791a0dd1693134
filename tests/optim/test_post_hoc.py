"""Rebuilt averages against exact ones, computed from every stored iterate."""

import copy
from pathlib import Path

import pytest
import torch
from optimizers import assert_identical
from torch import nn

from torchstoch.optim import DecayingSGD, PostHocAveraging

pytestmark = pytest.mark.filterwarnings("error")


def start(**options):
    weight = nn.Parameter(torch.full((200,), 3.0))
    return weight, PostHocAveraging(torch.optim.SGD([weight], 0.3), **options)


def descend(weight, optimizer, steps):
    """A noisy quadratic, some of whose coordinates are still drifting while others only jitter."""
    iterates = []
    for step in steps:
        noise = torch.randn(200, generator=torch.Generator().manual_seed(step))
        weight.grad = torch.logspace(-2, 0, 200) * (weight.detach() + noise)
        optimizer.step()
        iterates.append(weight.detach().clone())
    return torch.stack(iterates)


def exact(iterates, length):
    cumulative = torch.linspace(0, 1, len(iterates) + 1, dtype=torch.float64) ** (1 / length)
    return (cumulative.diff() @ iterates.double()).float()


def rebuilt(weight, optimizer, length):
    optimizer.length = length
    with optimizer.averaged():
        return weight.detach().clone()


def relative_error(average, iterates, length):
    """As a fraction of the distance from the exact average to that of half the length."""
    return (average - exact(iterates, length)).norm() / (exact(iterates, length / 2) - exact(iterates, length)).norm()


@pytest.mark.parametrize("every", [1, 4])
def test_lengths_between_the_kept_ones_are_rebuilt_from_memory(every):
    weight, optimizer = start(every=every)
    iterates = descend(weight, optimizer, range(1000))[every - 1 :: every]
    for length in optimizer.lengths:
        torch.testing.assert_close(rebuilt(weight, optimizer, length), exact(iterates, length))
    for length in (0.02, 0.03, 0.05, 0.09, 0.12, 0.2):
        assert relative_error(rebuilt(weight, optimizer, length), iterates, length) < 0.3
    assert_identical(rebuilt(weight, optimizer, 0), iterates[-1])
    with pytest.warns(UserWarning, match="length 1 can be rebuilt only roughly"):
        rebuilt(weight, optimizer, 1)


@pytest.mark.parametrize("every", [1, 4])
def test_snapshots_rebuild_any_length_in_another_run(every, tmp_path):
    weight, optimizer = start(folder=tmp_path, snapshot_every=50, every=every)
    iterates = descend(weight, optimizer, range(1020))[every - 1 :: every]
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    weight, later = start(folder=tmp_path, snapshot_every=50)
    later.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    for length in (0.03, 0.1, 0.2, 0.4, 0.7):
        assert relative_error(rebuilt(weight, later, length), iterates, length) < 0.05


def test_runs_that_branch_in_one_folder_keep_their_own_snapshots(tmp_path):
    weight, optimizer = start(folder=tmp_path, snapshot_every=20)
    descend(weight, optimizer, range(100))
    branch = copy.deepcopy((weight, optimizer))
    descend(weight, optimizer, range(100, 210))
    before = rebuilt(weight, optimizer, 0.5)
    descend(*branch, range(500, 610))
    assert_identical(rebuilt(weight, optimizer, 0.5), before)
    assert len(list(tmp_path.iterdir())) == 15


def test_a_late_parameter_is_averaged_over_its_own_steps(tmp_path):
    weight, optimizer = start(folder=tmp_path, snapshot_every=20)
    descend(weight, optimizer, range(110))
    late = nn.Parameter(torch.full((200,), 3.0))
    optimizer.add_param_group({"params": [late]})
    iterates = descend(late, optimizer, range(300))
    assert relative_error(rebuilt(late, optimizer, 0.5), iterates, 0.5) < 0.05


def test_lost_damaged_and_unwritable_snapshots_cost_no_weights(tmp_path):
    weight, optimizer = start(folder=tmp_path / "run", snapshot_every=20)
    iterate = descend(weight, optimizer, range(210))[-1]
    last = max(optimizer.folder.iterdir())
    last.write_bytes(b"damaged")
    with pytest.raises(ValueError, match=last.name):
        rebuilt(weight, optimizer, 0.2)
    assert_identical(weight.detach(), iterate)
    last.unlink()
    with pytest.warns(UserWarning, match="snapshots are not in folder"):
        rebuilt(weight, optimizer, 0.2)
    optimizer.folder.rename(tmp_path / "moved")
    optimizer.folder.touch()
    with pytest.warns(UserWarning, match="step 220 could not be written"):
        descend(weight, optimizer, range(210, 225))


@pytest.mark.parametrize("maximize", [False, True])
def test_the_chosen_length_is_as_good_as_the_best_exact_average(maximize):
    weight, optimizer = start()
    iterates = descend(weight, optimizer, range(600))
    random_state = torch.get_rng_state()
    sign = -1 if maximize else 1
    length = optimizer.choose_length(lambda: sign * weight.square().sum() + 1e-3 * torch.rand(()), maximize=maximize)
    losses = [exact(iterates, 2 ** (-quarter / 4)).square().sum() for quarter in range(32)]
    assert sign * optimizer.length_scores[length] < 1.01 * min(losses)
    assert min(losses) < 0.95 * min(losses[0], losses[-1])
    assert optimizer.length == length
    assert_identical([weight.detach(), torch.get_rng_state()], [iterates[-1], random_state])


def test_choosing_while_swapped_swaps_the_choice_in_and_a_failure_changes_nothing():
    weight, optimizer = start()
    iterates = descend(weight, optimizer, range(50))
    optimizer.eval()
    before = weight.detach().clone()
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\) first"):
        optimizer.length = 0.1
    with pytest.raises(ValueError, match="NaN or infinite at every length"):
        optimizer.choose_length(lambda: torch.nan)
    assert_identical(weight.detach(), before)
    optimizer.choose_length(lambda: weight.sum(), lengths=[1 / 3])
    torch.testing.assert_close(weight.detach(), exact(iterates, 1 / 3))
    optimizer.train()
    assert_identical(weight.detach(), iterates[-1])


def test_a_score_that_cannot_tell_lengths_apart_does_not_turn_the_average_off():
    weight, optimizer = start()
    descend(weight, optimizer, range(50))
    copied = weight.detach().clone()
    with pytest.warns(UserWarning, match="same at every length"):
        assert optimizer.choose_length(lambda: copied.square().sum()) == 1 / 9


def test_a_best_length_out_of_reach_gets_a_warning_whose_remedy_works():
    weight, optimizer = start()
    target = exact(descend(weight, optimizer, range(100)), 1)
    with pytest.warns(UserWarning, match="still improving at the longest"):
        optimizer.choose_length(lambda: (weight - target).norm())
    weight, optimizer = start(lengths=[1 / 27, 1 / 9, 1 / 3, 1])
    descend(weight, optimizer, range(100))
    assert optimizer.choose_length(lambda: (weight - target).norm()) == 1


@pytest.mark.parametrize("inner", [torch.optim.SGD, DecayingSGD])
def test_the_kernel_blends_as_pytorch_does_in_every_layout(inner, set_threads):
    def averages(company, threads):
        set_threads(threads)
        torch.manual_seed(0)
        last = torch.randn(4, 5, 3, 3).contiguous(memory_format=torch.channels_last)
        weights = [torch.randn(1003), torch.randn(3), last, torch.randn(9, 20)[:, ::2], torch.randn(70).double()]
        weights = [nn.Parameter(each) for each in (*weights, torch.zeros(company))]
        optimizer = PostHocAveraging(inner(weights, lr=0.5))
        for step in range(12):
            for weight in weights:
                weight.grad = (weight.detach() + step).sin()
            optimizer.step()
        return [optimizer.state[weight][f"posthoc_average{index}"] for weight in weights[:-1] for index in range(4)]

    fused = averages(70_000, 2)  # Only a large model is given to the kernel.
    torch.testing.assert_close(fused, averages(1, 1))
    assert_identical(fused, averages(70_000, 1))


def test_snapshots_of_format_1_are_read():
    folder = Path(__file__).parent.parent / "fixtures" / "post-hoc-1"
    weight = nn.Parameter(torch.zeros(1))
    optimizer = PostHocAveraging(torch.optim.SGD([weight]), folder=folder, snapshot_every=10)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))  # After the iterates k² for k = 1 to 40.
    iterates = torch.arange(1.0, 41)[:, None].square()
    assert relative_error(rebuilt(weight, optimizer, 0.5), iterates, 0.5) < 0.05


def test_mixing_with_snapshots_does_not_magnify_the_rounding_of_bfloat16(tmp_path):
    torch.manual_seed(0)
    optimum = torch.randn(2000)
    weight = optimum.clone().requires_grad_()
    exact = PostHocAveraging(torch.optim.SGD([weight], 0.1), folder=tmp_path, snapshot_every=50)
    rounded = PostHocAveraging(exact, folder=tmp_path, snapshot_every=50, dtype=torch.bfloat16)
    for _ in range(525):
        weight.grad = weight.detach() - optimum + 0.2 * torch.randn(2000)
        rounded.step()

    def error(length):
        averages = []
        for optimizer in (exact, rounded):
            optimizer.length = length
            with optimizer.averaged():
                averages.append(weight.detach().clone())
        return torch.dist(*averages)

    assert max(error(1 / 64), error(1 / 45)) < 1.5 * error(1 / 27)  # That one is kept, and not mixed.
