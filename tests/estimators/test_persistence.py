"""Saving and loading: what survives, and how a bad file is reported."""

import json
import os
import pickle
import stat
import sys

import numpy as np
import optax
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError

import mvh
from mvh.estimators import saving
from mvh.estimators.saving import pack, unpack
from mvh.estimators.settings import NotSaved
from tests.estimators.helpers import Normal, make_arrays, make_frames, make_mixed


class Wings(mvh.Energy):
    pass


class Fins(mvh.Energy):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mvh"


@pytest.fixture
def saved(path):
    Normal().fit(make_arrays()).save(path)
    return path


def round_trip(model, path, *classes):
    model.save(path)
    return mvh.load(path, energy=[Normal, *classes])


def test_a_loaded_model_gives_the_same_results(path):
    X = make_frames() | {"m": make_mixed().assign(flat=7.5, blank=np.nan, word="same")}
    model = Normal(random_state=0).fit(X)
    loaded = round_trip(model, path)
    assert (loaded.get_params(), loaded.notes_, loaded.seed_) == (model.get_params(), model.notes_, model.seed_)
    assert loaded.schema_.blocks == model.schema_.blocks
    for call in [lambda m: m.predict(X, "m"), lambda m: m.transform(X), lambda m: m.sample(3)["m"]]:
        pd.testing.assert_frame_equal(call(loaded), call(model), check_exact=True)
    assert loaded.score(X) == model.score(X)
    pd.testing.assert_series_equal(loaded.score_samples(X), model.score_samples(X))


@pytest.mark.parametrize(
    "columns",
    [
        [0, 5, 2],
        ["größe", "a/b.c", ""],
        [1, "1 ", 2.5],
        pd.MultiIndex.from_tuples([("x", 1), ("x", 2), ("y", 1)], names=["kind", "n"]),
    ],
)
@pytest.mark.parametrize("name", [0, "基因", "a/b.c", "__metadata__", "items", "shared", ""])
def test_awkward_names_survive(path, name, columns):
    a, b = make_frames(20).values()
    X = {"a": a, name: b.set_axis(columns, axis=1)}
    model = Normal(families={name: "gaussian"}).fit(X)
    loaded = round_trip(model, path)
    assert list(loaded.impute(X)) == ["a", name]
    assert loaded.families == {name: "gaussian"}
    pd.testing.assert_frame_equal(loaded.predict(X, name), model.predict(X, name))
    assert loaded.predict(X, name).columns.equals(X[name].columns)


def test_dates_as_column_names_still_match_after_loading(path):
    X = make_frames(20)
    X["b"].columns = pd.date_range("2020-01-01", periods=3)
    model = Normal().fit(X)
    expected = model.predict(X, "a")
    pd.testing.assert_frame_equal(round_trip(model, path).predict({"b": X["b"].iloc[:, ::-1]}, "a"), expected)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.just("array"), inner),
    max_leaves=8,
)


@given(values)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_plain_values_keep_their_types(value):
    content, arrays = pack(value)
    assert repr(unpack(json.loads(json.dumps(content, allow_nan=False)), arrays)) == repr(value)


def test_arguments_of_every_kind(path):
    extra = {
        1: (np.int64(2), np.float32(0.5), np.True_),
        "family": mvh.Binomial((2, 3), trials=4),
        "kind": mvh.Poisson,
        "energies": [Wings, Fins],
    }
    assert round_trip(Normal(extra=extra).fit(make_arrays()), path, Fins, Wings).extra == extra


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0).reshape(2, 3).T, np.array(3), np.zeros((0, 2)), np.eye(2) > 0, np.arange(9, dtype=">i4")[::2]],
)
def test_arrays_of_any_layout(path, array):
    loaded = round_trip(Normal(extra=array).fit(make_arrays()), path).extra
    assert loaded.shape == array.shape
    np.testing.assert_array_equal(loaded, array)


def test_models_nest_fitted_or_not(path):
    X = make_arrays()
    inner = Normal(1).fit(X)
    unfitted, fitted = round_trip(Normal(extra=[Normal(3, ridge=2.0), inner]).fit(X), path).extra
    assert unfitted.get_params() == Normal(3, ridge=2.0).get_params()
    assert not hasattr(unfitted, "schema_")
    np.testing.assert_array_equal(fitted.transform(X), inner.transform(X))


@pytest.mark.parametrize("code", [optax.sgd(0.1), lambda x: x, object(), np.random.RandomState(0)])
def test_code_among_the_arguments_is_left_out_and_that_is_stated(path, code):
    X = make_arrays()
    model = Normal(extra={"inner": Normal(extra=code)}).fit(X)
    loaded = round_trip(round_trip(model, path), path)
    np.testing.assert_array_equal(loaded.predict(X, "a"), model.predict(X, "a"))
    assert sum("extra__extra" in note and "could not be saved" in note for note in loaded.notes_) == 1
    with pytest.raises(ValueError, match="set_params"):
        loaded.fit(X)
    assert loaded.set_params(extra=None).fit(X).notes_ == []


def test_built_in_trainers_and_zoo_energies_need_no_help(path):
    class Own(mvh.PCD):
        pass

    extra = [
        mvh.MultiPrediction(likelihood=mvh.CD(3)),
        mvh.ParallelTempering(k=np.int32(2), temperatures=4),
        mvh.zoo.RBM.Energy,
    ]
    *loaded, own = round_trip(Normal(extra=[*extra, Own()]).fit(make_arrays()), path).extra
    assert repr(loaded[:2]) == "[MultiPrediction(likelihood=CD(k=3)), ParallelTempering(k=2, temperatures=4)]"
    assert loaded[2] is mvh.zoo.RBM.Energy
    assert own == NotSaved("Own")


def test_an_unregistered_class_must_be_passed(path):
    Normal(extra=Wings).fit(make_arrays()).save(path)
    with pytest.raises(ValueError, match=r"energy=Normal"):
        mvh.load(path)
    with pytest.raises(ValueError, match=r"got Normal, Fins.*energy=Wings"):
        mvh.load(path, energy=[Normal, Fins])
    with pytest.raises(ValueError, match="must be a class"):
        mvh.load(path, energy="Wings")


def test_an_unfitted_model_is_not_saved(path):
    with pytest.raises(NotFittedError):
        Normal().save(path)
    assert not path.exists()


def test_the_file_is_ordinary_and_alone(saved):
    (reference := saved.with_name("reference")).touch()
    assert stat.S_IMODE(saved.stat().st_mode) == stat.S_IMODE(reference.stat().st_mode)
    assert sorted(os.listdir(saved.parent)) == ["model.mvh", "reference"]
    with safetensors.safe_open(saved, "numpy") as file:
        assert json.loads(file.metadata()["mvh"])["format"] == 2


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def fail(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        Normal(1).fit(make_arrays()).save(saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == ["model.mvh"]


def test_truncation_anywhere_is_reported(saved):
    whole = saved.read_bytes()
    for size in [0, 5, 8, 12, *range(40, len(whole), 97), len(whole) - 1]:
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            mvh.load(saved, energy=Normal)


def test_a_changed_byte_is_never_loaded_as_another_model(saved):
    whole, X = saved.read_bytes(), make_arrays(3)
    expected = mvh.load(saved, energy=Normal).predict(X, "a")
    refused = 0
    for position in (positions := range(0, len(whole), 13)):
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            loaded = mvh.load(saved, energy=Normal)
        except ValueError as error:
            assert "damaged" in str(error) or "not an mvh model" in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(loaded.predict(X, "a"), expected)
    assert refused > 0.98 * len(positions)


@pytest.mark.parametrize(
    "contents",
    [b"id,a,b\n1,2,3\n" * 9, pickle.dumps({"weights": list(range(9))}), safetensors.numpy.save({"w": np.ones(2)})],
)
def test_foreign_files(path, contents):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="not an mvh model file"):
        mvh.load(path)


def test_folders_and_absent_files(tmp_path):
    with pytest.raises(ValueError, match="folder"):
        mvh.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="nothing"):
        mvh.load(tmp_path / "nothing")


def test_a_newer_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT", saving.FORMAT + 1)
        Normal().fit(make_arrays()).save(path)
    with pytest.raises(ValueError, match=rf"format {saving.FORMAT + 1}.*Upgrade"):
        mvh.load(path, energy=Normal)


@pytest.mark.parametrize("reference", [{"public": "load"}, {"model": "this:s"}, {"own": "this.s"}, {"module": "this"}])
def test_a_name_in_the_file_is_not_imported(path, reference):
    saving.write_archive(path, {"object": {"cls": {"class": reference}, "params": {"dict": []}}}, {})
    with pytest.raises(ValueError, match="Can't load"):
        mvh.load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("content", [[1, 2], {"unknown": 1}, {"array": "absent"}])
def test_an_archive_without_a_model(path, content):
    saving.write_archive(path, content, {})
    with pytest.raises(ValueError, match="Can't load"):
        mvh.load(path)
