"""Comparisons and reports on models that have inputs, or that read rows as a time series."""

import numpy as np
import pandas as pd
import pytest

import mvh
from mvh import zoo
from mvh.evaluation import report, write_report
from mvh.evaluation.comparison import fit_and_compare, title_of
from mvh.evaluation.splits import hold_out
from mvh.evaluation.trial import Trial, beside_baselines
from mvh.evaluation.verdict import judge
from tests.evaluation.helpers import Joint, split, tables


class Conditional(Joint):
    def _input_views(self):
        return ("a",)


def test_a_conditional_model_is_not_judged_on_its_input():
    train, test = map(mvh.Views, split(tables(), ["a", "b"]))
    table, fitted = fit_and_compare({"ours": Conditional(), "mean": zoo.MeanBaseline()}, train, test)
    refused = table.query("model == 'ours' and task == 'b -> a'")
    assert refused["value"].isna().all() and refused["note"].str.contains("is an input").all()
    verdict = judge(table, "ours")
    assert (verdict.tone, verdict.headline) == ("good", "ours is ahead of every other model.")
    assert "leaves out 1 task" in " ".join(verdict.details)
    trials = [Trial(fitted["ours"], train, test)]
    assert set(beside_baselines(trials, train)["task"]) == {"a -> b"}
    assert "There is no prediction" not in "".join(report._prediction_figures(fitted["ours"], trials, {}))


@pytest.fixture(scope="module")
def series():
    views = tables(60)
    return mvh.Views({"a": views["a"], "b": views["b"], "run": pd.Series(np.arange(60) // 25, views["a"].index)})


def test_a_time_series_is_held_out_at_its_end(series):
    model = zoo.TemporalHarmonium(sequences="run")
    assert np.flatnonzero(hold_out([model], series)).tolist() == list(range(48, 60))
    joined = mvh.Views({"a": series["a"].drop("id3"), "b": series["b"]})
    assert joined.index[-1] == "id3"
    assert list(joined.index[hold_out([model], joined)]) == [f"id{i}" for i in range(48, 60)]


def test_the_names_of_sequences_are_neither_predicted_nor_shown_to_other_models(series, tmp_path):
    models = {"ours": zoo.TemporalHarmonium(2, 0, lags=1, sequences="run"), "ridge": zoo.RidgeBaseline()}
    table, fitted = fit_and_compare(models, series[:50], series[50:])
    assert set(table["task"]) == {"a -> b", "b -> a"} and table["value"].notna().all()
    assert list(fitted["ridge"].families_) == ["a", "b"]
    write_report(tmp_path / "report.html", model=fitted["ours"], train=series[:50], test=series[50:])
    assert "TemporalHarmonium, fitted on 2 views" in (tmp_path / "report.html").read_text("utf-8")


def test_a_plain_energy_model_goes_by_its_energy():
    assert title_of(mvh.EnergyModel(zoo.RBM.Energy)) == "RBMEnergy" and title_of(zoo.RBM()) == "RBM"
