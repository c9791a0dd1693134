import enumeration
import pytest
import torch
from enumeration import LEAST_P_VALUE, randomised

from torchstoch.nn import DBN


@pytest.mark.parametrize("sizes", [[4, 3], [4, 3, 5], [5, 4, 3, 3, 2]])
def test_samples_follow_the_generative_model(sizes, backend):
    dbn = randomised(DBN(sizes))
    assert enumeration.p_value(dbn.sample(20_000, 100, backend=backend), enumeration.marginal(dbn)) > LEAST_P_VALUE
    means = dbn.sample(5, 10, probabilities=True, backend=backend)
    assert ((means > 0) & (means < 1)).all()


def test_features_come_from_any_layer():
    dbn, data = randomised(DBN([6, 5, 4, 3])), torch.rand(7, 6)
    expected = [data]
    for layer in dbn.recognition:
        expected.append(layer(expected[-1]).sigmoid())
    expected.append(dbn.top(expected[-1]))
    for layer in range(-4, 4):
        torch.testing.assert_close(dbn.features(data, layer), expected[layer])
    dbn(data).sum().backward()
    assert dbn.recognition[0].weight.grad.abs().min() > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DBN([5]), "at least one hidden layer"),
        (lambda: DBN(5), "sizes must list"),
        (lambda: DBN([5, 0]), r"sizes\[1\] .* got 0"),
        (lambda: DBN([5, 4]).features(torch.ones(5), 2), "layer must be at most 1"),
        (lambda: DBN([5, 4]).features(torch.ones(5), -3), "layer .* got -3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
