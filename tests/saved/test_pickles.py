"""What earlier releases pickled must open whole and give the same results. Never regenerate it; add a new folder."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal
from sklearn.base import clone

import mvh
from mvh.estimators.registry import kebab
from mvh.estimators.settings import NotSaved
from tests.saved.answers import answer, raw_views, training_views
from tests.saved.own_energy import Wings

FOLDERS = sorted(Path(__file__).parent.glob("pickles-*"))
PATHS = {path.stem: path for folder in FOLDERS for path in folder.glob("*.pickle")}
RECORDS = {name: x for folder in FOLDERS for name, x in json.loads((folder / "expected.json").read_text()).items()}
NEVER_READ = {"temporal-harmonium": {"_log_z"}}
"""Attributes that loading a file sets, and that a fit has never set because the model has no use for them."""


def opened(name):
    return pickle.loads(PATHS[name].read_bytes())


def fitted_states(name):
    """The model as its fit left it, and after use if that added to its state."""
    return [opened(f"{name}.{stage}") for stage in ("fitted", "used") if f"{name}.{stage}" in PATHS]


def assert_answers(model, expected):
    for question, numbers in expected.items():
        assert_allclose(answer(model, question), numbers, atol=2e-3, err_msg=question)


@pytest.mark.parametrize("name", RECORDS)
def test_a_model_has_its_arguments_and_any_that_were_added_since(name):
    for model in (opened(f"{name}.unfitted"), *fitted_states(name)):
        assert RECORDS[name]["arguments"].items() <= model.get_params().items()
        assert repr(model).startswith(f"{type(model).__name__}(")
        assert repr(clone(model)) == repr(pickle.loads(pickle.dumps(model))) == repr(model)
        assert model.set_params(random_state=1).random_state == 1


@pytest.mark.parametrize("name", RECORDS)
def test_a_fitted_model_answers_as_it_did_and_can_be_saved(name, tmp_path):
    record = RECORDS[name]
    for model in fitted_states(name):
        assert [attribute for attribute in record["attributes"] if not hasattr(model, attribute)] == []
        assert_answers(model, record["answers"])
        model.save(tmp_path / "model.mvh")
        loaded = mvh.load(tmp_path / "model.mvh", energy=Wings)
        assert_answers(loaded, {"mean": record["answers"]["mean"]})
        # Whatever today's models have, such as a fitted attribute that is newer than the pickle, it must have too.
        current = [key for key in dir(loaded) if key in vars(loaded) or (key.endswith("_") and hasattr(loaded, key))]
        assert {key for key in current if not hasattr(model, key)} <= NEVER_READ.get(name, set())


@pytest.mark.parametrize(
    "name",
    ["multi-view-harmonium.unfitted", "multi-view-harmonium.fitted", "stack.unfitted", "ridge-baseline.used"],
)
def test_a_model_fits_as_a_new_one_does(name):
    model = opened(name)
    new = clone(model).fit(training_views())
    assert_array_equal(answer(model.fit(training_views()), "mean"), answer(new, "mean"))
    assert model.score(training_views()) > 0.3


@pytest.mark.parametrize("stage", ["unfitted", "fitted"])
def test_an_argument_that_was_code_is_still_marked_as_not_saved(stage):
    model = opened(f"not-saved.{stage}")
    assert isinstance(model.optimizer, NotSaved)
    with pytest.raises(ValueError, match=r"optimizer .* could not be saved"):
        model.fit(training_views())


def test_trainers_have_their_arguments():
    expected = [
        mvh.CD(2),
        mvh.PCD(3, chains=7),
        mvh.ParallelTempering(temperatures=4),
        mvh.MultiPrediction(sweeps=5, likelihood=mvh.PCD()),
    ]
    assert [repr(clone(trainer)) for trainer in opened("trainers")] == list(map(repr, expected))


def assert_same_view(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, pd.DataFrame):  # Text has had a dtype of its own since pandas 3.
        assert_frame_equal(
            found.convert_dtypes(),
            expected.convert_dtypes(),
            check_index_type=False,
            check_column_type=False,
            check_categorical=False,
        )
    elif isinstance(found, pd.Series):
        assert_series_equal(found, expected, check_index_type=False)
    else:
        assert_array_equal(*(x if isinstance(x, np.ndarray) else x.toarray() for x in (found, expected)), strict=True)


@pytest.mark.parametrize("name", ["arrays", "frames", "sparse", "chosen rows", "file"])
def test_views_hold_their_rows(name, tmp_path):
    current = {kind: mvh.Views(raw) for kind, raw in raw_views().items()}
    current["chosen rows"] = current["frames"][[2, 0]]
    raw_views()["frames"]["partial"].rename_axis("id").to_csv(tmp_path / "partial.csv")
    current["file"] = mvh.read_views({"partial": tmp_path / "partial.csv"})
    found, expected = opened("views")[name], current[name]
    assert repr(found) == repr(expected)
    for view in expected:
        assert_same_view(found[view], expected[view])
        assert_same_view(found[[1, 0]][view], expected[[1, 0]][view])


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.parametrize("name", ["arrays", "frames", "sparse"])
def test_views_can_be_fitted(name):
    views = opened("views")[name], mvh.Views(raw_views()[name])
    found, expected = (mvh.zoo.MeanBaseline().fit(x).impute(x) for x in views)
    for view in expected:
        assert_same_view(found[view], expected[view])


def test_every_model_of_the_zoo_has_a_pickle():
    assert set(map(kebab, mvh.zoo.__all__)) <= set(RECORDS)
