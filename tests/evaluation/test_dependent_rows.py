"""Comparisons and held-out rows for tables with copies, groups or times."""

import numpy as np
import pandas as pd
import pytest

import mvh
from mvh import zoo
from mvh.evaluation import write_report
from mvh.evaluation.splits import hold_out
from mvh.evaluation.tasks import fit_arguments
from mvh.evaluation.trial import run_trials

A, B = np.random.default_rng(0).normal(size=(2, 100, 4))
VIEWS, GROUPS = mvh.Views({"a": A, "b": B}), np.arange(100) % 20
TIMES = np.random.default_rng(1).permutation(100) // 2


@pytest.fixture
def fits(monkeypatch):
    """The rows and the keyword arguments of every fit of a ridge baseline."""
    calls, fit = [], zoo.RidgeBaseline.fit

    def recording(self, X, **arguments):
        calls.append((X, arguments))
        return fit(self, X, **arguments)

    monkeypatch.setattr(zoo.RidgeBaseline, "fit", recording)
    return calls


@pytest.mark.parametrize("given", [{}, {"groups": GROUPS}, {"time": TIMES}, {"groups": GROUPS, "time": TIMES}])
def test_the_same_rows_are_held_out_however_the_table_is_sorted(given):
    order = np.argsort(A[:, 0])
    held = hold_out([], VIEWS, **given)
    other = hold_out([], mvh.Views({"b": B[order], "a": A[order, ::-1]}), **{k: v[order] for k, v in given.items()})
    assert held.sum() == 20 and (other == held[order]).all()


def test_copies_and_groups_stay_on_one_side():
    chosen = np.random.default_rng(0).integers(100, size=200)
    for time in None, True:
        held = hold_out([], VIEWS[chosen], time=time)
        assert not set(chosen[held]) & set(chosen[~held]) and abs(held.sum() - 40) < 4
    held = hold_out([], VIEWS, groups=GROUPS)
    assert not set(GROUPS[held]) & set(GROUPS[~held])


def test_the_latest_rows_or_groups_are_held_out():
    assert (hold_out([], VIEWS, time=TIMES) == (TIMES >= 40)).all()
    assert np.flatnonzero(hold_out([], VIEWS, time=True)).tolist() == list(range(80, 100))
    assert set(GROUPS[hold_out([], VIEWS, groups=GROUPS, time=True)]) == {16, 17, 18, 19}


def test_of_two_groups_one_is_fitted_and_the_other_scored():
    ((_, train, test, _),) = run_trials(zoo.MeanBaseline().fit(VIEWS), VIEWS, groups=GROUPS % 2)
    assert train.shape[0] == test.shape[0] == 50


def test_compare_hands_groups_and_times_to_each_fit_by_id(fits):
    views = mvh.Views({"a": pd.DataFrame(A).rename("r{}".format), "b": pd.DataFrame(B).rename("r{}".format)})
    groups = pd.Series(GROUPS, views.index)[::-1]
    mvh.compare({"ridge": zoo.RidgeBaseline()}, views[:80], views[80:], groups=groups, time=True)
    ((_, arguments),) = fits
    assert arguments["time"] is True and arguments["groups"].tolist() == GROUPS[:80].tolist()


def test_a_report_fits_its_baselines_on_whole_groups(fits, tmp_path):
    write_report(tmp_path / "r.html", model=zoo.MeanBaseline().fit(VIEWS), train=VIEWS, groups=GROUPS)
    assert len(fits) == 5
    for train, arguments in fits:
        groups = GROUPS[[np.abs(A[:, 0] - value).argmin() for value in train["a"][:, 0]]]
        assert len(set(groups)) == 16
        assert (pd.factorize(arguments["groups"])[0] == pd.factorize(groups)[0]).all()


def test_a_model_of_sequences_needs_its_rows_to_follow_the_times():
    model, views = zoo.TemporalHarmonium(sequences="run"), mvh.Views({"a": A, "run": np.arange(100) // 50})
    assert fit_arguments(model, views, time=np.arange(100) % 50) == {}
    with pytest.raises(ValueError, match="don't follow time"):
        mvh.compare({"ours": model}, views, views, time=TIMES)
