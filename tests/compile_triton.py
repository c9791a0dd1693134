"""Compile the Triton kernels at the recipes' sizes, with each tile, for a GPU that need not be there.

Usage: compile_triton.py CAPABILITY. Prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchstoch._kernels.belief_nets.cuda import LARGE_TILES, SMALL_TILES, Tuning
from torchstoch._kernels.belief_nets.cuda.backend import TritonBackend
from torchstoch._kernels.belief_nets.cuda.launching import Launcher
from torchstoch._kernels.belief_nets.interface import Offsets, RuleState, Step
from torchstoch._units import BINARY, Weights
from torchstoch._units.mixed import CategoricalUnits

# Rows, visible and hidden units. Triton specialises on whether a width is a multiple of 16.
SIZES = [(250, 784, 200), (250, 200, 200), (100, 784, 500)]
LARGE = (4096, 4096, 4096)


def launch_training(engine, rows, visible, hidden, units=BINARY):
    weights = Weights(torch.empty(hidden, visible), torch.empty(hidden), torch.empty(visible))
    data = engine.draw(torch.empty(rows, visible), torch.arange(rows))
    learner = engine.machine_learner(weights, units)
    contrast = learner.contrast(data, learner.advance(engine.draw(torch.empty(rows, hidden)), 2))
    offsets = Offsets(weights.input_bias, weights.bias)
    state = RuleState.undamped(Weights(*map(torch.empty_like, weights)), offsets)
    learner.descend(contrast, state, Step(0.1, 0.1, 0.1, 0.1, 0.1))


def launch_sampling(engine, rows, visible, hidden, units=BINARY):
    machine = engine.machine(torch.empty(hidden, visible), torch.empty(hidden), torch.empty(visible), units)
    data = engine.draw(torch.empty(rows, visible))
    machine.free_energy(machine.gibbs(data, 1))
    machine.hidden_free_energy(machine.up.sample(data))
    machine.anneal(data, torch.empty(3), torch.empty(1, visible), torch.zeros(rows, dtype=torch.long, device="cpu"))


def launch_everything():
    cases = [(Tuning(most_looped_weights=most), *size) for size in SIZES for most in (0, 10**6)]
    cases += [(Tuning(small_tile=tile), *SIZES[0]) for tile in SMALL_TILES]
    cases += [(Tuning(large_tile=tile), *LARGE) for tile in LARGE_TILES]
    cases += [(Tuning(), 250, 53 * 21, 100, CategoricalUnits.build(53, torch.empty(0), categories=21))]
    for tuning, *case in cases:
        for launch in (launch_training, launch_sampling):
            launch(TritonBackend(torch.device("meta"), None, tuning), *case)


def describe(compiled, constants):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True).stdout))
    ptx = compiled.asm["ptx"]
    return {
        "name": compiled.name,
        "constants": {name: value for name, value in constants.items() if isinstance(value, int)},
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "two_byte_loads": len(re.findall(r"ld\.global(?:\.(?!v\d)[\w:]+)*\.[bufs]16\b", ptx)),
        "shared_memory": compiled.metadata.shared,
        "tensor_cores": "mma" in ptx,
    }


if __name__ == "__main__":
    # With a driver that only names the target, a launch is specialised and compiled as it would be on the card.
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}

    def compile_launch(_, kernel, programs, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=programs, **constants)
        if compiled.hash not in kernels:
            kernels[compiled.hash] = describe(compiled, constants)

    Launcher.__call__ = compile_launch
    with torch.device("meta"):
        launch_everything()
    print(json.dumps(list(kernels.values())))
