"""Every recipe, shrunken, on the simulated device."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from torchstoch import datasets, linear, mcmc
from torchstoch.__main__ import main

RECIPES = {path.stem.replace("_", "-") for path in Path(__file__).parents[2].glob("recipes/[!_]*.py")}
# These are made of many tiny steps, so a GPU would only slow them down.
SMALL = {
    "annealing": "--steps 10",
    "bayesian-regression": "--points 8",
    "convergence-rates": "",
    "matrix-completion": "--rank 2",
    "metropolis-mixture": "--draws 10",
    "model-comparison": "--degree 1 --particles 64",
    "step-sizes": "--steps 10",
}
LARGE = {
    "allreduce": "--rows 100",
    "anytime": "--steps 80",
    "clusters": "--hidden 4 --epochs 1 --samples 10",
    "mnist-classifier": "--hidden 8 --epochs 1 --fine-epochs 1 --classifier-only",
    "mnist-dbn": "--hidden 8 4 --epochs 1",
    "mnist-inpaint": "--epochs 1 --digits 20 --steps 2",
    "mnist-optimizers": "--epochs 1",
    "mnist-rbm": "--hidden 4 --epochs 1",
    "mnist-sbn": "--hidden 3 2 --epochs 1 --rows 20 --test-rows 5 --ais-steps 2",
    "pegasos": "--epochs 1",
    "protein-family": "--sites 10 --sequences 100 --hidden 4 --epochs 1",
}
CONSTANTS = {"SAMPLE_SWEEPS": 20, "GIBBS_SWEEPS": 20, "PICTURES": 10, "PASSES": 20, "RUNS": 2, "NEIGHBOURS": (1, 3)}


def capped(function, **limits):
    def call(*arguments, **options):
        lowered = {name: min(options.get(name, most), most) for name, most in limits.items()}
        return function(*arguments, **options | lowered)

    return call


@pytest.fixture
def run(tmp_path, monkeypatch):
    whole = datasets.mnist
    monkeypatch.setattr(mcmc, "sample", capped(mcmc.sample, warmup=10, draws=CONSTANTS["PASSES"]))
    monkeypatch.setattr(mcmc, "smc", capped(mcmc.smc, most_moves=2))
    monkeypatch.setattr(linear, "low_rank", capped(linear.low_rank, epochs=2))

    def run(name, flags):
        rows = 510 if name == "mnist-inpaint" else 200  # It holds 500 out.
        monkeypatch.setattr(datasets, "mnist", lambda train=True: tuple(each[:rows] for each in whole(train=False)))
        recipe = import_module(f"torchstoch_recipes.{name.replace('-', '_')}")
        for constant in CONSTANTS.keys() & vars(recipe).keys():
            monkeypatch.setattr(recipe, constant, CONSTANTS[constant])
        if hasattr(recipe, "log_likelihood"):
            monkeypatch.setattr(recipe, "log_likelihood", capped(recipe.log_likelihood, steps=20))
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path), *flags.split()])
        recipe.main()

    return run


def test_no_recipe_is_left_out():
    assert {*SMALL, *LARGE} == RECIPES


@pytest.mark.parametrize("name", SMALL)
def test_small_recipes_default_to_the_cpu(gpu, run, name, capsys):
    with pytest.raises(SystemExit):
        run(name, "--help")
    assert "works (default: cpu)" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # Runs this short are known to be poor.
@pytest.mark.parametrize("name", [*LARGE, *SMALL])
def test_a_recipe_runs_on_a_gpu_and_its_files_load_anywhere(proven_gpu, run, name, tmp_path):
    run(name, LARGE[name] if name in LARGE else f"{SMALL[name]} --device cuda")
    assert proven_gpu.launches > 10
    assert (tmp_path / "metrics.json").exists()
    places = set()
    for path in [*tmp_path.glob("*.pt"), *tmp_path.glob("*.checkpoint")]:
        torch.load(path, map_location=lambda storage, place: places.add(place) or storage)
    assert places <= {"cpu"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_commands_for_files_run_on_a_gpu(proven_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{'abc'[row % 3]},{row % 2},{row * 0.37 if row % 7 else ''}\n" for row in range(60))
    Path("rows.csv").write_text("kind,flag,size\n" + "".join(rows))
    for flags in (
        "train rows.csv --hidden 4 --epochs 2",
        "sample out/model.pt --count 5",
        "score out/model.pt rows.csv",
        "impute out/model.pt rows.csv",
    ):
        launches = proven_gpu.launches
        monkeypatch.setattr(sys, "argv", ["torchstoch", *flags.split(), "--out", "out"])
        main()
        assert proven_gpu.launches > launches + 10
