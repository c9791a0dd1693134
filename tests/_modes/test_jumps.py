import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, p_value, randomised, states

from torchstoch._modes.jumps import Jumps
from torchstoch.nn import RBM


@pytest.mark.slow
@pytest.mark.parametrize("start", ["at the law", "far away"])
def test_jumps_alone_keep_and_reach_the_law_of_the_hidden_units(start, backend):
    rbm = randomised(RBM(6, 4), scale=0.7)
    law = enumeration.joint(rbm).sum(0)
    engine = rbm._backend(backend)
    machine = rbm._machine(engine)
    jumps = Jumps(engine, 4)
    for _ in range(5):  # The proposal is fitted to states that have nothing to do with the model.
        jumps.follow(engine.draw(torch.tensor([0.3, 0.6, 0.5, 0.4]).expand(200, -1)))
    picks = np.random.default_rng(0).choice(16, 20_000, p=law) if start == "at the law" else np.zeros(20_000, int)
    hidden = engine.draw(torch.from_numpy(states(4)[picks]).float())
    for _ in range(1 if start == "at the law" else 100):
        hidden = jumps.jump(machine, hidden)
    assert p_value(engine.to_tensor(hidden, 4), law) > LEAST_P_VALUE
    assert jumps.acceptance < 1
