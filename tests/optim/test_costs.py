"""Budgets for a step, counted on the simulated device. `benchmarks/optim_counts.py` has them at GPT-2's full size."""

import pytest
import torch
from step_counts import Idle, count_step, end_search, gpt2_shapes

from torchstoch.optim import AutoSGD, ExponentialAveraging, PostHocAveraging

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the counts need Triton's interpreter")
FEW = [(256, 256), (96,)]


def post_hoc(parameters):
    return PostHocAveraging(Idle(parameters, torch.ones((), device="cuda")), capturable=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "prepare", "launches", "passes"), [(AutoSGD, end_search, 7, 9), (post_hoc, lambda _: None, 20, 9)]
)
def test_the_kernels_take_few_launches_and_passes_and_no_memory(make, prepare, launches, passes):
    many = count_step(make, gpt2_shapes(16), runs_kernels=False)
    assert many.launches <= launches
    assert many.waits == 0
    assert many.temporary < 0.02
    assert count_step(make, FEW, prepare=prepare).passes == pytest.approx(passes, abs=0.05)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (AutoSGD, torch.float32),
        (AutoSGD, torch.bfloat16),
        (lambda parameters: ExponentialAveraging(Idle(parameters), dtype=torch.bfloat16), torch.float32),
    ],
)
def test_the_plain_path_holds_less_than_a_copy_even_of_one_large_tensor(make, dtype):
    counts = count_step(make, [(1000, 1000), (10,)], dtype, uses_kernels=False)
    assert 0.1 < counts.temporary < 1
    assert counts.waits == 0
