"""Imports run one way, and the optimizers stay light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A part may import the parts in earlier rows, and none in its own row.
LEVELS = [
    {
        "_checks",
        "_console",
        "_cuda_graphs",
        "_damping",
        "_two_sample",
        "_precision",
        "_processes",
        "_progress",
        "_transfers",
        "_warn",
    },
    {"_resampling", "_storage", "_seeds"},
    {"_units"},
    {"_kernels"},
    {"_data", "_modes"},
    {"optim", "mcmc"},
    {"nn", "linear"},
    {"serialization", "evaluation", "likelihood", "_tabular"},
    {"training", "datasets", "plots", "tables", "alignments", "analysis"},
    {"sklearn", "lightning", "transformers", "_gpu_check"},
    {"cli"},
    {"_commands"},
    {"__init__", "__main__"},
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imported_names(path):
    """The dotted name of everything that a file imports from torchstoch."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("torchstoch.")]


def test_imports_run_one_way():
    paths = list((ROOT / "torchstoch").rglob("*.py"))
    assert paths
    for path in paths:
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for other in {name.split(".")[1] for name in imported_names(path)} - {part}:
            assert LEVEL_OF[other] < LEVEL_OF[part], f"{path} imports {other}"
            assert (part, other) != ("nn", "optim"), path


def test_no_modules_import_each_other_in_a_circle():
    """Imports for annotations, and those inside functions, count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "torchstoch").rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_names(path)}
        for module, path in paths.items()
    }
    assert "torchstoch.nn._rbm" in graph["torchstoch.nn._dbn"]
    TopologicalSorter(graph).prepare()  # Its error names the circle.


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("[!_]*.py")), ids=lambda path: path.stem)
def test_recipes_use_public_names_only(recipe):
    assert not [name for name in imported_names(recipe) if "._" in name]


@pytest.mark.slow
def test_the_optimizers_load_nothing_heavy():
    heavy = {"numba", "matplotlib", "pandas", "torchvision"}
    code = f"import sys, torchstoch.optim; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
