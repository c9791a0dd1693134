"""The public names and signatures as a page. Run this file to rewrite docs/api.md."""

import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
PARTS = [
    "",
    ".optim",
    ".nn",
    ".training",
    ".likelihood",
    ".tables",
    ".alignments",
    ".analysis",
    ".evaluation",
    ".mcmc",
    ".linear",
    ".datasets",
    ".plots",
    ".sklearn",
    ".lightning",
    ".transformers",
    ".cli",
]
HOOKS = ("extra_repr", "get_extra_state", "profile_hook_step")
RESULTS = ("Trace",)  # Users do not construct these.


def signature(function):
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = ... if isinstance(each.default, Path) else each.default  # It is in the user's home.
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def summary(value):
    text = (value.__doc__ or "").strip().partition("\n")[0]
    return "" if not text or text.startswith(getattr(value, "__name__", "?") + "(") else f": {text}"


def members(kind):
    """Those that torchstoch defines, in base classes too."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("torchstoch")]
    attributes = re.search(r"Attributes:\n((?: {4}.*\n?)+)", inspect.cleandoc(kind.__doc__ or ""))
    for name in re.findall(r"^ {4}(\w+):", attributes[1], re.MULTILINE) if attributes else []:
        yield f"  - `.{name}`"
    for name in sorted({name for base in own for name in vars(base) if not name.startswith(("_", "set_", "on_"))}):
        value = getattr(kind, name)
        if isinstance(value, property):
            yield f"  - `.{name}`{summary(value)}"
        elif callable(value) and name not in HOOKS:
            yield f"  - `.{name}{signature(value)}`{summary(value)}"


def page():
    lines = ["# API reference", "", "Every public name. `help(name)` gives its arguments, equations and an example."]
    for part in PARTS:
        module = importlib.import_module("torchstoch" + part)
        lines += ["", f"## {module.__name__}", ""]
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if isinstance(value, str):
                lines.append(f"- **`{name}`**: `{value!r}`")
                continue
            lines += [
                f"- **`{name}{'' if name in RESULTS else signature(value)}`**{summary(value)}",
                *(members(value) if inspect.isclass(value) else []),
            ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
