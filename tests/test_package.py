"""The wheel, the public names and the order of imports."""

import ast
import graphlib
import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mvh

ROOT = Path(__file__).parents[1]
ORDER = [
    "families",
    "energies",
    "inference",
    "training",
    "data",
    "schema",
    "estimators",
    "datasets",
    "evaluation",
    "cli",
    "testing",
]
PURE = ORDER[:4]
MODULES = "zoo", "datasets", "evaluation", "extend", "testing"
PUBLIC = {"mvh": mvh, **{f"mvh.{name}": getattr(mvh, name) for name in MODULES}, "mvh.zoo.terms": mvh.zoo.terms}
IMPURE_MODULES = ("pandas", "matplotlib", "PIL", "tqdm", "logging", "safetensors", "pathlib", "shutil", "tempfile")
IMPURE_CALLS = {"print", "open", "input", "save", "savez", "savetxt", "load", "restore", "loadtxt", "memmap", "tofile"}


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if not path.is_relative_to(ROOT / "mvh" / "zoo")]


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def reached(path):
    """The dotted names that a file imports, or reaches as attributes of what it has imported from mvh."""
    bound = {}
    for node in nodes(path):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            assert not getattr(node, "level", 0), f"{path} has a relative import, which this check can't follow."
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bound[alias.asname or alias.name] = name
            yield name
    for node in nodes(path):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", ast.unparse(node)):
            first, _, rest = ast.unparse(node).partition(".")
            if bound.get(first) in PUBLIC:
                yield f"{bound[first]}.{rest}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


def package_of(name):
    """The package of mvh that a dotted name belongs to, even if it is reached as `mvh.Name`."""
    first, second, *_ = *name.split("."), None
    return mvh._HOMES.get(second, second or "").partition(".")[0] if first == "mvh" else None


def is_public(name):
    module = max((module for module in PUBLIC if f"{name}.".startswith(f"{module}.")), key=len)
    return name == module or name.removeprefix(f"{module}.").partition(".")[0] in (
        *PUBLIC[module].__all__,
        "__version__",
    )


def test_the_wheel_has_every_module(tmp_path):
    for name in "mvh", "zoo":
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert wheel.name.startswith(f"mvh-{mvh.__version__}-")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {path.relative_to(ROOT).as_posix() for path in sources("mvh")} | {"mvh/py.typed"}
    assert packed == expected | {f"mvh/{path.relative_to(ROOT).as_posix()}" for path in sources("zoo")}


def test_every_package_has_its_place():
    assert {path.parent.name for path in (ROOT / "mvh").glob("*/__init__.py")} - {"zoo"} == set(ORDER)


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_those_before_it(package):
    barred = {*ORDER[ORDER.index(package) + 1 :], "zoo"}
    found = {(path.name, package_of(name)) for path in sources(f"mvh/{package}") for name in reached(path)}
    allowed = {pair for pair in found if pair[1] == "zoo" and (package == "cli" or pair[0] == "registry.py")}
    assert {pair for pair in found if pair[1] in barred} == allowed


def test_the_top_level_helpers_import_no_package():
    helpers = [path for path in (ROOT / "mvh").glob("*.py") if path.stem not in ("__main__", "extend")]
    assert [
        (path.name, name) for path in helpers for name in reached(path) if package_of(name) in (*ORDER, "zoo")
    ] == []


def test_the_zoo_imports_only_mvh_and_its_extension_interface():
    allowed = {f"{module.__name__}.{name}" for module in (mvh, mvh.extend) for name in module.__all__}
    allowed -= {"mvh.compare", "mvh.datasets", "mvh.evaluation", "mvh.testing"}
    found = {(path.name, name) for path in sources("zoo") for name in reached(path) if name.startswith("mvh.")}
    outside = {pair for pair in found if not pair[1].startswith("mvh.zoo") and pair[1] not in allowed}
    assert found and outside == set()


def test_the_engine_names_no_model():
    """Docstrings may give examples. Code may not, but for the tables of names and the command line's defaults."""
    models = {*mvh.zoo.__all__, "windows", "prototype", "PROTOTYPE", "FactorMixture"}
    for path in (path for package in ORDER[: ORDER.index("datasets")] for path in sources(f"mvh/{package}")):
        words = {
            node.attr for node in nodes(path) if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        }
        words |= {node.value for node in nodes(path) if isinstance(node, ast.Constant)}
        words |= {name.rpartition(".")[2] for name in reached(path)}
        assert path.name == "registry.py" or not words & models, path
        assert not re.search(r"energy_?\.factors|attr\(.*\"factors\"", path.read_text("utf-8")), path


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in sources("mvh") + sources("zoo")}
    paths = {re.sub("^zoo", "mvh.zoo", name): path for name, path in paths.items() if "__" not in name}
    imports = {
        module: {found for name in reached(path) for found in (name, name.rpartition(".")[0]) if found in paths}
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(paths)


def test_a_zoo_model_has_no_sampler_and_no_gradient():
    barred = ("grad", "value_and_grad", "jvp", "vjp", "scan", "fori_loop", "while_loop", "gibbs")
    own_algorithms = ROOT / "zoo" / "baselines", ROOT / "zoo" / "temporal_harmonium"
    for path in (path for path in sources("zoo") if not any(map(path.is_relative_to, own_algorithms))):
        assert [name for name in called(path) if name in barred] == [], path.name


@pytest.mark.parametrize("package", PURE)
def test_the_engine_uses_no_tables_files_or_printing(package):
    for path in sources(f"mvh/{package}"):
        assert [name for name in reached(path) if name.partition(".")[0] in IMPURE_MODULES] == [], path.name
        assert IMPURE_CALLS.isdisjoint(called(path)), path.name


def called(path):
    return [ast.unparse(node.func).rpartition(".")[2] for node in nodes(path) if isinstance(node, ast.Call)]


@pytest.mark.parametrize("folder", ["experiments", "examples"])
def test_scripts_use_public_names_only(folder):
    found = [(path.name, name) for path in sources(folder) for name in reached(path) if package_of(name)]
    assert found and [pair for pair in found if not is_public(pair[1])] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_no_submodule_shares_a_public_name(name):
    """Importing it would replace the function of that name."""
    submodules = {found.name for found in pkgutil.iter_modules(getattr(PUBLIC[name], "__path__", []))}
    assert [shared for shared in submodules & set(PUBLIC[name].__all__) if f"{name}.{shared}" not in PUBLIC] == []


@pytest.mark.parametrize("module", PUBLIC.values(), ids=PUBLIC)
def test_every_public_name_exists_and_is_documented(module):
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
    assert [name for name in module.__all__ if not getattr(module, name).__doc__ or name not in manual] == []


def test_the_site_builds_with_every_public_name_and_fetches_nothing(tmp_path):
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path), strict=True))
    pages = {path.relative_to(tmp_path).as_posix(): path.read_text("utf-8") for path in tmp_path.rglob("*.html")}
    for package, module in PUBLIC.items():
        marked = re.findall("<h2.*?</h2>", pages[f"api/{package}.html"], re.S)
        headings = [re.search(r"[\w.]+", re.sub("<[^>]+>", "", heading))[0] for heading in marked]
        assert headings == [f"{package}.{name}" for name in module.__all__ if f"{package}.{name}" not in PUBLIC]
    assert re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^>]*', "".join(pages.values())) == []
