"""Compile every Triton kernel that a model of some size launches, for a GPU that need not be there.

Usage: compile_triton.py CAPABILITY ROWS VISIBLE HIDDEN. Prints JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchstoch._kernels.belief_nets.cuda.backend import TritonBackend
from torchstoch._kernels.belief_nets.cuda.launching import Launcher
from torchstoch._kernels.belief_nets.interface import Offsets, Step
from torchstoch._units import Weights


def launch_everything(rows, visible, hidden):
    engine, step = TritonBackend(torch.device("meta"), None), Step(0.1, 0.1, 0.1, 0.1, 0.1)
    weight, hidden_bias, visible_bias = torch.empty(hidden, visible), torch.empty(hidden), torch.empty(visible)
    data = engine.draw(torch.empty(rows, visible), torch.arange(rows))
    states = engine.draw(torch.empty(rows, hidden))
    machine = engine.machine(weight, hidden_bias, visible_bias)
    machine.free_energy(machine.gibbs(data, 1))
    machine.anneal(data, torch.empty(3), visible_bias[None], torch.zeros(len(data), dtype=torch.long, device="cpu"))
    learner = engine.machine_learner(weights := Weights(weight, hidden_bias, visible_bias))
    contrast = learner.contrast(data, learner.advance(states, 2))
    learner.descend(contrast, Weights(*map(torch.empty_like, weights)), Offsets(visible_bias, hidden_bias), step)


def compile_launch(kernel, programs, arguments, constants):
    compiled = kernel.warmup(*arguments, grid=programs, **constants)
    return {
        "name": kernel.__name__,
        "bytes": len(compiled.asm["cubin"]),
        "shared_memory": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    capability, *sizes = map(int, sys.argv[1:])
    # With a driver that only names the target, a launch is specialised and compiled as it would be on the card.
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    results = []
    Launcher.__call__ = lambda _, kernel, programs, *arguments, **constants: results.append(
        compile_launch(kernel, programs, arguments, constants)
    )
    with torch.device("meta"):
        launch_everything(*sizes)
    print(json.dumps(results))
