"""The target and families named by column."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import mvh
from mvh import zoo
from mvh.cli import main


@pytest.fixture(scope="module")
def loans():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(150, 1)) + 0.6 * rng.normal(size=(150, 4))
    columns = {"age": 40 + z[:, 0], "status": np.where(z[:, 1] > 0, "good", "bad"), "income": np.exp(z[:, 2] / 2)}
    return pd.DataFrame(columns | {"rooms": np.digitize(z[:, 3], [-1, 1]) * 10 + 5}, [f"p{i}" for i in range(150)])


@pytest.fixture(scope="module")
def model(loans):
    return zoo.LinearGaussian(1, 0, target="status", random_state=0).fit(loans)


def test_a_target_column_is_the_same_as_y_and_never_predicts_itself(loans, model, tmp_path):
    rest, y = loans.drop(columns="status"), loans["status"]
    expected = clone(model).fit(rest, y).predict_proba(rest)
    model.save(tmp_path / "m.mvh")
    for fitted in (
        model,
        mvh.load(tmp_path / "m.mvh"),
        clone(model).fit(loans, y),
        clone(model).fit(loans, y.to_numpy()),
    ):
        for X in loans, rest, loans.assign(status="unheard of").iloc[:, ::-1]:
            pd.testing.assert_frame_equal(fitted.predict_proba(X), expected)
        assert list(fitted.impute(rest)["view0"]) == list(loans)
    assert list(model.classes_) == ["bad", "good"] and model.n_features_in_ == 3
    assert model.score(loans) == model.score(rest, y) == model.score(loans, y)
    assert model.predict(loans.to_numpy()).tolist() == model.predict(rest.to_numpy()).tolist()
    assert 0.1 < cross_val_score(model, loans, y, cv=2).mean() < 0.8


def test_any_column_can_be_predicted_from_the_rest(loans, model):
    filled, spread = (part["view0"]["income"] for part in model.impute(loans.assign(income=np.nan), return_std=True))
    for X in loans, loans.drop(columns="income"):
        mean, std = model.predict(X, "income", return_std=True)
        pd.testing.assert_series_equal(mean, filled)
        pd.testing.assert_series_equal(std, spread)
    with pytest.raises(ValueError, match="Did you mean 'income'"):
        model.predict(loans, "incom")
    with pytest.raises(ValueError, match="Column 'age' of view 'view0' has no classes"):
        model.predict_proba(loans, "age")


def test_the_table_comes_back_whole(loans, model):
    (filled,) = model.impute(loans).values()
    pd.testing.assert_frame_equal(filled, loans, check_dtype=False)
    assert list(model.sample(3)["view0"]) == list(loans)
    np.testing.assert_array_equal(model.sample(2, given=loans[:3])["view0"][1], loans[:3].to_numpy())


def test_families_are_named_by_column(loans):
    flat = {"income": "lognormal", "rooms": "categorical"}
    for families in flat, {"t": flat}:
        assert zoo.MeanBaseline(families=families).fit({"t": loans}).families_ == {
            "t": "gaussian+lognormal+categorical"
        }
    assert zoo.MeanBaseline(families={"t": flat}, target="income").fit({"t": loans}).families_["income"] == "lognormal"
    assert zoo.MeanBaseline(families={0: {1: "ordinal"}}).fit({0: np.eye(3)}).families_ == {0: "bernoulli+ordinal"}
    both = {"t": loans, "income": loans[["age"]]}
    assert zoo.MeanBaseline(families={"income": "ordinal"}).fit(both).families_["income"] == "ordinal"
    for options, message in [
        ({"target": "age"}, "'age' is ambiguous: the views 't', 'income'"),
        ({"families": {"age": "ordinal"}}, "'age' in families is ambiguous"),
        ({"families": {"t": {"room": "ordinal"}}}, "no column 'room'.*Did you mean 'rooms'"),
        ({"families": {"status": "poisson"}}, "'status' of view 't' holds labels"),
        ({"families": {"rooms": mvh.Poisson(1)}}, "must be given by name"),
    ]:
        with pytest.raises(ValueError, match=message):
            zoo.MeanBaseline(**options).fit(both)


def test_a_comparison_takes_columns(loans):
    models = {"ridge": zoo.RidgeBaseline(target="status", families={"income": "lognormal", "rooms": "categorical"})}
    table = mvh.compare(models, loans[:100], loans[100:])
    assert "view0 -> status" in set(table["task"]) and table["value"].notna().all()


def test_the_command_line_takes_columns(loans, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loans.rename_axis("id").to_csv("loans.csv")
    loans.rename_axis("id").drop(columns="status").to_csv("new.csv")
    flags = "loans.csv --model ridge-baseline --target status --family income=lognormal"
    for command in f"fit {flags}", f"compare {flags}", "impute model.mvh new.csv":
        assert not main(command.split())
    assert "loans -> status" in capsys.readouterr().out
    assert list(pd.read_csv("filled/loans.csv", index_col=0)) == list(loans)
    for file in "loans.csv", "new.csv":
        assert not main(f"predict model.mvh {file} -o from_{file}".split())
    assert (tmp_path / "from_new.csv").read_text() == (tmp_path / "from_loans.csv").read_text()
    assert not main(["predict", "model.mvh", "new.csv", "--view", "income", "--std"])
    assert capsys.readouterr().out.startswith("id,income,income_std")
