"""Count what the host does for `make mnist` on each path, on the simulated GPU of the tests. It needs no GPU.

Graphs and Triton kernels are counted but not run, unless --compute is given, which takes a long time.
"""

import argparse
import os
import sys
import tempfile
import warnings
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from report import print_table

from torchstoch.__main__ import main as run_recipe

COUNTS = ("launches", "replays", "captured", "waits")


def count(backend: str, arguments: argparse.Namespace) -> list[str]:
    from simulated_device import SimulatedDevice

    with tempfile.TemporaryDirectory() as out, SimulatedDevice(is_dry=not arguments.compute) as gpu:
        sys.argv = ["torchstoch", "mnist-dbn", "--backend", backend, "--out", out]
        with gpu.with_triton() if backend == "triton" else nullcontext(), redirect_stdout(sys.stderr):
            run_recipe()
    for what in COUNTS if arguments.places else ():
        for (module, function), times in gpu.places[what].most_common(arguments.places):
            print(f"{backend} {what}: {times:,} in {module}.{function}")
    return [backend, *(f"{getattr(gpu, what):,}" for what in COUNTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=["torch", "graphs", "triton"], default=["graphs", "triton"])
    parser.add_argument("--compute", action="store_true", help="run the graphs and kernels too")
    parser.add_argument("--places", type=int, default=0, help="list so many of the functions with the highest counts")
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    warnings.simplefilter("default" if arguments.compute else "ignore")
    header = ["Path", "Launches", "Of which graphs", "Recorded in graphs", "Waits"]
    print_table("What the host does for `make mnist`", header, (count(name, arguments) for name in arguments.backends))


if __name__ == "__main__":
    main()
