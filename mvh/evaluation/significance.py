"""Tell the real differences in the table of a comparison from the ties."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.messages import listing, suggest
from mvh.evaluation.scorers import metric_sign
from mvh.evaluation.uncertainty import fold_margin

_ROUNDING = 1e-5
"""Scores whose relative difference is below this are equal to within single precision."""
_COLUMNS = ["task", "metric", "model", "value", "reference", "difference", "low", "high", "result"]


def differences(comparison: pd.DataFrame, reference: Hashable | None = None) -> pd.DataFrame:
    """Give each model's difference from a reference model, with a 95% confidence interval, and say which are ties.

    The models are paired by fold or by row. Over folds the interval is the corrected resampled t interval, which allows
    for the overlap of the training rows. On one test set it comes from a jackknife of the rows that have a true value.
    That is kept in the table's `attrs`, so a table that was read from CSV has no interval unless it has folds.

    Args:
        comparison: a result of `compare`.
        reference: a model's name. By default it is the best model for each task and metric, or the first model if
            the metric has no known direction.

    Returns:
        A row for each task, metric and model, with its `value` (the mean over folds), the `reference`, the
        `difference` from it, and the interval's ends `low` and `high`. `result` is "tie" if the interval holds 0.
        Otherwise it is "better" or "worse" or, for a metric with no known direction, "higher" or "lower". It is
        "reference" for that model itself, and empty if there is no value or no interval.

    Examples:
        >>> table = pd.DataFrame({"model": list("aaabbb"), "task": "x -> y", "metric": "rmse", "fold": [0, 1, 2] * 2})
        >>> differences(table.assign(value=[1.0, 1.2, 0.9, 1.1, 1.1, 1.0]))["result"].tolist()
        ['reference', 'tie']
    """
    if not isinstance(comparison, pd.DataFrame) or not {"model", "task", "metric", "value"} <= set(comparison):
        raise ValueError("comparison must be a result of mvh.compare, with the columns model, task, metric and value.")
    names = list(comparison["model"].unique())
    if reference is not None and reference not in names:
        raise ValueError(f"Unknown model {reference!r}.{suggest(reference, names)} The models are {listing(names)}.")
    records = []
    for (task, metric), rows in comparison.groupby(["task", "metric"], sort=False):
        values = by_fold(rows)
        means = values.mean(skipna=False)
        sign = metric_sign(metric)
        base = (sign * means).fillna(-np.inf).idxmax() if reference is None else reference
        recorded = comparison.attrs.get("margins", {}).get(task, {}).get(str(metric), {})
        for name, value in means.items():
            difference = value - means.get(base, np.nan)
            if name == base or np.isnan(difference):
                margin = difference
            elif "fold" in rows:
                margin = fold_margin((values[name] - values[base]).to_numpy(), _test_to_train(rows))
            else:
                margin = _recorded_margin(recorded, str(name), str(base))
            result = "reference" if name == base and not np.isnan(value) else _result(difference, margin, value, sign)
            interval = difference - margin, difference + margin
            records.append((task, metric, name, value, base, difference, *interval, result))
    return pd.DataFrame(records, columns=_COLUMNS)


def by_fold(rows: pd.DataFrame) -> pd.DataFrame:
    """The values of one task and metric, fold by model, without the folds in which no model has one."""
    folds = rows["fold"] if "fold" in rows else np.zeros(len(rows), int)
    table = rows.groupby([folds, "model"], sort=False)["value"].mean().unstack()
    return table.reindex(columns=rows["model"].unique()).dropna(how="all")


def _test_to_train(rows: pd.DataFrame) -> float:
    """The ratio of test rows to training rows in a fold. Without their numbers, the folds are taken to be k-fold."""
    if {"test_rows", "train_rows"} <= set(rows):
        scored = rows[rows["test_rows"] > 0]
        return float(scored["test_rows"].sum() / max(scored["train_rows"].sum(), 1))
    return 1 / max(rows["fold"].nunique() - 1, 1)


def _recorded_margin(recorded: dict[str, Any], one: str, other: str) -> float:
    return recorded.get(one, {}).get(other, recorded.get(other, {}).get(one, np.nan))


def _result(difference: float, margin: float, value: float, sign: int) -> str:
    if np.isnan(difference) or np.isnan(margin):
        return ""
    if abs(difference) <= max(margin, _ROUNDING * abs(value)):
        return "tie"
    if sign:
        return "better" if sign * difference > 0 else "worse"
    return "higher" if difference > 0 else "lower"
