"""Tables that say whether factors mean anything: their relation to the samples' metadata, and their stability."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, stats
from sklearn.utils.validation import check_is_fitted

from mvh.data.messages import listing
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.factor_plots import FALSE_DISCOVERY_RATE, align_rows, features, loadings
from mvh.evaluation.metrics import column_std
from mvh.evaluation.splits import FOLDS, make_folds
from mvh.evaluation.tasks import with_named_columns, without_sequences
from mvh.evaluation.trial import refit
from mvh.schema.row_order import read_dependence

_COLUMNS = ["factor", "variable", "kind", "n", "correlation", "p_value"]


def factor_associations(model: Estimator, X: Any, metadata: Any, *, groups: Any = None) -> pd.DataFrame:
    """Test each factor against each column of the samples' metadata.

    The factor's ranks are regressed on the ranks of a numeric column, which gives Spearman's correlation, or on the
    classes of any other, as in the Kruskal-Wallis test. Each test uses the rows that have a value. Constant columns,
    and text that hardly repeats, are left out. A column that the model was fitted on will of course be associated.

    Args:
        model: a fitted model.
        X: views, in any form that `fit` takes.
        metadata: a DataFrame or Series, which is matched by id if `X` has ids. Give numeric codes, such as batch
            numbers, as a pandas category.
        groups: each row's group, such as the patient of a repeated measurement. A column that is constant within
            groups is then tested on the groups' means, and any other within the groups.

    Returns:
        A row for each factor and variable, the clearest first. `kind` is "number" or "class", and `n` counts the rows
        or groups tested. `correlation` has a sign for numbers, and for classes is the root of the share of variance
        between them. `q_value` is `p_value` after Benjamini and Hochberg's correction for all these tests.
    """
    views = Views(X)
    table = align_rows(metadata, views, "metadata")
    factors = features(model, views)
    factors[without_sequences(views, [model])._blank_rows(model.schema_.target)] = np.nan
    found = associate(factors, table, read_dependence(views, groups, None).groups)
    if found.empty:
        raise ValueError(
            f"No column of metadata ({listing(table.columns)}) has values that can be tested in these rows."
        )
    return found


def factor_stability(
    model: Estimator, X: Any, *, cv: Any = FOLDS, groups: Any = None, time: Any = None
) -> pd.DataFrame:
    """Fit copies of a model with some rows left out, and measure how well each factor comes back.

    Each copy's factors are paired one to one with the model's, so as to maximise the sum of their absolute correlations
    over all the rows. A factor that is left without a partner gets 0.

    Args:
        model: a fitted model.
        X: the views that it was fitted on.
        cv: which rows each copy is fitted on: a number of folds or a scikit-learn splitter, as for `compare`. With 5,
            each of five copies lacks a fifth of the rows.
        groups, time: the group and the time of each row, as for `fit`.

    Returns:
        A row for each factor, with the `median` and the `lowest` of its absolute correlations with its partners.
    """
    check_is_fitted(model)
    views = with_named_columns(X, [model])
    factors = features(model, views)
    matches = []
    for fold in make_folds([model], views, cv, groups=groups, time=time):
        copy = refit(model, views, fold, groups=groups, time=time).model
        correlations = correlate(factors, features(copy, views).to_numpy())
        matches.append((correlations * pairing(correlations)).sum(axis=1))
    summary = {"median": np.median(matches, axis=0), "lowest": np.min(matches, axis=0)}
    return pd.DataFrame(summary, factors.columns.rename("factor"))


def correlate(factors: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """(factors, columns): correlations over the rows in which each column is observed, and 0 if either is constant."""
    return np.nan_to_num(loadings(factors, values) / column_std(values)).clip(-1, 1)


def pairing(correlations: np.ndarray) -> np.ndarray:
    """Pair rows with columns for the largest absolute correlations. A pair's entry is its sign, and the rest are 0."""
    pairs = optimize.linear_sum_assignment(np.abs(correlations), maximize=True)
    signs = np.zeros(correlations.shape)
    signs[pairs] = np.sign(correlations[pairs])
    return signs


def associate(factors: pd.DataFrame, metadata: pd.DataFrame, groups: np.ndarray | None) -> pd.DataFrame:
    """The table of `factor_associations`, for tables with the same rows. A row whose factors are NaN is not used."""
    records = []
    has_factors = factors.notna().all(axis=1).to_numpy()
    for variable, column in metadata.items():
        known = has_factors & column.notna().to_numpy()
        values = column[known].infer_objects()
        design = _design(values)
        if design is None:
            continue
        ranks = stats.rankdata(factors[known], axis=0)
        ranks, design, absorbed = _centred(ranks, design, None if groups is None else groups[known])
        coefficients, _, rank, _ = np.linalg.lstsq(design, ranks, rcond=1e-9)
        freedom = len(ranks) - absorbed - rank
        if not rank or freedom < 2:
            continue
        shares = (((design @ coefficients) ** 2).sum(axis=0) / (ranks**2).sum(axis=0).clip(1e-12)).clip(0, 1)
        p_values = stats.beta.sf(shares, rank / 2, freedom / 2)  # This is the F test of the regression.
        is_number = holds_numbers(values)
        correlations = np.sqrt(shares) * (np.sign(coefficients[0]) if is_number else 1)
        for factor, correlation, p_value in zip(factors, correlations, p_values, strict=True):
            records.append((factor, variable, "number" if is_number else "class", len(ranks), correlation, p_value))
    table = pd.DataFrame(records, columns=_COLUMNS)
    table["q_value"] = stats.false_discovery_control(table["p_value"].to_numpy(float))
    return table.sort_values("p_value", kind="stable", ignore_index=True)


def discoveries(associations: pd.DataFrame) -> pd.DataFrame:
    """The associations that are significant after the correction for multiple tests."""
    return associations[associations["q_value"] < FALSE_DISCOVERY_RATE]


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column of metadata holds numbers or dates, and not classes."""
    return column.dtype.kind in "iufMm"


def _design(values: pd.Series) -> np.ndarray | None:
    """(rows, predictors): the ranks of numbers or the indicators of classes. None if there is nothing to test."""
    if values.nunique() < 2:
        return None
    if holds_numbers(values):
        return values.rank().to_numpy(float)[:, None]
    codes, classes = pd.factorize(values)
    return None if 2 * len(classes) > len(values) else (codes[:, None] == np.arange(len(classes))).astype(float)


def _centred(ranks: np.ndarray, design: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Remove the mean, or each group's, from both sides of a regression. Also return the number of means removed."""
    if groups is not None:
        by_group = [pd.DataFrame(x).groupby(groups) for x in (ranks, design)]
        within = [
            x - grouped.transform("mean").to_numpy() for x, grouped in zip((ranks, design), by_group, strict=True)
        ]
        if not np.allclose(within[1], 0):
            return within[0], within[1], by_group[0].ngroups
        ranks, design = (grouped.mean().to_numpy() for grouped in by_group)
    return ranks - ranks.mean(axis=0), design - design.mean(axis=0), 1
