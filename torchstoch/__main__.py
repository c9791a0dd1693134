"""`torchstoch NAME ...` runs the recipe NAME, and a bare `torchstoch` lists the recipes."""

import ast
import runpy
import sys
from importlib import resources
from pathlib import Path

from ._console import write_utf8


def main() -> None:
    folder = Path(str(resources.files("torchstoch_recipes")))
    recipes = {path.stem.replace("_", "-"): path for path in sorted(folder.glob("[!_]*.py"))}
    name = sys.argv[1].replace("_", "-") if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        write_utf8()
        print("usage: torchstoch RECIPE [--help] [flags]\n\nrecipes:")
        for name, path in recipes.items():
            summary = ast.get_docstring(ast.parse(path.read_bytes())) or ""
            print(f"  {name:<20}{summary.partition(chr(10))[0]}")
        print(f"\nTo change one, copy it from {folder}")
    elif name in recipes:
        del sys.argv[1]
        runpy.run_path(str(recipes[name]), run_name="__main__")
    else:
        sys.exit(f"error: there is no recipe {sys.argv[1]!r}; choose from {', '.join(recipes)}")


if __name__ == "__main__":
    main()
