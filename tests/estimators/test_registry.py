"""Models by name, including those of other packages."""

import sys

import pytest

import mvh
from mvh.cli import main
from mvh.estimators.registry import model_class, model_names
from tests.estimators.helpers import Normal, make_arrays

NORMAL = "tests.estimators.helpers:Normal"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package visible, with these lines as its entry points. Returns a function that removes it."""

    def install(package, *entries, **modules):
        (info := tmp_path / package / f"{package}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("\n".join(["[mvh.models]", *entries]))
        for name, source in modules.items():
            (info.parent / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        return lambda: sys.path.remove(str(info.parent))

    return install


def test_names_are_kebab_case():
    assert {"multi-view-harmonium", "rbm", "fols-gplvm", "group-nmf", "kernel-ridge-baseline"} <= set(model_names())
    assert model_class("mean-baseline") is model_class("MeanBaseline") is mvh.zoo.MeanBaseline


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'multi-view-harmonium'"):
        model_class("multi-view-harmonum")


def test_a_saved_model_needs_the_package_that_provided_it(install, tmp_path):
    remove = install("Plain_Models", f"PlainNormal = {NORMAL}")
    assert model_class("plain-normal") is Normal
    Normal().fit(make_arrays()).save(path := tmp_path / "model.mvh")
    assert isinstance(mvh.load(path), Normal)
    remove()
    with pytest.raises(ValueError, match=r"'plain-normal' is not installed\. Install the package 'plain-models'"):
        mvh.load(path)
    install("impostor", "plain-normal = mvh.zoo:MeanBaseline")
    with pytest.raises(ValueError, match="here that name belongs to 'impostor'"):
        mvh.load(path)


def test_broken_packages_break_no_other_model(install, tmp_path, capsys):
    faults = {
        "absent = no_such_module:Normal": "ModuleNotFoundError",
        "unparsable = unparsable:Normal": "SyntaxError",
        "quitting = quitting:Normal": "SystemExit",
        "misspelt = math:Normal": "AttributeError",
        "only-a-module = math": "must be a subclass",
        "malformed = not a reference": "is broken",
    }
    install("shoddy", *faults, unparsable="def (", quitting="raise SystemExit(1)")
    assert main(["models"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "can't be loaded" not in lines["rbm"]
    for entry, words in faults.items():
        assert words in lines[entry.split()[0]] and "shoddy" in lines[entry.split()[0]]
    for model in mvh.zoo.MeanBaseline(), Normal():
        model.fit(make_arrays()).save(tmp_path / "model.mvh")
        assert type(mvh.load(tmp_path / "model.mvh", energy=Normal)) is type(model)


def test_a_clash_of_names_is_reported(install, capsys):
    install("first", f"R_B_M = {NORMAL}", f"twin = {NORMAL}")
    install("second", "Twin = mvh.zoo:CCA")
    assert model_class("rbm") is mvh.zoo.RBM
    assert main(["models"]) == 0
    out, err = capsys.readouterr()
    assert "The model 'rbm' of the package first can't be used" in " ".join(err.split())
    assert "The packages second and first each register a model named 'twin'" in out
    with pytest.raises(ImportError, match="Keep only one"):
        model_class("twin")
