"""What a step costs on GPT-2's 148 tensors, counted on the simulated device, and timed if there is a card.

Launches and temporary memory are counted at the full size. Passes are counted with each side an eighth as long, since
Triton's interpreter must run the kernels for that. It takes about 3 minutes and 6 GB. On a machine with a card, hide
that by CUDA_VISIBLE_DEVICES= for the counts.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

if not torch.cuda.is_available():  # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"

import torch.distributed as dist
from report import chosen_parts, median_seconds, print_table
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.optim import AdamW, Optimizer

from torchstoch.optim import AutoSGD, DecayingSGD, ExponentialAveraging, PostHocAveraging

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from step_counts import Idle, count_step, end_search, gpt2_shapes

WORK = {
    "`AutoSGD`": {"make": AutoSGD, "prepare": end_search},
    "`AutoSGD` in its first ten steps or so": {"make": AutoSGD},
    "`AutoSGD`, bfloat16 weights": {"make": AutoSGD, "prepare": end_search, "dtype": torch.bfloat16},
    "`DecayingSGD` with momentum": {"make": partial(DecayingSGD, lr=0.1, momentum=0.9)},
    "One average": {"make": lambda each: ExponentialAveraging(Idle(each))},
    "One average in bfloat16": {"make": lambda each: ExponentialAveraging(Idle(each), dtype=torch.bfloat16)},
    "`PostHocAveraging`": {"make": lambda each: PostHocAveraging(Idle(each))},
    "`PostHocAveraging(capturable=True)`": {"make": lambda each: PostHocAveraging(Idle(each), capturable=True)},
}


def count_rows() -> Iterator[list[str]]:
    for name, work in WORK.items():
        row = [name]
        for uses_kernels in (True, False):
            full = count_step(**work, shapes=gpt2_shapes(), uses_kernels=uses_kernels, runs_kernels=False)
            passes = count_step(**work, shapes=gpt2_shapes(8)).passes if uses_kernels else full.passes
            row += [f"{passes:.1f}", f"{full.launches:,}", f"{full.temporary:.3f}"]
        yield row


def with_gradients(tensors: Iterator[torch.Tensor]) -> list[nn.Parameter]:
    parameters = [nn.Parameter(each) for each in tensors]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    return parameters


def collective_rows() -> Iterator[list[object]]:
    """As the first of eight processes, in a process group that sends nothing. The parameters are in two groups."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = init_device_mesh("cpu", (8,))
    for name, make in {"`AutoSGD`": AutoSGD, "`PostHocAveraging`": lambda each: PostHocAveraging(Idle(each))}.items():
        shards = (
            distribute_tensor(torch.ones(shape), mesh, [Shard(0)], src_data_rank=None) for shape in gpt2_shapes(8)
        )
        parameters = with_gradients(shards)
        optimizer = make([{"params": [each for each in parameters if each.ndim == ndim]} for ndim in (1, 2)])
        optimizer.step()
        with CommDebugMode() as collectives:
            optimizer.step()
        yield [name, collectives.get_total_counts()]
    dist.destroy_process_group()


def time_rows(device: torch.device, shapes: list[tuple[int, ...]]) -> Iterator[list[str]]:
    adamw = partial(AdamW, fused=True)
    makers = {
        "Fused AdamW": adamw,
        "`ExponentialAveraging` around it": lambda each: ExponentialAveraging(adamw(each)),
        "`PostHocAveraging` around it": lambda each: PostHocAveraging(adamw(each)),
        "`AutoSGD`": AutoSGD,
    }

    def take_steps(optimizer: Optimizer) -> None:
        for _ in range(50):
            optimizer.step()
        torch.get_device_module(device).synchronize()

    weights = {name: with_gradients(torch.randn(shape, device=device) for shape in shapes) for name in makers}
    times = median_seconds({name: partial(take_steps, make(weights[name])) for name, make in makers.items()}, rounds=5)
    for name, time in times.items():
        yield [name, f"{time / 50 * 1e3:.2f}", f"{time / times['Fused AdamW']:.2f}"]


def main() -> None:
    parts = chosen_parts(__doc__, ["counts", "collectives", "card"], ["torch", "triton"])
    warnings.filterwarnings("error", ".*Triton")  # Otherwise the plain path would stand in for a kernel.
    if "card" in parts and torch.cuda.is_available():
        rows = time_rows(torch.device("cuda"), gpt2_shapes())
        print_table(f"A step on {torch.cuda.get_device_name()}", ["Optimizer", "Milliseconds", "Against AdamW"], rows)
    if "counts" in parts and not torch.cuda.is_available():
        header = ["Work", "Passes", "Launches", "Temporary copies", "Plain: passes", "Launches", "Temporary copies"]
        print_table("A step in Triton's kernels, and in PyTorch's operations", header, count_rows())
    if "collectives" in parts:
        print_table("A step on sharded parameters", ["Work", "Collectives"], collective_rows())


if __name__ == "__main__":
    main()
