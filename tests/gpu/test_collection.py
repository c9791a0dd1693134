import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
WITHOUT_MODULES = """
import sys, pytest
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *where: None if name in {absent} else find_spec(name, *where)
sys.exit(pytest.main(sys.argv[1:]))
"""


def needed_by(*distributions):
    found = set()
    waiting = list(distributions)
    while waiting:
        name = re.sub(r"[_.]", "-", waiting.pop().lower())
        if name not in found and any(metadata.distributions(name=name)):
            found.add(name)
            requirements = map(Requirement, metadata.requires(name) or [])
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_the_cuda_cases_are_collected_with_only_the_run_time_dependencies():
    needed = needed_by("torchstoch", "pytest", "pytest-xdist")
    owners = metadata.packages_distributions().items()
    absent = {module for module, names in owners if not needed & {re.sub(r"[_.]", "-", name.lower()) for name in names}}
    assert {"scipy", "polyagamma"} <= absent
    flags = ["tests", "--only-cuda", "--collect-only", "-q", "-p", "xdist"]
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_MODULES.format(absent=absent), *flags],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
    cases = [line for line in child.stdout.splitlines() if line.startswith("tests/") and "::" in line]
    for wanted in ("learns_the_digits[torch]", "learns_the_digits[graphs]", "learns_the_digits[triton]", "graphs-cuda"):
        assert any(wanted in case for case in cases)
    assert not [case for case in cases if re.search(r"[\[-](cpu|numba)[\]-]", case)]
