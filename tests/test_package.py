"""The wheel, the public names and the order of imports."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mvh

ROOT = Path(__file__).parents[1]
ORDER = ["families", "energies", "inference", "training", "data", "estimators", "datasets", "evaluation", "cli"]


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if not path.is_relative_to(ROOT / "mvh" / "zoo")]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_wheel_has_every_module(tmp_path):
    for name in "mvh", "zoo":
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {path.relative_to(ROOT).as_posix() for path in sources("mvh")} | {"mvh/py.typed"}
    assert packed == expected | {f"mvh/{path.relative_to(ROOT).as_posix()}" for path in sources("zoo")}


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_those_before_it(package):
    later = [f"mvh.{name}." for name in ORDER[ORDER.index(package) + 1 :]]
    barred = (*later, *(["mvh.zoo."] * (package != "cli")), *(["pandas."] * (ORDER.index(package) < 4)))
    found = [(path.name, name) for path in sources(f"mvh/{package}") for name in imported(path)]
    assert [pair for pair in found if f"{pair[1]}.".startswith(barred)] == []


@pytest.mark.parametrize("module", ["mvh", "zoo", "datasets", "evaluation"])
def test_every_public_name_exists_and_is_documented(module):
    module = mvh if module == "mvh" else getattr(mvh, module)
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in module.__all__ if not getattr(module, name).__doc__ or name not in manual] == []
