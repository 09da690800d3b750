"""Each command, run on small files."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mvh import load, read_views, zoo
from mvh.cli import demo
from mvh.cli.fitting import _share_settings
from mvh.cli.models import find_class, parse_settings

RIDGE = "--model ridge-baseline"


def table(source):
    return pd.read_csv(source, index_col=0, dtype={"id": str})


def test_fit_then_predict_joins_by_id(mvh, tables):
    fitted = mvh(f"fit a=a.csv {RIDGE} b=b.csv")
    assert "a.csv: ids are in the first column, because its header 'id' is id-like" in fitted.err
    assert fitted.err.count("All 60 ids matched") == 1 and not fitted.out
    predicted = mvh("predict model.mvh a=a.csv --view b -o -")
    pd.testing.assert_frame_equal(table(io.StringIO(predicted.out)), tables["b"], atol=0.1)
    assert mvh("predict model.mvh a.csv").out == predicted.out


def test_new_files_may_differ_in_form(mvh, tables):
    mvh(f"fit a.csv b.csv {RIDGE}")
    mvh("predict model.mvh a.csv -o clean.csv")
    other = tables["a"].iloc[:, ::-1].set_axis([" GENE  C", "GENE b", "gene a "], axis=1)
    other.T.to_csv("new.csv", sep=";", decimal=",", encoding="utf-16")
    result = mvh("predict model.mvh --transpose a=new.csv -o new.xlsx")
    assert "lacks" not in result.err
    pd.testing.assert_frame_equal(read_views({"b": "new.xlsx"})["b"], table("clean.csv"), check_names=False)


def test_transpose_one_view(mvh, tables):
    tables["a"].T.to_csv("a.csv")
    assert "--transpose" in mvh(f"fit a.csv b.csv {RIDGE}", status=2).err
    assert "60 rows: a (3 columns), b (2 columns)" in mvh(f"fit --transpose-view a a=a.csv b=b.csv {RIDGE}").err


def test_id_column_for_one_view_and_no_ids(mvh, tables):
    tables["b"].assign(tube=tables["b"].index).to_csv("b.csv", index=False)
    assert "ids are in column 'tube', as asked" in mvh(f"fit a.csv b.csv --id b=tube {RIDGE}").err
    tables["b"].to_csv("b.csv", index=False)
    assert "note: a.csv: left out 'id'" in mvh(f"fit a.csv b.csv --no-id {RIDGE}").err
    out = mvh("predict model.mvh a.csv --no-id").out
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out)), tables["b"], atol=0.1)


def test_one_new_row_is_read_as_the_training_rows_were(mvh, tables):
    answers = np.resize(["yes", "no", "maybe"], 60)
    pd.DataFrame({"answer": answers, "x": tables["a"].iloc[:, 0]}).to_csv("a.csv", index=False)
    pd.DataFrame({"y": 10.0 * (answers == "yes") + 3 * (answers == "maybe")}).to_csv("b.csv", index=False)
    mvh(f"fit a.csv b.csv {RIDGE}")
    for answer, expected in [("yes", 10), ("maybe", 3)]:
        Path("new.csv").write_text(f"answer,x\n{answer},0.5\n")
        assert float(mvh("predict model.mvh a=new.csv").out.split()[1]) == pytest.approx(expected, abs=0.2)
    Path("new.csv").write_text("answer,x\nyes,high\n")
    assert "row 2, column 'x' is 'high'" in mvh("predict model.mvh a=new.csv", status=2).err


def test_target_gives_labels_or_probabilities(mvh, tables):
    mvh(f"fit a.csv kind.csv --target kind {RIDGE}")
    labels = table(io.StringIO(mvh("predict model.mvh a.csv").out))
    assert (labels.kind == tables["kind"].kind).mean() > 0.85
    probabilities = table(io.StringIO(mvh("predict model.mvh a.csv --probabilities").out))
    assert probabilities.idxmax(axis=1).tolist() == labels.kind.tolist()


def test_transform_impute_and_std_agree_with_the_library(mvh, tables):
    mvh("fit a.csv b.csv --model linear-gaussian --set n-shared=3 --set n_private=0 --seed 3 -o m.mvh")
    model = load("m.mvh")
    assert (model.n_shared, model.n_private, model.random_state) == (3, 0, 3)
    mvh("transform m.mvh a.csv -o z.tsv")
    pd.testing.assert_frame_equal(read_views({"z": "z.tsv"})["z"], model.transform({"a": tables["a"]}))

    mean, std = model.predict({"a": tables["a"]}, "b", return_std=True)
    mvh("predict m.mvh a.csv --std -o p.csv")
    pd.testing.assert_frame_equal(table("p.csv"), mean.join(std.add_suffix("_std")))

    tables["b"].iloc[5:].to_csv("b.csv")
    mvh("impute m.mvh a.csv b.csv --std -o out/filled/")
    pd.testing.assert_frame_equal(table("out/filled/b.csv"), pd.concat([mean[:5], tables["b"][5:]]), atol=1e-4)
    assert (table("out/filled/b_std.csv").p > 0).tolist() == [True] * 5 + [False] * 55


def test_compare(mvh, tables):
    result = mvh("compare a.csv b.csv --models ridge-baseline,mean-baseline --model cca --set n_components=2 -o s.csv")
    assert "a -> b" in result.out and "  ridge-baseline" in result.out
    scores = pd.read_csv("s.csv").query("task == 'a -> b' and metric == 'scaled_rmse'").set_index("model").value
    assert scores["ridge-baseline"] < 0.05 < 0.5 < scores["mean-baseline"] and "cca" in scores


@pytest.mark.parametrize(("prefix", "flag"), [("class", ""), ("", "--family kind=categorical")])
def test_compare_survives_rare_classes(mvh, tables, prefix, flag):
    tables["kind"].assign(kind=[f"{prefix}{min(i, 20)}" for i in range(60)]).to_csv("kind.csv")
    out = mvh(f"compare a.csv kind.csv --models mean-baseline {flag}").out
    assert "a -> kind" in out and "kind -> a" in out


@pytest.mark.parametrize("command", [f"fit {RIDGE}", "compare --models ridge-baseline,mean-baseline"])
def test_reports_have_held_out_scores_beside_baselines(mvh, tables, command):
    mvh(f"{command} a.csv b.csv --report r.html")
    page = Path("r.html").read_text().lower().replace("-", "")
    assert "heldout" in page and "meanbaseline" in page


def test_demo(mvh, monkeypatch):
    monkeypatch.setattr(demo, "MODELS", ("ridge-baseline", "mean-baseline"))
    rows = [line.split() for line in mvh("demo").out.splitlines() if line.startswith("  ")]
    assert [row[0] for row in rows[:2]] == ["ridge-baseline", "mean-baseline"]
    assert float(rows[0][1]) < float(rows[1][1])
    with Image.open("mvh-demo/predicted-halves.png") as picture:
        assert np.asarray(picture).std() > 20
    assert "ridge-baseline" in Path("mvh-demo/report.html").read_text()


def test_models(mvh):
    assert {"cca", "multi-view-harmonium"} <= {line.split()[0] for line in mvh("models").out.splitlines()}
    assert "  n_components" in mvh("models cca").out


OWN_MODEL = """
from mvh import zoo

class Mine(zoo.MeanBaseline):
    pass
"""


def test_a_model_from_a_file(mvh, tables):
    Path("mine.py").write_text(OWN_MODEL)
    mvh("fit a.csv b.csv --model mine.py:Mine")
    assert "--model FILE.py:CLASS" in mvh("predict model.mvh a.csv", status=2).err
    predicted = table(io.StringIO(mvh("predict model.mvh a.csv --model mine.py:Mine").out))
    np.testing.assert_allclose(predicted.iloc[0], tables["b"].mean(), rtol=1e-5)


OWN_ENERGY = """
import mvh

class Pair(mvh.Energy):
    def __init__(self, views, *, rngs, n_hidden=8):
        self.visible = views
        self.hidden = {"shared": mvh.Bernoulli(n_hidden)}
        self.own = mvh.Unary(views["a"])
        self.wing = mvh.Coupling(views["a"], self.hidden["shared"], rngs=rngs)

    def energy(self, s):
        return self.own(s["a"]) + self.wing(s["a"], s["shared"])
"""


def test_an_energy_from_a_file_with_nested_options_and_a_checkpoint(mvh, tables):
    Path("pair.py").write_text(OWN_ENERGY)
    fit = "fit a.csv --model pair.py:Pair --set epochs=1 --checkpoint progress"
    assert "Did you mean 'n_hidden'" in mvh(f"{fit} --set n_hiden=2", status=2).err
    assert "--set trainer=pcd" in mvh(f"{fit} --set trainer__k=2", status=2).err
    assert "Did you mean 'trainer__k'" in mvh(f"{fit} --set trainer=cd --set trainer__kk=2", status=2).err
    mvh(f"{fit} --set trainer__k=2 --set trainer=cd --set n_hidden=2")
    assert load("model.mvh", energy=find_class("pair.py:Pair")).trainer.k == 2
    assert mvh("transform model.mvh a.csv --model pair.py:Pair").out.startswith("id,shared_0,shared_1\n000,")


@pytest.mark.parametrize("row_numbers", [False, True])
@pytest.mark.parametrize("prefix", ["", "T"])
def test_a_key_that_no_rule_finds_is_not_ignored(mvh, tables, row_numbers, prefix):
    for name, order in [("a", slice(None)), ("b", slice(None, None, -1))]:
        keyed = tables[name].assign(tube=[f"{prefix}{i + 100}" for i in range(60)])[order]
        keyed.reset_index(drop=True).to_csv(f"{name}.csv", index=row_numbers)
    assert "--id tube" in mvh(f"fit a.csv b.csv {RIDGE}", status=2).err
    mvh(f"fit a.csv b.csv {RIDGE} --id tube")
    assert "--id tube" in mvh("impute model.mvh a.csv b.csv", status=2).err
    mvh("impute model.mvh a.csv b.csv --no-id")


def test_columns_without_names_must_lie_as_in_training(mvh, tables):
    tables["a"].to_csv("a.csv", header=False)
    mvh(f"fit a.csv b.csv {RIDGE} --header a=0")
    mvh("predict model.mvh a.csv --header 0")
    np.save("a.npy", tables["a"].to_numpy())
    assert "no names, so they go by position" in mvh("predict model.mvh a.npy", status=2).err


def test_rows_with_no_values_are_pointed_out(mvh, tables):
    mvh(f"fit a.csv b.csv {RIDGE}")
    tables["a"][1:].to_csv("a.csv")
    assert "No values are given for 1 row ('000')" in mvh("predict model.mvh a.csv b.csv --view b").err


def test_a_trainer_set_for_all_is_tuned_for_one():
    models = {"rbm": zoo.RBM(), "harmonium": zoo.Harmonium()}
    _share_settings(models, parse_settings(["trainer=pcd", "trainer__k=2", "rbm.trainer__k=7"]))
    assert [model.trainer.k for model in models.values()] == [7, 2]


def test_compare_goes_on_without_models_that_do_not_suit_the_data(mvh, tables):
    result = mvh("compare a.csv --models cca,group-nmf,mean-baseline -o -")
    assert "cca: CCA needs at least two views" in result.err and "group-nmf: GroupNMF needs non-negative" in result.err
    scores = pd.read_csv(io.StringIO(result.out))
    assert set(scores.dropna(subset="value").model) == {"mean-baseline"}


def test_sequence_names_are_read_but_not_modelled(mvh, tables):
    runs = pd.DataFrame({"run": ["first"] * 35 + ["second"] * 25}, tables["a"].index)
    runs.to_csv("run.csv")
    mvh("fit a.csv b.csv run.csv --model temporal-harmonium --set sequences=run --set lags=1")
    predicted = table(io.StringIO(mvh("predict model.mvh a.csv run.csv --view b").out))
    pd.testing.assert_frame_equal(predicted, tables["b"], atol=0.5)
    assert "Unknown view 'walk'" in mvh("predict model.mvh a.csv walk=run.csv --view b", status=2).err
