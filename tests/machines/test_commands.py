"""Recipes whose output is not UTF-8, or whose folder is taken or cannot be written to."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from torchstoch import cli
from torchstoch.__main__ import main

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path.stem for each in ("recipes", "torchstoch/_commands") for path in ROOT.glob(f"{each}/[!_]*.py"))


@pytest.fixture
def command(monkeypatch):
    """Runs the command with its output set to cp1252, as Windows sends it to a file, and returns that output."""

    def run(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["torchstoch", *map(str, flags)])
            patch.setattr(sys, "stdout", io.TextIOWrapper(log := io.BytesIO(), "cp1252", write_through=True))
            try:
                main()
            except SystemExit as stop:
                if stop.code:
                    raise
            return log.getvalue().decode("utf-8")

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_prints_in_utf_8(command, recipe):
    text = command(recipe, "--help")
    assert text.startswith("usage: torchstoch")
    assert "\\u" not in text


@pytest.mark.slow
def test_the_list_and_the_results_print_in_utf_8(command, tmp_path):
    assert "convergence-rates" in command()
    text = command("step-sizes", "--steps", 10, "--out", tmp_path)
    assert "The gap f − f* after" in text
    assert "η = 4" in text


def small_recipe(name, folder, *flags, work=lambda: None, shares=False):
    def main():
        parser = cli.parser(name, None)
        cli.add_resume_flags(parser)
        if shares:
            cli.share_out(parser)
        arguments = parser.parse_args(["--out", str(folder), *flags])
        work()
        if not shares:
            cli.write_metrics(arguments.out, {"by": name})

    cli.run(main)


def test_a_recipe_replaces_its_own_metrics_and_no_others(command, tmp_path):
    for _ in range(2):
        small_recipe("first", tmp_path)
    with pytest.raises(SystemExit, match="holds the results of first, which annealing would replace"):
        command("annealing", "--out", tmp_path)
    small_recipe("guest", tmp_path, shares=True)
    with pytest.raises(SystemExit, match="invalid literal"):
        small_recipe("second", tmp_path, "--overwrite", work=lambda: int("bad input"))
    assert "first" in (tmp_path / "metrics.json").read_text()
    small_recipe("first", tmp_path)
    small_recipe("second", tmp_path, "--overwrite")
    with pytest.raises(SystemExit, match="holds the results of second"):
        small_recipe("first", tmp_path)


def test_a_second_run_is_refused_and_the_first_ends_well(tmp_path):
    def intrude():
        for _ in range(2):
            with pytest.raises(SystemExit, match="another run is writing to"):
                small_recipe("first", tmp_path, "--overwrite", work=pytest.fail)

    small_recipe("first", tmp_path, work=intrude)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".recipe", "metrics.json"]


def test_a_killed_run_keeps_nobody_out(tmp_path):
    code = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    arguments = [sys.executable, "-c", code, tmp_path / ".lock"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(SystemExit, match="another run is writing to"):
            small_recipe("first", tmp_path)
        holder.kill()
    small_recipe("first", tmp_path)
    assert (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("folder", ["file", "file/folder"])
def test_a_folder_that_cannot_be_written_is_refused_before_any_work(command, tmp_path, monkeypatch, folder):
    monkeypatch.setattr("torchstoch.datasets.mnist", lambda *_, **__: pytest.fail("the data was read"))
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"--out .*file.* cannot be written to \(.+\); choose another folder"):
        command("mnist-classifier", "--out", tmp_path / folder)


def test_a_run_that_fails_leaves_no_empty_folders(tmp_path):
    with pytest.raises(SystemExit, match="invalid literal"):
        small_recipe("first", tmp_path / "runs" / "first", work=lambda: int("bad input"))
    assert list(tmp_path.iterdir()) == []
