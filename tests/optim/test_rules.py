"""Each rule in lockstep with its textbook form in NumPy, and the rates that theory promises."""

import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS
from scipy.optimize import minimize, nnls
from scipy.special import expit

from torchstoch.optim import SAGA, SVRG, AutoSGD, DecayingSGD, Pegasos, PolyakAveraging

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(20, 3))
LABELS = np.sign(ROWS[:, 0] + RANDOM.normal(size=20))
START = RANDOM.normal(size=3)
PICKS = RANDOM.integers(20, size=3000)


def gradient(x, index):
    return -LABELS[index] * expit(-LABELS[index] * ROWS[index] @ x) * ROWS[index]


def full_gradient(x):
    return np.mean([gradient(x, index) for index in range(20)], 0)


def iterates(make, steps=60, loss=torch.nn.functional.softplus):
    x = torch.tensor(START, requires_grad=True)
    optimizer, signed, result = make([x]), torch.tensor(LABELS[:, None] * ROWS), []
    for step, index in enumerate(PICKS[:steps]):
        if isinstance(optimizer, SVRG) and step % 25 == 0:
            optimizer.snapshot(lambda: loss(-signed @ x).mean().backward())
        if isinstance(optimizer, SAGA):
            optimizer.select(index)
        optimizer.zero_grad()
        optimizer.step(lambda index=index: loss(-signed[index] @ x).backward())
        result.append(x.detach().numpy().copy())
    return result


@pytest.mark.parametrize(
    ("power", "offset", "momentum", "decay"), [(0, 0, 0, 0), (1, 5, 0, 0.1), (0.5, 0, 0.9, 0), (0.75, 2, 0.5, 0.1)]
)
def test_decaying_sgd(power, offset, momentum, decay):
    settings = {"power": power, "offset": offset, "momentum": momentum, "weight_decay": decay}
    x, velocity = START, 0
    for k, actual in enumerate(iterates(lambda params: DecayingSGD(params, 0.3, **settings)), 1):
        velocity = momentum * velocity + gradient(x, PICKS[k - 1]) + decay * x
        x = x - 0.3 / (k + offset) ** power * velocity
        np.testing.assert_allclose(actual, x, atol=1e-12)


@pytest.mark.parametrize("project", [False, True])
def test_pegasos(project):
    x = START
    ours = iterates(lambda params: Pegasos(params, 0.1, project=project), loss=lambda miss: torch.relu(1 + miss))
    for k, (index, actual) in enumerate(zip(PICKS, ours, strict=False), 1):
        step, row = 1 / (0.1 * k), LABELS[index] * ROWS[index]
        x = (1 - step * 0.1) * x + step * row * (row @ x < 1)
        x = x / max(1, project * np.linalg.norm(x) * 0.1**0.5)
        np.testing.assert_allclose(actual, x, atol=1e-12)


def test_svrg():
    x = START
    for step, actual in enumerate(iterates(lambda params: SVRG(params, 0.3, weight_decay=0.1))):
        if step % 25 == 0:
            anchor = x
        x = x - 0.3 * (gradient(x, PICKS[step]) - gradient(anchor, PICKS[step]) + full_gradient(anchor) + 0.1 * x)
        np.testing.assert_allclose(actual, x, atol=1e-12)


def test_saga():
    x, table = START, np.zeros((20, 3))
    for index, actual in zip(PICKS, iterates(lambda params: SAGA(params, 0.3, 20, weight_decay=0.1)), strict=False):
        fresh = gradient(x, index)
        x = x - 0.3 * (fresh - table[index] + table.mean(0) + 0.1 * x)
        table[index] = fresh
        np.testing.assert_allclose(actual, x, atol=1e-12)


@pytest.mark.parametrize("decoupled", [False, True])
def test_auto_sgd(decoupled):
    x = y = z = START
    weight_size = np.sqrt(np.mean(START**2))
    step = 1e-4 * weight_size
    square = size = peak = mass = misses = distance = 0
    ours = iterates(lambda params: AutoSGD(params, weight_decay=0.1, decoupled_weight_decay=decoupled), 300)
    for k, actual in enumerate(ours, 1):
        fresh = gradient(y, PICKS[k - 1]) + 0.1 * y * (not decoupled)
        was_searching = misses < 3
        shrink = min(1, 9 * fresh @ fresh / np.sum(square)) if k in (2, 3) else 1
        fresh = fresh * min(1, 3 * (peak or np.inf) / np.linalg.norm(fresh))
        peak = max(0.999 * peak, np.linalg.norm(fresh))
        new = 0.001 / (1 - 0.999**k)
        square = (1 - new) * shrink * square + new * fresh**2
        if was_searching and k > 1:
            slope = fresh @ (y - START) / np.sqrt(square.sum()) / np.linalg.norm(y - START)
            if slope < -0.02 or (slope < 0.5 and step < 0.01 * (weight_size + 3**0.5)):
                step, misses = 3 * step, 0
            else:
                step, misses = step / (3 if slope > 0.02 and not misses else 1), misses + 1
            misses = 3 if k > 40 else misses
        if misses < 3:
            radius = step
        else:
            if was_searching:
                radius, gradient_sum = distance, 3 * distance**2 * square.sum()
            radius = max(radius, distance)
            gradient_sum += radius**2 * fresh @ fresh
            step = radius**2 * np.sqrt(square.sum() / gradient_sum)
        size = size * np.sqrt((1 - new) * shrink) or np.sqrt(np.mean(fresh**2))
        metric = square**0.5 + 0.1 * size + 1e-4 * np.sqrt(np.mean(square))
        size = np.mean(square**0.5)
        mass += k * radius**2
        z = z - step * (fresh / metric + 0.1 * y * decoupled)
        x = x + k * radius**2 / mass * (z - x)
        y = 0.9 * x + 0.1 * z
        distance = np.sqrt(np.average((x - START) ** 2, weights=metric))
        np.testing.assert_allclose(actual, y, atol=1e-8)
    assert radius > 0.1


@pytest.mark.parametrize("make", [SVRG, lambda *given, **options: SAGA(*given, 20, **options)])
def test_variance_reduction_converges_linearly(make):
    def objective(x):
        return np.logaddexp(0, -LABELS * (ROWS @ x)).mean() + 0.025 * x @ x

    optimum = minimize(objective, START, jac=lambda x: full_gradient(x) + 0.05 * x, tol=1e-12).fun
    gaps = [objective(x) - optimum for x in iterates(lambda params: make(params, 0.05, weight_decay=0.05), 3000)]
    assert gaps[499] < gaps[0] / 100
    assert gaps[999] < gaps[499] / 100  # At a rate of 1/k it would only halve.
    assert abs(gaps[-1]) < 1e-10


def test_svrg_sees_the_same_dropout_at_both_points_and_survives_an_error():
    x = torch.ones(50, requires_grad=True)
    optimizer = SVRG([x], lr=0.5)
    with pytest.raises(RuntimeError, match="no snapshot yet"):
        optimizer.step(lambda: None)
    optimizer.snapshot(lambda: x.sum().backward())
    optimizer.step(lambda: torch.dropout(x, 0.5, True).sum().backward())
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert (x == 0.5).all()


def test_saga_needs_an_index_for_every_step():
    optimizer = SAGA([torch.ones(1, requires_grad=True)], 0.1, 3)
    optimizer.select(torch.tensor(1))
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"call select\(index\)"):
        optimizer.step()


def mean_gaps(make, subgradient, gap, steps=1000):
    """Projected SGD on [−1, 1] with noise ±1, one coordinate a seed. Yields k, the mean gap and its standard error."""
    x = torch.ones(40_000, dtype=torch.float64, requires_grad=True)
    inner, optimizer = make([x])
    inner.register_step_post_hook(lambda *_: x.data.clamp_(-1, 1))
    for k in range(1, steps + 1):
        x.grad = subgradient(x.detach()) + torch.randn_like(x).sign()
        optimizer.step()
        if k in (10, 100, 1000):
            getattr(optimizer, "eval", lambda: None)()
            yield k, gap(x).mean().item(), gap(x).std().item() / len(x) ** 0.5
            getattr(optimizer, "train", lambda: None)()


@pytest.mark.slow
def test_the_last_iterate_keeps_the_convex_rate():
    # f = |x|, so D = 2 and G² = 2; c = 1.
    results = list(mean_gaps(lambda params: [DecayingSGD(params, 1)] * 2, torch.sign, torch.abs))
    for k, gap, stderr in results:
        assert gap + MOST_STANDARD_ERRORS * stderr < (4 + 2) * (2 + np.log(k)) / k**0.5
    assert np.log10(results[2][1] / results[1][1]) == pytest.approx(-0.5, abs=0.1)


@pytest.mark.slow
def test_the_short_memory_average_keeps_the_strongly_convex_rate():
    def make(params):
        inner = DecayingSGD(params, 1, power=1)
        return inner, PolyakAveraging(inner, eta=4)

    # f = x²/2, so m = 1 and G² = 2; e = 3.
    results = list(mean_gaps(make, lambda x: x, lambda x: x**2 / 2))
    for k, gap, stderr in results:
        assert gap + MOST_STANDARD_ERRORS * stderr < 58 * (1 + 3 / k) * (12 + 3.5**3 * (1 + np.log(k)) / k) * 2 / k
    assert np.log10(results[2][1] / results[1][1]) == pytest.approx(-1, abs=0.1)
    # Iterate j is a mean of j signs, and has the weight 4j³/k⁴. That gives a gap of 4/(7k), not 1/(2k).
    assert abs(results[2][1] - 4 / 7000) < MOST_STANDARD_ERRORS * results[2][2]


@pytest.mark.slow
def test_auto_sgd_stays_sound_when_the_loop_clamps_the_weights():
    rows, targets, x = torch.tensor(ROWS), torch.tensor(ROWS @ [1, -2, 0.5]), torch.zeros(3, dtype=torch.float64)
    optimizer = AutoSGD([x.requires_grad_()])
    for _ in range(1500):
        optimizer.zero_grad()
        (rows @ x - targets).square().mean().backward()
        optimizer.step()
        x.data.clamp_(min=0)
    np.testing.assert_allclose(x.detach(), nnls(ROWS, targets.numpy())[0], atol=0.02)


def test_weight_decay_is_not_rounded_away():
    results = []
    for make in (torch.optim.SGD, lambda *given, **options: DecayingSGD(*given, power=0, **options)):
        torch.manual_seed(0)
        optimizer = make([x := torch.full((1000,), 1.5, dtype=torch.bfloat16)], 0.1, weight_decay=0.01)
        for _ in range(500):
            x.grad = torch.randn_like(x)
            optimizer.step()
        results.append(x.float().mean())
    torch.testing.assert_close(*results, rtol=0.01, atol=0)


def test_svrg_refuses_gradients_that_were_accumulated_outside_its_closure():
    optimizer = SVRG([x := torch.ones(2, requires_grad=True)], lr=0.5)
    optimizer.snapshot(lambda: x.sum().backward())
    x.sum().backward()
    with pytest.raises(RuntimeError, match="inside the closure"):
        optimizer.step(lambda: x.sum().backward())
