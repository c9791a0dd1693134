"""Compile the optimizers' Triton kernels for GPUs that need not be there. Prints JSON.

The first and the last GPU get every dtype, and the others the variants that use the most registers.
"""

import json
import re
from types import SimpleNamespace

import torch
import triton
from compile_triton import describe
from triton.backends.compiler import GPUTarget

from torchstoch._kernels.optim.cuda import table
from torchstoch.optim._averaging import blending
from torchstoch.optim._rules import auto_step, sgd

CAPABILITIES = (80, 86, 89, 90, 100, 120)
CPU = torch.device("cpu")


def launch_trials(dtypes):
    """The checks at first use launch each kernel just as training does."""
    table._written([1], CPU)
    for dtype in dtypes:
        is_single = dtype == torch.float32
        auto_step._trial(True, CPU, dtype, dtype)
        sgd._trial(True, CPU, dtype, dtype, is_single)
        blending._trial(True, CPU, 4, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, dtype, is_single)


def build(device, capability):
    # With a driver that only names the target, a launch is specialised and compiled as it would be on the card.
    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}

    def compile_launch(kernel, programs, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
        if compiled.hash not in kernels:
            wide_loads = len(re.findall(r"ld\.global[\w.:]*\.(?:v[24]\.[bf]32|b64)\s+\{", compiled.asm["ptx"]))
            kernels[compiled.hash] = describe(compiled, constants) | {"wide_loads": wide_loads}

    table.launch = compile_launch
    launch_trials(list(table.TYPES) if capability in (CAPABILITIES[0], CAPABILITIES[-1]) else [torch.bfloat16])
    return list(kernels.values())


if __name__ == "__main__":
    torch.cuda.is_current_stream_capturing = lambda: False
    print(json.dumps({capability: build(device, capability) for device, capability in enumerate(CAPABILITIES)}))
