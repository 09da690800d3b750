import pytest

import mvh
from mvh.estimators.registry import model_class, model_names
from tests.estimators.helpers import Normal, make_arrays


def test_names_are_kebab_case():
    assert {"multi-view-harmonium", "rbm", "fols-gplvm", "group-nmf", "kernel-ridge-baseline"} <= set(model_names())
    assert model_class("mean-baseline") is model_class("MeanBaseline") is mvh.zoo.MeanBaseline


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'multi-view-harmonium'"):
        model_class("multi-view-harmonum")


def test_another_package_adds_a_model(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mvh.models]\nplain-normal = tests.estimators.helpers:Normal\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert model_class("plain-normal") is Normal
        Normal().fit(make_arrays()).save(tmp_path / "model.mvh")
        assert isinstance(mvh.load(tmp_path / "model.mvh"), Normal)
    with pytest.raises(ValueError, match="'plain-normal' is not installed"):
        mvh.load(tmp_path / "model.mvh")
