"""What a report may say about a model's leading factors, as checked on rows that the model or its copies never saw.

Held-out rows alone don't show that a factor is shared. One that adds up unrelated signals of two views is computed
from both, and so explains both in any rows. A factor therefore belongs to its main view, and to another only if its
value as inferred from the main view alone predicts that other view.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from mvh.data.containers import Name
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.factor_plots import features, importance, loadings
from mvh.evaluation.factor_tables import correlate, pairing
from mvh.evaluation.metrics import column_std
from mvh.evaluation.tasks import is_sequential
from mvh.evaluation.trial import Trial
from mvh.evaluation.uncertainty import independent_units
from mvh.schema.row_order import Dependence, read_dependence

MAX_ROWS = 3000
MAX_FACTORS = 8
TOP_COLUMNS = 6
OVERLAP = 0.6
"""Two factors whose absolute correlation is above this are said to overlap."""
FALSE_LINK_RATE = 0.02
"""The probability that a report calls any factor shared when the views are unrelated is at most about this."""
MIN_SHARE = 0.01


@dataclasses.dataclass(frozen=True)
class Factor:
    """One of a model's leading factors.

    Attributes:
        name: the feature's name.
        shares: view -> the share of its held-out variance that the factor explains, or NaN if no rows were held out.
            The main view is first, and the others are those that held-out rows confirm.
        columns: view -> its top columns, with their correlations with the factor as `fitted` and `held_out`.
        stability: the lowest absolute correlation with its partner in a copy of the model, or NaN if there is no copy.
    """

    name: str
    shares: dict[Name, float]
    columns: dict[Name, pd.DataFrame]
    stability: float


class Findings(NamedTuple):
    """A model's leading factors, and what the statements about them rest on."""

    factors: list[Factor]
    values: pd.DataFrame
    """The factors' values in the rows to plot, indexed by position in the training rows."""
    values_are_held_out: bool
    """They are for a model with a target, since the factors of its training rows have seen the labels."""
    n_features: int
    n_held_out: int
    n_copies: int
    largest_correlation: float
    """Between two of the features that explain most."""
    largest_total: float
    """The largest sum, over all the features, of their shares of one view."""

    @property
    def overlap(self) -> bool:
        """Whether the features repeat each other, so that no one of them can be read alone."""
        return self.largest_correlation > OVERLAP or self.largest_total > 1.1


def sample_rows(model: Estimator, views: Views) -> np.ndarray:
    """The positions of the rows to study and plot: a random sample or, for a model of sequences, the first ones."""
    if is_sequential(model):
        return np.arange(min(views.shape[0], MAX_ROWS))
    return np.sort(np.random.default_rng(0).permutation(views.shape[0])[:MAX_ROWS])


def find_factors(
    model: Estimator, train: Views, trials: Sequence[Trial], *, groups: Any = None, time: Any = None
) -> Findings:
    """Choose a fitted model's leading factors, and check them on held-out rows.

    Args:
        model: the model.
        train: the rows that it was fitted on.
        trials: copies of it that were fitted without some of those rows, and the model itself if it has test rows.
        groups, time: those of `train`, as `dependence_arguments` returns them.

    Raises:
        NotImplementedError: if the model has no features.
    """
    positions = sample_rows(model, train)
    rows = train[positions]
    table = features(model, rows)
    explained = model.explained_variance(rows)
    weights = importance(model, explained)
    leading = weights.sum(axis=1).nlargest(5 * MAX_FACTORS).index
    correlations = pd.DataFrame(np.abs(correlate(table[leading], table[leading].to_numpy())), leading, leading)
    unsupervised = weights.drop(columns=[view for view in weights if view == model.schema_.target])
    names = _distinct(unsupervised.sum(axis=1)[leading], correlations)
    homes = {name: unsupervised.loc[name].idxmax() for name in names}
    values = _matrices(model, rows)
    scales = {view: _scale(model, view, values[view]) for view in explained}

    checks = [_check(model, trial, homes, scales, groups, time) for trial in trials] if names else []
    copies = [check for check in checks if check.positions is not None]
    linked = _linked_views(checks, homes, overlapping=len(checks) > 1)
    factors = []
    for i, name in enumerate(names):
        shares = {view: _share(checks, view, i) for view in [homes[name], *linked[name]]}
        shares = {view: share for view, share in shares.items() if view == homes[name] or share >= MIN_SHARE}
        columns = {view: _top_columns(model, view, table[[name]], values[view], checks) for view in shares}
        factors.append(Factor(name, shares, columns, min((copy.stability[i] for copy in copies), default=np.nan)))

    held_out = model.schema_.target is not None and bool(copies)
    shown = (
        pd.concat([c.factors.set_axis(c.positions) for c in copies]) if held_out else table[names].set_axis(positions)
    )
    return Findings(
        factors,
        shown,
        held_out,
        n_features=table.shape[1],
        n_held_out=sum(len(check.factors) for check in checks),
        n_copies=len(copies),
        largest_correlation=float(np.triu(correlations, 1).max(initial=0)),
        largest_total=float(explained.sum().to_numpy().max(initial=0)),
    )


def _distinct(weights: pd.Series, correlations: pd.DataFrame) -> list[str]:
    """The weightiest factors, passing over those that overlap with one before them or that explain nothing."""
    chosen: list[str] = []
    for name in weights.index[weights > 0]:
        if len(chosen) < MAX_FACTORS and (correlations.loc[name, chosen] <= OVERLAP).all():
            chosen.append(name)
    return chosen


class _Check(NamedTuple):
    """What one trial shows about the leading factors. Its partners stand in for those of the model.

    Attributes:
        positions: those of the held-out rows among the model's training rows, or None if they are not among them.
        factors: (held-out rows, factors), standardised as in training.
        stability: (factors,), each one's correlation with its partner.
        values: view -> (held-out rows, columns), centred as in training and scaled.
        slopes: view -> (factors, columns), the regression of those values on each factor, in the training rows.
        alone: (held-out rows, factors), each as inferred from its main view alone; NaN for a row without that view.
        units: (held-out rows,), equal for rows that depend on each other.
        inputs: the views that the model is always given.
    """

    positions: np.ndarray | None
    factors: pd.DataFrame
    stability: np.ndarray
    values: dict[Name, np.ndarray]
    slopes: dict[Name, np.ndarray]
    alone: np.ndarray
    units: np.ndarray
    inputs: tuple[Name, ...]


def _check(
    model: Estimator, trial: Trial, homes: dict[str, Name], scales: dict[Name, np.ndarray], groups: Any, time: Any
) -> _Check:
    """Find each factor's partner in a trial's model, and apply what its training rows show to its held-out rows."""
    names = list(homes)
    chosen = sample_rows(model, trial.test)
    train, test = trial.train[sample_rows(model, trial.train)], trial.test[chosen]
    own = features(trial.model, train).to_numpy()
    original = features(model, train)[names]
    partners = pairing(correlate(original, own)).T / np.nan_to_num(column_std(own), nan=np.inf)[:, None]

    def standardised(values: Any) -> pd.DataFrame:
        return pd.DataFrame((np.asarray(values) - own.mean(axis=0)) @ partners, columns=names)

    fitted, held = standardised(own), standardised(features(trial.model, test))
    both = pd.concat([original, features(model, test)[names]])
    stability = np.diag(correlate(both, np.vstack([fitted, held])))

    seen, unseen = _matrices(model, train), _matrices(model, test)
    values, slopes = {}, {}
    for view in (view for view in scales if view in unseen):
        values[view] = (unseen[view] - pd.DataFrame(seen[view]).mean().to_numpy()) / scales[view]
        slopes[view] = loadings(fitted, seen[view] / scales[view])
    alone = np.full(held.shape, np.nan)
    for home in {home for home in homes.values() if home in values and len(values) > 1}:
        inferred = standardised(features(trial.model, _only(test, [home, *model.inputs_]))).to_numpy()
        cells = np.ix_(~np.isnan(values[home]).all(axis=1), [view == home for view in homes.values()])
        alone[cells] = inferred[cells]

    positions = None if trial.fold is None else trial.fold.test[chosen]
    dependence = _dependence_of(test, positions, groups, True if time is None and is_sequential(model) else time)
    units = independent_units(unseen.values(), dependence)
    return _Check(positions, held, stability, values, slopes, alone, units, model.inputs_)


def _dependence_of(test: Views, positions: np.ndarray | None, groups: Any, time: Any) -> Dependence:
    """The groups and the times of held-out rows, from those of the training rows and their positions among them."""
    if positions is None:
        return Dependence(serial=time is not None)
    own = None if groups is None else np.asarray(groups)[positions]
    times = np.asarray(time)[positions] if np.ndim(time) else time
    return read_dependence(test, own if own is not None and np.ptp(own) else None, times)


def _linked_views(checks: Sequence[_Check], homes: dict[str, Name], *, overlapping: bool) -> dict[str, list[Name]]:
    """Factor -> the other views that it predicts from its main view alone, by Holm's procedure over all the tests."""
    views = dict.fromkeys(view for check in checks for view in check.values if view not in check.inputs)
    tests = [(i, name, view) for i, (name, home) in enumerate(homes.items()) for view in views if view != home]
    p_values = np.array([_link_p_value(checks, i, view, overlapping) for i, _, view in tests])
    order = np.argsort(p_values, kind="stable")
    passed = np.logical_and.accumulate(p_values[order] <= FALSE_LINK_RATE / np.arange(len(tests), 0, -1))
    confirmed = [tests[k] for k in sorted(order[passed])]
    return {name: [view for _, other, view in confirmed if other == name] for name in homes}


def _link_p_value(checks: Sequence[_Check], factor: int, view: Name, overlapping: bool) -> float:
    """Test for a positive rank correlation of a factor, inferred from its main view, with its pattern in another."""
    parts = []
    for number, check in enumerate(check for check in checks if view in check.values):
        slopes = check.slopes[view][factor]
        pattern = np.nan_to_num(check.values[view]) @ slopes / max(float(np.linalg.norm(slopes)), 1e-300)
        known = ~np.isnan(check.alone[:, factor]) & ~np.isnan(check.values[view]).all(axis=1)
        pair = pd.DataFrame({"factor": check.alone[known, factor], "pattern": pattern[known]})
        if (pair.std() > 1e-9).all():
            parts.append((pair - pair.mean()).assign(trial=number, unit=check.units[known]))
    if not parts:
        return 1.0
    rows = pd.concat(parts, ignore_index=True)
    ranks = rows[["factor", "pattern"]].rank() - (len(rows) + 1) / 2
    products = ranks.prod(axis=1).groupby([rows["trial"], rows["unit"]]).sum()
    if len(products) < 5 or not products.std():
        return 1.0
    # In a cross-validation two rows that agree by chance each vouch for the other, which doubles the variance.
    return float(stats.t.sf(products.mean() / products.sem() / np.sqrt(1 + overlapping), len(products) - 1))


def _share(checks: Sequence[_Check], view: Name, factor: int) -> float:
    """The R squared, over all the held-out rows, of predicting a view from one factor."""
    error = total = 0.0
    for check in (check for check in checks if view in check.values):
        prediction = np.outer(check.factors.iloc[:, factor], check.slopes[view][factor])
        error += np.nansum((check.values[view] - prediction) ** 2)
        total += np.nansum(check.values[view] ** 2)
    return max(1 - error / total, 0.0) if total else np.nan


def _top_columns(
    model: Estimator, view: Name, factor: pd.DataFrame, values: np.ndarray, checks: Sequence[_Check]
) -> pd.DataFrame:
    """The columns that go most surely with a factor in the training rows, and their correlations with it."""
    fitted = correlate(factor, values)[0]
    # A column with few values reaches a high correlation by chance, so columns are ranked by Fisher's z statistic.
    evidence = np.abs(np.arctanh(0.999 * fitted)) * np.sqrt(((~np.isnan(values)).sum(axis=0) - 3).clip(0))
    top = np.argsort(-evidence, kind="stable")[: min(TOP_COLUMNS, np.count_nonzero(evidence))]
    held_out = np.full(len(top), np.nan)
    if checks := [check for check in checks if view in check.values]:
        held = np.vstack([check.values[view][:, top] for check in checks])
        pooled = pd.concat([check.factors[factor.columns] for check in checks])
        held_out = np.where((~np.isnan(held)).sum(axis=0) >= 5, loadings(pooled, held)[0] / column_std(held), np.nan)
    names = np.array(ColumnLayout.of(model.schema_.views[view]).names, object)
    return pd.DataFrame({"fitted": fitted[top], "held_out": held_out}, names[top])


def _matrices(model: Estimator, views: Views) -> dict[Name, np.ndarray]:
    """Each of the model's views that these rows have, as a matrix of numbers."""
    tables = model._read(views).tables
    return {name: ColumnLayout.of(v).read(tables[name]) for name, v in model.schema_.views.items() if name in tables}


def _scale(model: Estimator, view: Name, values: np.ndarray) -> np.ndarray:
    """What each column is divided by: its standard deviation if it holds amounts, and NaN if it is constant."""
    std = column_std(values)
    return np.where(ColumnLayout.of(model.schema_.views[view]).where("number") | np.isnan(std), std, 1.0)


def _only(views: Views, names: Collection[Name]) -> Views:
    return object.__new__(Views)._set(table for name, table in views._tables.items() if str(name) in map(str, names))
