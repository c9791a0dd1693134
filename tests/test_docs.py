import re
from pathlib import Path

import public_api
import pytest

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    """Those of a page build on each other, and those of the README stand alone."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(name):
        exec(compile(example, name, "exec"), {} if name == "README.md" else names)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_public_names_and_signatures_are_as_listed():
    assert public_api.PAGE.read_text("utf-8") == public_api.page(), "if you only added, run tests/public_api.py"


def test_the_gallery_has_every_recipe():
    recipes = {path.stem.replace("_", "-") for path in ROOT.glob("recipes/[!_]*.py")}
    assert set(re.findall(r"^## (.*)", PAGES["gallery.md"].read_text("utf-8"), re.MULTILINE)) == recipes
