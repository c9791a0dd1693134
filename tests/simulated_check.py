"""The child of `torchstoch check-gpu`, shrunken, on the simulated device. FAULT names something to break on purpose."""

import os
from importlib import import_module

from simulated_device import SimulatedDevice

from torchstoch._gpu_check import timing, trials


def shrink(set_attribute):
    set_attribute(trials, "_CHAINS", 4000)
    set_attribute(trials, "_SWEEPS", 9)
    set_attribute(trials, "_STEPS", 7)
    set_attribute(trials, "_BLOCK", 3)
    set_attribute(trials, "_EARLY_CAPTURES", {3: 1, 1: 1})
    set_attribute(trials, "_SHAPES", [(20, 70, 33)])
    for name, value in {"_SMALL": timing.Size(6, 4, 5), "_LARGE": timing.Size(8, 4, 5), "_SWEEPS": 1}.items():
        set_attribute(timing, name, value)
    set_attribute(timing, "_LOOPED", [timing.Size(6, 4, 5)])
    set_attribute(timing, "LONGEST", 2)


if __name__ == "__main__":
    shrink(setattr)
    if os.environ.get("FAULT") == "crash":
        import_module("simulated_graphs").Graph.replay = lambda _: os.abort()
    with SimulatedDevice():
        import_module("torchstoch._gpu_check.__main__").main()
