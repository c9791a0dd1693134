"""The latest release, from this repository's history, in a process of its own, so that it can take turns in a run."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

COMMIT = "80a56c8"
_SERVER = """
import sys
from torchstoch import datasets
from torchstoch.nn import RBM
from torchstoch.training import fit
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@contextmanager
def unpacked_release() -> Iterator[tuple[str, dict[str, str]]]:
    """Yield a folder that holds the release, and the environment in which Python finds it there."""
    with TemporaryDirectory() as folder:
        archive = ["git", "archive", COMMIT, "torchstoch", "recipes"]
        contents = subprocess.check_output(archive, cwd=Path(__file__).parent.parent)
        subprocess.run(["tar", "-x"], input=contents, cwd=folder, check=True)
        Path(folder, "recipes").rename(Path(folder, "torchstoch_recipes"))
        yield folder, os.environ | {"PYTHONPATH": os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])}


@contextmanager
def latest_release(setup: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that runs a line of code under the release, after the line `setup`, and waits for it."""
    with unpacked_release() as (folder, environment):
        command = [sys.executable, "-c", _SERVER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as server:

            def run(line: str) -> None:
                print(line, file=server.stdin, flush=True)
                if not server.stdout.readline():
                    raise RuntimeError(f"the release failed at: {line}")

            run(f"assert datasets.__file__.startswith({os.path.realpath(folder)!r}); {setup}")
            yield run
