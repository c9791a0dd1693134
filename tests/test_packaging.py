import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_has_every_file_and_works_alone(tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "dist"),
    )
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, capture_output=True, check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())

    folders = {"torchstoch": "torchstoch", "data": "torchstoch_data", "recipes": "torchstoch_recipes"}
    for folder, package in folders.items():
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
        assert {f"{package}/{file.as_posix()}" for file in files} <= packed

    code = "import torchstoch.datasets as s, torchstoch_data as d; print(d.__file__, s.mnist(False)[1][0])"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True)
    assert result.stdout.strip() == f"{tmp_path}/site/torchstoch_data/__init__.py tensor(7)"
