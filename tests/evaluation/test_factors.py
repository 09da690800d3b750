"""Factors against metadata, their stability, and what a report says of them."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import mvh
from mvh import evaluation as ev
from mvh import zoo
from mvh.evaluation.findings import find_factors
from mvh.evaluation.trial import run_trials
from tests.evaluation.helpers import Joint, tables
from tests.evaluation.test_report import Page

VIEWS = {name: tables()[name] for name in "ab"}


@pytest.fixture(scope="module")
def model():
    return Joint(2).fit(VIEWS)


def planted(n, seed=0):
    """Two views with one shared signal, and a weaker one in the first alone."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 2))
    a = np.c_[z[:, [0] * 6], z[:, [1] * 4]] + 0.4 * rng.normal(size=(n, 10))
    return {"a": a, "b": z[:, [0] * 10] + 0.6 * rng.normal(size=(n, 10))}


def findings(model, views):
    views = mvh.Views(views)
    return find_factors(model.fit(views), views, run_trials(model, views))


def test_associations_agree_with_scipy_for_shuffled_metadata_with_gaps(model):
    factors = model.transform(VIEWS)
    metadata = pd.DataFrame({"kind": tables()["kind"], "age": np.exp(VIEWS["a"]["p"]).where(np.arange(120) % 4 > 0)})
    metadata = metadata.assign(site="x", name=metadata.index)[10:]
    table = ev.factor_associations(model, VIEWS, metadata.sample(frac=1, random_state=0))
    assert set(table.variable) == {"kind", "age"} and table.p_value.is_monotonic_increasing
    np.testing.assert_allclose(table.q_value, stats.false_discovery_control(table.p_value))
    for row in table.itertuples():
        column = metadata[row.variable].dropna()
        values = factors.loc[column.index, row.factor]
        if row.kind == "number":
            expected = tuple(stats.spearmanr(values, column))
        else:
            h = stats.kruskal(*(x for _, x in values.groupby(column))).statistic
            expected = np.sqrt(h / (row.n - 1)), stats.f_oneway(*(x for _, x in values.rank().groupby(column))).pvalue
        assert row.n == len(column) and (row.correlation, row.p_value) == pytest.approx(expected)
    ax = ev.plot_associations(table, ax=Figure().gca())
    assert sum(text.get_text().endswith("*") for text in ax.texts) == (table.q_value < 0.05).sum()
    with pytest.raises(ValueError, match="ids of metadata"):
        ev.factor_associations(model, VIEWS, metadata.reset_index(drop=True))


def test_repeated_measurements_are_no_further_evidence(model):
    views = mvh.Views({name: view.to_numpy() for name, view in VIEWS.items()})
    metadata, rows = pd.DataFrame({"x": np.random.default_rng(0).normal(size=120)}), np.repeat(np.arange(120), 3)
    once = ev.factor_associations(model, views, metadata)
    pd.testing.assert_frame_equal(ev.factor_associations(model, views[rows], metadata.iloc[rows], groups=rows), once)


def test_signals_are_stable_and_noise_is_not():
    views = planted(60)
    table = ev.factor_stability(Joint(6).fit(views), views)
    assert table["lowest"].iloc[-2:].min() > 0.98 and table["lowest"].iloc[:4].min() < 0.8
    assert ev.plot_stability(table, ax=Figure().gca()).lines[0].get_xdata().tolist() == table["median"].tolist()


def test_forty_rows_tell_a_shared_factor_from_a_private_one():
    shared, private = findings(Joint(2), planted(40)).factors
    assert shared.shares == pytest.approx({"a": 0.6 / 1.16, "b": 1 / 1.36}, abs=0.15) and list(private.shares) == ["a"]
    assert set(private.columns["a"].index[:4]) == {f"column {i}" for i in range(6, 10)}
    assert shared.columns["b"]["held_out"].abs().min() > 0.6 and shared.stability > 0.95


class Blended(Joint):
    """Every feature adds up both views, so it explains some of each even in new rows."""

    def _transform(self, data):
        return sum(np.nan_to_num(data[view])[:, : self.n_components] for view in "ab")


@pytest.mark.parametrize("model", [Joint(3), Blended(2), zoo.CCA(n_components=2)], ids=["joint", "blended", "cca"])
@pytest.mark.parametrize("n", [40, 400])
def test_with_one_view_shuffled_no_factor_seems_to_explain_both(model, n):
    """A report has a false link 2% of the time, so two in four shuffles have a probability of 0.002."""
    views = planted(n)
    shuffles = [views | {"b": np.random.default_rng(seed).permutation(views["b"])} for seed in range(4)]
    most_views = [max(len(factor.shares) for factor in findings(model, x).factors) for x in shuffles]
    assert most_views.count(1) >= 3


def test_the_page_leads_with_factors_warns_of_overlap_and_counts_labelled_rows(tmp_path):
    views = planted(60)
    views["y"] = np.where(np.arange(60) < 25, np.where(views["b"][:, 0] > 0, "up", "down"), None)
    metadata = pd.DataFrame({"dose": views["a"][:, 0], "noise": np.random.default_rng(0).random(60)})
    ev.write_report(tmp_path / "r.html", model=Blended(3, target="y").fit(views), train=views, metadata=metadata)
    page = Page(tmp_path / "r.html")
    assert page.text.index("What the model found") < page.text.index("Scores on held-out rows")
    assert "features overlap" in page.text and "StructureAdaptingHarmonium" in page.text
    assert "Shared by" in page.text and "It goes with dose" in page.text and "noise (" not in page.text
    assert "On 25 labelled held-out rows" in page.text and "dose" in page.plots["Rows in the latent space"]
