"""`torchstoch NAME ...` runs the command or the recipe NAME, and a bare `torchstoch` lists them."""

import ast
import runpy
import sys
from importlib import import_module, resources
from pathlib import Path

from ._console import write_utf8


def _scripts(folder: Path) -> dict[str, Path]:
    return {path.stem.replace("_", "-"): path for path in sorted(folder.glob("[!_]*.py"))}


def _print_summaries(title: str, scripts: dict[str, Path]) -> None:
    print(f"\n{title}:")
    for name, path in scripts.items():
        summary = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        print(f"  {name:<20}{summary.partition(chr(10))[0]}")


def main() -> None:
    folder = Path(str(resources.files("torchstoch_recipes")))
    commands = _scripts(Path(__file__).parent / "_commands")
    recipes = _scripts(folder)
    name = sys.argv[1].replace("_", "-") if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        write_utf8()
        print("usage: torchstoch NAME [--help] [flags]")
        _print_summaries("commands", commands)
        _print_summaries("recipes", recipes)
        print(f"\nTo change a recipe, copy it from {folder}")
    elif name in commands:
        from . import cli

        del sys.argv[1]
        cli.run(import_module(f"torchstoch._commands.{commands[name].stem}").main)
    elif name in recipes:
        del sys.argv[1]
        runpy.run_path(str(recipes[name]), run_name="__main__")
    else:
        sys.exit(f"error: there is no command or recipe {sys.argv[1]!r}; choose from {', '.join(commands | recipes)}")


if __name__ == "__main__":
    main()
